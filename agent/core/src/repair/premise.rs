//! What a repair takes for granted, put so that the API server can be asked about it afresh.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{PodUid, VolumeId};

/// What must still be so. Always, the list of pods must be this very node's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Premise {
    /// What else.
    pub expected: Expected,
    /// No record on disk names another node. It counts where the Node gives no boot id.
    pub vouched: bool,
}

/// The part of a [`Premise`] that depends on the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expected {
    /// Nothing more.
    Nothing,
    /// There is no such pod.
    Gone(PodUid),
    /// The pod is there, and has neither ended nor been deleted.
    Active(PodUid),
    /// The Node does not list the volume as in use, and has no pod besides these.
    Unused(VolumeId, BTreeSet<PodUid>),
}
