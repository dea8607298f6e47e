//! Everything that the reconciler can be told.

use std::{collections::BTreeSet, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    AuditReport, DriverName, FindingKind, Lifecycle, Location, Outcome, Pod, PodUid, Position,
    RepairHistory, Stage, VolumeDir, VolumeId,
};

/// One event that the reconciler handles.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Input {
    /// From the populator.
    Desired(Update),
    /// From reconstruction: something is on disk at this directory.
    Found(VolumeDir, Found),
    /// From the kernel: a mount under the root is new or has changed.
    Mounted(Mount),
    /// From the kernel: a mount that is at no directory is new or has changed.
    MountedElsewhere(OtherMount),
    /// From the kernel: the mount with this id is no longer where it was.
    Unmounted(u64),
    /// A driver has registered, or has done so again.
    DriverUp(DriverName, Capabilities),
    /// A driver has gone.
    DriverDown(DriverName),
    /// The step in flight at this directory has ended. All changes to the mount table from before
    /// its end must have been delivered first.
    Finished(VolumeDir, Outcome),
    /// From an auditor.
    Observed(AuditReport),
    /// Somebody else may have changed the disk at this directory, so it is to be read again.
    Suspect(VolumeDir),
    /// From an earlier run: this stage was seen to hold a mount, so it is expected to.
    StageMounted(Stage),
    /// From a pod's cgroup: whether any of its processes lives. Its status lags behind that.
    Processes(PodUid, bool),
    /// A person asks for the repair of this finding, with no grace and no pace.
    Repair(FindingKind, Location),
    /// Beside kubelet: the CSI volumes that the Node's `volumesInUse` has just been read to list.
    VolumesInUse(BTreeSet<VolumeId>),
    /// From an earlier run: what [`Reconciler::history`](crate::Reconciler::history) gave.
    History(RepairHistory),
}

/// A change in the desired state.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Update {
    /// A pod is new or has changed.
    Pod(Pod),
    /// A pod is no longer in the source.
    PodGone(PodUid),
    /// Every pod of this node has been sent. Until then nothing is torn down.
    Complete,
    /// Pods may be missing, for this reason. Nothing is torn down until the next `Complete`.
    Incomplete(String),
    /// What the Node's status listed when it was first read.
    Node {
        /// The CSI volumes in `volumesInUse`.
        in_use: BTreeSet<VolumeId>,
        /// The CSI volumes in `volumesAttached`.
        attached: BTreeSet<VolumeId>,
    },
    /// A Secret or VolumeAttachment has changed, so a step that lacked one may now succeed.
    #[serde(rename = "Supplies")]
    DependencyChanged,
}

/// The content of a `vol_data.json`, less what the directory and the node's name imply.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    /// The volume.
    pub volume: VolumeId,
    /// `Persistent` wherever the file does not say.
    pub lifecycle: Lifecycle,
    /// The SELinux label that it was mounted with.
    pub selinux_label: Option<String>,
}

/// What the disk holds for a directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Found {
    /// Its record, or why there is none to go by.
    pub record: Result<Record, RecordFault>,
    /// The node that the record names, if it names one.
    pub node: Option<String>,
    /// What the agent noted about its calls for this directory.
    pub note: Option<Note>,
    /// The target is a symlink, which is how some drivers publish a part of a cluster filesystem.
    #[serde(default)]
    pub is_symlink: bool,
}

impl Found {
    /// A directory with no record and no note.
    pub fn unrecorded() -> Self {
        Self { record: Err(RecordFault::Missing), node: None, note: None, is_symlink: false }
    }
}

/// Why a directory has no usable record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
pub enum RecordFault {
    /// There is no such file.
    #[error("it is missing")]
    Missing,
    /// The file is empty, torn, too large or not a record. The text says which.
    #[error("{0}")]
    Corrupt(String),
    /// Reading it failed, so it may well be sound.
    #[error("it can't be read: {0}")]
    Unreadable(String),
}

/// What the agent keeps in its own directory about a call whose end it did not see.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Note {
    /// A call was about to be made, and the directory has not been settled since.
    Pending(Record),
    /// The directory was settled or removed, but an earlier call may yet land on it.
    Late(Record),
}

/// A mount at one of the directories.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mount {
    /// Its id in the mount table.
    pub id: u64,
    /// Its parent's id.
    pub parent: u64,
    /// The directory that it belongs to.
    #[serde(rename = "site")]
    pub dir: VolumeDir,
    /// Where it lies in that directory.
    pub position: Position,
    /// Its mount point.
    #[serde(with = "crate::path_bytes")]
    pub path: PathBuf,
    /// What it shows.
    pub content: Content,
    /// Set if it is a bind of this stage's own directory on the node's disk, not of a volume.
    pub bare_stage: Option<Stage>,
    /// Its peer groups.
    #[serde(default)]
    pub propagation: Propagation,
    /// Its filesystem was mounted with an SELinux `context`.
    #[serde(default)]
    pub has_context: bool,
    /// The kernel has shut its filesystem down, or made it read-only after an error.
    #[serde(default)]
    pub is_aborted: bool,
}

/// A mount's part in propagation. The default is a private mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Propagation {
    /// The peer group that it shares mounts with.
    pub shared: Option<u64>,
    /// The peer group that it receives mounts from.
    pub master: Option<u64>,
}

/// A mount that is not a CSI volume's or a subPath bind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OtherMount {
    /// Its id in the mount table.
    pub id: u64,
    /// Its mount point.
    #[serde(with = "crate::path_bytes")]
    pub path: PathBuf,
    /// What it shows.
    pub content: Content,
    /// Its parent's id.
    #[serde(default)]
    pub parent: u64,
    /// Its peer groups.
    #[serde(default)]
    pub propagation: Propagation,
    /// Whose it is.
    #[serde(default)]
    pub owner: Owner,
    /// The name of the volume's directory, if it is mounted exactly where a pod's volume is.
    #[serde(default)]
    pub volume: Option<String>,
}

/// Whose a mount is, going by its path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Owner {
    /// It is no volume's.
    #[default]
    Host,
    /// It lies in this pod's directory.
    Pod(PodUid),
    /// It is the global mount of an FC, iSCSI, local or FlexVolume volume.
    Global,
}

/// What a mount shows. Two mounts with equal content are binds of one directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Content {
    /// The filesystem's major and minor device numbers.
    pub device: (u32, u32),
    /// The directory within that filesystem.
    #[serde(with = "crate::path_bytes")]
    pub root: PathBuf,
}

/// What a driver's node service can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Capabilities {
    /// `STAGE_UNSTAGE_VOLUME`.
    pub stage: bool,
    /// `GET_VOLUME_STATS`.
    pub stats: bool,
    /// `EXPAND_VOLUME`.
    pub expand: bool,
    /// `SINGLE_NODE_MULTI_WRITER`.
    pub single_node_multi_writer: bool,
    /// `VOLUME_MOUNT_GROUP`.
    pub mount_group: bool,
}
