//! The directories of CSI volumes under kubelet's root, named without paths. The disk crate maps
//! them to kubelet's layout.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DirName, DriverName, PodUid, VolumeId, VolumeSpec};

/// Whether a volume is mounted or handed over as a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum VolumeMode {
    /// A mounted filesystem.
    Filesystem,
    /// A raw block device.
    Block,
}

/// Where a volume is published for one pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The pod.
    pub pod: PodUid,
    /// The volume's directory.
    pub dir: DirName,
    /// Which of the two layouts applies.
    pub mode: VolumeMode,
}

/// Where a volume is staged for the node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    /// A filesystem, under its driver and the digest of its handle.
    Hashed(DriverName, DirName),
    /// A filesystem, under its PersistentVolume's name, as before Kubernetes 1.24.
    Legacy(DirName),
    /// A block volume, under its PersistentVolume's name.
    Block(DirName),
}

impl Stage {
    /// Where the filesystem volume `id` is staged today.
    pub fn hashed(id: &VolumeId) -> Self {
        Self::Hashed(id.driver.clone(), DirName::digest_of(&id.handle))
    }

    /// Where a volume that is staged nowhere yet will be.
    pub fn of(spec: &VolumeSpec) -> Self {
        match spec.mode {
            VolumeMode::Filesystem => Self::hashed(&spec.id),
            VolumeMode::Block => Self::Block(spec.dir.clone()),
        }
    }

    /// The kind of volume that is staged here.
    pub fn mode(&self) -> VolumeMode {
        match self {
            Self::Hashed(..) | Self::Legacy(_) => VolumeMode::Filesystem,
            Self::Block(_) => VolumeMode::Block,
        }
    }
}

/// A directory that the reconciler makes decisions about. At most one step is in flight for each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum VolumeDir {
    /// The directory in which a volume is published for a pod.
    Target(Target),
    /// The directory in which a volume is staged for the node.
    Stage(Stage),
    /// A pod's directory in which no CSI volume was found.
    Pod(PodUid),
}

impl VolumeDir {
    /// The pod that it belongs to.
    pub fn pod(&self) -> Option<&PodUid> {
        match self {
            Self::Target(Target { pod, .. }) | Self::Pod(pod) => Some(pod),
            Self::Stage(_) => None,
        }
    }

    /// The kind of volume that it is for.
    pub fn mode(&self) -> Option<VolumeMode> {
        match self {
            Self::Target(target) => Some(target.mode),
            Self::Stage(stage) => Some(stage.mode()),
            Self::Pod(_) => None,
        }
    }
}

impl From<Target> for VolumeDir {
    fn from(target: Target) -> Self {
        Self::Target(target)
    }
}

impl From<Stage> for VolumeDir {
    fn from(stage: Stage) -> Self {
        Self::Stage(stage)
    }
}

/// Each directory prints differently, and the same in every release: ids and file names derive from
/// it.
impl fmt::Display for VolumeDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Target(Target { pod, dir, mode }) => match mode {
                VolumeMode::Filesystem => write!(f, "pod/{pod}/volume/{dir}"),
                VolumeMode::Block => write!(f, "pod/{pod}/device/{dir}"),
            },
            Self::Stage(Stage::Hashed(driver, digest)) => write!(f, "stage/{driver}/{digest}"),
            Self::Stage(Stage::Legacy(volume)) => write!(f, "legacy-stage/{volume}"),
            Self::Stage(Stage::Block(volume)) => write!(f, "block-stage/{volume}"),
            Self::Pod(pod) => write!(f, "pod/{pod}"),
        }
    }
}

/// Where a mount point lies in relation to its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Position {
    /// On the path that the driver is given.
    At,
    /// Somewhere under that path.
    Below,
    /// On, or under, a container's subPath bind of a target.
    SubPath,
    /// On the file to which a block target's device is bound for the pod.
    DeviceMap,
    /// At any of these, but hidden by a later mount on a directory above. No path leads to it, so
    /// it serves no pod, yet it still holds the volume.
    Hidden,
}
