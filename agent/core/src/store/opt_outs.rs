//! The pods that opt out of repairs. An opt-out lasts while anything of its pod does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{PodUid, Stage, Time, VolumeDir, VolumeId, world::WorldState};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct OptOuts {
    /// Each such pod, with every CSI volume that it was seen to have.
    pub(crate) pods: BTreeMap<PodUid, BTreeSet<VolumeId>>,
    /// Since when nothing has been seen of each of those that seem to have gone.
    unseen: BTreeMap<PodUid, Time>,
}

impl OptOuts {
    pub(crate) fn contains(&self, uid: &PodUid) -> bool {
        self.pods.contains_key(uid)
    }

    pub(crate) fn of_volume<'a>(&'a self, id: &'a VolumeId) -> impl Iterator<Item = &'a PodUid> {
        self.pods.iter().filter(|(_, volumes)| volumes.contains(id)).map(|(uid, _)| uid)
    }

    /// A number that changes whenever a pod or a volume is added or removed.
    pub(crate) fn size(&self) -> usize {
        self.pods.values().map(|volumes| 1 + volumes.len()).sum()
    }
}

impl WorldState {
    /// Notes that a pod opts out, with the volumes that its spec and its directory name.
    pub(crate) fn opt_out(&mut self, uid: &PodUid) {
        let specs = self.desired.known(uid).into_iter().flat_map(|pod| pod.specs());
        let recorded = self.recorded.of_pod(uid).filter_map(|it| self.recorded.get(it)?.volume());
        let volumes = specs.map(|spec| &spec.id).chain(recorded).cloned();
        self.opt_outs.pods.entry(uid.clone()).or_default().extend(volumes);
    }

    /// Forgets the opt-out of each pod of which no directory, mount or stage has been seen for a
    /// grace. No event tells of a directory, so one can come to light after its pod has gone.
    /// Returns when to look again.
    pub(crate) fn prune_opt_outs(&mut self, now: Time) -> Option<Time> {
        let mut unseen = BTreeMap::new();
        for uid in Vec::from_iter(self.opt_outs.pods.keys().cloned()) {
            let since = self.opt_outs.unseen.get(&uid).copied().unwrap_or(now);
            if !self.lists_all_pods() || self.has_remains_of(&uid) {
                self.opt_out(&uid);
            } else if now.since(since) < self.config.grace {
                unseen.insert(uid, since);
            } else {
                self.opt_outs.pods.remove(&uid);
            }
        }
        self.opt_outs.unseen = unseen;
        self.opt_outs.unseen.values().min().map(|&since| since + self.config.grace)
    }

    fn has_remains_of(&self, uid: &PodUid) -> bool {
        let exists = |stage: &VolumeDir| {
            self.mounted.occupies(stage)
                || self.recorded.get(stage).is_some_and(|entry| entry.fault.is_none())
        };
        let is_staged =
            |id| exists(&Stage::hashed(id).into()) || self.recorded.stages_of(id).any(exists);
        self.desired.pod(uid).is_some()
            || self.recorded.of_pod(uid).next().is_some()
            || self.mounted.of_pod(uid).next().is_some()
            || self.opt_outs.pods.get(uid).into_iter().flatten().any(is_staged)
    }
}
