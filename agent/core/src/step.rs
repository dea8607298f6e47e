//! Everything that the reconciler can ask for, and how each request can end.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Content, Found, Location, OwnershipPolicy, PluginSpec, Pod, PodInfo, PodUid, Precondition,
    Record, RepairEvent, SecretMap, Stage, Target, VolumeDir, VolumeId, VolumeSpec,
};

/// What a VolumeAttachment passes on to the driver's node service.
pub type PublishContext = SecretMap;

/// One request of the reconciler's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    /// Do this step for this directory, and answer with
    /// [`Input::Finished`](crate::Input::Finished).
    Start(VolumeDir, Step),
    /// Keep this volume in the Node's `volumesInUse`, or out of it. It takes no answer.
    InUse(VolumeId, bool),
    /// Report this failure. It takes no answer.
    #[serde(rename = "Setback")]
    OperationFailed(OperationFailed),
    /// Work at this directory has begun to wait, for this reason. It takes no answer.
    Wait(VolumeDir, String),
    /// A repair has begun or ended. It takes no answer.
    Repair(RepairEvent),
}

/// A step has failed, or work has met an obstacle that may need a person.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OperationFailed {
    /// Where.
    #[serde(rename = "site")]
    pub dir: VolumeDir,
    /// The directory's volume, where it is known.
    pub volume: Option<VolumeId>,
    /// Whether it holds up set-up, as against teardown.
    pub wanted: bool,
    /// The pods that it holds up.
    pub pods: Vec<Arc<PodInfo>>,
    /// What happened.
    pub message: String,
    /// False if the same was reported before, so that a log need not repeat it.
    pub new: bool,
}

/// A unit of work at one directory. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Step {
    /// Read what the disk holds. Ends in [`Outcome::Inspected`].
    Inspect,
    /// Succeed only if the directory's pod has no processes. Where that can't be told, it
    /// fails with [`Effect::None`].
    #[serde(rename = "Census")]
    CheckCgroupEmpty,
    /// Wait until the Node lists the volume as in use, then read its VolumeAttachment. Ends in
    /// [`Outcome::Attached`].
    Attach(VolumeId),
    /// Make the directory, its parents and its record durable.
    Restore(Record),
    /// Get ready for a call: restore the record, and note that a call is pending.
    Prepare {
        /// The record.
        record: Record,
        /// Also move any files that lie in a target, or beneath its mount, to safety. A repair
        /// moves nothing, and fails instead.
        rescue: bool,
        /// The subdirectory on which the driver is known to stage. Files beside it are its own.
        #[serde(default)]
        subdir: Option<String>,
    },
    /// Call the volume's driver.
    Call(Call),
    /// Ask the driver for the volume's usage. It is a step so that it overlaps no other call.
    Measure(VolumeId),
    /// Bind a block target's device to its map, hold it with a loop device, and link it for the
    /// pod.
    Map,
    /// Undo `Map`, however far it got.
    Unmap,
    /// Give the files of a target to a group.
    Own {
        /// The group.
        gid: u32,
        /// When the walk may be skipped.
        policy: OwnershipPolicy,
    },
    /// Unmount the top mount at this path, neither lazily nor by force.
    Unmount(#[serde(with = "crate::path_bytes")] PathBuf),
    /// Note that no call is pending any more.
    Settle {
        /// Set if an earlier call may yet land, so that its identity is to be kept.
        late: Option<Record>,
    },
    /// Remove a directory at which nothing is mounted.
    Remove(Removal),
    /// Succeed only if the API server, asked now, confirms a repair's precondition.
    Verify(Precondition),
    /// Succeed only if kubelet has finished with these pods, or does not run. It keeps a pod's
    /// cgroup for as long as it has any of that pod's volumes in memory.
    CheckKubeletDone(Vec<PodUid>),
    /// Succeed only if none of these places of the pod's holds a file.
    CheckFiles(AtRisk),
    /// Evict a pod, unless files lie in place of one of these targets or of a volume that is not
    /// CSI's, or beneath the mount there.
    Evict(Arc<PodInfo>, Vec<Target>),
    /// Mount a volume of a plugin that is not CSI.
    MountPlugin(Box<PluginMount>),
    /// Unmount all such volumes of the directory's pod, and their global mounts, except those of
    /// these volumes, which other pods want.
    UnmountPlugins(Vec<PluginSpec>),
    /// Unmount, in this order, each mount at these paths that `statfs` proves to be dead. It fails
    /// if there is none.
    UnmountDead(Vec<PathBuf>),
    /// Put the host's mount of the volume in this directory into the pod's containers, wherever
    /// they hold a dead mount or the empty bare directory. Ends in [`Outcome::Noted`].
    HealContainers(Box<Pod>, String),
    /// Move a bare volume's directory, with all that it holds, to `<root>/rescued`. Ends in
    /// [`Outcome::Noted`].
    Rescue(Location),
}

/// What [`Step::MountPlugin`] mounts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PluginMount {
    /// The pod whose spec it goes by.
    pub pod: Arc<PodInfo>,
    /// The volume.
    pub spec: PluginSpec,
    /// The pod's mount point or the global one, whichever kubelet made and has lost. With none, the
    /// agent makes the directories itself.
    pub path: Option<PathBuf>,
    /// What the pod had mounted, if that was seen.
    pub had: Option<Content>,
    /// The paths at which the pod's containers have the whole volume.
    pub places: Vec<String>,
    /// Another pod has a different volume of this name, which a global mount of that name may be.
    #[serde(default)]
    pub has_namesake: bool,
    /// Another pod has this very volume mounted.
    #[serde(default)]
    pub has_sharer: bool,
}

