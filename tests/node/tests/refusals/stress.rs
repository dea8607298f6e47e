//! What else on a node could stall the agent, blind it or fill its trace.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use mountwarden_test_node::{
    Node, Signal, eventually, free_address, http_get, json, metrics, mount, until,
};
use nix::{
    sys::stat::Mode,
    unistd::{Pid, mkfifo},
};

#[test]
fn unfinished_requests_hold_few_descriptors_and_lock_no_probe_out() {
    let Some(mut node) = Node::with_manifests() else { return };
    let address = free_address();
    node.guard("observe", &["--http-addr", &address]);
    let unfinished = Vec::from_iter((0..500).map(|_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        let _ = stream.write_all(b"GET /metrics HTTP/1.1\r\nX: ");
        stream
    }));
    assert!(http_get(&address, "/healthz").contains("200 OK"));
    assert!(fs::read_dir(format!("/proc/{}/fd", node.agent().pid())).unwrap().count() < 100);
    drop(unfinished);

    let (mut stream, mut answer) = (TcpStream::connect(&address).unwrap(), Vec::new());
    let _ = write!(stream, "GET /healthz HTTP/1.0\r\nX: {}\r\n\r\n", "x".repeat(64 << 10));
    let _ = stream.read_to_end(&mut answer);
    assert!(!String::from_utf8_lossy(&answer).contains("200 OK"));
}

#[test]
fn a_log_that_nobody_reads_is_dropped_and_counted() {
    let Some(node) = Node::with_manifests() else { return };
    let (address, (_reader, mut writer)) = (free_address(), std::io::pipe().unwrap());
    writer.write_all(&[b'\n'; 64 << 10]).unwrap();
    let mut command = node.run_command(&["--mount-events", "mountinfo", "--http-addr", &address]);
    let mut agent = command.stdout(Stdio::null()).stderr(writer).spawn().unwrap();
    let db = node.run_pod("db", &[&node.claim("data")]);
    let is_ready = (0..5).any(|_| node.cli(&["wait", &db.path(), "--for", "ready"]).code == 0);
    let scraped = is_ready.then(|| metrics(&address));
    nix::sys::signal::kill(Pid::from_raw(agent.id().try_into().unwrap()), Signal::SIGTERM).unwrap();
    assert!(agent.wait().unwrap().success());
    let dropped =
        |line: &str| line.strip_prefix("mountwarden_log_lines_dropped_total ")?.parse::<u64>().ok();
    assert!(scraped.unwrap().lines().find_map(dropped) > Some(0));
}

#[test]
fn a_signal_ends_an_agent_whose_root_hangs_at_boot() {
    let Some(mut node) = Node::with_manifests() else { return };
    let above = node.path("above");
    let _daemon = node.unstarted_fuse(&above);
    let root = above.join("kubelet");
    node.launch(&mut node.run_command(&[
        "--mode",
        "observe",
        "--mount-events",
        "mountinfo",
        "--root-dir",
        root.to_str().unwrap(),
    ]));
    let wchan = format!("/proc/{}/wchan", node.agent().pid());
    until("the agent waits for the filesystem", || {
        fs::read_to_string(&wchan)
            .is_ok_and(|it| it.contains("fuse") || it.contains("request_wait"))
    });
    node.agent().signal(Signal::SIGTERM);
    assert!(eventually("the agent ends", || node.agent().exited()).success());
}

#[test]
fn a_covered_root_is_not_ready_and_one_bound_onto_itself_is() {
    let Some(mut node) = Node::with_manifests() else { return };
    let db = node.lay_out_db(&node.claim("data"));
    let address = free_address();
    node.guard("observe", &["--http-addr", &address]);
    node.wait_ready(&db);
    mount::tmpfs(&node.root);
    node.wait_status("the root is missed", |status| {
        status["ready"] == false && status["problems"].to_string().contains("covered")
    });
    let answer = http_get(&address, "/readyz");
    assert!(answer.contains(" 503 ") && answer.contains("covered or unmounted"), "{answer}");
    mount::umount(&node.root);
    mount::tmpfs(&node.root.join("pods"));
    assert_eq!(node.cli(&["mounts"]).code, 0);
    assert!(http_get(&address, "/readyz").contains(" 503 "));
    mount::umount(&node.root.join("pods"));
    mount::bind(&node.root, &node.root);
    assert_eq!(node.cli(&["mounts"]).code, 0);
    assert!(http_get(&address, "/readyz").contains("200 OK"));
}

#[test]
fn check_ends_while_a_target_keeps_changing() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (stage, target, done) =
        (node.stage(&data), node.target(&db, &data), AtomicBool::new(false));
    let manifests = node.manifests();
    let checked = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                mount::umount(&target);
                mount::bind(&stage, &target);
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        let checked =
            node.check(&["--probe-timeout", "100ms", "--manifests", manifests.to_str().unwrap()]);
        done.store(true, Relaxed);
        checked
    });
    assert!(checked.code < 2 && checked.stdout.contains("Node:"), "{checked:?}");
}

#[test]
fn a_missing_driver_is_raised_once() {
    let Some(mut node) = Node::with_manifests() else { return };
    let absent = json!({"csi": {"driver": "absent.example"}});
    let data = node.claim_with("data", json!({}), absent);
    let db = node.run_pod("db", &[&data]);
    node.guard("observe", &[]);
    node.wait_finding("driver-missing");
    // Each change to the pod has its directory read again.
    for value in ["true", "false"].repeat(5) {
        let annotations = json!({"mountwarden/safe-to-evict": value});
        node.apply(
            json!({"kind": "Pod", "metadata": {"name": db.name, "annotations": annotations}}),
        );
        node.outlast_grace();
    }
    let events = node.trace(&["--kind", "finding"]);
    assert_eq!(events.iter().filter(|it| it.to_string().contains("\"driver-missing\"")).count(), 1);
}

#[test]
fn a_fifo_in_place_of_a_state_file_holds_up_no_boot() {
    let Some(mut node) = Node::with_manifests() else { return };
    fs::create_dir_all(node.state_dir()).unwrap();
    for name in ["manifests", "findings", "stages", "repairs"] {
        mkfifo(&node.state_dir().join(format!("{name}.json")), Mode::S_IRWXU).unwrap();
    }
    let db = node.run_pod("db", &[&node.claim("data")]);
    for mode in ["manage", "repair"] {
        node.guard(mode, &[]);
        node.wait_ready(&db);
        assert!(node.stop().success());
    }
}

#[test]
fn failing_calls_of_another_namespace_fill_little_of_the_trace() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let paths = Vec::from_iter((0..400).map(|number| node.root.join(format!("absent-{number}"))));
    let flood = Command::new("unshare")
        .args(["--mount", "umount", "--no-canonicalize"])
        .args(&paths)
        .output();
    assert!(!flood.unwrap().status.success());
    let last = node.root.join("last");
    mount::tmpfs(&last);
    node.wait_event_of(&["--path", last.to_str().unwrap()]);
    let recorded = node.trace(&["--kind", "umount"]).into_iter();
    assert_eq!(recorded.filter(|it| it.to_string().contains("absent-")).count(), 30);
}
