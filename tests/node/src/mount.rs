//! Mounting behind the agent's back, in the calling thread's namespace.

use std::{fs, os::fd::AsRawFd, path::Path};

use mountwarden_test_rig::{lacks, until};
use nix::{
    errno::Errno,
    mount::{MsFlags, mount, umount as try_umount},
};

const NONE: Option<&str> = None;

/// Mounts a new tmpfs, on a directory that is made if it is missing.
#[track_caller]
pub fn tmpfs(at: &Path) {
    fs::create_dir_all(at).expect("the mount point is made");
    mount(Some("tmpfs"), at, Some("tmpfs"), MsFlags::empty(), NONE).expect("a tmpfs mounts");
}

/// Binds one directory on another. Both are made if they are missing.
#[track_caller]
pub fn bind(from: &Path, at: &Path) {
    fs::create_dir_all(from).and_then(|()| fs::create_dir_all(at)).expect("both ends are made");
    mount(Some(from), at, NONE, MsFlags::MS_BIND, NONE).expect("a bind mounts");
}

/// Mounts a FUSE filesystem whose server is gone, so that every access fails, even for root.
#[track_caller]
pub fn dead(at: &Path) {
    dead_as(at, "fuse");
}

/// The same, with a type such as `fuse.sshfs`.
#[track_caller]
pub fn dead_as(at: &Path, fstype: &str) {
    let Ok(server) = fs::File::options().read(true).write(true).open("/dev/fuse") else {
        return lacks("/dev/fuse");
    };
    fs::create_dir_all(at).expect("the mount point is made");
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", server.as_raw_fd());
    mount(Some("dead"), at, Some(fstype), MsFlags::empty(), Some(&*options)).expect("FUSE mounts");
}

/// Changes a mount's flags or propagation.
#[track_caller]
pub fn change(at: &Path, flags: MsFlags) {
    mount(NONE, at, NONE, flags, NONE).expect("the mount changes");
}

/// Unmounts the top mount of a path, waiting while it is busy.
#[track_caller]
pub fn umount(at: &Path) {
    until(&format!("{} unmounts", at.display()), || match try_umount(at) {
        Ok(()) => true,
        Err(Errno::EBUSY) => false,
        Err(error) => panic!("can't unmount {}: {error}", at.display()),
    });
}

/// The ids of the mounts on a path, from the bottom up.
pub fn ids(at: &Path) -> Vec<u64> {
    let table = fs::read("/proc/thread-self/mountinfo").expect("mountinfo is readable");
    let id = |line: &str| {
        let fields = Vec::from_iter(line.split(' '));
        fields[0].parse().ok().filter(|_| Path::new(fields[4]) == at)
    };
    String::from_utf8_lossy(&table).lines().filter_map(id).collect()
}
