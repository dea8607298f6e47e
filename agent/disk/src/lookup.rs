//! Lookups that follow no symlink and cross no mount, on any kernel.
//!
//! openat2 does that from Linux 5.6, without a word to the filesystem at a mount point. Where it is
//! missing, each name is opened as a bare path, and its mount's id is compared with its
//! directory's. Mount ids also reveal a bind from the same filesystem, which device numbers would
//! not.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags},
    io::{Errno, Result},
};

const BARE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A path that leads to whatever `fd` refers to, for system calls that take no handle.
pub(crate) fn proc_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// As openat2 with `RESOLVE_NO_SYMLINKS`, and the rest of `how`.
pub(crate) fn open(
    dir: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    how: ResolveFlags,
) -> Result<OwnedFd> {
    match fs::openat2(
        dir,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        how | ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::NOSYS) => open_stepwise(dir, path, flags, how),
        opened => opened,
    }
}

fn open_stepwise(
    dir: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    how: ResolveFlags,
) -> Result<OwnedFd> {
    let home = how.contains(ResolveFlags::NO_XDEV).then(|| mount_id(dir)).transpose()?;
    let (mut reached, mut names) = (None::<OwnedFd>, path.iter().peekable());
    while let Some(name) = names.next() {
        if name == "/" || name == ".." && how.contains(ResolveFlags::BENEATH) {
            return Err(Errno::XDEV);
        }
        let next =
            fs::openat(reached.as_ref().map_or(dir, AsFd::as_fd), name, BARE, Mode::empty())?;
        if home.is_some() && home != Some(mount_id(next.as_fd())?) {
            return Err(Errno::XDEV);
        }
        let wanted_bare = names.peek().is_none() && flags.contains(OFlags::PATH);
        if !wanted_bare && FileType::from_raw_mode(fs::fstat(&next)?.st_mode).is_symlink() {
            return Err(Errno::LOOP);
        }
        reached = Some(next);
    }
    match reached.ok_or(Errno::NOENT)? {
        bare if flags.contains(OFlags::PATH) => Ok(bare),
        bare => fs::open(proc_path(&bare), flags | OFlags::CLOEXEC, Mode::empty()),
    }
}

/// Whether a directory is the top of a mount. statx tells from Linux 5.8.
pub(crate) fn is_mount_root(dir: BorrowedFd<'_>) -> Result<bool> {
    match fs::statx(dir, "", AtFlags::EMPTY_PATH, StatxFlags::empty()) {
        Ok(status) if status.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        }
        Ok(_) | Err(Errno::NOSYS) => {
            Ok(mount_id(dir)? != mount_id(fs::openat(dir, "..", BARE, Mode::empty())?.as_fd())?)
        }
        Err(errno) => Err(errno),
    }
}

/// An open file keeps its mount, so the id can't pass to another meanwhile.
fn mount_id(fd: BorrowedFd<'_>) -> Result<u64> {
    // Not ENOENT, which a caller would take for the file's own absence.
    let info = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", fd.as_raw_fd()))
        .unwrap_or_default();
    info.lines()
        .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())
        .ok_or(Errno::NOSYS)
}
