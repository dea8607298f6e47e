//! The system calls that eBPF saw, and who made them.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use mountwarden_ebpf_events::PATH_MAX;

/// A system call that can change a mount table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Syscall {
    /// `mount`, which also binds, moves, remounts and sets propagation.
    Mount,
    /// `umount2`.
    Umount,
    /// `move_mount`, which attaches what `fsmount` or `open_tree` made, or moves a mount.
    MoveMount,
    /// `mount_setattr`.
    MountSetattr,
    /// `fsconfig`. By default, only its failures and its remounts are reported.
    Fsconfig,
    /// `pivot_root`.
    PivotRoot,
    /// `fsopen`. It and those below are not among [the default](crate::ReportedCalls::Changes).
    Fsopen,
    /// `fspick`.
    Fspick,
    /// `fsmount`.
    Fsmount,
    /// `open_tree`.
    OpenTree,
}

impl Syscall {
    /// The kernel's name for it.
    #[must_use]
    pub fn name(self) -> &'static str {
        match self {
            Self::Mount => "mount",
            Self::Umount => "umount",
            Self::MoveMount => "move_mount",
            Self::MountSetattr => "mount_setattr",
            Self::Fsconfig => "fsconfig",
            Self::PivotRoot => "pivot_root",
            Self::Fsopen => "fsopen",
            Self::Fspick => "fspick",
            Self::Fsmount => "fsmount",
            Self::OpenTree => "open_tree",
        }
    }
}

impl fmt::Display for Syscall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Who changed a mount, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cause {
    /// The process, not the thread, as the watcher's PID namespace numbers it. `None` for a
    /// process outside that namespace.
    pub pid: Option<u32>,
    /// The process's name, which it chooses itself.
    pub comm: OsString,
    /// `None` if it was in no traced call, as when it removed a mount point or exited.
    pub syscall: Option<Syscall>,
    /// The parent process, numbered as `pid` is.
    pub parent: Option<u32>,
    /// The parent's name.
    pub parent_comm: OsString,
    /// The thread, numbered as `pid` is.
    pub thread: Option<u32>,
    /// The inode number of the thread's mount namespace.
    pub mount_namespace: u64,
    /// The process's real user id on the host.
    pub uid: u32,
    /// The inode number of its cgroup in the unified hierarchy.
    pub cgroup: u64,
    /// When its call began, on `CLOCK_MONOTONIC`. A change and the call that made it have the same.
    pub began: Duration,
}

/// A mount call that returned, with or without success.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Who called what.
    pub cause: Cause,
    /// The target as the caller wrote it: it may be relative, and belongs to the caller's
    /// namespace. Empty if the call took a descriptor instead.
    pub path: PathBuf,
    /// The call's flags, or `fsconfig`'s command.
    pub flags: u64,
    /// 0, or the positive error number.
    pub errno: i32,
    /// Whether the caller was in the watched namespace.
    pub in_namespace: bool,
    /// When it returned, on `CLOCK_MONOTONIC`.
    pub time: Duration,
    /// What else the caller passed.
    pub arguments: Arguments,
    /// The descriptor that the call gave, if it is one that does.
    pub opened: Option<i32>,
}

/// A call's arguments besides its target and flags. One that the call lacks is empty.
///
/// The source and the options can hold passwords, so `Debug` leaves them out.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arguments {
    /// What `mount` or `move_mount` was to mount, bind or move.
    pub source: OsString,
    /// The filesystem's type for `mount` and `fsopen`, and the key for `fsconfig`.
    pub name: OsString,
    /// The options for `mount`, and the value for `fsconfig`.
    pub options: OsString,
    /// The descriptor that a call of the new mount API works on, or that its path starts from.
    pub descriptor: Option<i32>,
    /// The `MOUNT_ATTR_*` flags that `fsmount` or `mount_setattr` sets.
    pub set: u64,
    /// Those that `mount_setattr` clears.
    pub cleared: u64,
    /// The `MS_*` flag of the propagation that it sets.
    pub propagation: u64,
}

impl fmt::Debug for Arguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arguments").field("name", &self.name).finish_non_exhaustive()
    }
}

/// A mount call that has not returned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PendingCall {
    /// Who called what.
    pub cause: Cause,
    /// The call's flags, or `fsconfig`'s command.
    pub flags: u64,
    /// Whether the caller is in the watched namespace.
    pub in_namespace: bool,
    pub(crate) path_address: u64,
}

impl PendingCall {
    /// The target as the caller wrote it, read from its memory. That takes the right to trace it.
    #[must_use]
    pub fn read_path(&self) -> Option<PathBuf> {
        let memory = File::open(format!("/proc/{}/mem", self.cause.pid?)).ok()?;
        let mut bytes = vec![0; PATH_MAX];
        let read = memory.read_at(&mut bytes, self.path_address).ok()?;
        bytes.truncate(bytes[..read].iter().position(|&byte| byte == 0)?);
        Some(OsString::from_vec(bytes).into())
    }
}
