//! Proves that a mount is dead, and takes it off the host.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, fstatfs, openat2, statx},
    io::Errno,
    mount::{UnmountFlags, unmount},
};

use crate::error::{Doing, Result, refuse};

/// Opens a path without a word to its filesystem.
pub(crate) const BARE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// JuiceFS leaves up to five dead mounts on one path.
const MOST_LAYERS: usize = 64;

pub(crate) fn open(dir: impl AsFd, path: &Path, how: ResolveFlags) -> Result<OwnedFd, Errno> {
    openat2(dir, path, BARE, Mode::empty(), how | ResolveFlags::NO_SYMLINKS)
}

/// Only these errors say that the daemon or the server has dropped a mount for good. EIO and a
/// time-out prove nothing.
pub(crate) fn proves_death(errno: Errno) -> bool {
    matches!(errno, Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE)
}

/// Asks the filesystem itself, past the kernel's caches.
pub(crate) fn probe(file: &OwnedFd) -> Result<(), Errno> {
    fstatfs(file)?;
    statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::TYPE).map(drop)
}

/// Whether the last name of a path has a mount on it. That mount is not entered.
pub(crate) fn is_mount_point(path: &Path) -> bool {
    let look = || {
        let parent =
            rustix::fs::open(path.parent()?, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        open(parent.ok()?, path.file_name()?.as_ref(), ResolveFlags::NO_XDEV).err()
    };
    look() == Some(Errno::XDEV)
}

fn is_dead(path: &Path) -> bool {
    let probed = open(CWD, path, ResolveFlags::empty()).and_then(|mount| probe(&mount));
    is_mount_point(path) && probed.is_err_and(proves_death)
}

/// Unmounts each dead mount at these paths, and leaves those that answer.
pub(crate) fn unmount_all(paths: &[PathBuf]) -> Result<bool> {
    // All are asked first, so that one that hangs leaves the volume as it was.
    let dead = Vec::from_iter(paths.iter().filter(|path| is_dead(path)));
    if dead.is_empty() {
        return refuse("nothing proves that the mount is dead, which takes ENOTCONN or ESTALE");
    }
    for path in dead {
        for _ in (0..MOST_LAYERS).take_while(|_| is_dead(path)) {
            // A process of the host may hold it. Nothing can be written through a dead mount, so
            // here alone a lazy unmount hides nothing.
            match unmount(path, UnmountFlags::NOFOLLOW) {
                Err(Errno::BUSY) => unmount(path, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH),
                unmounted => unmounted,
            }
            .doing(format_args!("unmount {path:?}"))?;
        }
    }
    Ok(true)
}
