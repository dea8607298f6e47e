//! The pods that opt out of repairs. An opt-out lasts while anything of its pod does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{PodUid, VolumeId, node::Node};

/// Each such pod, with every CSI volume that it was seen to have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct OptOuts(pub(crate) BTreeMap<PodUid, BTreeSet<VolumeId>>);

impl OptOuts {
    pub(crate) fn contains(&self, uid: &PodUid) -> bool {
        self.0.contains_key(uid)
    }

    pub(crate) fn of_volume<'a>(&'a self, id: &'a VolumeId) -> impl Iterator<Item = &'a PodUid> {
        self.0.iter().filter(|(_, volumes)| volumes.contains(id)).map(|(uid, _)| uid)
    }
}

impl Node {
    /// Notes that a pod opts out, with the volumes that its spec and its directory name.
    pub(crate) fn opt_out(&mut self, uid: &PodUid) {
        let specs = self.desired.known(uid).into_iter().flat_map(|pod| pod.specs());
        let recorded = self.recorded.of_pod(uid).filter_map(|it| self.recorded.get(it)?.volume());
        let volumes = specs.map(|spec| &spec.id).chain(recorded).cloned();
        self.opt_outs.0.entry(uid.clone()).or_default().extend(volumes);
    }

    /// Forgets the opt-outs of pods that have left no directory, mount or stage.
    pub(crate) fn prune_opt_outs(&mut self) {
        if !self.lists_all_pods() {
            return;
        }
        let Self { opt_outs, desired, recorded, mounted, .. } = self;
        opt_outs.0.retain(|uid, volumes| {
            // A stage that no record names may be this pod's.
            let is_staged = |id| {
                let home = crate::Stage::hashed(id).into();
                recorded.stages_of(id).chain([&home]).any(|stage| {
                    mounted.occupies(stage)
                        || recorded.get(stage).is_some_and(|it| it.fault.is_none())
                })
            };
            desired.pod(uid).is_some()
                || recorded.of_pod(uid).next().is_some()
                || mounted.of_pod(uid).next().is_some()
                || volumes.iter().any(is_staged)
        });
    }
}
