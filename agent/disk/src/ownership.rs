//! Applies a pod's `fsGroup`: gives a volume's files to a group, with the modes that kubelet sets.

use mountwarden_core::{OwnershipPolicy, Target, VolumeMode};
use rustix::{
    fs::{self, AtFlags, Gid, Mode},
    io::Errno,
};

use crate::{
    Disk, Error, Result,
    dir::{Dir, Inode, Kind},
    layout::VolumeEntry,
    lookup::proc_path,
    walk::walk,
};

const FILE_BITS: u32 = 0o660;
const DIRECTORY_BITS: u32 = 0o2770;
const ACTION: &str = "change the group of";

impl Disk {
    /// Gives the files of a mounted target to the group `gid`, and lets it read and write them.
    ///
    /// The top directory changes last, so it matches only after a whole walk. `progress` gets the
    /// number of files done, after each. Other mounts inside the volume are left out. Files that
    /// the filesystem will not change are a warning, as with kubelet: NFS may squash root.
    pub fn own(
        &self,
        target: &Target,
        gid: u32,
        policy: OwnershipPolicy,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        own_tree(&self.open_volume(target, true)?, gid, policy, progress)
    }

    /// As [`own`](Self::own), for a driver that mounts nothing: the target may be a plain
    /// directory.
    pub fn own_unmounted(
        &self,
        target: &Target,
        gid: u32,
        policy: OwnershipPolicy,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        own_tree(&self.open_volume(target, false)?, gid, policy, progress)
    }

    fn open_volume(&self, target: &Target, must_be_mounted: bool) -> Result<Dir> {
        let root = self.managed_root()?;
        let entry = VolumeEntry::target(target);
        let refuse = |reason| Err(Error::refused(ACTION, &root.path().join(entry.path()), reason));
        if target.mode == VolumeMode::Block {
            return refuse("it is a block volume");
        }
        let dir = root.descend(&entry.dir)?.ok_or_else(|| root.missing(&entry.dir))?;
        let volume = dir.enter(entry.name)?.ok_or_else(|| dir.missing(entry.name))?;
        // The handle is checked, since a mount at the path may come or go at any time.
        if must_be_mounted && !volume.is_mount_root()? {
            return refuse("the volume is not mounted there");
        }
        Ok(volume)
    }
}

fn own_tree(
    volume: &Dir,
    gid: u32,
    policy: OwnershipPolicy,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    if gid == u32::MAX {
        return Err(Error::refused(ACTION, volume.path(), "4294967295 is not a group"));
    }
    let top = || volume.inode(".")?.ok_or_else(|| volume.missing("."));
    if policy == OwnershipPolicy::OnRootMismatch && is_owned(&top()?, gid) {
        return Ok(());
    }
    let (mut done, mut denied) = (0, 0_u64);
    let mut visit = |inode: &Inode, dir: &Dir, name: &std::ffi::OsStr| {
        match give(inode, gid) {
            Ok(()) => {}
            // Another pod deleted it just now.
            Err(Errno::NOENT | Errno::STALE) if dir.kind(name)?.is_none() => {}
            Err(Errno::PERM | Errno::ACCESS | Errno::ROFS | Errno::NOTSUP | Errno::INVAL) => {
                denied += 1
            }
            Err(errno) => return Err(Error::io(ACTION, &dir.path().join(name), errno)),
        }
        done += 1;
        progress(done);
        Ok(())
    };
    walk(volume, |entry| {
        entry.inode.map_or(Ok(()), |inode| visit(&inode, entry.parent, entry.name))
    })?;
    visit(&top()?, volume, ".".as_ref())?;
    if denied > 0 {
        tracing::warn!("{denied} files in {:?} may not be given to group {gid}", volume.path());
    }
    Ok(())
}

fn wanted_bits(inode: &Inode) -> u32 {
    match inode.kind() {
        Kind::Directory => DIRECTORY_BITS,
        Kind::Symlink => 0,
        _ => FILE_BITS,
    }
}

fn is_owned(inode: &Inode, gid: u32) -> bool {
    let bits = wanted_bits(inode);
    inode.stat.st_gid == gid && inode.stat.st_mode & bits == bits
}

/// Changes the file that the handle refers to, even if another file has taken its name.
fn give(inode: &Inode, gid: u32) -> rustix::io::Result<()> {
    if is_owned(inode, gid) {
        return Ok(());
    }
    let regrouped = match inode.stat.st_gid == gid {
        true => Ok(()),
        false => fs::chownat(&inode.fd, "", None, Some(Gid::from_raw(gid)), AtFlags::EMPTY_PATH),
    };
    if inode.kind() == Kind::Symlink {
        return regrouped;
    }
    // This also puts back the set-id bits that changing the group cleared.
    let mode = Mode::from_raw_mode(inode.stat.st_mode | wanted_bits(inode));
    regrouped.and(fs::chmod(proc_path(&inode.fd), mode))
}
