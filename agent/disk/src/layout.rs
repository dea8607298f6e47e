//! Where kubelet keeps each site, and which site a path belongs to. Nothing here touches the disk.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use mountwarden_core::{DirName, DriverName, PodUid, Position, Site, Stage, Target, VolumeMode};

pub(crate) const PODS: &str = "pods";
pub(crate) const REGISTRY: &str = "plugins_registry";
pub(crate) const RESCUED: &str = "rescued";
pub(crate) const CSI: &str = "plugins/kubernetes.io/csi";
pub(crate) const RECORD: &str = "vol_data.json";

// In a pod's directory.
pub(crate) const POD_VOLUMES: &str = "volumes/kubernetes.io~csi";
pub(crate) const POD_DEVICES: &str = "volumeDevices/kubernetes.io~csi";
pub(crate) const SUBPATHS: &str = "volume-subpaths";

// In the CSI plugin's directory, beside the drivers'.
pub(crate) const LEGACY: &str = "pv";
pub(crate) const DEVICES: &str = "volumeDevices";

// In `DEVICES`, beside the block volumes' own directories.
pub(crate) const STAGING: &str = "staging";
pub(crate) const PUBLISH: &str = "publish";

// In a block volume's own directory.
pub(crate) const MAPS: &str = "dev";
pub(crate) const DATA: &str = "data";

/// What mountinfo appends to the name of something that has been unlinked.
const DELETED: &[u8] = b"//deleted";

/// The paths of one root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    root: PathBuf,
    resolved: PathBuf,
}

impl Layout {
    /// Takes the root as the user gave it, made absolute, and the same with no symlink left in it.
    pub fn new(root: impl Into<PathBuf>, resolved: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), resolved: resolved.into() }
    }

    /// The root as drivers and runtimes know it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The root as the mount table shows it.
    pub fn resolved_root(&self) -> &Path {
        &self.resolved
    }

    /// A path as the mount table shows it, if it is given under [`root`](Self::root).
    pub fn resolve(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.root).map_or_else(|_| path.into(), |rest| self.resolved.join(rest))
    }

    /// Where drivers put their registration sockets.
    pub fn registry(&self) -> PathBuf {
        self.root.join(REGISTRY)
    }

    /// The path that the driver is given. For a pod, its directory.
    pub fn path(&self, site: &Site) -> PathBuf {
        self.root.join(Place::of(site).path())
    }

    /// The site's `vol_data.json`, which a block volume's sites share. For a pod, its directory.
    pub fn record_path(&self, site: &Site) -> PathBuf {
        record_dir(site).map_or_else(|| self.path(site), |dir| self.root.join(dir).join(RECORD))
    }

    /// The path that a container runtime uses: the mount, or the link to the device.
    pub fn pod_path(&self, target: &Target) -> PathBuf {
        self.root.join(match target.mode {
            VolumeMode::Filesystem => Place::target(target).path(),
            VolumeMode::Block => Place::link(target).path(),
        })
    }

    /// The site of a mount point, given as mountinfo shows it.
    ///
    /// kubelet keeps the subPath binds of all kinds of volume alike, so a [`Position::SubPath`]
    /// alone does not show that its volume is a CSI one.
    pub fn locate(&self, mount_point: &Path) -> Option<(Site, Position)> {
        if mount_point.as_os_str().as_bytes().ends_with(DELETED) {
            return None;
        }
        match names(mount_point.strip_prefix(&self.resolved).ok()?)?.as_slice() {
            [PODS, pod, rest @ ..] => locate_in_pod(pod, rest),
            ["plugins", "kubernetes.io", "csi", DEVICES, rest @ ..] => locate_block(rest),
            ["plugins", "kubernetes.io", "csi", group, dir, "globalmount", rest @ ..] => {
                Some((stage(group, dir)?.into(), position(rest)))
            }
            _ => None,
        }
    }

    /// The stage whose own directory a mount shows, given the mount's root within its filesystem.
    ///
    /// That filesystem may begin anywhere down to `plugins`, so only the end of the path counts.
    pub fn bare_stage(&self, mount_root: &Path) -> Option<Stage> {
        let bytes = mount_root.as_os_str().as_bytes();
        let path =
            Path::new(std::ffi::OsStr::from_bytes(bytes.strip_suffix(DELETED).unwrap_or(bytes)));
        match names(path.strip_prefix("/").ok()?)?.as_slice() {
            [.., "kubernetes.io", "csi", group, dir, "globalmount"] => stage(group, dir),
            _ => None,
        }
    }
}

