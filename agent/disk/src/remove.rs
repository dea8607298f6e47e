//! Removes a directory from the disk, by rmdir and by unlinking files that hold no data.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use mountwarden_core::{DirName, PodUid, Removal, Target, VolumeDir, VolumeMode};

use crate::{
    Disk, Error, KubeletPath, RECORD_LIMIT, Result,
    dir::{Dir, Kind, SmallFile, draft},
    layout::{
        self, CSI, DATA, MAPS, POD_DEVICES, POD_VOLUMES, PODS, RECORD, SUBPATHS, VolumeEntry,
    },
    rescue::{Rescue, is_placeholder, refuse_mounts},
    scan::block_users,
    walk::walk,
};

impl Disk {
    /// Removes a directory at which nothing is mounted, and then each parent that this leaves
    /// empty. It succeeds if the directory is already gone.
    ///
    /// [`Removal::Everything`] first moves any files to a new directory, which is returned.
    /// [`Removal::EmptyDirectories`] fails with [`Error::Remains`] if it meets one, and so does a
    /// repair.
    pub fn remove(&self, volume_dir: &VolumeDir, removal: &Removal) -> Result<Option<PathBuf>> {
        let root = self.managed_root()?;
        let _shared = self.lock_shared(volume_dir)?;
        self.durable().remove(volume_dir);
        let mut remover = Remover { root: &root, volume_dir, known: false, rescue: None };
        if let Removal::Everything { late } = removal {
            remover.known = true;
            if !self.repairs() {
                if let Some(record) = late {
                    self.notes.note_late(volume_dir, record);
                }
                remover.rescue = Some(Rescue::new(&root, volume_dir));
            }
        }
        remover.volume_dir()?;
        match volume_dir {
            // kubelet made this pod's directory, so it may have directories of any kind of volume.
            VolumeDir::Pod(pod) if self.repairs() => {
                root.descend(PODS)?
                    .map_or(Ok(()), |dir| remove_empty_tree(&dir, pod.as_str().as_ref()))?;
            }
            _ => self.notes.drop_pending(volume_dir),
        }
        Ok(remover.rescue.and_then(|rescue| rescue.destination(&self.layout)))
    }

    /// Clears what a crash can leave and no directory owns: empty directories of drivers, and old
    /// notes and markers. Call it at boot. A failure is a warning.
    pub fn tidy(&self) {
        let tidied = self.managed_root().and_then(|root| {
            self.notes.prune();
            prune_devices(&root)?;
            for name in root.descend(PODS)?.map_or(Ok(Vec::new()), |pods| pods.names())? {
                // A pod's directory that can't be read is a problem of the scan's.
                _ = name
                    .to_str()
                    .and_then(|it| PodUid::new(it).ok())
                    .map(|pod| self.note_mounted(&pod));
            }
            let Some(csi) = root.descend(CSI)? else { return Ok(()) };
            csi.names()?.iter().try_for_each(|driver| csi.remove_dir(driver).map(drop))
        });
        if let Err(error) = tidied {
            tracing::warn!("{error}");
        }
    }
}

/// Removes the mount point at `path` of a volume that is not CSI's, and the directories of `binds`.
pub(crate) fn plugin_volume(root: &Dir, path: &Path, binds: KubeletPath) -> Result<()> {
    let (Some(volume_dir), Some(parent), Some(name)) =
        (binds.volume_dir(), path.parent(), path.file_name())
    else {
        return Ok(());
    };
    let rescue = Some(Rescue::new(root, &volume_dir));
    let mut remover = Remover { root, volume_dir: &volume_dir, known: true, rescue };
    if let VolumeDir::Target(target) = &volume_dir {
        remover.subpaths_of(target)?;
    }
    let Some(parent) = root.descend(parent)? else { return Ok(()) };
    refuse_mounts(&parent, name)?;
    remover.stray(&parent, name)
}

struct Remover<'a> {
    root: &'a Dir,
    volume_dir: &'a VolumeDir,
    /// The directory's volume is known, so its record and placeholders may be removed.
    known: bool,
    /// Where other files are moved to. Without it, no other file is touched.
    rescue: Option<Rescue<'a>>,
}

