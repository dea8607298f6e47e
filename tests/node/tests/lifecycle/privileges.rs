//! Without root, BTF or tracefs, the user gets the fallback or one clear message.

use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use mountwarden_test_node::{Node, Outcome, environment, mount, mounts};
use nix::mount::{MntFlags, umount2};

const NOBODY: u32 = 65534;

/// The same command for an ordinary user, who may not be able to reach the build directory.
fn unprivileged(node: &Node, command: &Command) -> Command {
    let (program, bin) = (Path::new(command.get_program()), node.path("bin"));
    if !bin.exists() {
        mount::bind(program.parent().unwrap(), &bin);
        std::os::unix::fs::chown(node.path(""), Some(NOBODY), None).unwrap();
    }
    let mut copy = Command::new(bin.join("mountwarden"));
    copy.env_clear().envs(environment(command));
    copy.args(command.get_args()).uid(NOBODY).gid(NOBODY);
    copy
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let outcome = Outcome::of(command);
    assert!(outcome.code == 2 && outcome.stdout.is_empty(), "{outcome:?}");
    assert!(outcome.stderr.lines().count() == 1 && outcome.stderr.contains(cause), "{outcome:?}");
}

#[track_caller]
fn assert_falls_back(node: &mut Node, command: &mut Command, cause: &str) {
    node.launch(command);
    node.wait_serving();
    let status = node.status();
    assert_eq!(status["mountEvents"], "mountinfo");
    assert!(status["mountEventsReason"].as_str().unwrap().contains(cause), "{status}");
    mount::tmpfs(&node.path("later"));
    assert!(node.cli(&["mounts"]).stdout.contains(node.path("later").to_str().unwrap()));
}

#[test]
fn without_root_auto_falls_back_and_ebpf_refuses() {
    let Some(mut node) = Node::with_manifests() else { return };
    let observer = |events| {
        unprivileged(&node, &node.run_command(&["--mode", "observe", "--mount-events", events]))
    };
    let (mut ebpf, mut auto) = (observer("ebpf"), observer("auto"));
    assert_refused(&mut ebpf, "run as root");
    assert_falls_back(&mut node, &mut auto, "run as root");
}

#[test]
fn without_root_a_manager_names_the_root_that_it_cannot_write() {
    let Some(node) = Node::with_manifests() else { return };
    let mut manager = unprivileged(&node, &node.run_command(&["--mount-events", "auto"]));
    let outcome = Outcome::of(&mut manager);
    let last = outcome.stderr.lines().last().unwrap();
    assert!(outcome.code == 2 && last.contains(node.root.to_str().unwrap()), "{outcome:?}");
}

#[test]
fn the_control_socket_tells_another_user_to_use_sudo() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let mut status = mountwarden_test_node::mountwarden();
    status.arg("status").arg("--socket").arg(node.socket());
    assert_refused(&mut unprivileged(&node, &status), "sudo");
}

#[test]
fn without_btf_auto_falls_back_and_ebpf_refuses() {
    let Some(mut node) = Node::with_manifests() else { return };
    mount::tmpfs(Path::new("/sys/kernel/btf"));
    assert_refused(&mut node.run_command(&["--mount-events", "ebpf"]), "BTF");
    let mut auto = node.run_command(&["--mount-events", "auto"]);
    assert_falls_back(&mut node, &mut auto, "BTF");
}

#[test]
fn without_tracefs_ebpf_works_and_leaves_no_mount_in_sight() {
    let Some(mut node) = Node::with_manifests() else { return };
    for place in ["/sys/kernel/tracing", "/sys/kernel/debug"] {
        while umount2(place, MntFlags::MNT_DETACH).is_ok() {}
    }
    assert_eq!(fs::read_dir("/sys/kernel/tracing").into_iter().flatten().count(), 0);
    let before = mounts();
    node.start(&["--mount-events", "auto"]);
    assert_eq!(node.status()["mountEvents"], "ebpf");
    assert_eq!(mounts(), before);
}
