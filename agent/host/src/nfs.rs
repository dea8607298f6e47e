//! Tells two NFS mounts apart that mountinfo shows alike.
//!
//! An export that is made anew has the old one's device number, source and root. Only its file
//! handle differs, and the kernel gives that without a word to the server. Before Linux 5.11 it gives
//! none for NFS, and only the inode number is left to go by.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use mountwarden_mounts::Mount;
use rustix::{
    fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, open, openat2, statx},
    io::Errno,
};

use crate::{Namespace, process::entry};

const BARE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// The kernel's `struct file_handle`, with room for the largest handle.
#[derive(PartialEq)]
#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; 128],
}

/// Whether a namespace has at `path` the very directory that the host's mount shows. It says yes for
/// any other filesystem than NFS, and wherever it can't look without crossing a mount that may hang.
pub fn is_same_nfs_root(host: &Mount, namespace: &Namespace, path: &Path) -> bool {
    if !host.fstype.as_encoded_bytes().starts_with(b"nfs") {
        return true;
    }
    let inside = || {
        let root = open(
            entry(namespace.processes().first()?.pid, "root"),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let mut how = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let mut above = path.ancestors().skip(1).filter(|dir| dir.parent().is_some());
        how.set(
            ResolveFlags::NO_XDEV,
            above.any(|dir| !namespace.mounts_at(dir).into_iter().all(is_local)),
        );
        let parent = openat2(root.ok()?, path.parent()?, BARE, Mode::empty(), how).ok()?;
        Some(openat2(parent, path.file_name()?, BARE, Mode::empty(), ResolveFlags::NO_SYMLINKS))
    };
    match (open(&host.target, BARE, Mode::empty()), inside()) {
        (Ok(host), Some(Ok(held))) => {
            !differs(handle, &host, &held) && !differs(inode, &host, &held)
        }
        (Ok(_), Some(Err(Errno::STALE))) => false,
        _ => true,
    }
}

fn is_local(mount: &Mount) -> bool {
    mount.device.0 != 0 && mount.fstype != "fuseblk"
        || mount.fstype == "tmpfs"
        || mount.fstype == "btrfs"
}

fn differs<T: PartialEq>(read: fn(&OwnedFd) -> Option<T>, one: &OwnedFd, other: &OwnedFd) -> bool {
    read(one).zip(read(other)).is_some_and(|(one, other)| one != other)
}

fn inode(file: &OwnedFd) -> Option<u64> {
    let cached = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    Some(statx(file, "", cached, StatxFlags::INO).ok()?.stx_ino)
}

fn handle(file: &OwnedFd) -> Option<FileHandle> {
    let (mut handle, mut mount) = (FileHandle { length: 128, kind: 0, bytes: [0; 128] }, 0_i32);
    #[allow(unsafe_code, reason = "no crate that the agent uses wraps this call")]
    // SAFETY: the name ends with a zero, `handle` has the kernel's layout and as much room as its
    // `length` says, and `mount` is an integer. All three outlive the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            file.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    (result == 0).then_some(handle)
}
