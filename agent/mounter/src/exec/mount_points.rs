//! Makes mount points that the host lacks, without writing to the host's filesystems.
//!
//! A tmpfs stands in for the nearest directory that exists, with a bind of each of its entries. It
//! ends up read-only, so that no file is written to it and lost.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{self as sys, CWD, FileType, Mode, OFlags, StatVfsMountFlags},
    io::Errno,
    mount::*,
};

/// The places at which a missing mount point may be made.
#[derive(Default)]
pub(super) struct MountPoints {
    stand_ins: Vec<PathBuf>,
    /// The devices of those.
    devices: Vec<u64>,
    volumes: Vec<PathBuf>,
}

impl MountPoints {
    /// Makes a directory or a file at `path`, if nothing is there. Returns its real path.
    pub(super) fn make(&mut self, path: &Path, is_dir: bool) -> io::Result<PathBuf> {
        let path = Path::new("/").join(path);
        let existing = path.ancestors().find(|it| it.exists()).unwrap_or("/".as_ref());
        let (missing, real) =
            (path.strip_prefix(existing).unwrap_or(&path), existing.canonicalize()?);
        let point = PathBuf::from_iter(real.components().chain(missing.components()));
        if point.parent().is_none() || missing.components().any(|it| it == Component::ParentDir) {
            return Err(io::Error::other("it is no place for a mount"));
        }
        if point != real {
            let is_ours = self.volumes.iter().any(|volume| real.starts_with(volume))
                || self.devices.contains(&fs::metadata(&real)?.dev());
            if !is_ours {
                self.stand_in_for(&real)?;
            }
            fs::create_dir_all(point.parent().unwrap_or(&real))?;
            if is_dir { fs::create_dir(&point)? } else { drop(File::create_new(&point)?) }
        }
        self.volumes.push(point.clone());
        Ok(point)
    }

    /// The directories that a tmpfs stands in for.
    pub(super) fn stand_ins(&self) -> &[PathBuf] {
        &self.stand_ins
    }

    fn stand_in_for(&mut self, path: &Path) -> io::Result<()> {
        let (old, entries) =
            (File::open(path)?, fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?);
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "mode", format!("{:o}", old.metadata()?.mode() & 0o7777))?;
        fsconfig_create(&context)?;
        let new = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        move_mount(&new, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        for name in entries.iter().map(fs::DirEntry::file_name) {
            match carry_over(&old, &new, &name) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(io::Error::other(format!(
                        "can't bind {:?}: {error}",
                        path.join(name)
                    )));
                }
                _ => {}
            }
        }
        // A lookup never crosses a mount on the root directory itself.
        if path.parent().is_none() {
            rustix::process::fchdir(&new)?;
            rustix::process::chroot(".")?;
        }
        self.devices.push(sys::fstat(&new)?.st_dev);
        self.stand_ins.push(path.into());
        Ok(())
    }
}

fn carry_over(old: &File, new: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match sys::readlinkat(old, name, Vec::new()) {
        Ok(target) => return Ok(sys::symlinkat(target, new, name)?),
        Err(Errno::INVAL) => {}
        Err(errno) => return Err(errno.into()),
    }
    let copy = copy_of(old, name)?;
    // It may be a mount whose server is gone, which only the kernel's cache can describe.
    let cached = sys::AtFlags::EMPTY_PATH | sys::AtFlags::STATX_DONT_SYNC;
    let found = sys::statx(&copy, "", cached, sys::StatxFlags::TYPE);
    if found.is_ok_and(|it| !FileType::from_raw_mode(it.stx_mode.into()).is_dir()) {
        sys::openat(new, name, OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?;
    } else {
        sys::mkdirat(new, name, Mode::RWXU)?;
    }
    Ok(move_mount(&copy, "", new, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// A detached bind of what is at `name` in `dir`, with the mounts inside it.
pub(super) fn copy_of(dir: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_NO_AUTOMOUNT;
    Ok(open_tree(dir, name, flags)?)
}

/// Makes one mount read-only, and keeps its other restrictions.
pub(super) fn make_read_only(path: &Path) -> io::Result<()> {
    let restrictions =
        StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept =
        MountFlags::from_bits_truncate((sys::statvfs(path)?.f_flag & restrictions).bits() as u32);
    Ok(mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | kept, "")?)
}
