//! Removal and rescue lose nothing, and leave nothing.

use std::{fs, os::unix::fs::symlink, thread};

use mountwarden_core::*;
use mountwarden_disk::Error;
use mountwarden_test_rig::is_mounted;

use crate::node::*;

#[test]
fn removal_leaves_nothing_and_can_be_repeated() {
    let Some(node) = Node::new() else { return };
    write(node.root.join("pods/a/volume-subpaths/pv/app/0"), "");
    for volume_dir in [volume_dir("a"), stage(), Stage::Legacy(DirName::new("old").unwrap()).into()]
    {
        write(node.restored(&volume_dir).with_file_name("vol_data.json.new"), "{");
        assert_eq!(node.disk.remove(&volume_dir, &ALL).unwrap(), None);
        assert_eq!(node.disk.remove(&volume_dir, &ALL).unwrap(), None);
    }
    assert!(node.is_bare());
}

#[test]
fn files_beneath_a_mount_are_rescued_and_the_volume_is_untouched() {
    let Some(node) = Node::new() else { return };
    let path = node.restored(&volume_dir("a"));
    write(path.join("dir/hidden"), "beneath");
    tmpfs(&path);
    write(path.join("own"), "volume");
    let rescued = node.disk.prepare(&volume_dir("a"), &record(), true).unwrap().unwrap();
    assert!(rescued.starts_with(node.root.join("rescued/pod/a/volume/pv")));
    assert_eq!(read(rescued.join("mount/dir/hidden")), "beneath");
    assert_eq!(read(path.join("own")), "volume");
    assert_eq!(node.disk.prepare(&volume_dir("a"), &record(), true).unwrap(), None);
    node.disk.unmount(&path).unwrap();
    node.disk.unmount(&path).unwrap();
    assert_eq!(fs::read_dir(&path).unwrap().count(), 0);
}

#[test]
fn removal_rescues_stray_files_and_never_overwrites_a_rescue() {
    let Some(node) = Node::new() else { return };
    let rescues = ["one", "two"].map(|text| {
        let path = node.restored(&volume_dir("a"));
        write(path.join("file"), text);
        write(path.with_file_name("beside"), text);
        (text, node.disk.remove(&volume_dir("a"), &ALL).unwrap().unwrap())
    });
    for (text, dir) in rescues {
        assert_eq!([read(dir.join("mount/file")), read(dir.join("beside"))], [text, text]);
    }
    assert!(node.is_bare());
}

#[test]
fn a_mount_at_or_deep_in_a_target_stops_its_removal() {
    let Some(node) = Node::new() else { return };
    for (pod, below) in [("a", ""), ("b", "x/y")] {
        let mount = node.restored(&volume_dir(pod)).join(below);
        tmpfs(&mount);
        assert!(matches!(node.disk.remove(&volume_dir(pod), &ALL), Err(Error::Mounted(_))));
        assert!(is_mounted(&mount));
        assert_eq!(node.disk.inspect(&volume_dir(pod)).unwrap().record, Ok(record()));
    }
}

#[test]
fn symlinks_lead_no_step_out_of_the_root() {
    let Some(node) = Node::new() else { return };
    let outside = node.scratch.path().join("outside");
    tmpfs(&outside.join("m"));
    symlink(&outside, node.restored(&volume_dir("a"))).unwrap();
    symlink(&outside, node.root.join("pods/b")).unwrap();
    assert!(node.disk.remove(&volume_dir("a"), &ALL).unwrap().unwrap().join("mount").is_symlink());
    assert!(matches!(node.disk.restore(&volume_dir("b"), &record()), Err(Error::NotADirectory(_))));
    for path in [node.root.join("pods/b/m"), node.root.join("../outside/m"), outside.join("m")] {
        assert!(node.disk.unmount(&path).is_err());
    }
    assert!(is_mounted(outside.join("m")));
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
}

#[test]
fn without_an_identity_only_empty_directories_go() {
    let Some(node) = Node::new() else { return };
    let path = node.disk.layout().path(&volume_dir("a"));
    fs::create_dir_all(path.join("hollow")).unwrap();
    write(path.with_file_name("vol_data.json"), "");
    let removed = node.disk.remove(&volume_dir("a"), &Removal::EmptyDirectories);
    assert!(matches!(removed, Err(Error::Remains { names, .. }) if names == ["vol_data.json"]));
    write(node.root.join("pods/b/etc-hosts"), "theirs");
    node.disk
        .remove(&VolumeDir::Pod(PodUid::new("b").unwrap()), &Removal::EmptyDirectories)
        .unwrap();
    assert_eq!(read(node.root.join("pods/b/etc-hosts")), "theirs");
}

#[test]
fn a_rescue_that_no_rename_can_do_fails_and_keeps_the_files() {
    let Some(node) = Node::new() else { return };
    tmpfs(&node.root.join("pods"));
    let file = node.restored(&volume_dir("a")).join("file");
    write(&file, "data");
    let error = node.disk.prepare(&volume_dir("a"), &record(), true).unwrap_err();
    assert!(error.to_string().contains("another mount"), "{error}");
    assert!(node.disk.remove(&volume_dir("a"), &ALL).is_err());
    assert_eq!(read(file), "data");
}

#[test]
fn directories_that_share_parents_come_and_go_in_parallel() {
    let Some(node) = Node::new() else { return };
    let (fs, block) = (VolumeMode::Filesystem, VolumeMode::Block);
    let targets =
        [("a", "x", fs), ("a", "y", fs), ("a", "z", block), ("b", "z", block), ("b", "w", block)];
    thread::scope(|scope| {
        for (pod, dir, mode) in targets {
            let (node, volume_dir) = (&node, VolumeDir::from(target(pod, dir, mode)));
            scope.spawn(move || {
                for _ in 0..200 {
                    node.restored(&volume_dir);
                    assert_eq!(node.disk.inspect(&volume_dir).unwrap().record, Ok(record()));
                    node.disk.remove(&volume_dir, &ALL).unwrap();
                }
            });
        }
    });
    assert!(node.is_bare());
}

#[test]
fn a_root_that_is_bound_onto_itself_still_rescues() {
    let Some(node) = Node::new() else { return };
    run("mount", &["--bind", node.root.to_str().unwrap()], &node.root);
    let path = node.restored(&volume_dir("a"));
    write(path.join("file"), "beneath");
    tmpfs(&path);
    let rescued = node.disk.prepare(&volume_dir("a"), &record(), true).unwrap().unwrap();
    assert_eq!(read(rescued.join("mount/file")), "beneath");
    node.disk.unmount(&path).unwrap();
    node.disk.remove(&volume_dir("a"), &ALL).unwrap();
    assert!(node.is_bare());
}
