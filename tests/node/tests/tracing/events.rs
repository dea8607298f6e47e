//! What the trace records.

use std::{
    ffi::OsStr, fs, os::unix::ffi::OsStrExt, os::unix::process::CommandExt, process::Command,
};

use mountwarden_test_node::{
    Code, Fault, Method, Node, Process, Signal, Value, eventually, json, mount, mountwarden, until,
};
use nix::mount::MsFlags;
use rustix::{fs::CWD, mount as new_api};

use crate::support::{assert_valid, read_file, running, text};

fn column(events: &[Value], key: &str) -> Vec<Value> {
    events.iter().map(|event| event[key].clone()).collect()
}

/// Makes so many events of 3 kB each. They are successes, which other tests' agents never hear of.
fn flood(node: &Node, count: usize) {
    let path = node.path(format!("{}/", "x".repeat(199)).repeat(15));
    mount::tmpfs(&path);
    (0..count).for_each(|_| mount::change(&path, MsFlags::MS_PRIVATE));
    mount::umount(&path);
}

#[test]
fn a_pods_life_is_one_timeline_of_wishes_decisions_calls_and_mounts() {
    let Some((node, db, data)) = running() else { return };
    node.driver.inject(Fault::error(Method::Unpublish, Code::Internal).once());
    node.delete_pod(&db);
    node.wait_clean();
    let calls = node.trace(&["--kind", "csi", "--volume", &data.handle]);
    let names = ["Stage", "Publish", "Unpublish", "Unpublish", "Unstage"]
        .map(|it| format!("Node{it}Volume"));
    assert_eq!(column(&calls, "call"), names);
    assert_eq!(column(&calls, "code"), [0, 0, 13, 0, 0]);
    assert!(calls.iter().all(|call| call["durationMicros"].as_u64() > Some(0)));
    assert_eq!(node.trace(&["--failed", "--kind", "csi"]), [calls[2].clone()]);

    let own = node.trace(&["--pod", "default/db", "--kind", "mount,umount"]);
    let own = Vec::from_iter(own.into_iter().filter(|event| event["errno"] == 0));
    assert_eq!(column(&own, "kind"), ["mount", "umount"]);
    for event in &own {
        assert_eq!(event["target"], text(&node.target(&db, &data)));
        assert_eq!(event["pod"], json!({"uid": db.uid, "namespace": "default", "name": "db"}));
        assert_eq!(
            (&event["claim"], &event["volume"]["specName"]),
            (&json!("default/data"), &json!("data"))
        );
        assert_eq!(event["process"]["pid"], node.driver.pid().unwrap());
    }
    let wishes = node.trace(&["--pod", &db.uid, "--kind", "desired"]);
    assert_eq!(column(&wishes, "state").last().unwrap(), "removed");
    let decisions = json!(node.trace(&["--pod", "db", "--kind", "decision"])).to_string();
    assert!(decisions.contains("pod default/db needs it") && decisions.contains("its pod is gone"));
    assert_valid(&node);

    let perfetto = node.cli(&["trace", "-o", "perfetto", "--volume", "data"]).json();
    let of = |phase: &str| {
        Vec::from_iter(
            perfetto["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == phase),
        )
    };
    assert_eq!(of("X").len(), calls.len());
    let track = of("M").into_iter().find(|it| it["args"]["name"] == "claim default/data").unwrap();
    assert!(of("X").iter().all(|slice| slice["tid"] == track["tid"]));
}

#[test]
fn each_call_has_its_kind_flags_errno_and_the_mounts_that_it_changed() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&["--mode", "observe"]);
    let dir = node.path("here");
    let (tree, copy, moved) = (dir.join("tree"), dir.join("copy"), dir.join("moved"));
    let last =
        |kind, path: &std::path::Path| node.wait_event_of(&["--kind", kind, "--path", text(path)]);
    mount::tmpfs(&dir);
    mount::change(&dir, MsFlags::MS_PRIVATE);
    assert_eq!(last("remount", &dir)["flags"], json!(["MS_PRIVATE"]));
    [&tree, &tree.join("inner")].into_iter().for_each(|path| mount::tmpfs(path));
    [&copy, &moved].into_iter().for_each(|path| fs::create_dir(path).unwrap());
    assert_eq!(last("mount", &tree)["process"]["user"], "root");

    let run = |args: &str| {
        assert!(
            Command::new("busybox")
                .args(args.split(' '))
                .current_dir(&dir)
                .status()
                .unwrap()
                .success()
        )
    };
    run("mount -o rbind tree copy");
    let bound = last("mount", &copy);
    assert_eq!((&bound["target"], bound["changes"].as_array().unwrap().len()), (&json!(copy), 2));
    run("mount -o move copy moved");
    let shifted = last("move", &moved);
    assert_eq!(
        (&shifted["target"], shifted["changes"].as_array().unwrap().len()),
        (&json!(moved), 2)
    );
    assert_eq!(shifted["process"]["comm"], "busybox");
    assert!(nix::mount::umount(&moved).is_err());
    let busy = node.wait_event_of(&[
        "--failed",
        "--path",
        text(&moved),
        "--process",
        &std::process::id().to_string(),
    ]);
    assert_eq!((&busy["errno"], &busy["error"]), (&json!(16), &json!("EBUSY")));

    let context = new_api::fsopen("tmpfs", new_api::FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    new_api::fsconfig_set_string(&context, "size", "1m").unwrap();
    new_api::fsconfig_create(&context).unwrap();
    let made = new_api::fsmount(
        &context,
        new_api::FsMountFlags::FSMOUNT_CLOEXEC,
        new_api::MountAttrFlags::empty(),
    );
    let (before, at) = (node.trace(&["--path", text(&dir)]).len(), dir.join("new"));
    fs::create_dir(&at).unwrap();
    new_api::move_mount(
        made.unwrap(),
        "",
        CWD,
        &at,
        new_api::MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )
    .unwrap();
    assert_eq!(last("mount", &at)["fstype"], "tmpfs");
    assert_eq!(node.trace(&["--path", text(&dir)]).len(), before + 1);
    assert_valid(&node);
}

