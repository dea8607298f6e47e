//! What the trace tells of each mount call's arguments.

use std::{fs, os::fd::OwnedFd, path::Path, process::Command};

use mountwarden_test_node::{
    Node, Process, Signal, Value, eventually, json, mount, mountwarden, until,
};
use nix::mount::MsFlags;
use rustix::{
    fs::CWD,
    mount::{
        self as new_api, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags,
        OpenTreeFlags,
    },
};

use crate::support::{assert_valid, text};

fn observer() -> Option<Node> {
    let mut node = Node::with_manifests()?;
    node.start(&["--mode", "observe"]);
    Some(node)
}

/// The event of this process that has this value under this key.
#[track_caller]
fn own_event(node: &Node, key: &str, value: &str) -> Value {
    let own = || node.trace(&["--process", &std::process::id().to_string()]);
    eventually(value, || own().into_iter().rfind(|event| event[key] == value))
}

fn asked(event: &Value) -> [&str; 3] {
    ["source", "fstype", "options"].map(|key| event[key].as_str().unwrap_or("-"))
}

fn attach(tree: OwnedFd, at: &Path) {
    fs::create_dir_all(at).unwrap();
    new_api::move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();
}

#[test]
fn a_failed_call_has_its_source_type_and_options_without_their_passwords() {
    let Some(node) = observer() else { return };
    let (source, options) = ("//bob:hunter2@server/share", "vers=3,password=hunter3");
    let flags = MsFlags::MS_RDONLY;
    nix::mount::mount(Some(source), &node.root, Some("nofs"), flags, Some(options)).unwrap_err();
    let failed = own_event(&node, "fstype", "nofs");
    assert_eq!(asked(&failed), ["//bob:***@server/share", "nofs", "vers=3,password=***"]);
    assert_eq!((&failed["error"], &failed["flags"]), (&json!("ENODEV"), &json!(["MS_RDONLY"])));

    // The programs read no further than this, and so would not see the `@`.
    let long = format!("//bob:{}@server", "hunter".repeat(700));
    nix::mount::mount(Some(&*long), &node.root, Some("long"), flags, None::<&str>).unwrap_err();

    nix::mount::mount(Some(source), &node.root, Some("bound"), MsFlags::MS_BIND, None::<&str>)
        .unwrap_err();

    new_api::fsopen("absent", FsOpenFlags::FSOPEN_CLOEXEC).unwrap_err();
    assert_eq!(own_event(&node, "fstype", "absent")["call"], "fsopen");
    let context = new_api::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    new_api::fsconfig_set_string(&context, "source", "scratch").unwrap();
    new_api::fsconfig_set_string(&context, "password", "hunter4,hunter5").unwrap_err();
    assert_eq!(asked(&own_event(&node, "call", "fsconfig")), ["scratch", "tmpfs", "password=***"]);
    new_api::fsmount(&context, FsMountFlags::empty(), MountAttrFlags::empty()).unwrap_err();
    assert_eq!(asked(&own_event(&node, "call", "fsmount")), ["scratch", "tmpfs", "-"]);
    new_api::open_tree(CWD, node.path("absent"), OpenTreeFlags::OPEN_TREE_CLONE).unwrap_err();
    assert_eq!(own_event(&node, "call", "open_tree")["source"], text(&node.path("absent")));

    let shown = node.cli(&["trace"]).stdout;
    assert!(shown.contains("type nofs with vers=3,password=*** MS_RDONLY"), "{shown}");
    assert!(!(shown + &node.cli(&["trace", "-o", "json"]).stdout + &node.log()).contains("hunter"));
    assert_valid(&node);
}

