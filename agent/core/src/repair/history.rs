//! What must outlast a restart of the agent: opt-outs, graces and attempts.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::Candidate;
use crate::{
    FindingKind, Location, ObjectRef, Pod, PodUid, VolumeDir, VolumeId, world::WorldState,
};

/// One run's repairs, as the next run takes them over. Each duration is an age: how long before
/// this moment something happened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RepairHistory {
    /// The pods that opt out, each with its CSI volumes.
    pub opt_outs: BTreeMap<PodUid, BTreeSet<VolumeId>>,
    /// When each fault's grace began.
    pub graces: BTreeMap<(FindingKind, Location), Duration>,
    /// How many repairs of a fault have failed in a row, when the last one did, and why.
    pub failures: BTreeMap<(FindingKind, Location), (u32, Duration, String)>,
    /// The pods whose eviction was tried, and when the workload last had a fault.
    pub evictions: BTreeMap<Workload, (BTreeSet<PodUid>, Duration)>,
    /// When each pod or stage last had a paced repair.
    pub paced: BTreeMap<VolumeDir, Duration>,
}

/// What evictions are counted against: something that a pod's replacement has too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Workload {
    /// A claim that outlives its pods.
    Claim(ObjectRef),
    /// The kind and name of the controller of a pod that has no such claim.
    Controller(String, ObjectRef),
}

impl Workload {
    pub(crate) fn of(node: &WorldState, candidate: &Candidate) -> Vec<Self> {
        let pod = candidate.uid.as_ref().and_then(|uid| node.desired.known(uid));
        pod.map(Self::of_pod).unwrap_or_default()
    }

    /// An eviction disturbs every claim of the pod, so it counts against each.
    pub(crate) fn of_pod(pod: &Pod) -> Vec<Self> {
        let lasting =
            pod.volumes.iter().filter(|it| !pod.details.ephemeral_volumes.contains(&it.name));
        let claims = Vec::from_iter(lasting.filter_map(|it| pod.claim_of(it)).map(Self::Claim));
        match &pod.details.controller {
            Some(owner) if claims.is_empty() => {
                let name = ObjectRef { name: owner.name.clone(), ..pod.info.name.clone() };
                vec![Self::Controller(owner.kind.clone(), name)]
            }
            _ => claims,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim(claim) => write!(f, "claim {claim}"),
            Self::Controller(kind, name) => write!(f, "{kind} {name}"),
        }
    }
}
