//! Looks for files that a repair, or the teardown that it sets off, would cover or erase.

use std::{borrow::Cow, ffi::OsString, path::Path};

use mountwarden_core::{PodUid, Stage, VolumeDir};

use crate::{
    Disk, Error, Result,
    dir::{Dir, Kind},
    layout::{PODS, VolumeEntry},
    rescue::is_placeholder,
    walk::walk,
};

/// The plugins whose directories kubelet deletes with all that a pod has put there.
const SCRATCH: [&str; 2] = ["kubernetes.io~empty-dir", "kubernetes.io~git-repo"];
/// The plugins whose files kubelet writes itself, and CSI, whose targets are checked one by one.
const SKIPPED: [&str; 5] = [
    "kubernetes.io~configmap",
    "kubernetes.io~secret",
    "kubernetes.io~projected",
    "kubernetes.io~downward-api",
    "kubernetes.io~csi",
];

impl Disk {
    /// Fails with [`Error::Remains`] if anybody's files lie at a directory's path, or beneath its
    /// mount.
    pub fn refuse_strays(&self, volume_dir: &VolumeDir) -> Result<()> {
        let Some(root) = self.root()? else { return Ok(()) };
        let Some((dir, name)) = self.bare_place(&root, volume_dir)? else { return Ok(()) };
        match (dir.kind(name)?, volume_dir) {
            // No pod is given a bind of a block volume's staging directory.
            (_, VolumeDir::Stage(Stage::Block(_))) => Ok(()),
            (Some(Kind::Directory), VolumeDir::Stage(_)) => {
                in_child(&dir, name, refuse_staged_files)
            }
            (Some(Kind::Directory), _) => in_child(&dir, name, refuse_files),
            (Some(kind), _) if !is_placeholder(volume_dir, kind) => Err(remains(&dir, name)),
            _ => Ok(()),
        }
    }

