//! One mount, as mountinfo shows it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// One line of mountinfo, unescaped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// mountinfo's id. The kernel reuses it as soon as the mount is gone.
    pub id: u64,
    /// The id of the mount that this one is attached to, which may be outside the table.
    pub parent_id: u64,
    /// The filesystem's major and minor device number.
    pub device: (u32, u32),
    /// What part of the filesystem is mounted. It ends in `//deleted` once that is unlinked.
    pub root: PathBuf,
    /// The mount point.
    pub target: PathBuf,
    /// The options of this mount alone, such as `rw,nosuid,relatime`.
    pub options: String,
    /// How mounts below this one spread.
    pub propagation: Propagation,
    /// The filesystem's type, with its subtype after a dot.
    pub fstype: OsString,
    /// What was mounted, in the filesystem's own terms. It may be empty.
    pub source: OsString,
    /// The options of the filesystem, which all its mounts share. A watcher that was opened with
    /// [`Watcher::open_lazily`](crate::Watcher::open_lazily) may learn some of them late.
    pub super_options: OsString,
}

impl Mount {
    /// Those of [`Self::super_options`] that follow the flags which every filesystem has.
    pub(crate) fn filesystem_options(&self) -> impl Iterator<Item = &OsStr> {
        const FLAGS: [&str; 6] = ["rw", "ro", "sync", "dirsync", "mand", "lazytime"];
        let options = self.super_options.as_bytes().split(|&byte| byte == b',');
        options.map(OsStr::from_bytes).skip_while(|option| FLAGS.iter().any(|flag| option == flag))
    }
}

/// A mount's part in propagation. The default is a private mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Propagation {
    /// The peer group that it shares mounts with.
    pub shared: Option<u64>,
    /// The peer group that it receives mounts from.
    pub master: Option<u64>,
    /// Whether it refuses to be the source of a bind.
    pub unbindable: bool,
}
