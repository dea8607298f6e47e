//! Plain unmounts. A lazy or forced one would hide a volume that is still being written to.

use std::{
    ffi::OsStr,
    path::{Component, Path},
};

use rustix::{
    io::Errno,
    mount::{UnmountFlags, unmount},
};

use crate::{
    Disk, Error, Result,
    dir::{Dir, Kind},
    error::Doing,
    lookup::proc_path,
};

impl Disk {
    /// Unmounts the top mount at a path under the root, if there is one. It follows no symlink.
    pub fn unmount(&self, path: &Path) -> Result<()> {
        let root = self.managed_root()?;
        let inside = self.layout.relative(path);
        let inside = inside
            .as_deref()
            .filter(|path| path.components().all(|part| matches!(part, Component::Normal(_))));
        match inside.and_then(|path| path.parent().zip(path.file_name())) {
            // `pods` and `plugins` may be mounts, and are the administrator's.
            Some((parent, name)) if parent != Path::new("") => {
                root.enter(parent)?.map_or(Ok(()), |dir| unmount_in(&dir, name))
            }
            _ => Err(Error::refused("unmount", path, "no volume of this root can be there")),
        }
    }
}

/// Unmounts the top mount on an entry of `dir`, if there is one.
pub(crate) fn unmount_in(dir: &Dir, name: &OsStr) -> Result<()> {
    match unmount(proc_path(dir).join(name), UnmountFlags::NOFOLLOW) {
        // A mount that is locked in place gives EINVAL too.
        Err(Errno::INVAL | Errno::NOENT) if dir.kind(name)? != Some(Kind::Mount) => Ok(()),
        unmounted => unmounted.doing("unmount", &dir.path().join(name)),
    }
}
