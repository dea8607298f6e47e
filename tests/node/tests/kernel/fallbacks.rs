//! Each way of following mounts manages a volume, and sees it lost.

use std::{fs, process::Command};

use mountwarden_test_node::{
    Node, Outcome, Signal, Value, environment, is_mounted, json, mount, mounts, until, write_file,
};
use mountwarden_test_rig::{seccomp, tools};
use nix::{errno::Errno, libc, sys::signal::kill, unistd::Pid};

const AUTO: [&str; 2] = ["--mount-events", "auto"];
/// The commands of `bpf` that attach fentry programs. The second also attaches kprobes.
const RAW_TRACEPOINT_OPEN: u64 = 17;
const LINK_CREATE: u64 = 28;

/// Has a running manager set a volume up, mend it and release it. Returns why it lacks a better way
/// of following mounts, and the process that the trace blames for the loss.
fn manages(node: &Node, events: &str) -> (String, Value) {
    let status = node.wait_status("the agent is ready", |status| status["ready"] == true);
    assert_eq!(status["mountEvents"], events, "{status}");
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let target = node.target(&db, &data);
    fs::write(target.join("table"), "rows").unwrap();

    mount::umount(&target);
    until("the volume is back", || is_mounted(&target));
    assert_eq!(fs::read(target.join("table")).unwrap(), b"rows");
    let mut lost = node.wait_event_of(&["--kind", "umount", "--path", target.to_str().unwrap()]);

    node.delete_pod(&db);
    node.wait_clean();
    (status["mountEventsReason"].as_str().unwrap_or_default().into(), lost["process"].take())
}

fn manages_by_ebpf(node: &mut Node, flags: &[&str]) -> String {
    node.start(flags);
    let (reason, process) = manages(node, "ebpf");
    assert_eq!(process["pid"], std::process::id(), "{process}");
    reason
}

fn manages_by_mountinfo(node: &mut Node, cause: &str) {
    let refused = Outcome::of(&mut node.run_command(&[]));
    assert!(refused.code == 2 && refused.stderr.contains(cause), "{refused:?}");
    node.start(&AUTO);
    let (reason, process) = manages(node, "mountinfo");
    assert!(reason.contains(cause) && process.is_null(), "{reason} {process}");
}

/// Manages a volume with these probes on the calls, and returns those that the log says it got.
fn manages_with_probes(node: &mut Node, asked: &str) -> String {
    manages_by_ebpf(node, &["--call-probes", asked]);
    let log = node.log();
    let (_, got) = log.split_once("tracing the mount calls with ").unwrap();
    got.split_whitespace().next().unwrap().into()
}

#[test]
fn as_the_kernel_is() {
    let Some(mut node) = Node::with_manifests() else { return };
    manages_by_ebpf(&mut node, &AUTO);
    println!(
        "the path: {}",
        node.log().lines().find_map(|line| line.split_once(" through ")).unwrap().1
    );
}

#[test]
fn without_statmount() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::remove(&[seccomp::STATMOUNT, seccomp::LISTMOUNT]);
    let reason = manages_by_ebpf(&mut node, &[]);
    assert!(reason.contains("no statmount") || node.log().contains("hooks alone"), "{reason}");
}

#[test]
fn with_hooks_that_will_not_attach() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::refuse_commands(libc::SYS_bpf, &[RAW_TRACEPOINT_OPEN, LINK_CREATE], Errno::EBUSY);
    let reason = manages_by_ebpf(&mut node, &[]);
    assert!(reason.contains("cannot hook") || reason.contains("no statmount"), "{reason}");
}

#[test]
fn without_tracefs_and_with_none_left_mounted() {
    let Some(mut node) = Node::with_manifests() else { return };
    mount::tmpfs("/sys/kernel/tracing".as_ref());
    let before = mounts();
    manages_by_ebpf(&mut node, &[]);
    assert_eq!(mounts(), before);
}

#[test]
#[ignore = "it attaches to kernel functions that no default does, so `cargo xtask vm` runs it in guests"]
fn with_fentry_on_the_calls_or_its_refusal() {
    let Some(mut node) = Node::with_manifests() else { return };
    let works = manages_with_probes(&mut node, "fentry") == "fentry";
    println!("fentry on the calls: {}", if works { "works" } else { "refused" });
}

#[test]
#[ignore = "it attaches to kernel functions that no default does, so `cargo xtask vm` runs it in guests"]
fn with_fentry_refused_auto_takes_kprobes() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::refuse_commands(libc::SYS_bpf, &[RAW_TRACEPOINT_OPEN], Errno::EBUSY);
    assert_eq!(manages_with_probes(&mut node, "auto"), "kprobes");
}

#[test]
fn without_btf() {
    let Some(mut node) = Node::with_manifests() else { return };
    mount::tmpfs("/sys/kernel/btf".as_ref());
    manages_by_mountinfo(&mut node, "BTF");
}

#[test]
fn with_bpf_refused() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::refuse(&[libc::SYS_bpf], Errno::EPERM);
    manages_by_mountinfo(&mut node, "not permitted");
}

#[test]
fn in_a_nested_pid_namespace_as_on_kind() {
    let (Some(mut node), Some(unshare)) = (Node::with_manifests(), tools::find("unshare")) else {
        return;
    };
    let (agent, mut nested) = (node.run_command(&[]), Command::new(unshare));
    nested.args(["--pid", "--kill-child", "--mount-proc", "--propagation", "unchanged"]);
    nested.arg(agent.get_program()).args(agent.get_args());
    node.launch(nested.env_clear().envs(environment(&agent)));
    node.wait_serving();

    // This process is outside, so it has a name there and no number.
    let (_, process) = manages(&node, "ebpf");
    let name = fs::read_to_string("/proc/self/comm").unwrap();
    assert_eq!((&process["pid"], &process["comm"]), (&Value::Null, &json!(name.trim_end())));
    let outer = node.agent().pid();
    let inner = fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).unwrap();
    kill(Pid::from_raw(inner.trim().parse().unwrap()), Signal::SIGTERM).unwrap();
    assert!(node.agent().wait().success());
}

/// The dev driver's volumes are binds from the root's own filesystem, which no device number gives
/// away.
#[test]
fn without_openat2_or_statx_a_bind_is_still_a_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::remove(&[libc::SYS_openat2, libc::SYS_statx]);
    let data = node.claim("kept");
    let mut pod = node.pod("kept", &[&data]);
    pod["spec"]["securityContext"] = json!({"fsGroup": 2000});
    let [pod] = node.lay_out([pod]);
    let target = node.target(&pod, &data);
    fs::write(target.join("table"), "rows").unwrap();

    // Taken for a bare directory, it would hold stray data.
    let flags = ["--manifests", node.manifests().to_str().unwrap()].map(str::to_owned);
    let check = |node: &Node| node.check(&[&flags[0], &flags[1]]).stdout;
    assert!(check(&node).contains("No findings"), "{}", check(&node));
    mount::umount(&target);
    write_file(target.join("stray"), "mine");
    assert!(check(&node).contains("stray-data"), "{}", check(&node));

    node.start(&[]);
    node.wait_ready(&pod);
    assert_eq!(fs::read(target.join("table")).unwrap(), b"rows");
    node.delete_pod(&pod);
    node.wait_clean();
    assert_eq!(node.rescued(), ["mine"]);
    manages(&node, "ebpf");
}