#[test]
fn passwords_are_masked_and_names_act_on_nothing_in_any_output() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let options = json!({"csi": {"volumeAttributes": {"backing": "dir", "key": "hunter3"}}, "mountOptions": ["password=hunter4"]});
    let db = node.run_pod("db", &[&node.claim_with("data", json!({}), options)]);
    until("the pod is seen", || !node.pod_status(&db).is_null());
    let at = node.path(OsStr::from_bytes(b"\x1b[2J\xc2\x9b<script>\xff"));
    fs::create_dir(&at).unwrap();
    let source = Some("//user:hunter2@server/share");
    nix::mount::mount(source, &at, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    let event = eventually("the mount", || {
        node.trace(&["--kind", "mount"]).into_iter().find(|it| it["targetHex"].is_string())
    });
    assert_eq!(event["targetHex"], hex::encode(at.as_os_str().as_bytes()));
    assert_eq!(event["source"], "//user:***@server/share");

    let (bundle, page) = (node.path("bundle"), node.path("page.html"));
    assert_eq!(node.cli(&["bundle", text(&bundle)]).code, 0);
    assert!(
        mountwarden()
            .arg("replay")
            .arg(&bundle)
            .arg("--html")
            .arg(&page)
            .output()
            .unwrap()
            .status
            .success()
    );
    let explained =
        mountwarden().arg("explain").arg(&at).arg("--socket").arg(node.socket()).output().unwrap();
    let commands = ["trace", "trace -o json", "trace -o perfetto", "mounts", "mounts -o json"];
    let printed = commands.map(|command| node.cli(&Vec::from_iter(command.split(' '))).stdout);
    let page = fs::read_to_string(page).unwrap();
    assert_eq!(page.matches("<script").count(), 1, "only the page's own");
    for output in printed.into_iter().chain([page, String::from_utf8(explained.stdout).unwrap()]) {
        assert!(output.contains("***@server") && !output.contains("hunter"), "{output}");
        assert!(!output.contains(['\u{1b}', '\u{9b}']), "{output:?}");
    }
    let unpacked = Command::new("gzip")
        .arg("-dc")
        .stdin(fs::File::open(bundle).unwrap())
        .output()
        .unwrap()
        .stdout;
    let stored =
        mountwarden_test_node::tree(&node.state_dir()).into_iter().flat_map(fs::read).flatten();
    assert!(!String::from_utf8_lossy(&Vec::from_iter(stored.chain(unpacked))).contains("hunter"));
}

#[test]
fn a_call_and_its_change_are_one_event_however_the_two_race() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&["--mode", "observe"]);
    let dir = node.path("many");
    (0..300).for_each(|number| mount::tmpfs(&dir.join(number.to_string())));
    node.wait_event_of(&["--path", text(&dir.join("299"))]);
    let events = node.trace(&["--kind", "mount", "--path", text(&dir)]);
    let whole = |event: &&Value| event["process"].is_object() && event["changes"].is_array();
    assert_eq!((events.len(), events.iter().filter(whole).count()), (300, 300));
}

