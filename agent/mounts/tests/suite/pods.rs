//! The mounts that a pod's life brings, and those whose text is out of the ordinary.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use mountwarden_mounts::{ActiveSource, Watcher};
use mountwarden_test_rig::isolate;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::mounting::{attach, set, tmpfs};
use crate::support::{assert_same, cached, ebpf, hooked, truth, truth_for};

fn mount_at(target: PathBuf, source: &str, fstype: &str, options: &str) -> PathBuf {
    fs::create_dir_all(&target).unwrap();
    mount(Some(source), &target, Some(fstype), MsFlags::empty(), Some(options)).unwrap();
    target
}

fn bind_file(source: &Path, target: &Path) {
    File::create(target).unwrap();
    attach(source, target, MsFlags::MS_BIND).unwrap();
}

#[track_caller]
fn assert_caught_up(watcher: &mut Watcher, reads: u64) {
    watcher.catch_up().unwrap();
    assert_same(&cached(watcher), &truth_for(watcher), &format!("{watcher:?}"));
    assert!(watcher.counters().mountinfo_reads_since_boot <= reads, "{watcher:?}");
}

#[test]
fn a_pod_comes_and_goes_with_no_read_of_mountinfo() {
    let Some(scratch) = isolate() else { return };
    let Some(mut watcher) = hooked(ebpf()) else { return };
    let pod = mount_at(scratch.path().join("pod"), "tmpfs", "tmpfs", "size=64k");
    bind_file("/proc/thread-self/ns/net".as_ref(), &pod.join("netns"));
    let deep = pod.join("a directory with a long name/".repeat(40));
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join("key"), "").unwrap();
    bind_file(&deep.join("key"), &deep.join("subpath"));
    fs::remove_file(deep.join("key")).unwrap();
    set(&deep.join("subpath"), MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)
        .unwrap();
    let layers = ["lower", "other"].map(|name| tmpfs(pod.join(name)).display().to_string());
    mount_at(pod.join("rootfs"), "overlay", "overlay", &format!("lowerdir={}", layers.join(":")));
    let fuse = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", fuse.as_raw_fd());
    mount_at(pod.join("bucket"), "bucket", "fuse.s3fs", &options);
    assert_caught_up(&mut watcher, 0);

    drop(fuse);
    umount2(&pod, MntFlags::MNT_DETACH).unwrap();
    assert_caught_up(&mut watcher, 0);
}

#[test]
fn a_filesystem_s_options_come_with_a_resync_and_then_go_to_its_binds_alone() {
    let Some(scratch) = isolate() else { return };
    let Some(mut watcher) = hooked(ebpf()) else { return };
    let first = mount_at(scratch.path().join("first"), "tmpfs", "tmpfs", "size=64k");
    watcher.catch_up().unwrap();
    let updates = watcher.resync().unwrap();
    assert_eq!(updates.len(), usize::from(*watcher.source() == ActiveSource::HooksAlone));
    assert!(updates.iter().all(|it| watcher.only_learnt_options(it)));

    attach(&first, &first, MsFlags::MS_BIND).unwrap();
    watcher.catch_up().unwrap();
    assert_same(&cached(&watcher), &truth(), "a bind has its filesystem's options");

    // The next filesystem gets the same device number.
    (0..2).for_each(|_| nix::mount::umount(&first).unwrap());
    mount_at(first, "tmpfs", "tmpfs", "size=128k");
    assert_caught_up(&mut watcher, 1);
}

#[test]
fn a_text_that_only_mountinfo_has_costs_one_read() {
    let Some(scratch) = isolate() else { return };
    let Some(mut watcher) = hooked(ebpf()) else { return };
    mount_at(scratch.path().join("long"), &"source".repeat(100), "tmpfs", "");
    let cgroups = mount_at(scratch.path().join("cgroups"), "none", "cgroup2", "");
    assert_caught_up(&mut watcher, 1);
    set(&cgroups, MsFlags::MS_PRIVATE).unwrap();
    assert_caught_up(&mut watcher, 1);
}
