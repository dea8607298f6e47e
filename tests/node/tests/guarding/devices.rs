//! Block devices that stay held, or go too soon.

use std::{fs, process::Command};

use mountwarden_test_node::{Node, mount};
use mountwarden_test_rig::tools;
use nix::mount::{MntFlags, umount2};

#[test]
fn a_device_that_was_unmounted_lazily_is_busy_until_its_last_file_is_closed() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.ext4_claim("data");
    let db = node.lay_out_db(&data);
    node.guard("observe", &[]);
    node.wait_ready(&db);
    let held = fs::File::create(node.target(&db, &data).join("table")).unwrap();
    node.delete_pod(&db);
    umount2(&node.target(&db, &data), MntFlags::MNT_DETACH).unwrap();
    mount::umount(&node.stage(&data));
    node.wait_mention("device-busy", format!("(pid {}) has /table open", std::process::id()));
    let wait =
        |timeout| node.cli(&["wait", "--node", "--for", "released", "--timeout", timeout]).code;
    assert_eq!(wait("100ms"), 1);
    drop(held);
    assert_eq!(wait("60s"), 0);
}

#[test]
fn a_container_that_outlives_its_volume_pins_the_device() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.ext4_claim("data");
    let db = node.lay_out_db(&data);
    let container = node.container_with(&db, &data);
    node.guard("observe", &[]);
    [node.target(&db, &data), node.stage(&data)].into_iter().for_each(|path| mount::umount(&path));
    let pinned = node.wait_mention("pinned-mount", format!("pid {}", container.pid()));
    assert_eq!(pinned["handle"], data.handle);
}

#[test]
fn a_device_with_no_storage_left_behind_it_is_gone() {
    let (Some(mut node), Some(losetup)) = (Node::with_manifests(), tools::find("losetup")) else {
        return;
    };
    let data = node.ext4_claim("data");
    let db = node.lay_out_db(&data);
    // With no second round, only the kernel's uevent can tell.
    node.guard("observe", &["--probe-interval", "1h"]);
    node.wait_ready(&db);
    let mounts = node.cli(&["mounts", "-o", "json"]).json();
    let stage = mounts
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["target"] == node.stage(&data).to_str().unwrap());
    let device = stage.unwrap()["source"].as_str().unwrap();
    let files = mountwarden_test_node::tree(node.driver.data_dir());
    let image = files.iter().max_by_key(|file| fs::metadata(file).unwrap().len()).unwrap();
    nix::unistd::syncfs(fs::File::open(node.stage(&data)).unwrap()).unwrap();
    fs::File::create(image).unwrap();
    assert!(Command::new(losetup).args(["--set-capacity", device]).status().unwrap().success());
    assert_eq!(node.wait_mention("device-gone", "no storage")["pod"]["uid"], db.uid);
}
