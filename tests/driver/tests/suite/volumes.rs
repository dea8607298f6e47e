//! What the dev driver does to the kernel and the disk.

use std::{
    fs::{self, File},
    io::{ErrorKind, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt},
    path::Path,
};

use mountwarden_core::{Lifecycle, PodUid, VolumeId, VolumeMode, VolumeSpec};
use mountwarden_test_driver::{DevDriver, Method, volume_dir};
use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
    is_mounted, mounts, tools, until,
};
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    mount::{UnmountFlags, mount_bind, unmount},
    thread::{CapabilitySet, capabilities},
};

use crate::node::{Node, dir, ext4, map};

const MIB: u64 = 1 << 20;

/// Counts the loop devices on a volume's image, whose name is unique on the machine.
fn loop_counter(dev: &DevDriver, handle: &str) -> impl Fn() -> usize + use<> {
    let files = fs::read_dir(volume_dir(dev.data_dir(), handle)).unwrap();
    let mut names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let image = names.find(|name| name != "volume.json").unwrap();
    move || {
        let devices = fs::read_dir("/sys/block").unwrap().flatten();
        let backing =
            devices.flat_map(|it| fs::read_to_string(it.path().join("loop/backing_file")));
        backing.filter(|file| file.contains(&image)).count()
    }
}

fn mounts_under(dir: &Path) -> usize {
    mounts().iter().filter(|mount| mount.starts_with(dir)).count()
}

#[test]
fn two_pods_share_data_that_outlasts_them_and_nothing_leaks() {
    let Some(node) = Node::new() else { return };
    let ((dev, csi), volume) = (node.serve(node.driver()), ext4("vol"));
    let (a, b) = (csi.set_up(&volume, "a"), csi.set_up(&volume, "b"));
    let loops = loop_counter(&dev, "vol");
    fs::write(a.join("file"), "kept").unwrap();
    assert_eq!(fs::read_to_string(b.join("file")).unwrap(), "kept");
    assert_eq!((mounts_under(&node.root), loops()), (3, 1));

    csi.unpublish(&volume, "a").unwrap();
    csi.unpublish(&volume, "b").unwrap();
    csi.unstage(&volume).unwrap();
    assert!(mounts_under(&node.root) == 0 && !a.exists());
    until("the loop device goes", || loops() == 0);
    assert_eq!(fs::read_to_string(csi.set_up(&volume, "c").join("file")).unwrap(), "kept");
}

#[test]
fn a_restarted_driver_repeats_nothing_and_undoes_what_the_last_one_did() {
    let Some(node) = Node::new() else { return };
    let ((mut dev, csi), volume) = (node.serve(node.driver()), ext4("vol"));
    csi.set_up(&volume, "a");
    dev.restart();
    csi.set_up(&volume, "a");
    assert_eq!(mounts_under(&node.root), 2);
    for _ in 0..2 {
        csi.unpublish(&volume, "a").unwrap();
        csi.unstage(&volume).unwrap();
    }
    let loops = loop_counter(&dev, "vol");
    until("the loop device goes", || loops() == 0);
    assert_eq!(dev.successes("vol").len(), 8, "the journal spans both runs");
}

#[test]
fn staging_again_under_a_live_publication_uses_the_same_device() {
    let Some(node) = Node::new() else { return };
    let ((mut dev, csi), volume) = (node.serve(node.driver()), ext4("vol"));
    let target = csi.set_up(&volume, "a");
    dev.restart();
    unmount(csi.staging(&volume), UnmountFlags::empty()).unwrap();
    csi.stage(&volume).unwrap();
    let device = |path: &Path| fs::metadata(path).unwrap().dev();
    assert_eq!(device(&target), device(&csi.staging(&volume)));
}

#[test]
fn a_driver_pins_no_volume_of_another_and_mounts_nothing_outside_its_root() {
    let Some(node) = Node::new() else { return };
    let ((dev, csi), volume) = (node.serve(node.driver()), ext4("vol"));
    csi.set_up(&volume, "a");
    let _beside = DevDriver::options(&node.root, node.path("d2")).name("beside").start();
    let mut elsewhere = DevDriver::start(node.path("other-root"), node.path("d3"));
    csi.unpublish(&volume, "a").unwrap();
    csi.unstage(&volume).unwrap();
    let loops = loop_counter(&dev, "vol");
    until("the loop device goes", || loops() == 0);

    let endpoints = vec![elsewhere.endpoint()];
    let registry_dir = node.path("none");
    let mut watch = node.watch(mountwarden_csi::Options {
        endpoints,
        registry_dir,
        notify: false,
        state_dir: None,
    });
    let misled = crate::node::Client::new(&node, watch.up(), watch);
    let target = misled.set_up(&dir("lost"), "a");
    assert!(target.exists() && !is_mounted(&target));
    fs::write(target.join("file"), "kept").unwrap();
    assert!(misled.unpublish(&dir("lost"), "a").is_err() && target.join("file").exists());
    elsewhere.stop();
}