#[test]
fn a_mount_through_the_new_api_is_one_event_with_all_that_its_calls_asked() {
    let Some(node) = observer() else { return };
    let (made, copy) = (node.path("made"), node.path("copy"));
    let context = new_api::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    new_api::fsconfig_set_string(&context, "source", "scratch").unwrap();
    new_api::fsconfig_set_string(&context, "size", "1m").unwrap();
    new_api::fsconfig_set_flag(&context, "sync").unwrap();
    new_api::fsconfig_create(&context).unwrap();
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV;
    attach(new_api::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes).unwrap(), &made);
    let event = own_event(&node, "target", text(&made));
    assert_eq!(asked(&event), ["scratch", "tmpfs", "size=1m,sync"]);
    assert_eq!(event["preparedBy"], json!(["fsopen", "fsconfig", "fsmount"]));
    assert_eq!(event["flags"], json!(["MOUNT_ATTR_NODEV", "MOVE_MOUNT_F_EMPTY_PATH"]));

    fs::create_dir(made.join("part")).unwrap();
    attach(
        new_api::open_tree(CWD, made.join("part"), OpenTreeFlags::OPEN_TREE_CLONE).unwrap(),
        &copy,
    );
    let event = own_event(&node, "target", text(&copy));
    assert_eq!(asked(&event), [text(&made.join("part")), "tmpfs", "-"]);
    assert_eq!(event["changes"][0]["root"], "/part");

    let picked = new_api::fspick(CWD, &copy, FsPickFlags::empty()).unwrap();
    new_api::fsconfig_set_string(&picked, "size", "2m").unwrap();
    new_api::fsconfig_reconfigure(&picked).unwrap();
    let event = own_event(&node, "kind", "remount");
    assert_eq!((&event["target"], &event["options"]), (&json!(copy), &json!("size=2m")));
    assert_eq!(node.trace(&["--process", &std::process::id().to_string()]).len(), 3);
    assert_valid(&node);
}

#[test]
fn a_descriptor_that_was_reused_or_that_a_path_starts_from_lends_a_call_nothing() {
    let Some(node) = observer() else { return };
    let (made, whole, part) = (node.path("made"), node.path("whole"), node.path("part"));
    let mut reused = new_api::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    new_api::fsconfig_set_string(&reused, "source", "scratch").unwrap();
    new_api::fsconfig_set_string(&reused, "size", "1m").unwrap();
    new_api::fsconfig_create(&reused).unwrap();
    attach(
        new_api::fsmount(&reused, FsMountFlags::empty(), MountAttrFlags::empty()).unwrap(),
        &made,
    );
    fs::create_dir(made.join("inner")).unwrap();
    rustix::io::dup2(fs::File::open(&made).unwrap(), &mut reused).unwrap();

    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH;
    attach(new_api::open_tree(&reused, "inner", flags).unwrap(), &part);
    attach(new_api::open_tree(&reused, "", flags).unwrap(), &whole);
    for target in [part, whole] {
        let event = own_event(&node, "target", text(&target));
        assert_eq!(asked(&event), ["scratch", "tmpfs", "-"]);
        assert_eq!(event["preparedBy"], json!(["open_tree"]));
    }
}

#[test]
fn a_bind_shows_its_directory_and_a_mount_that_is_gone_at_once_its_details() {
    let Some(mut node) = observer() else { return };
    let (from, at, brief) = (node.path("from"), node.path("at"), node.path("brief"));
    [&from, &brief].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    mount::bind(&from, &at);
    assert_eq!(own_event(&node, "target", text(&at))["source"], text(&from));

    node.agent().signal(Signal::SIGSTOP);
    nix::mount::mount(Some("scratch"), &brief, Some("tmpfs"), MsFlags::empty(), Some("size=4k"))
        .unwrap();
    mount::umount(&brief);
    node.agent().signal(Signal::SIGCONT);
    own_event(&node, "kind", "umount");
    let events = node.trace(&["--path", text(&brief)]);
    let expected = [["scratch", "tmpfs", "size=4k"], ["scratch", "tmpfs", "-"]];
    assert_eq!(Vec::from_iter(events.iter().map(asked)), expected);
}

