//! Tells a kubelet's root directory from any other, and looks for the one that a user meant.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::layout::{PLUGINS, PODS, REGISTRY};

/// Where kubelet, k0s, MicroK8s, k3s and RKE2 keep the root unless they are told otherwise.
const USUAL: [&str; 5] = [
    "/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/var/lib/rancher/rke2/agent/kubelet",
];

/// kubelet makes these directories when it starts, and a manager leaves its marker.
fn is_root(dir: &Path) -> bool {
    let names = [PODS, &format!("{PLUGINS}/kubernetes.io"), REGISTRY, ".mountwarden"];
    names.iter().any(|name| dir.join(name).symlink_metadata().is_ok())
}

/// Says why a directory is no kubelet's root, and where one is. `None` if it is one.
pub fn why_no_root(dir: &Path) -> Option<String> {
    if is_root(dir) {
        return None;
    }
    let above = dir.ancestors().skip(1).map(PathBuf::from);
    let below = ["kubelet", "lib/kubelet", "var/lib/kubelet"].map(|name| dir.join(name));
    let mut likely =
        below.into_iter().chain(above).chain(of_pod_mounts()).chain(USUAL.map(PathBuf::from));
    let advice = match likely.find(|dir| is_root(dir)) {
        Some(root) => format!("try --root-dir {}", root.display()),
        None => "name kubelet's with --root-dir".into(),
    };
    Some(format!("{dir:?} is no kubelet's root, since it has no {PODS} directory: {advice}"))
}

/// The directories in which the mount table has pods' volumes.
fn of_pod_mounts() -> Vec<PathBuf> {
    let table = fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    let root = |line: &str| {
        let (root, rest) = line.split(' ').nth(4)?.rsplit_once("/pods/")?;
        rest.contains("/volumes/").then(|| PathBuf::from(root))
    };
    String::from_utf8_lossy(&table).lines().filter_map(root).collect()
}
