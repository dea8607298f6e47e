//! The types in which repairs are reported.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Remedy;
use crate::{FindingKind, Location, PodInfo, PodUid, VolumeId};

/// What `repair` does, or would do, about a finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProposedRepair {
    /// The repair.
    pub remedy: Remedy,
    /// Why it is not running. `None` if it is, or if nothing but the mode holds it back.
    pub hold: Option<String>,
}

/// A change in the state of one repair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RepairEvent {
    /// The repair.
    pub remedy: Remedy,
    /// The kind of the finding that it is for.
    pub kind: FindingKind,
    /// The location of that finding.
    #[serde(rename = "place")]
    pub location: Location,
    /// The pod's UID, if it is about a pod.
    pub uid: Option<PodUid>,
    /// The pod, where it is known.
    pub pod: Option<Arc<PodInfo>>,
    /// The volume, where it is known.
    pub volume: Option<VolumeId>,
    /// A person asked for it.
    pub manual: bool,
    /// How far it is.
    pub state: RepairState,
    /// What its steps have to tell, such as where files went.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// How far a repair is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RepairState {
    /// It has begun, with its last checks.
    Started,
    /// It has acted, and its fault has not been seen to go yet.
    Applied,
    /// Its fault is seen to be gone.
    Done,
    /// It has stopped, or has not helped, for this reason.
    Failed(String),
}