#[test]
fn a_remount_is_shown_once_and_under_the_name_that_it_was_given() {
    let Some(node) = observer() else { return };
    let (whole, bind, link) = (node.path("a"), node.path("a bind"), node.path("link"));
    let deleted = node.path("deleted");
    mount::tmpfs(&whole);
    ["part", "brief"].into_iter().for_each(|dir| fs::create_dir(whole.join(dir)).unwrap());
    mount::bind(&whole.join("part"), &bind);
    mount::bind(&whole.join("brief"), &deleted);
    own_event(&node, "target", text(&deleted));
    // The kernel announces nothing, and the next look at this mount finds `//deleted`.
    fs::remove_dir(whole.join("brief")).unwrap();
    mount::change(&bind, MsFlags::MS_PRIVATE);
    own_event(&node, "kind", "remount");

    fs::create_dir(whole.join("later")).unwrap();
    mount::bind(&whole.join("later"), &node.path("b"));
    own_event(&node, "target", text(&node.path("b")));
    fs::remove_dir(whole.join("later")).unwrap();
    std::os::unix::fs::symlink(&bind, &link).unwrap();
    let none = None::<&str>;
    nix::mount::mount(none, &link, none, MsFlags::MS_REMOUNT, Some("size=2m")).unwrap();
    until("both are shown", || {
        node.trace(&["--kind", "remount", "--path", text(&link)]).len() == 1
    });
    mount::umount(&bind);
    own_event(&node, "kind", "umount");
    let remounts = node.trace(&["--kind", "remount", "--path", text(whole.parent().unwrap())]);
    let targets = Vec::from_iter(remounts.iter().map(|event| event["target"].as_str().unwrap()));
    assert_eq!(targets, [text(&bind), text(&link)], "{remounts:#?}");
}

#[test]
fn with_all_namespaces_a_container_s_own_calls_are_shown_and_found_by_their_parent() {
    let Some(node) = Node::with_manifests() else { return };
    let (at, last, script) = (node.path("inside"), node.path("last"), node.path("starter"));
    fs::create_dir(&at).unwrap();
    fs::write(&script, "unshare -m busybox mount -t tmpfs -o size=8k own \"$1\"; exit $?").unwrap();
    std::os::unix::fs::symlink("/bin/sh", node.path("the-parent")).unwrap();
    let own = std::process::id().to_string();
    let tracers = [&[][..], &["--all-namespaces"]].map(|flags| {
        let mut command = mountwarden();
        command.args(["trace", "--standalone", "-o", "json"]).args(flags);
        command.args(["--process", "the-parent", "--process", &own]);
        let tracer = Process::spawn(&mut command, &node.path(format!("log{}", flags.len())));
        until("it follows", || tracer.log().contains("following"));
        tracer
    });
    assert!(
        Command::new(node.path("the-parent")).arg(&script).arg(&at).status().unwrap().success()
    );
    new_api::fsopen("ramfs", FsOpenFlags::empty()).unwrap();
    mount::tmpfs(&last);
    let [usual, all] = tracers.map(|tracer| {
        until("it has caught up", || tracer.log().contains(text(&last)));
        Vec::from_iter(tracer.log().lines().filter_map(|it| serde_json::from_str::<Value>(it).ok()))
    });
    let is_inside = |event: &&Value| event["target"] == text(&at);
    assert!(!usual.iter().any(|it| is_inside(&it) || it["call"] == "fsopen"), "{usual:#?}");
    let event = all.iter().find(is_inside).unwrap();
    assert_eq!(asked(event), ["own", "tmpfs", "size=8k"]);
    assert_eq!(event["process"]["otherNamespace"], true);
    assert!(all.iter().any(|it| it["fstype"] == "ramfs" && it["opened"].is_u64()), "{all:#?}");
}

#[test]
fn the_host_s_processes_are_not_said_to_have_a_namespace_of_their_own() {
    let Some(node) = Node::with_manifests() else { return };
    // The shell is the first process, as init is, and the tracer has a namespace as a pod does.
    let script = r#"unshare -m "$1" trace --standalone -o json --root-dir "$2" >"$3" 2>&1 &
        until grep -q following "$3"; do sleep 0.1; done
        busybox umount "$2/host"; unshare -m busybox umount "$2/container"
        until grep -q /container "$3"; do sleep 0.1; done"#;
    let mut host = Command::new("unshare");
    host.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script, "sh"]);
    host.arg(mountwarden().get_program()).arg(&node.root).arg(node.path("trace"));
    assert!(Process::spawn(&mut host, &node.path("log")).wait().success());
    let trace = fs::read_to_string(node.path("trace")).unwrap();
    let is_in_another = |name: &str| {
        let line = trace.lines().find(|line| line.contains(text(&node.root.join(name)))).unwrap();
        serde_json::from_str::<Value>(line).unwrap()["process"]["otherNamespace"] == true
    };
    assert_eq!((is_in_another("host"), is_in_another("container")), (false, true));
}
