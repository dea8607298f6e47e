//! The root may be missing, or lie behind a symlink or a bind mount.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
};

use mountwarden_test_node::{
    Fault, Method::*, Node, is_mounted, json, mount, mounts, record_of, until,
};
use nix::mount::MsFlags;

/// A volume's whole life, with a lost mount and a restart in it.
fn live_through(node: &mut Node, flags: &[&str], listed: usize) {
    node.start(flags);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let target = node.target(&db, &data);
    assert_eq!(mounts().iter().filter(|&path| *path == target).count(), listed);
    let reported = node.pod_status(&db)["volumes"][0]["path"].take();
    fs::write(format!("{}/table", reported.as_str().unwrap()), "rows").unwrap();

    mount::umount(&target);
    until("the mount is back", || is_mounted(&target));
    node.wait_ready(&db);
    assert_eq!(node.status()["findings"], json!([]));
    node.start(flags);
    node.wait_ready(&db);
    assert_eq!(node.status()["findings"], json!([]));
    assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");

    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Publish, Unpublish, Unstage]);
}

#[test]
fn the_root_may_be_a_symlink_or_lie_behind_one() {
    for (points_at, given) in [("root", "link"), (".", "link/./root/")] {
        let Some(mut node) = Node::with_manifests() else { return };
        symlink(points_at, node.path("link")).unwrap();
        let root = node.path(given);
        live_through(&mut node, &["--root-dir", root.to_str().unwrap()], 1);
    }
}

#[test]
fn a_root_that_is_a_shared_bind_onto_itself_lists_mounts_twice_and_is_healthy() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.driver.stop();
    mount::bind(&node.root, &node.root);
    mount::change(&node.root, MsFlags::MS_SHARED | MsFlags::MS_REC);
    node.driver.restart();
    live_through(&mut node, &[], 2);
}

#[test]
fn a_root_that_is_bound_from_elsewhere_is_healthy() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.driver.stop();
    mount::bind(&node.path("data-disk/kubelet"), &node.root);
    node.driver.restart();
    live_through(&mut node, &[], 1);
}

#[test]
fn mounts_that_a_bind_of_the_root_hides_are_set_up_again_in_sight() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let table = node.target(&db, &data).join("table");
    fs::write(&table, "rows").unwrap();

    node.driver.inject(Fault::hang(Stage));
    mount::bind(&node.root, &node.root);
    assert!(!table.exists(), "the bind is not recursive");
    assert_eq!(node.pod_status(&db)["ready"], false);
    node.driver.release();
    node.wait_ready(&db);
    assert_eq!(fs::read_to_string(&table).unwrap(), "rows");
}

#[test]
fn a_mount_that_a_bind_of_the_root_hides_is_not_taken_for_gone() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.kill();
    mount::bind(&node.root, &node.root);
    node.delete_pod(&db);

    node.start(&[]);
    node.wait_finding("orphan-mount");
    assert!(record_of(&node.target(&db, &data)).is_file());
    assert!(record_of(&node.stage(&data)).is_file() && node.driver.calls_of(Unstage).is_empty());
    node.kill();
    mount::umount(&node.root);
    node.start(&[]);
    node.wait_clean();
}

#[test]
fn a_manager_creates_and_marks_its_root() {
    let Some(mut node) = Node::with_manifests() else { return };
    let root = node.path("new/deep/root");
    node.start(&["--root-dir", root.to_str().unwrap()]);
    assert!(root.join(".mountwarden").is_file() && root.join("plugins_registry").is_dir());
}

#[test]
fn an_observer_warns_of_a_missing_root_and_does_not_create_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    let root = node.path("typo");
    node.start(&["--mode", "observe", "--root-dir", root.to_str().unwrap()]);
    assert!(node.log().contains("typo\" does not exist") && !root.exists());
}

#[test]
fn a_root_that_csi_could_not_name_is_refused_before_it_is_made() {
    let Some(mut node) = Node::with_manifests() else { return };
    let root = node.path(OsStr::from_bytes(b"caf\xe9"));
    node.launch(node.run_command(&["--root-dir"]).arg(&root));
    assert_eq!(node.agent().wait().code(), Some(2));
    assert!(node.log().contains(r"caf\xE9") && node.log().contains("UTF-8") && !root.exists());
}
