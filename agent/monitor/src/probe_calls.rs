//! The system calls by which a probe looks at a mount. None reads a file, writes or changes a time.

use std::{
    ffi::OsStr,
    os::fd::{AsRawFd, OwnedFd},
};

use mountwarden_audit::Usage;
use rustix::{
    fs::{self, AtFlags, CWD, Mode, OFlags, StatxFlags},
    io::{Errno, Result},
    mount::{OpenTreeFlags, open_tree},
};

/// A filesystem's major and minor device numbers.
pub(crate) type Device = (u32, u32);

/// An [`Answer`] as a worker sends it.
pub(crate) type Words = [u64; 7];

/// What a probe has found at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Working(Device, Usage),
    /// A call failed with this error number.
    Failed(i32),
    /// The path has gone, which says nothing of the filesystem.
    Absent,
}

impl Answer {
    pub(crate) fn of_lookup(errno: &Errno) -> Self {
        if *errno == Errno::NOENT { Self::Absent } else { Self::Failed(errno.raw_os_error()) }
    }

    pub(crate) fn into_words(self) -> Words {
        match self {
            Self::Working((major, minor), Usage { bytes, free_bytes, inodes, free_inodes }) => {
                [0, major.into(), minor.into(), bytes, free_bytes, inodes, free_inodes]
            }
            Self::Failed(errno) => [errno.unsigned_abs().into(); 7],
            Self::Absent => [u64::MAX; 7],
        }
    }

    pub(crate) fn from_words(words: Words) -> Self {
        let [errno, major, minor, bytes, free_bytes, inodes, free_inodes] = words;
        match (i32::try_from(errno), u32::try_from(major), u32::try_from(minor)) {
            (Ok(0), Ok(major), Ok(minor)) => {
                Self::Working((major, minor), Usage { bytes, free_bytes, inodes, free_inodes })
            }
            (Ok(errno), ..) => Self::Failed(errno),
            _ => Self::Absent,
        }
    }
}

/// The mount at a path.
///
/// An unmount fails while any call holds the mount. So this is a clone, which holds only the
/// filesystem, unless the agent may not clone it. A filesystem is flushed only once its last clone
/// has gone, so no call here may wait for a disk, unless the filesystem is frozen and so is clean.
pub(crate) struct Handle {
    fd: OwnedFd,
    pub(crate) is_clone: bool,
}

impl Handle {
    pub(crate) fn open(path: &OsStr) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_NO_AUTOMOUNT
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        match open_tree(CWD, path, flags) {
            Err(Errno::PERM | Errno::ACCESS | Errno::NOSYS | Errno::INVAL | Errno::NOSPC) => {
                let fd = fs::open(path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
                Ok(Self { fd, is_clone: false })
            }
            clone => Ok(Self { fd: clone?, is_clone: true }),
        }
    }

    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    /// Asks the filesystem itself, past the kernel's caches.
    pub(crate) fn stat(&self) -> Answer {
        self.try_stat().unwrap_or_else(|errno| Answer::Failed(errno.raw_os_error()))
    }

    fn try_stat(&self) -> Result<Answer> {
        let flags = AtFlags::STATX_FORCE_SYNC | AtFlags::EMPTY_PATH;
        let status = fs::statx(&self.fd, "", flags, StatxFlags::BASIC_STATS)?;
        let room = fs::fstatvfs(&self.fd)?;
        let usage = Usage {
            bytes: room.f_blocks.saturating_mul(room.f_frsize),
            free_bytes: room.f_bavail.saturating_mul(room.f_frsize),
            inodes: room.f_files,
            free_inodes: room.f_ffree,
        };
        Ok(Answer::Working((status.stx_dev_major, status.stx_dev_minor), usage))
    }

    /// Returns once the filesystem is not frozen.
    ///
    /// The kernel waits for a thaw before it looks at an attribute's name. No filesystem has a
    /// namespace of this name, so the call is then refused and changes nothing. The wait can't be
    /// interrupted, so it is made only through a clone.
    pub(crate) fn await_thaw(self) {
        if self.is_clone {
            let _ = fs::removexattr(self.path(), "mountwarden.probe");
        }
    }
}