impl PluginMount {
    pub(crate) fn new(
        pod: &Pod,
        spec: &PluginSpec,
        path: Option<PathBuf>,
        had: Option<Content>,
    ) -> Self {
        let whole = pod.uses_of(&spec.dir).filter(|(_, mount)| !mount.sub_path);
        let places = whole.map(|(_, mount)| mount.path.clone()).collect();
        Self {
            pod: pod.info.clone(),
            spec: spec.clone(),
            path,
            had,
            places,
            has_namesake: false,
            has_sharer: false,
        }
    }
}

impl Step {
    /// What to call it in a message.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Inspect => "reading the record",
            Self::CheckCgroupEmpty => "looking for the pod's processes",
            Self::Attach(_) => "waiting for the attachment",
            Self::Restore(_) | Self::Prepare { .. } | Self::Settle { .. } => "writing the record",
            Self::Call(call) => call.method(),
            Self::Measure(_) => "NodeGetVolumeStats",
            Self::Map => "mapping the device",
            Self::Unmap => "unmapping the device",
            Self::Own { .. } => "setting ownership",
            Self::Unmount(_) | Self::UnmountPlugins(_) => "unmounting",
            Self::Remove(_) => "removing the directory",
            Self::Verify(_) => "asking the API server again",
            Self::CheckKubeletDone(_) => "looking whether kubelet has finished",
            Self::CheckFiles(_) => "looking for files that would be erased",
            Self::Evict(..) => "evicting the pod",
            Self::MountPlugin(_) => "mounting",
            Self::UnmountDead(_) => "unmounting what is dead",
            Self::HealContainers(..) => "replacing the containers' mounts",
            Self::Rescue(_) => "moving the files to safety",
        }
    }
}

/// What kubelet or a driver would erase or cover after a pod's eviction, besides its targets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AtRisk {
    /// The `emptyDir` volumes in the pod's directory.
    pub empty_dirs: bool,
    /// The bare directories of these stages.
    pub stages: Vec<Stage>,
    /// These mounts, which are binds of another plugin's bare global directory.
    pub bare_binds: Vec<PathBuf>,
}

/// How much of a directory may go.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Removal {
    /// Its identity is unknown: empty directories, and no file.
    EmptyDirectories,
    /// Its driver is done with it: rescue what is left in it, then remove its record last.
    Everything {
        /// As in [`Step::Settle`].
        late: Option<Record>,
    },
}

/// A CSI call that changes something. Its path is the directory's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Call {
    /// NodeStageVolume.
    Stage(Setup),
    /// NodePublishVolume, from where the volume is staged.
    Publish(Setup, Option<Stage>),
    /// NodeExpandVolume, to the spec's `grow_to`.
    Expand(Setup, Option<Stage>),
    /// NodeUnpublishVolume.
    Unpublish(VolumeId),
    /// NodeUnstageVolume.
    Unstage(VolumeId),
}

impl Call {
    /// The name of the gRPC method.
    pub fn method(&self) -> &'static str {
        match self {
            Self::Stage(_) => "NodeStageVolume",
            Self::Publish(..) => "NodePublishVolume",
            Self::Expand(..) => "NodeExpandVolume",
            Self::Unpublish(_) => "NodeUnpublishVolume",
            Self::Unstage(_) => "NodeUnstageVolume",
        }
    }

    /// The volume that it is about.
    pub fn volume(&self) -> &VolumeId {
        match self {
            Self::Stage(setup) | Self::Publish(setup, _) | Self::Expand(setup, _) => &setup.spec.id,
            Self::Unpublish(volume) | Self::Unstage(volume) => volume,
        }
    }
}

/// What a call on a pod's behalf is made from, secrets aside.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setup {
    /// The pod.
    pub pod: Arc<PodInfo>,
    /// The volume.
    pub spec: Arc<VolumeSpec>,
    /// From the VolumeAttachment; empty without one.
    pub publish_context: PublishContext,
}

/// How a step ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    /// It succeeded, by the word of whoever did it.
    Done,
    /// It succeeded, and a person should be told this.
    Noted(String),
    /// What [`Step::Inspect`] saw: `None` if the directory is not on disk and nothing is noted of
    /// it.
    Inspected(Option<Found>),
    /// The volume is attached.
    Attached(PublishContext),
    /// [`Step::Verify`] found that this pod opts out of repairs.
    OptedOut(PodUid),
    /// It failed.
    Failed(Failure),
}

/// A failed step. The message is fit to show: it holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What may have happened all the same.
    pub effect: Effect,
    /// What was tried, and what went wrong.
    pub message: String,
    /// The gRPC status code, if a call was answered with one or ran out of time.
    pub code: Option<i32>,
}

impl Failure {
    /// One with no status code.
    pub fn new(effect: Effect, message: impl Into<String>) -> Self {
        Self { effect, message: message.into(), code: None }
    }
}

/// What a failed step may have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Effect {
    /// Nothing: it never reached the driver.
    None,
    /// Any part of its work, but it is over.
    Ended,
    /// Any part of its work, and it may still be running: a time-out, or a lost connection.
    Unknown,
}
