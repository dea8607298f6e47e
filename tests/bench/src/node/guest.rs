//! A node in a guest. Its API server stays outside, where it is not emulated.

use std::{fs, path::Path};

use mountwarden_test_rig::{
    binary,
    guest::{Guest, Running},
    tools,
};

use super::control::Control;
use crate::{Options, kernel::guest};

const ONLINE: &str = "ip addr add 10.96.0.15/24 dev eth0; ip link set eth0 up";
/// An emulated kubelet can't keep a full node's pods running.
const SHRINK_FOR_KUBELET: u16 = 10;

/// Has the node run one of the hidden parts.
pub(super) fn boot(options: &Options, control: &Control, part: &str) -> Running {
    new(control).boot(&format!("{ONLINE}; {}", guest::command(options, part))).unwrap()
}

/// Has it run `pods` beside kubelet.
pub(super) fn run_pods(options: &Options, runtime: &Path, image: &Path) {
    let control = Control::new();
    let containers = ["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "sbin/runc"];
    let containers = containers.map(|path| runtime.join("usr").join(path));
    let others = ["kubelet", "findmnt", "unshare"].map(|name| tools::find(name).unwrap());
    let node = containers.into_iter().chain(others).fold(new(&control), Guest::binary);
    let node = node.module("overlay").file("/image", fs::read(image).unwrap());
    let (prepare, shrink) = (include_str!("guest.sh"), options.shrink.max(SHRINK_FOR_KUBELET));
    let run =
        format!("mountwarden-bench in-pods --runtime /runtime --image /image --shrink {shrink}");
    assert_eq!(node.boot(&format!("{ONLINE}\n{prepare}\n{run}")).unwrap().wait().unwrap(), 0);
}

fn new(control: &Control) -> Guest {
    control.serve(guest::new().cpus(2).binary(binary("mountwarden-dev-driver")))
}