    /// Readies a pod's volume for a mount, or fails if files lie in its place.
    ///
    /// kubelet makes the directories of a subPath on a bare volume. Once a mount covered them, they
    /// would keep the volume's directory from ever being removed, so they go first.
    pub fn clear_for_mount(&self, path: &Path) -> Result<()> {
        let bare = match self.managed_root()?.descend(self.inside("clear", path)?) {
            Ok(Some(bare)) => bare,
            Ok(None) | Err(Error::Mounted(_) | Error::NotADirectory(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        self.refuse_files_of_pods(&bare, path)?;
        walk(&bare, |entry| entry.parent.remove_dir(entry.name).map(drop))
    }

    /// The same as [`Self::refuse_strays`] for one subdirectory of a staging directory. If there is no such subdirectory,
    /// nothing shows that the driver uses one, and the whole staging directory counts.
    pub(crate) fn refuse_files_in_subdir(&self, stage: &VolumeDir, subdir: &str) -> Result<()> {
        let Some(root) = self.root()? else { return Ok(()) };
        let path = VolumeEntry::of(stage).path();
        let subdir =
            root.descend(path).and_then(|dir| dir.map_or(Ok(None), |dir| dir.child(subdir)));
        match subdir {
            Ok(Some(subdir)) => refuse_files(&subdir),
            _ => self.refuse_strays(stage),
        }
    }

    /// As [`Self::refuse_strays`], for each of a pod's storage volumes that is not CSI's, going by its directory.
    pub fn refuse_strays_of_other_plugins(&self, pod: &PodUid) -> Result<()> {
        let is_storage = |name: &OsString| !SCRATCH.iter().chain(&SKIPPED).any(|it| name == it);
        let Some(volumes) = self.volumes_of(pod)? else { return Ok(()) };
        for plugin in volumes.names()?.iter().filter(|name| is_storage(name)) {
            in_child(&volumes, plugin, |plugin| {
                let bare = plugin.beneath_mounts()?;
                bare.names()?.iter().try_for_each(|name| in_child(&bare, name, refuse_files))
            })?;
        }
        Ok(())
    }

    /// Fails with [`Error::Scratch`] if an `emptyDir` of a pod holds a file. It enters those that
    /// are in memory.
    pub fn refuse_scratch_files(&self, pod: &PodUid) -> Result<()> {
        let Some(volumes) = self.volumes_of(pod)? else { return Ok(()) };
        let refuse = |plugin: &Dir| {
            let enter = |name| plugin.enter(name)?.map_or(Ok(()), |dir| refuse_files(&dir));
            plugin.names()?.into_iter().try_for_each(enter)
        };
        match SCRATCH.iter().try_for_each(|plugin| in_child(&volumes, plugin, refuse)) {
            Err(Error::Remains { path, names }) => Err(Error::Scratch(path.join(&names[0]))),
            other => other,
        }
    }

    /// Fails with [`Error::Remains`] if the mount at a path under the root shows a file. Call it
    /// only for a bind of the node's own disk, which can't hang.
    pub fn refuse_files_in_bind(&self, path: &Path) -> Result<()> {
        let inside = self.inside("look into", path)?;
        let dir = self.root()?.map_or(Ok(None), |root| root.enter(inside))?;
        dir.map_or(Ok(()), |dir| self.refuse_files_of_pods(&dir, path))
    }

    /// kubelet keeps a file of its own beneath an iSCSI volume's global mount, to log out by.
    fn refuse_files_of_pods(&self, dir: &Dir, path: &Path) -> Result<()> {
        let role = self.layout.volume_of(path);
        if role
            .as_ref()
            .and_then(|it| it.plugin())
            .is_none_or(|it| it.name() != "kubernetes.io/iscsi")
        {
            return refuse_files(dir);
        }
        dir.names()?.iter().filter(|name| *name != "iscsi.json").try_for_each(|name| {
            match dir.kind(name)? {
                Some(Kind::Directory) => in_child(dir, name, refuse_files),
                Some(Kind::Other) | None => Ok(()),
                Some(_) => Err(remains(dir, name)),
            }
        })
    }

    /// A path relative to the root.
    pub(crate) fn inside<'a>(&self, action: &'static str, path: &'a Path) -> Result<Cow<'a, Path>> {
        self.layout
            .relative(path)
            .ok_or_else(|| Error::refused(action, path, "it is not under the root"))
    }

    fn volumes_of(&self, pod: &PodUid) -> Result<Option<Dir>> {
        let path = Path::new(PODS).join(pod.as_str()).join("volumes");
        self.root()?.map_or(Ok(None), |root| root.descend(path))
    }
}

fn in_child(dir: &Dir, name: impl AsRef<Path>, check: impl Fn(&Dir) -> Result<()>) -> Result<()> {
    dir.child(name)?.map_or(Ok(()), |child| check(&child))
}

fn remains(dir: &Dir, name: impl Into<OsString>) -> Error {
    Error::Remains { path: dir.path().components().collect(), names: vec![name.into()] }
}

/// Empty directories, sockets and FIFOs hold no data.
pub(crate) fn refuse_files(dir: &Dir) -> Result<()> {
    walk(dir, |entry| match entry.inode.as_ref().map(|inode| inode.kind()) {
        Some(Kind::Directory | Kind::Other) => Ok(()),
        _ => Err(remains(entry.parent, entry.name)),
    })
}

/// Some drivers mount on a subdirectory of the staging directory, and keep files of their own
/// beside it. Pods get binds of that subdirectory, so only what lies beneath the mount is theirs.
/// Where nothing is mounted, any file may be a pod's.
fn refuse_staged_files(stage: &Dir) -> Result<()> {
    let mut mounted = false;
    walk(stage, |entry| {
        if entry.inode.is_some() {
            return Ok(());
        }
        mounted = true;
        in_child(&entry.parent.beneath_mounts()?, entry.name, refuse_files)
    })?;
    if mounted { Ok(()) } else { refuse_files(stage) }
}
