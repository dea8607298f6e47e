//! The mount calls, old and new, in the shapes that the tests need.

#![expect(unsafe_code, reason = "nix has no wrappers for the new mount API")]

use std::ffi::{CStr, CString};
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use linux_raw_sys::general::{self as linux, fsconfig_command as command};
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, c_long};
use nix::mount::{MsFlags, mount};

pub(crate) const NONE: Option<&str> = None;

/// Mounts a tmpfs on `target`, which it creates and returns.
pub(crate) fn tmpfs(target: impl Into<PathBuf>) -> PathBuf {
    let target = target.into();
    fs::create_dir_all(&target).unwrap();
    mount(Some("test"), &target, Some("tmpfs"), MsFlags::empty(), NONE).unwrap();
    target
}

/// A bind or a move.
pub(crate) fn attach(source: &Path, target: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(Some(source), target, NONE, flags, NONE)
}

/// A remount or a change of propagation.
pub(crate) fn set(target: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(NONE, target, NONE, flags, NONE)
}

/// A new tmpfs that is attached nowhere.
pub(crate) fn fsmount() -> nix::Result<OwnedFd> {
    // SAFETY: the string outlives the call.
    let context = owned(unsafe { libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), 1) })?;
    fsconfig(&context, command::FSCONFIG_CMD_CREATE, None)?;
    // SAFETY: the call takes only integers.
    owned(unsafe { libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), 1, 0) })
}

/// A copy of a tree that is attached nowhere.
pub(crate) fn open_tree(source: &Path) -> nix::Result<OwnedFd> {
    let flags = linux::OPEN_TREE_CLONE | linux::OPEN_TREE_CLOEXEC | linux::AT_RECURSIVE;
    // SAFETY: the string outlives the call.
    owned(unsafe { libc::syscall(libc::SYS_open_tree, AT_FDCWD, c(source).as_ptr(), flags) })
}

pub(crate) fn move_mount(tree: &OwnedFd, target: &Path, beneath: bool) -> nix::Result<()> {
    let flags =
        linux::MOVE_MOUNT_F_EMPTY_PATH | if beneath { linux::MOVE_MOUNT_BENEATH } else { 0 };
    let (tree, target) = (tree.as_raw_fd(), c(target));
    // SAFETY: the strings outlive the call.
    done(unsafe {
        libc::syscall(libc::SYS_move_mount, tree, c"".as_ptr(), AT_FDCWD, target.as_ptr(), flags)
    })
}

/// Sets and clears attributes on a whole tree.
pub(crate) fn mount_setattr(
    target: &Path,
    set: u32,
    clear: u32,
    propagation: MsFlags,
) -> nix::Result<()> {
    let attributes: [u64; 4] = [set.into(), clear.into(), propagation.bits(), 0];
    let (target, flags, size) = (c(target), linux::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the string and the attributes outlive the call.
    done(unsafe {
        let call = libc::SYS_mount_setattr;
        libc::syscall(call, AT_FDCWD, target.as_ptr(), flags, attributes.as_ptr(), size)
    })
}

/// Sets a tmpfs's size through `fspick`.
pub(crate) fn resize(target: &Path, kilobytes: u32) -> nix::Result<()> {
    // SAFETY: the string outlives the call.
    let context =
        owned(unsafe { libc::syscall(libc::SYS_fspick, AT_FDCWD, c(target).as_ptr(), 1) })?;
    let size = CString::new(format!("{kilobytes}k")).unwrap();
    fsconfig(&context, command::FSCONFIG_SET_STRING, Some((c"size", &size)))?;
    fsconfig(&context, command::FSCONFIG_CMD_RECONFIGURE, None)
}

fn fsconfig(context: &OwnedFd, command: command, pair: Option<(&CStr, &CStr)>) -> nix::Result<()> {
    let (key, value) = pair.map_or((null(), null()), |(key, value)| (key.as_ptr(), value.as_ptr()));
    // SAFETY: the strings outlive the call.
    done(unsafe {
        libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), command as u32, key, value, 0)
    })
}

fn c(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap()
}

fn done(result: c_long) -> nix::Result<()> {
    Errno::result(result).map(drop)
}

fn owned(result: c_long) -> nix::Result<OwnedFd> {
    // SAFETY: each caller passes the result of a call that returns a new descriptor.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
