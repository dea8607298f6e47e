//! States that real drivers and real storage leave on a node, rebuilt from public reports.

mod all_clear;
mod causes;
mod failing;
mod healthy;
mod identity;
mod servers;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_node::{Node, Pod, Value, Volume, json, mount};

use crate::support::run;

/// Makes a filesystem on a sparse image with `mkfs`, and mounts it.
fn mount_disk(node: &Node, at: &Path, mib: u64, mkfs: &str, options: &str) -> PathBuf {
    let image = node.path("disk.img");
    fs::File::create(&image).unwrap().set_len(mib << 20).unwrap();
    fs::create_dir_all(at).unwrap();
    let (file, at) = (image.display(), at.display());
    run(&format!("{}; mount -o loop,{options} {file} {at}", mkfs.replace("{}", &file.to_string())));
    image
}

/// The kernel's name for the device that is mounted at a path.
fn device_at(path: &Path) -> String {
    run(&format!("basename $(findmnt -no SOURCE {})", path.display()))
}

/// Starts a pod as kubelet would, with a bind of `from` as its volume.
fn start_on(node: &Node, name: &str, volume: &Volume, from: &Path) -> Pod {
    let pod = node.run_pod(name, &[volume]);
    node.write_pod_record(&pod, volume);
    mount::bind(from, &node.target(&pod, volume));
    node.set_running(&pod, true);
    pod
}

/// A running pod whose volume is staged by `mount_stage`.
fn staged(node: &Node, volume: &Volume, mount_stage: impl FnOnce(&Path)) -> Pod {
    let stage = node.stage(volume);
    node.write_stage_record(&stage, volume);
    mount_stage(&stage);
    start_on(node, &volume.name, volume, &stage)
}

/// A running pod whose volume is a filesystem on a disk.
fn on_disk(node: &Node, mib: u64, mkfs: &str, options: &str) -> (Pod, Volume) {
    let data = node.claim("data");
    (staged(node, &data, |stage| drop(mount_disk(node, stage, mib, mkfs, options))), data)
}

fn claim_with_csi(node: &Node, name: &str, csi: Value) -> Volume {
    node.claim_with(name, json!({}), json!({"csi": csi}))
}

/// Asserts that nothing above a notice has been found once the grace is over, or before.
#[track_caller]
fn assert_calm(node: &Node) {
    node.outlast_grace();
    let raised = node.trace(&["--kind", "finding"]);
    let grave = |it: &&Value| it["severity"] != "notice" && !it.to_string().contains("pods/marker");
    assert_eq!(node.findings().iter().chain(&raised).find(grave), None);
}
