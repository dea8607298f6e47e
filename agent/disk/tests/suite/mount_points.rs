//! The mount points of every volume plugin.

use std::{collections::HashSet, path::PathBuf};

use mountwarden_test_rig::Tripwire;

use crate::node::*;

#[test]
fn a_known_mount_is_left_untouched_and_an_unknown_one_is_still_found() {
    let Some(node) = Node::new() else { return };
    let [bare, known, unknown] = ["bare", "known", "unknown"]
        .map(|name| PathBuf::from("pods/a/volumes/kubernetes.io~secret").join(name));
    write(node.root.join(&bare).join("file"), "");
    let mounts = [&known, &unknown].map(|path| node.root.join(path));
    mounts.iter().for_each(|path| tmpfs(path));
    let found_unaided = node.disk.mount_points_given(&HashSet::new());

    let tripwire = Tripwire::set(mounts);
    let found = node.disk.mount_points_given(&HashSet::from([known.clone()]));
    assert_eq!(tripwire.tripped(), [node.root.join(&unknown)]);
    assert_eq!(found, found_unaided);
    let states = Vec::from_iter(found.into_iter().map(|it| (it.path, it.mounted, it.entries)));
    assert_eq!(states, [(bare, false, 1), (known, true, 0), (unknown, true, 0)]);
}
