//! Hands a published block device to its pod, as kubelet does: a bind, a loop device and a symlink.

use std::{fs::File, os::unix::ffi::OsStrExt, path::Path};

use mountwarden_core::{Target, VolumeDir, VolumeMode};
use rustix::{
    fs::{self, FileType, Mode, OFlags},
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use crate::{
    Disk, Error, Result,
    dir::{DIR_MODE, Dir, Inode, Kind, retry_on_removal},
    error::Doing,
    layout::{self, VolumeEntry},
    lookup::proc_path,
    loopdev,
    restore::create_map_file,
    unmount::unmount_in,
};

impl Disk {
    /// Binds a block target's device to its map, holds it with a loop device so that its number
    /// can't pass to another disk, and links it into the pod's directory.
    pub fn map(&self, target: &Target) -> Result<()> {
        let root = self.block_root(target)?;
        let published = VolumeEntry::target(target);
        let dir = root.descend(&published.dir)?.ok_or_else(|| root.missing(&published.dir))?;
        let device = block_device(&dir, published.name)?;

        let map = VolumeEntry::map(target);
        let maps = retry_on_removal(|| create_map_file(&root, target))?;
        let path = maps.path().join(map.name);
        let is_mounted = || Ok::<_, Error>(maps.kind(map.name)? == Some(Kind::Mount));
        let is_current = |bound: Inode| bound.stat.st_rdev == device.stat.st_rdev;
        if is_mounted()? && !block_device(&maps, map.name).is_ok_and(is_current) {
            release(&maps, map.name)?;
        }
        if !is_mounted()? {
            bind(&device, &maps, map.name)?;
        }
        if loopdev::holders(&path)?.is_empty() {
            let bound = block_device(&maps, map.name)?;
            loopdev::hold(&File::open(proc_path(&bound.fd)).doing("open", &path)?, &path)?;
        }

        let resolved = std::fs::read_link(proc_path(&device.fd)).doing("resolve", dir.path())?;
        retry_on_removal(|| link(&root, &VolumeEntry::link(target), &resolved))
    }

    /// Fails if a loop device still holds a map of this directory's block volume.
    pub fn refuse_loops(&self, volume_dir: &VolumeDir) -> Result<()> {
        let Some(volume) = layout::block_volume(volume_dir) else { return Ok(()) };
        let maps = self.layout.in_table(layout::block_dir(volume));
        match loopdev::any_below(&maps)? {
            true => Err(Error::refused("unstage", &maps, "a loop device still holds its device")),
            false => Ok(()),
        }
    }

    /// Undoes [`map`](Self::map), however far it got, and whether kubelet or the agent did it. The
    /// empty map file stays until the directory is removed.
    pub fn unmap(&self, target: &Target) -> Result<()> {
        let root = self.block_root(target)?;
        let (map, link) = (VolumeEntry::map(target), VolumeEntry::link(target));
        loopdev::release(&root.path().join(map.path()))?;
        if let Some(dir) = root.descend(&link.dir)?
            && dir.kind(link.name)? == Some(Kind::Symlink)
        {
            dir.unlink(link.name)?;
        }
        root.descend(&map.dir)?.map_or(Ok(()), |maps| release(&maps, map.name))
    }

    fn block_root(&self, target: &Target) -> Result<Dir> {
        if target.mode != VolumeMode::Block {
            let path = self.layout.pod_path(target);
            return Err(Error::refused("map", &path, "it is not a block volume"));
        }
        self.refuse_reserved(&target.dir)?;
        self.managed_root()
    }
}

/// The device that an entry leads to. Drivers publish a bind, a node or a symlink.
fn block_device(dir: &Dir, name: &str) -> Result<Inode> {
    let path = dir.path().join(name);
    let fd = fs::openat(dir, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let inode = fd.and_then(Inode::new).doing("find the device at", &path)?;
    match FileType::from_raw_mode(inode.stat.st_mode) {
        FileType::BlockDevice => Ok(inode),
        _ => Err(Error::refused("map", &path, "it is no block device; see the driver's log")),
    }
}

fn bind(device: &Inode, maps: &Dir, name: &str) -> Result<()> {
    let path = maps.path().join(name);
    let file = match maps.inode(name)? {
        Some(file) if matches!(file.kind(), Kind::EmptyFile | Kind::Device) => file,
        _ => return Err(Error::refused("cover", &path, "it is not an empty file; move it away")),
    };
    let clone = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let attach = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    open_tree(&device.fd, "", clone)
        .and_then(|tree| move_mount(&tree, "", &file.fd, "", attach))
        .doing("bind the device to", &path)
}

/// Takes the loop devices and then the binds off a map.
fn release(maps: &Dir, name: &str) -> Result<()> {
    loopdev::release(&maps.path().join(name))?;
    while maps.kind(name)? == Some(Kind::Mount) {
        unmount_in(maps, name.as_ref())?;
    }
    Ok(())
}

fn link(root: &Dir, entry: &VolumeEntry, device: &Path) -> Result<()> {
    let dir = root.create(&entry.dir, DIR_MODE)?;
    match fs::readlinkat(&dir, entry.name, Vec::new()) {
        Ok(old) if old.as_bytes() == device.as_os_str().as_bytes() => return Ok(()),
        Ok(_) => dir.unlink(entry.name)?,
        Err(_) => {}
    }
    fs::symlinkat(device, &dir, entry.name).doing("create the link", &dir.path().join(entry.name))
}
