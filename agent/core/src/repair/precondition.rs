//! What a repair takes for granted, and its check against a fresh answer of the API server. The
//! watch can be behind without knowing it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Hold;
use crate::{Effect, Failure, Life, Outcome, PodUid, VolumeId};

/// What must still be so. Always, the list of pods must be this very node's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Precondition {
    /// What this repair needs.
    pub expected: Expected,
    /// No record on disk names another node. It counts where the Node gives no boot id.
    pub vouched: bool,
    /// The pods that must not have opted out.
    #[serde(default)]
    pub consenting: BTreeSet<PodUid>,
}

/// The part of a [`Precondition`] that depends on the repair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expected {
    /// Nothing more.
    Nothing,
    /// There is no such pod.
    Gone(PodUid),
    /// There is no such pod, and the Node does not list the volume as in use.
    Released(PodUid, VolumeId),
    /// The pod has ended or been deleted, and none of its containers runs.
    Ended(PodUid),
    /// The pod is there, and has neither ended nor been deleted.
    Active(PodUid),
    /// The Node does not list the volume as in use, and has no pod besides these.
    Unused(VolumeId, BTreeSet<PodUid>),
}

/// A pod as a fresh list shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListedPod {
    /// Where it stands in its life.
    pub life: Life,
    /// Whether its status shows a running container.
    pub running: bool,
    /// Whether its annotation opts out of repairs.
    pub opts_out: bool,
}

impl Precondition {
    /// The outcome of [`Step::Verify`](crate::Step::Verify), given the node's pods and its Node's
    /// `volumesInUse` as they were read after that step began.
    pub fn verify(
        &self,
        pods: &BTreeMap<PodUid, ListedPod>,
        in_use: &BTreeSet<VolumeId>,
    ) -> Outcome {
        let opts_out = |uid: &&PodUid| pods.get(uid).is_some_and(|pod| pod.opts_out);
        if let Some(uid) = self.consenting.iter().find(opts_out) {
            return Outcome::OptedOut(uid.clone());
        }
        let is_live =
            |pod: &ListedPod| pod.running || matches!(pod.life, Life::Active | Life::Static);
        let objection: String = match &self.expected {
            Expected::Gone(uid) | Expected::Released(uid, _) if pods.contains_key(uid) => {
                "the API server has the pod".into()
            }
            Expected::Released(_, volume) | Expected::Unused(volume, _)
                if in_use.contains(volume) =>
            {
                Hold::InUse.to_string()
            }
            Expected::Ended(uid) if pods.get(uid).is_some_and(is_live) => {
                "the pod has not ended".into()
            }
            Expected::Active(uid) if pods.get(uid).is_none_or(|pod| pod.life != Life::Active) => {
                "the pod is ending".into()
            }
            Expected::Unused(_, known) if !pods.keys().all(|uid| known.contains(uid)) => {
                "the node has a new pod".into()
            }
            _ => return Outcome::Done,
        };
        Outcome::Failed(Failure::new(Effect::None, objection))
    }
}
