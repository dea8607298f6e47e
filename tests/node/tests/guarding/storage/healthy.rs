//! Healthy states that look like faults. The table in `drivers` has more.

use std::os::unix::fs::symlink;

use mountwarden_test_node::{Fault, Method, is_mounted, until};
use nix::mount::MsFlags;

use super::*;

#[test]
fn a_filesystem_that_was_mounted_read_only_is_a_notice_until_one_turns_so() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (born, turned) = (node.claim("born"), node.claim("turned"));
    node.guard("observe", &["--grace", "1h"]);
    staged(&node, &born, |stage| {
        run(&format!("mkdir -p {0}; mount -t tmpfs -o ro none {0}", stage.display()));
    });
    let pod = staged(&node, &turned, mount::tmpfs);
    node.wait_ready(&pod);
    assert_eq!(node.wait_mention("read-only", "pv-born")["severity"], "notice");
    mount::change(&node.stage(&turned), MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY);
    assert_eq!(node.wait_mention("read-only", "pv-turned")["severity"], "critical");
}

#[test]
fn a_target_that_is_a_symlink_is_published() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, cluster) = (node.claim("data"), node.path("cluster"));
    mount::tmpfs(&cluster);
    let db = node.run_pod("db", &[&data]);
    node.write_pod_record(&db, &data);
    let target = node.target(&db, &data);
    let _ = fs::remove_dir(&target);
    symlink(&cluster, &target).unwrap();
    node.set_running(&db, true);
    node.guard("repair", &["--allow", "republish"]);
    node.wait_ready(&db);
    assert_calm(&node);
    assert!(node.driver.calls_of(Method::Publish).is_empty());

    node.stop();
    node.guard("observe", &[]);
    fs::remove_file(&target).unwrap();
    node.wait_kinds(&["missing-mount"]);
}

#[test]
fn pods_may_be_a_symlink_to_another_disk() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, disk) = (node.claim("data"), node.path("disk"));
    mount::tmpfs(&disk);
    fs::create_dir_all(disk.join("kubelet-pods")).unwrap();
    fs::create_dir_all(&node.root).unwrap();
    let _ = fs::remove_dir(node.root.join("pods"));
    symlink(disk.join("kubelet-pods"), node.root.join("pods")).unwrap();
    let db = staged(&node, &data, mount::tmpfs);
    node.guard("repair", &[]);
    node.wait_ready(&db);
    node.wait_kinds(&[]);
    let target = node.target(&db, &data);
    mount::umount(&target);
    assert_eq!(node.wait_finding("missing-mount")["path"], target.to_str().unwrap());
    node.delete_pod(&db);
    node.wait_mention("orphan-record", &db.uid);
}

#[test]
fn one_mount_serves_two_persistent_volumes_with_one_handle() {
    let Some(mut node) = Node::with_manifests() else { return };
    let [one, other] =
        ["one", "other"].map(|name| claim_with_csi(&node, name, json!({"volumeHandle": "same"})));
    let db = node.run_pod("db", &[&one, &other]);
    node.write_pod_record(&db, &other);
    mount::tmpfs(&node.target(&db, &other));
    node.set_running(&db, true);
    node.guard("repair", &["--allow", "republish"]);
    node.wait_ready(&db);
    assert_calm(&node);
    assert!(node.driver.calls_of(Method::Publish).is_empty());
}

#[test]
fn a_driver_that_mounts_after_its_ok_is_called_once() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.inline("data", "dir");
    node.driver.inject(Fault::pretend(Method::Publish));
    node.guard("manage", &["--grace", "1h"]);
    let db = node.run_pod("db", &[&data]);
    until("the driver has been called", || !node.driver.calls_of(Method::Publish).is_empty());
    let target = node.target(&db, &data);
    assert_eq!(node.cli(&["wait", &db.path(), "--for", "ready", "--timeout", "1s"]).code, 1);
    mount::tmpfs(&target);
    node.wait_ready(&db);
    assert_eq!(node.driver.calls_of(Method::Publish).len(), 1);
    assert!(node.trace(&["--kind", "finding"]).is_empty());
    node.delete_pod(&db);
    node.wait_released(&db);
    assert!(!is_mounted(&target));
}

#[test]
fn errors_that_ext4_met_before_it_was_mounted_are_no_fault() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, earlier) = (node.claim("data"), node.path("earlier"));
    let image = mount_disk(&node, &earlier, 16, "mkfs.ext4 -q {}", "errors=continue");
    fs::write(format!("/sys/fs/ext4/{}/trigger_fs_error", device_at(&earlier)), "old").unwrap();
    mount::umount(&earlier);
    node.guard("observe", &["--grace", "1h"]);
    let db = staged(&node, &data, |stage| {
        run(&format!("mkdir -p {0}; mount -o loop {1} {0}", stage.display(), image.display()));
    });
    node.wait_ready(&db);
    let count = format!("/sys/fs/ext4/{}/errors_count", device_at(&node.stage(&data)));
    assert_eq!(fs::read_to_string(count).unwrap().trim(), "1");
    // A probe's finding shows that a health round has passed since.
    let witness = node.claim("witness");
    let pod = node.run_pod("witness", &[&witness]);
    node.write_pod_record(&pod, &witness);
    mount::dead(&node.target(&pod, &witness));
    node.set_running(&pod, true);
    node.wait_kinds(&["dead-mount"]);
}
