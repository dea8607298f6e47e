//! Tells two NFS mounts apart that mountinfo shows alike.
//!
//! An export that is made anew has the old one's device number, source and root. Only its file
//! handle differs, and the kernel gives that without a word to the server.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use mountwarden_mounts::Mount;
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat2},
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
/// any other filesystem than NFS, and wherever it can't look without crossing another volume.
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
        let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let parent = openat2(root.ok()?, path.parent()?, BARE, Mode::empty(), how).ok()?;
        Some(openat2(parent, path.file_name()?, BARE, Mode::empty(), ResolveFlags::NO_SYMLINKS))
    };
    match (open(&host.target, BARE, Mode::empty()), inside()) {
        (Ok(host), Some(Ok(held))) => handle(&host).zip(handle(&held)).is_none_or(|(a, b)| a == b),
        (Ok(_), Some(Err(Errno::STALE))) => false,
        _ => true,
    }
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
