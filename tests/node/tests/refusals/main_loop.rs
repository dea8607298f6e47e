//! A main loop that has stopped, or that waits for the kernel to describe its mounts.

use std::{
    fs,
    io::{ErrorKind, Read},
    os::unix::net::UnixStream,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_node::{Node, free_address, http_get, metrics, mount, until};
use nix::{
    sys::{ptrace, signal::Signal, wait::waitpid},
    unistd::Pid,
};

/// Tells a system call by the file in its first argument, and by all of its arguments.
type Call = fn(&Path, &[u64]) -> bool;

const READS_MOUNTINFO: Call = |file, _| file.ends_with("mountinfo");
/// A catch-up calls epoll too, but with a time-out of zero.
const SLEEPS: Call = |file, args| file.ends_with("anon_inode:[eventpoll]") && args[3] != 0;

fn is_in(call: Call, stopped: Pid) -> bool {
    let line = fs::read_to_string(format!("/proc/{stopped}/syscall")).unwrap();
    let args = line.trim().split(" 0x").skip(1).map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let args = Vec::from_iter(args);
    fs::read_link(format!("/proc/{stopped}/fd/{}", args[0])).is_ok_and(|file| call(&file, &args))
}

/// Stops the main thread alone, as SIGSTOP could not. Then it does `meanwhile`, and lets the thread
/// run up to this call.
fn stop_main_thread(node: &mut Node, call: Call, meanwhile: impl FnOnce()) -> Pid {
    let thread = Pid::from_raw(node.agent().pid().cast_signed());
    ptrace::seize(thread, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(thread).unwrap();
    waitpid(thread, None).unwrap();
    meanwhile();
    for _ in 0..10_000 {
        if is_in(call, thread) {
            return thread;
        }
        ptrace::syscall(thread, None).unwrap();
        waitpid(thread, None).unwrap();
    }
    panic!("the main thread never makes the call");
}

#[test]
fn healthz_says_that_the_main_loop_has_stopped_and_a_signal_still_ends_the_agent() {
    let Some(mut node) = Node::with_manifests() else { return };
    let address = free_address();
    node.guard("observe", &["--http-addr", &address]);
    assert!(http_get(&address, "/healthz").contains("200 OK"));
    stop_main_thread(&mut node, SLEEPS, || ());
    let stopped = Instant::now();
    while stopped.elapsed() < Duration::from_secs(60) {
        let answer = http_get(&address, "/healthz");
        assert!(
            answer.contains(" 503 ") && answer.contains("main loop does not answer"),
            "{answer}"
        );
    }
    assert!(node.stop().success());
}

#[test]
fn an_agent_that_waits_for_the_mount_table_answers_meanwhile_and_is_not_restarted() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (address, data, other) = (free_address(), node.claim("data"), node.claim("other"));
    let [db, web] = node.lay_out([node.pod("db", &[&data]), node.pod("web", &[&other])]);
    node.guard("observe", &["--http-addr", &address, "--probe-interval", "0", "--grace", "5s"]);
    node.wait_ready(&db);
    node.delete_pod(&web);
    until("web has gone", || node.pod_status(&web)["ready"] == false);
    let target = node.target(&db, &data);
    let main_thread = stop_main_thread(&mut node, READS_MOUNTINFO, || mount::umount(&target));

    // For all that the agent knows, kubelet has since unmounted web's volume within the grace.
    sleep(Duration::from_secs(6));
    let (status, why) = (node.status(), "has been reading the mount table");
    assert!(status["problems"].to_string().contains(why), "{status}");
    assert!(status["ready"] == false && node.pod_status(&db)["ready"] == true, "{status}");
    assert_eq!(status["findings"].to_string(), "[]");
    assert!(http_get(&address, "/healthz").contains("200 OK"));
    let scraped = metrics(&address);
    for line in ["mountwarden_ready 0", r#"mountwarden_problems{type="input"} 1"#] {
        assert!(scraped.lines().any(|it| it == line), "{scraped}");
    }
    let readiness = http_get(&address, "/readyz");
    assert!(readiness.contains(" 503 ") && readiness.contains(why), "{readiness}");

    ptrace::detach(main_thread, None).unwrap();
    node.wait_mention("missing-mount", &db.uid);
    node.wait_mention("orphan-mount", &web.uid);
    assert!(http_get(&address, "/readyz").contains("200 OK"));
    assert!(!node.status()["problems"].to_string().contains(why));
}

#[test]
fn an_agent_that_is_stopped_as_it_waits_for_the_mount_table_has_its_successor_wait() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.guard("observe", &["--probe-interval", "0"]);
    let dir = node.manifests();
    stop_main_thread(&mut node, READS_MOUNTINFO, || mount::tmpfs(&dir));
    assert_eq!(node.status()["ready"], false);
    node.agent().signal(Signal::SIGTERM);
    // A live agent writes to a new connection at once, and one that exits resets it.
    until("a connection is kept waiting until the end", || {
        let mut successor = UnixStream::connect(node.socket()).unwrap();
        successor.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
    });
    assert!(node.agent().wait().success());
}
