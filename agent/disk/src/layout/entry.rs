//! Builds the paths of a volume's files, relative to the root directory.

use std::path::{Path, PathBuf};

use mountwarden_core::{DirName, PodUid, Stage, Target, VolumeDir, VolumeMode};

use super::{names::*, subpath};

/// A directory entry of a volume. It may be a mount point, so it is reached only from its parent.
#[derive(Debug)]
pub(crate) struct VolumeEntry<'a> {
    /// The parent directory, relative to the root.
    pub(crate) dir: PathBuf,
    pub(crate) name: &'a str,
}

impl<'a> VolumeEntry<'a> {
    /// The path that the driver is given.
    pub(crate) fn of(volume_dir: &'a VolumeDir) -> Self {
        let global = |group: &str, dir: &DirName| Self {
            dir: [CSI, group, dir.as_str()].iter().collect(),
            name: GLOBAL_MOUNT,
        };
        match volume_dir {
            VolumeDir::Target(target) => Self::target(target),
            VolumeDir::Stage(Stage::Hashed(driver, digest)) => global(driver.as_str(), digest),
            VolumeDir::Stage(Stage::Legacy(volume)) => global(LEGACY, volume),
            VolumeDir::Stage(Stage::Block(volume)) => Self::block_stage(volume),
            VolumeDir::Pod(pod) => Self { dir: PODS.into(), name: pod.as_str() },
        }
    }

    pub(crate) fn target(Target { pod, dir, mode }: &'a Target) -> Self {
        match mode {
            VolumeMode::Filesystem => {
                Self { dir: pod_dir(pod).join(POD_VOLUMES).join(dir.as_str()), name: MOUNT }
            }
            VolumeMode::Block => Self { dir: publish_dir(dir), name: pod.as_str() },
        }
    }

    pub(crate) fn block_stage(volume: &'a DirName) -> Self {
        Self { dir: devices_dir().join(STAGING), name: volume.as_str() }
    }

    /// The file to which a block target's device is bound.
    pub(crate) fn map(target: &'a Target) -> Self {
        Self { dir: block_dir(&target.dir).join(MAPS), name: target.pod.as_str() }
    }

    /// The pod's symlink to a block target's device.
    pub(crate) fn link(target: &'a Target) -> Self {
        Self { dir: pod_dir(&target.pod).join(POD_DEVICES), name: target.dir.as_str() }
    }

    /// The directory of a filesystem target's subPath binds.
    pub(crate) fn subpaths(target: &'a Target) -> Self {
        let mut names = subpath::volume_dirs(target.dir.as_str());
        let (name, mut dir) =
            (names.pop().unwrap_or_default(), pod_dir(&target.pod).join(SUBPATHS));
        dir.extend(names);
        Self { dir, name }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.join(self.name)
    }
}

pub(crate) fn pod_dir(pod: &PodUid) -> PathBuf {
    Path::new(PODS).join(pod.as_str())
}

/// The directory with a pod's filesystem volumes of all plugins.
pub fn pod_volumes_dir(pod: &PodUid) -> PathBuf {
    pod_dir(pod).join(VOLUMES)
}

/// The directories with the global mounts of the plugins other than CSI.
pub fn global_mount_dirs() -> [PathBuf; 4] {
    GLOBAL_MOUNTS.map(|pattern| [PLUGINS, KUBERNETES, pattern[0]].iter().collect())
}

/// Patterns for the directories of all pods' volumes, and for the global mounts that are not CSI's.
pub(crate) fn volume_patterns() -> impl Iterator<Item = Vec<&'static str>> {
    let global = GLOBAL_MOUNTS.map(|pattern| [&[PLUGINS, KUBERNETES], pattern].concat());
    [vec![PODS, ANY, VOLUMES, ANY, ANY]].into_iter().chain(global)
}

/// The name of the mount point inside each volume's directory in `dir`. Only CSI volumes have one.
pub(crate) fn inner_mount_point(dir: &Path) -> Option<&'static str> {
    (dir.starts_with(PODS) && dir.ends_with(POD_VOLUMES)).then_some(MOUNT)
}

pub(crate) fn devices_dir() -> PathBuf {
    Path::new(CSI).join(DEVICES)
}

/// A block volume's own directory, with its maps and its record.
pub(crate) fn block_dir(volume: &DirName) -> PathBuf {
    devices_dir().join(volume.as_str())
}

/// The directory of a block volume's targets.
pub(crate) fn publish_dir(volume: &DirName) -> PathBuf {
    devices_dir().join(PUBLISH).join(volume.as_str())
}

/// The name of the directory's volume, if that is a block volume.
pub(crate) fn block_volume(volume_dir: &VolumeDir) -> Option<&DirName> {
    match volume_dir {
        VolumeDir::Target(Target { dir, mode: VolumeMode::Block, .. })
        | VolumeDir::Stage(Stage::Block(dir)) => Some(dir),
        _ => None,
    }
}

/// Whether a block volume of this name would have, as its own directory, one that all share.
pub(crate) fn is_reserved(volume: &DirName) -> bool {
    [STAGING, PUBLISH].contains(&volume.as_str())
}

/// The directory that holds the directory's record.
pub(crate) fn record_dir(volume_dir: &VolumeDir) -> Option<PathBuf> {
    match (volume_dir, block_volume(volume_dir)) {
        (VolumeDir::Pod(_), _) => None,
        (_, Some(volume)) => Some(block_dir(volume).join(DATA)),
        (_, None) => Some(VolumeEntry::of(volume_dir).dir),
    }
}