/// A path's components. One that is not UTF-8 comes out empty, which is no valid name.
fn names(path: &Path) -> Option<Vec<&str>> {
    path.components()
        .map(|component| match component {
            Component::Normal(name) => Some(name.to_str().unwrap_or_default()),
            _ => None,
        })
        .collect()
}

fn position(rest: &[&str]) -> Position {
    if rest.is_empty() { Position::At } else { Position::Below }
}

fn locate_in_pod(pod: &str, path: &[&str]) -> Option<(Site, Position)> {
    let (dir, position) = match path {
        ["volumes", "kubernetes.io~csi", dir, "mount", rest @ ..] => (dir, position(rest)),
        [SUBPATHS, dir, _container, _index, ..] => (dir, Position::SubPath),
        _ => return None,
    };
    Some((target(pod, dir, VolumeMode::Filesystem)?, position))
}

fn locate_block(path: &[&str]) -> Option<(Site, Position)> {
    Some(match path {
        [STAGING, dir, rest @ ..] => (Stage::Block(DirName::new(dir).ok()?).into(), position(rest)),
        [PUBLISH, dir, pod, rest @ ..] => (target(pod, dir, VolumeMode::Block)?, position(rest)),
        [dir, MAPS, pod] => (target(pod, dir, VolumeMode::Block)?, Position::DeviceMap),
        _ => return None,
    })
}

pub(crate) fn target(pod: &str, dir: &str, mode: VolumeMode) -> Option<Site> {
    Some(Target { pod: PodUid::new(pod).ok()?, dir: DirName::new(dir).ok()?, mode }.into())
}

/// The filesystem stage in `<CSI>/<group>/<dir>`.
pub(crate) fn stage(group: &str, dir: &str) -> Option<Stage> {
    let is_digest = dir.len() == 64 && dir.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    let dir = DirName::new(dir).ok()?;
    match group {
        LEGACY => Some(Stage::Legacy(dir)),
        driver if is_digest => Some(Stage::Hashed(DriverName::new(driver).ok()?, dir)),
        _ => None,
    }
}

/// An entry under the root. It may be a mount point, so it is only ever reached from its directory.
#[derive(Debug)]
pub(crate) struct Place<'a> {
    /// Its directory, relative to the root.
    pub(crate) dir: PathBuf,
    pub(crate) name: &'a str,
}

impl<'a> Place<'a> {
    /// The path that the driver is given.
    pub(crate) fn of(site: &'a Site) -> Self {
        let global = |group: &str, dir: &DirName| Self {
            dir: [CSI, group, dir.as_str()].iter().collect(),
            name: "globalmount",
        };
        match site {
            Site::Target(target) => Self::target(target),
            Site::Stage(Stage::Hashed(driver, digest)) => global(driver.as_str(), digest),
            Site::Stage(Stage::Legacy(volume)) => global(LEGACY, volume),
            Site::Stage(Stage::Block(volume)) => Self::block_stage(volume),
            Site::Pod(pod) => Self { dir: PODS.into(), name: pod.as_str() },
        }
    }

    pub(crate) fn target(Target { pod, dir, mode }: &'a Target) -> Self {
        match mode {
            VolumeMode::Filesystem => {
                Self { dir: pod_dir(pod).join(POD_VOLUMES).join(dir.as_str()), name: "mount" }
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
        Self { dir: pod_dir(&target.pod).join(SUBPATHS), name: target.dir.as_str() }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.join(self.name)
    }
}

pub(crate) fn pod_dir(pod: &PodUid) -> PathBuf {
    Path::new(PODS).join(pod.as_str())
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

/// The name of the site's volume, if that is a block volume.
pub(crate) fn block_volume(site: &Site) -> Option<&DirName> {
    match site {
        Site::Target(Target { dir, mode: VolumeMode::Block, .. })
        | Site::Stage(Stage::Block(dir)) => Some(dir),
        _ => None,
    }
}

/// Whether a block volume of this name would have, as its own directory, one that all share.
pub(crate) fn is_reserved(volume: &DirName) -> bool {
    [STAGING, PUBLISH].contains(&volume.as_str())
}

/// The directory that holds the site's record.
pub(crate) fn record_dir(site: &Site) -> Option<PathBuf> {
    match (site, block_volume(site)) {
        (Site::Pod(_), _) => None,
        (_, Some(volume)) => Some(block_dir(volume).join(DATA)),
        (_, None) => Some(Place::of(site).dir),
    }
}
