//! The mount table follows the kernel, and the reconciler follows the table.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    process::{self, Command},
};

use mountwarden_test_node::{Method::*, Node, Value, is_mounted, mount, until};
use mountwarden_test_rig::Process;
use nix::mount::MsFlags;

/// A mount's id, parent, root, target, options, type and source.
type Row = [Vec<u8>; 7];

fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(str::from_utf8(&part[..3]).unwrap(), 8).unwrap());
        bytes.extend(&part[3..]);
    }
    bytes
}

fn kernel_table() -> BTreeSet<Row> {
    let row = |line: &[u8]| {
        let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
        let dash = fields.iter().position(|field| *field == b"-")?;
        Some([0, 1, 3, 4, 5, dash + 1, dash + 2].map(|index| unescape(fields[index])))
    };
    let table = fs::read("/proc/thread-self/mountinfo").unwrap();
    table.split(|&byte| byte == b'\n').filter_map(row).collect()
}

fn agent_table(node: &Node) -> BTreeSet<Row> {
    let field = |mount: &Value, key: &str| match (&mount[format!("{key}Hex")], &mount[key]) {
        (Value::String(hex), _) => hex::decode(hex).unwrap(),
        (_, Value::String(text)) => text.clone().into_bytes(),
        (_, number) => number.as_u64().unwrap().to_string().into_bytes(),
    };
    let keys = ["id", "parentId", "root", "target", "options", "fstype", "source"];
    let mounts = node.cli(&["mounts", "-o", "json"]).json();
    mounts.as_array().unwrap().iter().map(|mount| keys.map(|key| field(mount, key))).collect()
}

#[test]
fn a_mount_removed_behind_the_agents_back_is_mounted_again() {
    for events in ["ebpf", "mountinfo"] {
        let Some(mut node) = Node::with_manifests() else { return };
        node.start(&["--mount-events", events]);
        let data = node.claim("data");
        let db = node.run_pod("db", &[&data]);
        node.wait_ready(&db);
        let (target, stage) = (node.target(&db, &data), node.stage(&data));
        fs::write(target.join("table"), "rows").unwrap();

        // Nothing asks the agent anything meanwhile, so only the event can have woken it.
        for path in [&target, &stage] {
            mount::umount(path);
            until("the mount is back", || is_mounted(path));
            node.wait_ready(&db);
        }
        assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");
        assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Publish, Stage]);

        let status = node.status();
        assert_eq!(status["mountEvents"], events);
        assert_eq!(status["counters"]["mountinfoReadsSinceBoot"] == 0, events == "ebpf");
        let culprit = format!("(pid {})", process::id());
        let named = |line: &str| line.contains("unmounted by") && line.contains(&culprit);
        assert_eq!(node.log().lines().any(named), events == "ebpf", "{events}");
    }
}

#[test]
fn mountinfo_is_never_read_after_boot_idle_or_under_traffic() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let at_boot = node.status()["counters"].take();
    assert_eq!(at_boot["mountinfoReadsSinceBoot"], 0);

    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    for round in 0..100 {
        let (disk, copy) = (node.path(format!("disk-{round}")), node.path("copy"));
        mount::tmpfs(&disk);
        mount::bind(&disk, &copy);
        mount::change(&copy, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY);
        mount::umount(&copy);
    }
    // The half second for which a deleted pod lingers is idle time.
    node.delete_pod(&db);
    node.wait_clean();

    assert_eq!(agent_table(&node), kernel_table());
    let counters = node.status()["counters"].take();
    assert_eq!(counters["mountinfoReads"], at_boot["mountinfoReads"], "{counters}");
    assert_eq!(counters["mountinfoReadsSinceBoot"], 0);
    assert!(counters["events"].as_u64().unwrap() >= 400, "{counters}");
}

#[test]
fn the_mounts_command_equals_mountinfo_to_the_byte() {
    let names: [&[u8]; 5] =
        [b"a space", b"tab\tnew\nline", b"back\\040slash", b"latin\xe9\xff", b"\x1b[31mred"];
    for events in ["ebpf", "mountinfo"] {
        let Some(mut node) = Node::with_manifests() else { return };
        let mount_all = |node: &Node, when: &str| {
            for name in names.map(OsStr::from_bytes) {
                let (from, at) = (node.path("from").join(name), node.path(when).join(name));
                mount::bind(&from, &at);
                let flags = MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME;
                nix::mount::mount(Some(name), &at, Some("tmpfs"), flags, None::<&str>).unwrap();
                mount::change(&at, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY);
            }
        };
        mount_all(&node, "before");
        node.start(&["--mount-events", events]);
        mount_all(&node, "after");
        assert_eq!(agent_table(&node), kernel_table(), "{events}");

        let text = node.cli(&["mounts"]).stdout;
        assert_eq!(text.lines().count(), kernel_table().len() + 1, "a header, and a line each");
        assert!(!text.contains('\x1b'), "{text}");
    }
}

#[test]
fn teardown_finishes_while_the_table_never_holds_still() {
    for events in ["ebpf", "mountinfo"] {
        let Some(mut node) = Node::with_manifests() else { return };
        // A table of several reads' length, so that reads tear.
        (0..200).for_each(|number| mount::tmpfs(&node.path(format!("filler/{number}"))));
        node.start(&["--mount-events", events]);
        let (data, logs) = (node.claim("data"), node.claim("logs"));
        let (db, web) = (node.run_pod("db", &[&data]), node.run_pod("web", &[&logs]));
        [&db, &web].into_iter().for_each(|pod| node.wait_ready(pod));
        let kept = mount::ids(&node.target(&web, &logs));

        let mut churn = Command::new("sh");
        let script = r#"while busybox mount -t tmpfs none "$0" && busybox umount "$0"; do :; done"#;
        churn.args(["-c", script]).arg(node.path("filler/0"));
        let mut churn = Process::spawn(&mut churn, &node.path("churn.log"));
        node.delete_pod(&db);
        node.wait_released(&db);
        until("the stage has gone", || !node.stage(&data).exists());
        assert!(churn.exited().is_none(), "{}", churn.log());
        assert_eq!(mount::ids(&node.target(&web, &logs)), kept);
        assert!(node.trace(&["--kind", "finding"]).is_empty());
    }
}