#[test]
fn failures_of_a_runtime_or_another_namespace_are_left_out_unless_they_are_under_the_root() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&["--mode", "observe"]);
    let Some(busybox) = mountwarden_test_rig::tools::find("busybox") else { return };
    let (outside, inside) = (node.path("plain"), node.root.join("plain"));
    for (comm, path) in [("runc:[2:INIT]", &outside), ("script", &outside), ("runc", &inside)] {
        let _ = fs::create_dir(path);
        std::os::unix::fs::symlink(&busybox, node.path(comm)).unwrap();
        let tried = Command::new(node.path(comm)).arg0("umount").arg(path).output().unwrap();
        assert!(!tried.status.success());
    }
    for path in [&outside, &inside] {
        let mut elsewhere = Command::new("unshare");
        assert!(
            !elsewhere
                .args(["-m", "busybox", "umount"])
                .arg(path)
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    until("both are traced", || {
        node.trace(&["--kind", "umount", "--path", text(&inside)]).len() == 2
    });
    assert_eq!(node.trace(&["--path", text(&outside)]).len(), 1);
}

#[test]
fn calls_that_have_not_returned_are_in_flight() {
    let Some((node, ..)) = running() else { return };
    node.driver.inject(Fault::hang(Method::Stage));
    node.run_pod("slow", &[&node.claim("slow")]);
    assert_eq!(
        node.wait_event_of(&["--kind", "in-flight", "--volume", "slow"])["call"],
        "NodeStageVolume"
    );

    let mut daemon = node.fuse(&node.path("fuse"));
    daemon.signal(Signal::SIGSTOP);
    let inside = node.path("fuse/inner");
    let mut umount = Command::new("busybox");
    let stuck = Process::spawn(
        umount.args(["mount", "-t", "tmpfs", "none"]).arg(&inside),
        &node.path("log"),
    );
    let event = node.wait_event_of(&["--kind", "in-flight", "--process", &stuck.pid().to_string()]);
    assert_eq!((&event["call"], &event["target"]), (&json!("mount"), &json!(inside)));
    assert_valid(&node);
    daemon.kill();
}

#[test]
fn the_recorder_is_bounded_outlasts_a_kill_and_waits_for_no_reader() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&["--trace-mib", "1"]);
    let mut follow = mountwarden();
    follow
        .args(["trace", "--follow", "-o", "json", "--kind", "desired,gap", "--socket"])
        .arg(node.socket());
    let mut reader = Process::spawn(&mut follow, &node.path("followed"));
    until("it follows", || reader.log().contains("complete"));
    reader.signal(Signal::SIGSTOP);
    for _ in 0..20 {
        flood(&node, 100);
        node.status();
    }
    let db = node.run_pod("db", &[&node.claim("data")]);
    node.wait_ready(&db);
    reader.signal(Signal::SIGCONT);
    until("the reader catches up", || reader.log().contains(&db.uid));
    assert!(reader.log().contains(r#""kind":"gap""#));

    let last = node.trace(&[]).pop().unwrap()["seq"].as_u64().unwrap();
    node.kill();
    let folder = node.state_dir().join("trace");
    let size: u64 =
        fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((1 << 19..=1 << 20).contains(&size), "{size}");
    assert!(!read_file(&folder, &["-o", "json", "--pod", "db"]).json_lines().is_empty());
    assert!(!node.trace(&["--state-dir", text(&node.state_dir()), "--pod", "db"]).is_empty());
    node.start(&[]);
    assert!(node.wait_event_of(&["--kind", "agent"])["seq"].as_u64() > Some(last));
}

#[test]
fn events_that_the_kernel_could_not_deliver_are_a_gap() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    node.agent().signal(Signal::SIGSTOP);
    flood(&node, 1000);
    node.agent().signal(Signal::SIGCONT);
    assert!(node.wait_event_of(&["--kind", "gap"])["lost"].as_u64() > Some(0));
}

#[test]
fn standalone_follows_mounts_with_no_agent_and_ends_its_file_on_a_signal() {
    let Some(node) = Node::with_manifests() else { return };
    let mut command = mountwarden();
    command.args(["trace", "--standalone", "-o", "perfetto", "--root-dir"]).arg(&node.root);
    let mut tracer = Process::spawn(command.arg("--path").arg(&node.root), &node.path("log"));
    until("it follows", || tracer.log().contains("following"));
    mount::tmpfs(&node.root.join("pods/some-uid/volumes/kubernetes.io~nfs/share"));
    until("it prints the mount", || tracer.log().contains("volume share"));
    tracer.signal(Signal::SIGINT);
    assert!(tracer.wait().success());
    let file: Value = serde_json::from_str(tracer.log().split_once('\n').unwrap().1).unwrap();
    let event = &file["traceEvents"][1]["args"];
    assert_eq!(
        (&event["pod"]["uid"], &event["process"]["pid"]),
        (&json!("some-uid"), &json!(std::process::id()))
    );
}
