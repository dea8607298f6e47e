//! The trace beside bcc's mountsnoop, on the same calls. Each fact that mountsnoop prints of a call
//! must be in the trace's event for it.

use std::{collections::BTreeMap, fs, path::Path, process::Command, thread::sleep, time::Duration};

use mountwarden_test_node::mountwarden;
use mountwarden_test_rig::{
    Process, Signal,
    guest::{self, Kernel},
    tools, until,
};
use rustix::{fs::CWD, mount::*};
use serde_json::Value;

use super::guest::{run_part, with_kernel};
use crate::{Options, report::at_most};

/// This suite's mountsnoop knows the new mount API. It needs that suite's libc too.
const SUITE: &str = "forky";
const PACKAGES: [&str; 6] =
    ["libbpf-tools", "libbpf1", "libc6", "libelf1t64", "libzstd1", "zlib1g"];
const LIBRARIES: [&str; 6] = [
    "ld-linux-x86-64.so.2",
    "libbpf.so.1",
    "libc.so.6",
    "libelf.so.1",
    "libz.so.1",
    "libzstd.so.1",
];

const PASSWORD: &str = "hunter2";

pub(crate) fn run(options: &Options) {
    let dir = tools::dir().join("mountsnoop");
    guest::unpack(&dir, SUITE, &PACKAGES).unwrap();
    let libraries = LIBRARIES.map(|name| dir.join("usr/lib/x86_64-linux-gnu").join(name));
    let files = libraries.into_iter().chain([dir.join("usr/sbin/mountsnoop-libbpf")]);
    let guest = files.fold(with_kernel(Kernel::V6_12), |guest, file| {
        guest.file(Path::new("/bcc").join(file.file_name().unwrap()), fs::read(file).unwrap())
    });
    run_part(&guest, options, "in-mountsnoop");
}

pub(crate) fn run_inside() {
    let none = MountFlags::empty();
    mount("tracefs", "/sys/kernel/tracing", "tracefs", none, None).unwrap();
    let mut theirs = Command::new("/bcc/ld-linux-x86-64.so.2");
    theirs.args(["--library-path", "/bcc", "/bcc/mountsnoop-libbpf", "--detailed"]);
    let mut ours = mountwarden();
    ours.args(["trace", "--standalone", "--all-namespaces", "-o", "json"]);
    let mut ours = Process::spawn(&mut ours, "/tmp/ours".as_ref());
    until("the trace has started", || {
        _ = unmount("/tmp/started", UnmountFlags::empty());
        ours.log().contains("/tmp/started")
    });
    let mut theirs = Process::spawn(&mut theirs, "/tmp/theirs".as_ref());
    // Its output is buffered, so nothing tells when it has attached.
    sleep(Duration::from_secs(20));
    let began = ours.log().len();
    make_calls();
    sleep(Duration::from_secs(3));
    for process in [&mut theirs, &mut ours] {
        process.signal(Signal::SIGINT);
        process.wait();
    }
    let (theirs, ours) = (theirs.log(), ours.log().split_off(began));
    let events =
        Vec::from_iter(ours.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok()));
    let calls = Vec::from_iter(theirs.split("\n\n").map(fields).filter(|it| it.contains_key("OP")));
    println!("mountsnoop shows {} calls, and the trace {} events", calls.len(), events.len());
    // mountsnoop does not trace open_tree.
    let mut events = events.iter().filter(|it| it["call"] != "open_tree");
    let mut lacking = 0;
    for call in &calls {
        let event = events.next().unwrap_or(&Value::Null);
        for (name, fact) in call.iter().filter(|(name, fact)| !has(event, name, fact)) {
            println!("mountsnoop has {name}: {fact}, and the trace {event}");
            lacking += 1;
        }
    }
    assert!(!calls.is_empty(), "{theirs}");
    println!("it prints {} facts of them", calls.iter().map(BTreeMap::len).sum::<usize>());
    at_most("facts that the trace lacks", lacking.into(), 0.0);
    at_most("passwords in the trace", ours.matches(PASSWORD).count() as f64, 0.0);
}

/// Whether an event has one of the facts that mountsnoop prints.
fn has(event: &Value, name: &str, fact: &str) -> bool {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let is = |pointer: &str| event.pointer(pointer).is_some_and(|it| text(it) == fact);
    let mentions = |key: &str| text(&event[key]).contains(&fact.replace(PASSWORD, "***"));
    match name {
        _ if ["", "0x0"].contains(&fact) => true,
        "PID" => is("/process/pid"),
        "TID" => is("/process/tid"),
        "COMM" => is("/process/comm"),
        "MNT_NS" => is("/process/mountNamespace"),
        "OP" => event["call"] == fact.to_lowercase(),
        "RET" => is("/errno") || is("/opened") || fact.strip_prefix('-') == event["error"].as_str(),
        "LAT" => event["durationMicros"].is_u64(),
        "FS" => is("/fstype"),
        "SOURCE" | "FROM_PATHNAME" => is("/source"),
        "TARGET" | "TO_PATHNAME" => is("/target"),
        "FD" | "FS_FD" | "FROM_DFD" => is("/descriptor"),
        // The trace has the path that the descriptor leads to.
        "TO_DFD" => text(&event["target"]).starts_with('/'),
        "DATA" | "KEY" | "VALUE" => mentions("options"),
        "CMD" | "ATTR_FLAGS" => mentions("flags"),
        // mountsnoop gives several bits a wrong name, so only their number can be compared.
        "FLAGS" => event["flags"].as_array().is_some_and(|it| it.len() >= fact.split('|').count()),
        _ => false,
    }
}

/// One call of mountsnoop's, which has a `NAME: value` on each line.
fn fields(block: &str) -> BTreeMap<&str, &str> {
    block
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(key, it)| (key, it.trim()))
        .collect()
}

fn make_calls() {
    ["/tmp/a", "/tmp/b", "/tmp/c", "/tmp/new"].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    mount("scratch", "/tmp/a", "tmpfs", MountFlags::NOSUID, c"size=1m,mode=700").unwrap();
    mount_bind("/tmp/a", "/tmp/b").unwrap();
    mount_remount("/tmp/b", MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    mount_change("/tmp/b", MountPropagationFlags::PRIVATE).unwrap();
    mount("//server/share", "/tmp/c", "cifs", MountFlags::empty(), c"user=me,password=hunter2")
        .unwrap_err();
    unmount("/tmp/c", UnmountFlags::empty()).unwrap_err();
    unmount("/tmp/b", UnmountFlags::DETACH).unwrap();

    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    fsconfig_set_string(&context, "size", "2m").unwrap();
    fsconfig_set_string(&context, "colour", "red").unwrap_err();
    fsconfig_create(&context).unwrap();
    let new =
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV).unwrap();
    move_mount(&new, "", CWD, "/tmp/new", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();
    let copy = open_tree(CWD, "/tmp/new", OpenTreeFlags::OPEN_TREE_CLONE).unwrap();
    move_mount(&copy, "", CWD, "/tmp/c", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();

    let container = "unshare -m sh -c 'mount -t tmpfs own /tmp/b; umount /tmp/b'";
    assert!(Command::new("sh").args(["-c", container]).status().unwrap().success());
}