impl Remover<'_> {
    fn volume_dir(&mut self) -> Result<()> {
        let entry = VolumeEntry::of(self.volume_dir);
        match self.volume_dir {
            VolumeDir::Pod(_) => {}
            VolumeDir::Target(target @ Target { mode: VolumeMode::Block, .. }) => {
                // The map file shows that the pod has the volume, so it is removed last.
                self.entries(&[VolumeEntry::link(target), entry, VolumeEntry::map(target)])?;
            }
            VolumeDir::Target(target) => {
                self.refuse_mounts(&entry)?;
                self.subpaths_of(target)?;
                self.record_dir(&entry.dir, Some(entry.name))?;
            }
            VolumeDir::Stage(_) if layout::block_volume(self.volume_dir).is_some() => {
                self.entries(&[entry])?
            }
            VolumeDir::Stage(_) => {
                self.record_dir(&entry.dir, Some(entry.name))?;
                self.root.prune(&entry.dir, CSI)?;
            }
        }
        // The pod's directory goes before a shared record, which would not lead back to it.
        self.volume_dir.pod().map_or(Ok(()), |pod| prune_pod(self.root, pod))?;
        layout::block_volume(self.volume_dir).map_or(Ok(()), |volume| self.shared(volume))
    }

    fn refuse_mounts(&self, entry: &VolumeEntry) -> Result<()> {
        self.root
            .descend(&entry.dir)?
            .map_or(Ok(()), |dir| refuse_mounts(&dir, entry.name.as_ref()))
    }

    fn entries(&mut self, entries: &[VolumeEntry]) -> Result<()> {
        entries.iter().try_for_each(|entry| self.refuse_mounts(entry))?;
        for entry in entries {
            if let Some(dir) = self.root.descend(&entry.dir)? {
                self.mount_point(&dir, entry.name.as_ref())?;
            }
        }
        Ok(())
    }

    /// Removes something that was made to be mounted on.
    fn mount_point(&mut self, dir: &Dir, name: &OsStr) -> Result<()> {
        match dir.kind(name)? {
            Some(kind) if self.known && is_placeholder(self.volume_dir, kind) => dir.unlink(name),
            Some(_) => self.stray(dir, name),
            None => Ok(()),
        }
    }

    /// Gets an entry out of the way without destroying any file in it.
    fn stray(&mut self, dir: &Dir, name: &OsStr) -> Result<()> {
        if dir.remove_dir(name)? {
            return Ok(());
        }
        match &mut self.rescue {
            Some(rescue) => rescue.take(dir, name),
            None => remove_empty_tree(dir, name),
        }
    }

    fn subpaths_of(&mut self, target: &Target) -> Result<()> {
        let binds = VolumeEntry::subpaths(target);
        self.subpaths(&binds)?;
        self.root.prune(&binds.dir, layout::pod_dir(&target.pod).join(SUBPATHS))
    }

    /// Removes `<volume>/<container>/<index>`, where each index was a mount point.
    fn subpaths(&mut self, entry: &VolumeEntry) -> Result<()> {
        self.refuse_mounts(entry)?;
        let Some(parent) = self.root.descend(&entry.dir)? else { return Ok(()) };
        if self.known && parent.kind(entry.name)? == Some(Kind::Directory) {
            let Some(volume) = parent.child(entry.name)? else { return Ok(()) };
            for name in volume.names()? {
                if let Ok(Some(container)) = volume.child(&name) {
                    remove_placeholders(&container)?;
                    volume.remove_dir(&name)?;
                }
            }
        }
        self.stray(&parent, entry.name.as_ref())
    }

    /// Empties and removes the directory of a record, which goes last.
    fn record_dir(&mut self, path: &Path, mount_point: Option<&str>) -> Result<()> {
        let Some(dir) = self.root.descend(path)? else { return Ok(()) };
        let names = dir.names()?;
        names.iter().try_for_each(|name| refuse_mounts(&dir, name))?;
        let own = [draft(RECORD), RECORD.to_owned()];
        if let Some(name) = mount_point {
            self.mount_point(&dir, name.as_ref())?;
        }
        for name in names.iter().filter(|&name| own.iter().all(|own| name != own.as_str())) {
            self.stray(&dir, name)?;
        }
        for name in &own {
            match dir.read(name, RECORD_LIMIT)? {
                // A draft is the agent's own file, and no CSI call was ever based on one.
                SmallFile::Content(_) if self.known || name != RECORD => dir.unlink(name)?,
                _ => self.stray(&dir, name.as_ref())?,
            }
        }
        self.remove_emptied(path)
    }

    /// Removes a directory that should be empty by now.
    fn remove_emptied(&self, path: &Path) -> Result<()> {
        self.root.prune(path, path.parent().unwrap_or(path))?;
        match self.root.descend(path)? {
            Some(dir) => Err(Error::Remains { path: dir.path().into(), names: dir.names()? }),
            None => Ok(()),
        }
    }

    /// Removes what the directories of a block volume share, if this was the last of them. Until
    /// then even its empty directories stay: a driver may be about to publish into one.
    fn shared(&mut self, volume: &DirName) -> Result<()> {
        if !block_users(self.root, volume)?.is_empty() {
            return Ok(());
        }
        self.remove_emptied(&layout::publish_dir(volume))?;
        let path = layout::block_dir(volume);
        if let Some(dir) = self.root.descend(&path)? {
            self.stray(&dir, MAPS.as_ref())?;
            for name in dir.names()?.iter().filter(|&name| name != DATA) {
                self.stray(&dir, name)?;
            }
            self.record_dir(&path.join(DATA), None)?;
            self.remove_emptied(&path)?;
        }
        prune_devices(self.root)
    }
}

/// Removes the empty files and empty directories in `dir`.
fn remove_placeholders(dir: &Dir) -> Result<()> {
    dir.names()?.iter().try_for_each(|name| match dir.kind(name)? {
        Some(Kind::EmptyFile) => dir.unlink(name),
        _ => dir.remove_dir(name).map(drop),
    })
}

/// Removes a tree that is directories all the way down. Any other is left whole.
fn remove_empty_tree(dir: &Dir, name: &OsStr) -> Result<()> {
    let remains = |dir: &Dir| Err(Error::Remains { path: dir.path().into(), names: dir.names()? });
    let tree = match dir.child(name) {
        Err(Error::NotADirectory(_)) => return remains(dir),
        tree => tree?,
    };
    let Some(tree) = tree else { return Ok(()) };
    walk(&tree, |entry| match entry.inode.map(|inode| inode.kind()) {
        Some(Kind::Directory) => Ok(()),
        _ => remains(entry.parent),
    })?;
    walk(&tree, |entry| entry.parent.remove_dir(entry.name).map(drop))?;
    if dir.remove_dir(name)? { Ok(()) } else { remains(&tree) }
}

fn prune_pod(root: &Dir, pod: &PodUid) -> Result<()> {
    let dir = layout::pod_dir(pod);
    [POD_VOLUMES, POD_DEVICES, SUBPATHS]
        .iter()
        .try_for_each(|part| root.prune(&dir.join(part), PODS))
}

fn prune_devices(root: &Dir) -> Result<()> {
    let dir = layout::devices_dir();
    [layout::STAGING, layout::PUBLISH].iter().try_for_each(|part| root.prune(&dir.join(part), CSI))
}
