//! The repairs that there are, and what is told of each.

use serde::{Deserialize, Serialize};

use crate::{Call, FindingKind, Place, PodInfo, PodUid, Step, VolumeId};

/// One way to mend a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Remedy {
    /// Write a record whose content is known.
    Restore,
    /// Unpublish an orphan at which nothing is mounted, and remove its record and directories.
    Clear,
    /// Have the driver unpublish an orphan's mount, and then clear it.
    Unpublish,
    /// Unmount an orphan's mount that has no driver.
    Unmount,
    /// Set up a mount that is missing.
    Republish,
    /// Have the driver unstage a volume that nothing uses.
    Unstage,
    /// Evict a pod that a controller will replace.
    Evict,
}

impl Remedy {
    /// All of them.
    pub const ALL: [Self; 7] = [
        Self::Restore,
        Self::Clear,
        Self::Unpublish,
        Self::Unmount,
        Self::Republish,
        Self::Unstage,
        Self::Evict,
    ];

    /// Its name in flags, JSON and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Restore => "restore",
            Self::Clear => "clear",
            Self::Unpublish => "unpublish",
            Self::Unmount => "unmount",
            Self::Republish => "republish",
            Self::Unstage => "unstage",
            Self::Evict => "evict",
        }
    }

    /// Whether it runs only when it is allowed by name.
    pub fn is_opt_in(self) -> bool {
        matches!(self, Self::Republish | Self::Unstage | Self::Evict)
    }

    /// Whether it unmounts or evicts. Those are paced, and a burst of them trips the breaker.
    pub(crate) fn is_drastic(self) -> bool {
        matches!(self, Self::Unpublish | Self::Unmount | Self::Unstage | Self::Evict)
    }

    /// Whether it takes something from a pod that is thought to be gone.
    pub(crate) fn tears_down(self) -> bool {
        matches!(self, Self::Clear | Self::Unpublish | Self::Unmount | Self::Unstage)
    }

    /// Whether one of the planner's steps is a part of it.
    pub(crate) fn covers(self, step: &Step) -> bool {
        match (self, step) {
            (Self::Restore, step) => matches!(step, Step::Restore(_)),
            (Self::Republish, Step::Call(call)) => {
                matches!(call, Call::Stage(_) | Call::Publish(..))
            }
            (Self::Republish, step) => {
                matches!(step, Step::Attach(_) | Step::Prepare { .. } | Step::Map)
            }
            (Self::Unstage, Step::Call(call)) => matches!(call, Call::Unstage(_)),
            (Self::Clear | Self::Unpublish, Step::Call(call)) => matches!(call, Call::Unpublish(_)),
            (Self::Clear | Self::Unpublish, Step::Census | Step::Unmap) => true,
            (Self::Unpublish, Step::Unmount(_)) => true,
            (Self::Clear | Self::Unpublish | Self::Unstage, step) => {
                matches!(step, Step::Prepare { .. } | Step::Remove(_))
            }
            (Self::Unmount | Self::Evict, _) => false,
        }
    }
}

/// What `repair` does, or would do, about a finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prospect {
    /// The repair.
    pub remedy: Remedy,
    /// Why it is not running. `None` if it is, or if nothing but the mode holds it back.
    pub hold: Option<String>,
}

/// News of one repair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RepairNews {
    /// The repair.
    pub remedy: Remedy,
    /// The kind of the finding that it is for.
    pub kind: FindingKind,
    /// That finding's place.
    pub place: Place,
    /// The pod's UID, if it is about a pod.
    pub uid: Option<PodUid>,
    /// The pod, where it is known.
    pub pod: Option<std::sync::Arc<PodInfo>>,
    /// The volume, where it is known.
    pub volume: Option<VolumeId>,
    /// A person asked for it.
    pub manual: bool,
    /// How far it is.
    pub state: RepairState,
}

/// How far a repair is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RepairState {
    /// It has begun, with its last checks.
    Started,
    /// It has done its work.
    Done,
    /// It has stopped, for this reason.
    Failed(String),
}
