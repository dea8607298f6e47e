//! Raw block volumes, on a real loop device.

use std::{fs, process::Command};

use mountwarden_core::*;
use mountwarden_disk::Error;
use mountwarden_test_rig::{Tripwire, is_mounted};

use crate::node::*;

struct Device(String);

impl Drop for Device {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["-d", &self.0]).status();
    }
}

#[test]
fn a_device_is_mapped_once_and_unmapped_whoever_holds_it() {
    let Some(node) = Node::new() else { return };
    let image = node.scratch.path().join("image");
    write(&image, &"x".repeat(4096));
    let device = Device(run("losetup", &["-f", "--show"], &image).trim().to_owned());
    let target = target("a", "pv", VolumeMode::Block);
    let volume_dir = VolumeDir::from(target.clone());
    let published = node.restored(&volume_dir);
    write(&published, "");
    assert!(matches!(node.disk.map(&target), Err(Error::Refused { .. })));
    run("mount", &["--bind", &device.0], &published);
    let map = node.root.join("plugins/kubernetes.io/csi/volumeDevices/pv/dev/a");
    let loops = || {
        let files = fs::read_dir("/sys/block")
            .unwrap()
            .map(|dir| dir.unwrap().path().join("loop/backing_file"));
        files
            .filter_map(|file| fs::read_to_string(file).ok())
            .filter(|file| map == std::path::Path::new(file.trim()))
            .count()
    };
    node.disk.map(&target).unwrap();
    node.disk.map(&target).unwrap();
    let (ours, content) = (loops(), read(node.disk.layout().pod_path(&target)));
    // As kubelet does it.
    run("losetup", &["-f"], &map);
    node.disk.unmap(&target).unwrap();
    node.disk.unmap(&target).unwrap();
    assert_eq!((ours, content.len(), loops(), is_mounted(&map)), (1, 4096, 0, false));
    node.disk.unmount(&published).unwrap();
    assert_eq!(node.disk.remove(&volume_dir, &ALL).unwrap(), None);
    assert!(node.is_bare());
}

#[test]
fn reading_the_disk_holds_no_mount_of_a_block_volume() {
    let Some(node) = Node::new() else { return };
    let volume_dirs: [VolumeDir; 2] = [
        target("a", "pv", VolumeMode::Block).into(),
        Stage::Block(DirName::new("pv").unwrap()).into(),
    ];
    let [published, staged] = volume_dirs.each_ref().map(|volume_dir| node.restored(volume_dir));
    let map = node.root.join("plugins/kubernetes.io/csi/volumeDevices/pv/dev/a");
    tmpfs(&staged);
    for file in [&published, &map] {
        write(file, "");
        run("mount", &["--bind", "/dev/null"], file);
    }
    let tripwire = Tripwire::set([published, staged, map]);
    assert_eq!(node.volume_dirs().len(), volume_dirs.len());
    assert!(volume_dirs.iter().all(|volume_dir| node.disk.inspect(volume_dir).is_some()));
    assert_eq!(tripwire.tripped(), Vec::<std::path::PathBuf>::new());
}

#[test]
fn the_shared_record_goes_with_the_last_directory() {
    let Some(node) = Node::new() else { return };
    let target = |pod| VolumeDir::from(target(pod, "pv", VolumeMode::Block));
    let mut volume_dirs =
        vec![target("a"), target("b"), Stage::Block(DirName::new("pv").unwrap()).into()];
    volume_dirs.iter().for_each(|volume_dir| drop(node.restored(volume_dir)));
    while let Some(last) = volume_dirs.last().cloned() {
        assert_eq!(node.volume_dirs(), volume_dirs);
        assert_eq!(node.disk.inspect(&last).unwrap().record, Ok(record()));
        node.disk.remove(&last, &ALL).unwrap();
        volume_dirs.pop();
    }
    assert!(node.is_bare());
}

#[test]
fn a_loop_device_is_found_after_its_makers_namespace_has_ended() {
    let Some(node) = Node::new() else { return };
    let image = node.scratch.path().join("image");
    write(&image, &"x".repeat(4096));
    let device = Device(run("losetup", &["-f", "--show"], &image).trim().to_owned());
    let target = target("a", "pv", VolumeMode::Block);
    let published = node.restored(&target.clone().into());
    std::os::unix::fs::symlink(&device.0, published).unwrap();
    node.disk.map(&target).unwrap();
    let holders =
        || run("losetup", &["--noheadings", "--output", "NAME", "--associated"], device.0.as_ref());
    let holder = holders();
    // Detaching the bind is what the end of a namespace does to it.
    run("umount", &["--lazy"], &node.root.join("plugins/kubernetes.io/csi/volumeDevices/pv/dev/a"));
    node.disk.unmap(&target).unwrap();
    let left: Vec<_> = holders().lines().map(|name| Device(name.trim().to_owned())).collect();
    assert_eq!((holder.lines().count(), left.len()), (1, 0));
}