#[test]
fn read_only_and_mount_options_reach_the_host() {
    let Some(node) = Node::new() else { return };
    let (_dev, csi) = node.serve(node.driver());
    for volume in [ext4("loop"), dir("dir")] {
        let mount_options = vec!["noexec,noatime".into(), "commit=7".into()];
        let volume = VolumeSpec { mount_options, ..volume };
        let writer = csi.set_up(&volume, "a");
        let reader = csi.set_up(&VolumeSpec { read_only: true, ..volume.clone() }, "b");
        fs::write(writer.join("file"), "").unwrap();
        let refusal = fs::write(reader.join("file"), "").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ReadOnlyFilesystem);
        assert!(statvfs(&reader).unwrap().f_flag.contains(StatVfsMountFlags::NOEXEC));
    }
    assert!(fs::read_to_string("/proc/thread-self/mountinfo").unwrap().contains("commit=7"));
}

#[test]
fn a_mount_group_owns_the_top_directory() {
    let Some(node) = Node::new() else { return };
    let (_dev, csi) = node.serve(node.driver().capabilities(&["mount-group"]));
    let top = fs::metadata(csi.set_up(&VolumeSpec { fs_group: Some(2000), ..dir("vol") }, "a"));
    let top = top.unwrap();
    assert_eq!((top.gid(), top.mode() & 0o2070), (2000, 0o2070));
}

#[test]
fn a_block_device_outlasts_the_driver_grows_and_goes_with_its_last_bind() {
    let Some(node) = Node::new() else { return };
    let (mut dev, csi) = node.serve(node.driver());
    let attributes = map([("size", "8Mi")]);
    let volume = VolumeSpec { mode: VolumeMode::Block, attributes, ..ext4("raw") };
    let (a, loops) = (csi.set_up(&volume, "a"), loop_counter(&dev, "raw"));
    dev.restart();
    let mut device = File::options().read(true).write(true).open(&a).unwrap();
    assert!(device.metadata().unwrap().file_type().is_block_device());
    assert_eq!(device.seek(SeekFrom::End(0)).unwrap(), 8 * MIB);
    device.write_all_at(b"kept", 0).unwrap();
    csi.expand(&volume, 16 * MIB).unwrap();
    assert_eq!(device.seek(SeekFrom::End(0)).unwrap(), 16 * MIB);
    drop(device);

    let b = csi.set_up(&volume, "b");
    assert_eq!(fs::metadata(&a).unwrap().rdev(), fs::metadata(&b).unwrap().rdev());
    csi.unpublish(&volume, "a").unwrap();
    csi.unpublish(&volume, "b").unwrap();
    until("the loop device goes", || loops() == 0);
    let mut start = [0; 4];
    File::open(csi.set_up(&volume, "c")).unwrap().read_exact_at(&mut start, 0).unwrap();
    assert_eq!(&start, b"kept");
}

#[test]
fn a_mounted_ext4_grows() {
    let Some(node) = Node::new() else { return };
    let ((_dev, csi), volume) = (node.serve(node.driver()), ext4("vol"));
    let target = csi.set_up(&volume, "a");
    let grown = csi.expand(&volume, 256 * MIB);
    if !capabilities(None).unwrap().effective.contains(CapabilitySet::SYS_RESOURCE) {
        assert!(grown.unwrap_err().message.contains("CAP_SYS_RESOURCE"));
        return pass_in_a_guest("volumes::a_mounted_ext4_grows");
    }
    grown.unwrap();
    assert!(csi.stats(&volume, &target).unwrap().bytes.unwrap().total > 200 * MIB);
}

/// Runs one of these tests where root has every capability.
fn pass_in_a_guest(test: &str) {
    let (true, Some(mkfs)) = (Guest::is_available(), tools::find("mkfs.ext4")) else { return };
    let suite = std::env::current_exe().unwrap();
    let script = format!("CI=1 {} --exact {test}", suite.file_name().unwrap().display());
    let guest = Guest::new(Kernel::Latest).module("loop");
    let guest = guest.binary(suite).binary(binary("mountwarden-dev-driver")).binary(mkfs);
    let mut guest = guest.boot(&script).unwrap();
    assert_eq!(guest.wait().unwrap(), 0);
    assert!(guest.console().contains("1 passed"));
}

