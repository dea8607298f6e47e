//! Real servers, broken for real. They take kernel modules and the machine's ports, so
//! `cargo xtask vm` runs these tests in guests.

mod fuse;
mod iscsi;
mod nfs;
mod smb;

use mountwarden_test_node::{Process, eventually};
use mountwarden_test_rig::{guest::is_in_guest, lacks};
use nix::mount::MsFlags;

use super::*;
use crate::{
    republishing::{PROMPT, lose_and_regain},
    support::with_plugin,
};

/// A probe takes longer under emulation, and a healthy server must not pass for a hung one.
const PATIENT: [&str; 4] = ["--probe-timeout", "5s", "--probe-interval", "1s"];

fn node_in_guest() -> Option<Node> {
    if !is_in_guest() {
        lacks("a guest, in which servers may run");
        return None;
    }
    Node::with_manifests()
}

/// Starts a server that stays in the foreground.
fn serve(node: &Node, command: &str) -> Process {
    let mut words = command.split(' ');
    let program = words.next().unwrap();
    Process::spawn(Command::new(program).args(words), &node.path(format!("{program}.log")))
}

/// Mounts a share, as soon as its server answers.
fn mount_share(source: &str, at: &Path, fstype: &str, options: &str) {
    eventually(&format!("{source} mounts"), || {
        nix::mount::mount(Some(source), at, Some(fstype), MsFlags::empty(), Some(options))
            .inspect_err(|error| eprintln!("{source}: {error}"))
            .ok()
    });
}

/// Starts an observer, and asserts that it finds nothing wrong with a volume that works.
#[track_caller]
fn observe_healthy(node: &mut Node, pod: &Pod, volume: &Volume) {
    run(&format!("echo rows >{0}/table; sync {0}/table", node.target(pod, volume).display()));
    node.guard("observe", &PATIENT);
    node.wait_ready(pod);
    assert_calm(node);
    let check = node.check(&[]);
    assert_eq!(check.code, 0, "{check:?}");
}
