//! A mount namespace for each test, so that no mount reaches the machine or another test.

use std::path::{Path, PathBuf};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};

const NONE: Option<&str> = None;

/// A directory that is a shared mount of a fresh tmpfs. It goes, with all mounts in it, on drop.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
}

impl Scratch {
    /// Its path: free of symlinks, and short enough to hold Unix sockets.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        while umount2(&self.path, MntFlags::MNT_DETACH).is_ok() {}
        let _ = std::fs::remove_dir(&self.path);
    }
}

/// Moves the calling thread into a new mount namespace from which nothing propagates.
///
/// Threads and processes that it starts from now on inherit the namespace. `/proc/self` still shows
/// the main thread's, so look in `/proc/thread-self`. Without the privilege, this calls
/// [`lacks`](crate::lacks) and returns `None`.
#[track_caller]
pub fn isolate() -> Option<Scratch> {
    match unshare(CloneFlags::CLONE_NEWNS) {
        Err(Errno::EPERM) => {
            crate::lacks("root, to make a mount namespace (`cargo xtask test` uses sudo)");
            return None;
        }
        unshared => unshared.expect("a new mount namespace"),
    }
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).expect("/ turns private");

    // TMPDIR can be too long for a socket's address.
    let dir = tempfile::Builder::new().prefix("mw").tempdir_in("/tmp").expect("a place in /tmp");
    let path = dir.keep().canonicalize().expect("the scratch directory resolves");
    mount(Some("scratch"), &path, Some("tmpfs"), MsFlags::empty(), Some("mode=0755"))
        .expect("a tmpfs mounts");
    mount(NONE, &path, NONE, MsFlags::MS_SHARED, NONE).expect("the tmpfs turns shared");
    Some(Scratch { path })
}