#[test]
fn stats_follow_what_is_written_and_the_size() {
    let Some(node) = Node::new() else { return };
    let (_dev, csi) = node.serve(node.driver());
    for volume in [ext4("loop"), dir("dir")] {
        let target = csi.set_up(&volume, "a");
        let before = csi.stats(&volume, &target).unwrap().bytes.unwrap();
        fs::write(target.join("file"), vec![1; MIB as usize]).unwrap();
        let after = csi.stats(&volume, &target).unwrap();
        assert!(after.bytes.unwrap().used >= before.used + MIB);
        assert!(after.inodes.unwrap().used > 0);
    }
    csi.expand(&dir("dir"), 128 * MIB).unwrap();
    let usage = csi.stats(&dir("dir"), &csi.target(&dir("dir"), "a")).unwrap();
    assert_eq!(usage.bytes.unwrap().total, 128 * MIB);
}

#[test]
fn unpublishing_erases_an_inline_volume() {
    let Some(node) = Node::new() else { return };
    let ((dev, csi), plain) = (node.serve(node.driver()), ext4("scratch"));
    let id = VolumeId::inline(plain.id.driver.clone(), &PodUid::new("a").unwrap(), &plain.dir);
    let volume = VolumeSpec { id, lifecycle: Lifecycle::Ephemeral, ..plain };
    assert!(is_mounted(csi.publish(&volume, "a").unwrap()));
    let loops = loop_counter(&dev, volume.id.handle.as_str());
    csi.unpublish(&volume, "a").unwrap();
    assert!(!dev.has_volume(volume.id.handle.as_str()));
    until("the loop device goes", || loops() == 0);
}

#[test]
fn unpublishing_a_stacked_target_destroys_data_as_real_drivers_do() {
    let Some(node) = Node::new() else { return };
    let ((_dev, csi), volume) = (node.serve(node.driver().no_staging()), dir("vol"));
    let target = csi.set_up(&volume, "a");
    fs::write(target.join("file"), "lost").unwrap();
    fs::create_dir(node.path("cover")).unwrap();
    mount_bind(node.path("cover"), &target).unwrap();
    assert!(csi.unpublish(&volume, "a").is_err());
    assert!(is_mounted(&target) && !target.join("file").exists());
}

#[test]
fn staging_below_keeps_a_file_beside_the_mount_and_clears_both() {
    let Some(node) = Node::new() else { return };
    let ((_dev, csi), volume) = (node.serve(node.driver().staging_below()), ext4("vol"));
    let (target, staging) = (csi.set_up(&volume, "a"), csi.staging(&volume));
    assert!(is_mounted(target) && is_mounted(staging.join("vol")) && !is_mounted(&staging));
    assert!(staging.join("image-meta.json").is_file());
    csi.unpublish(&volume, "a").unwrap();
    csi.unstage(&volume).unwrap();
    assert_eq!(fs::read_dir(staging).unwrap().count(), 0);
}

#[test]
fn each_variant_mounts_only_what_it_should() {
    type Vary = fn(mountwarden_test_driver::Options) -> mountwarden_test_driver::Options;
    let variants: [(Vary, _); 3] = [
        (|driver| driver.no_staging(), (false, true)),
        (|driver| driver.staging_mounts_nothing(), (false, true)),
        (|driver| driver.no_host_mount().capabilities(&[]), (true, false)),
    ];
    for (vary, expected) in variants {
        let Some(node) = Node::new() else { return };
        let ((_dev, csi), volume) = (node.serve(vary(node.driver())), ext4("vol"));
        let target = csi.set_up(&volume, "a");
        assert_eq!((is_mounted(csi.staging(&volume)), is_mounted(&target)), expected);
        csi.unpublish(&volume, "a").unwrap();
        assert!(!target.exists());
    }
}

#[test]
fn bad_requests_are_refused_by_name_and_make_no_volume() {
    let Some(node) = Node::new() else { return };
    let (dev, csi) = node.serve(node.driver());
    for (attribute, value, named) in
        [("size", "big", "`size`"), ("size", "9Ti", "1Ti"), ("backing", "tape", "`backing`")]
    {
        let volume = VolumeSpec { attributes: map([(attribute, value)]), ..ext4("vol") };
        assert!(csi.stage(&volume).unwrap_err().message.contains(named));
    }
    assert!(!dev.has_volume("vol"));
    assert!(csi.publish(&dir("vol"), "a").unwrap_err().message.contains("not staged"));
    assert_eq!(dev.successes("vol"), [] as [Method; 0]);
}
