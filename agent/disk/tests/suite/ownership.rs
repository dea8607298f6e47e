//! The `fsGroup` walk.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use mountwarden_core::*;
use mountwarden_disk::Error;

use crate::node::*;

#[test]
fn the_walk_covers_a_deep_volume_and_nothing_else_and_ends_at_the_top() {
    let Some(node) = Node::new() else { return };
    let (path, target) =
        (node.restored(&volume_dir("a")), target("a", "pv", VolumeMode::Filesystem));
    let group = |path: &Path| path.symlink_metadata().unwrap().gid();
    let own = |policy| {
        let mut top_changed = Vec::new();
        let progress = |_| top_changed.push(group(&path) == 7);
        node.disk.own(&target, 7, policy, progress).map(|()| top_changed)
    };
    fs::create_dir(&path).unwrap();
    assert!(matches!(own(OwnershipPolicy::Always), Err(Error::Refused { .. })));
    tmpfs(&path);
    let deep = path.join("d/".repeat(1100)).join("file");
    write(&deep, "");
    tmpfs(&path.join("other"));
    symlink(&node.root, path.join("link")).unwrap();
    run("mkfifo", &[], &path.join("fifo"));

    let only_at_the_end = [vec![false; 1103], vec![true]].concat();
    assert_eq!(own(OwnershipPolicy::OnRootMismatch).unwrap(), only_at_the_end);
    assert_eq!(
        [&deep, &path, &path.join("other"), &node.root].map(|path| group(path)),
        [7, 7, 0, 0]
    );
    assert_eq!(deep.metadata().unwrap().mode() & 0o660, 0o660);
    assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o2775);
    assert_eq!(own(OwnershipPolicy::OnRootMismatch).unwrap().len(), 0);
}
