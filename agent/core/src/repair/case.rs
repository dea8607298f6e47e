//! From a finding to its remedy, and what in the node's state stands against that.

use serde::{Deserialize, Serialize};

use super::{Expected, Hold, Remedy};
use crate::{
    FindingKind, Life, ObjectRef, Place, PodUid, Position, RecordFault, Site, Time, VolumeId,
    node::Node,
    plan::{Clearance, Wait, plan},
    store::{Key, Listing, Phase},
};

/// A finding that has a remedy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) key: Key,
    pub(crate) remedy: Remedy,
    /// Where its steps run. A republish begins at the stage, if that is not seen mounted.
    pub(crate) site: Site,
    pub(crate) uid: Option<PodUid>,
    pub(crate) volume: Option<VolumeId>,
}

impl Case {
    /// `None` for a finding that is only reported.
    pub(crate) fn of(node: &Node, key: &Key) -> Option<Self> {
        use FindingKind::*;
        let (uid, volume) = node.subjects(key);
        let case = |remedy, site: &Site| {
            let (key, site) = (key.clone(), site.clone());
            Some(Self { key, remedy, site, uid: uid.cloned(), volume: volume.cloned() })
        };
        let evict = || {
            let pod = node.desired.pod(uid?).filter(|pod| pod.life == Life::Active)?;
            case(Remedy::Evict, &Site::Pod(pod.info.uid.clone()))
        };
        let allows = |remedy| node.config.repairs.allow.contains(&remedy);
        match key {
            (MissingMount, Place::Site(_))
                if allows(Remedy::Evict) && !allows(Remedy::Republish) =>
            {
                evict()
            }
            (MissingMount, Place::Site(site)) => {
                let spec = node.want_at(site)?.spec;
                let stages = node.drivers.get(&spec.id.driver).is_some_and(|it| it.can.stage);
                let stage = node.stage_of(spec).filter(|_| stages).map(Site::from);
                let unseen = stage.filter(|stage| !node.mounted.holds_volume(stage));
                case(Remedy::Republish, unseen.as_ref().unwrap_or(site))
            }
            (MissingStage, Place::Site(site)) => case(Remedy::Republish, site),
            (MissingMount | WrongDevice | DeadMount | StaleContainer, _) => evict(),
            (OrphanMount, Place::Site(site)) => case(Remedy::Unpublish, site),
            (OrphanMount, Place::Path(_)) if node.observed.get(key)?.0.unmountable => {
                case(Remedy::Unmount, &Site::Pod(uid?.clone()))
            }
            (OrphanRecord, Place::Site(site)) if node.mounted.has(site, Position::SubPath) => {
                case(Remedy::Unpublish, site)
            }
            (OrphanRecord, Place::Site(site)) => case(Remedy::Clear, site),
            (OrphanStage, Place::Site(site)) => case(Remedy::Unstage, site),
            (BadRecord, Place::Site(site)) if is_restorable(node, site) => {
                case(Remedy::Restore, site)
            }
            _ => None,
        }
    }

    /// What the API server must confirm.
    pub(crate) fn expected(&self, node: &Node) -> Expected {
        match (self.remedy, self.uid.clone(), self.volume.clone()) {
            (Remedy::Unstage, _, Some(volume)) => Expected::Unused(
                volume,
                node.desired.all().map(|pod| pod.info.uid.clone()).collect(),
            ),
            (Remedy::Clear | Remedy::Unpublish | Remedy::Unmount, Some(uid), _) => {
                Expected::Gone(uid)
            }
            (Remedy::Republish | Remedy::Evict, Some(uid), _) => Expected::Active(uid),
            _ => Expected::Nothing,
        }
    }

    /// What the administrator's lists have against it. A person's request overrides these.
    pub(crate) fn check_scope(&self, node: &Node) -> Result<(), Hold> {
        let policy = &node.config.repairs;
        let pod = self.uid.as_ref().and_then(|uid| node.desired.known(uid));
        let claim = self.volume.as_ref().and_then(|id| node.volumes.get(id)?.claim.as_ref());
        let name: Option<&ObjectRef> = pod.map(|pod| &pod.info.name).or(claim);
        let (driver, namespace) = (self.volume.as_ref(), name.map(|name| &name.namespace));
        if !policy.kinds.is_empty() && !policy.kinds.contains(&self.key.0) {
            Err(Hold::OutOfScope("--repair-kinds"))
        } else if !policy.drivers.is_empty()
            && !driver.is_some_and(|id| policy.drivers.contains(&id.driver))
        {
            Err(Hold::OutOfScope("--repair-drivers"))
        } else if !policy.namespaces.is_empty()
            && !namespace.is_some_and(|namespace| policy.namespaces.contains(namespace))
        {
            Err(Hold::OutOfScope("--repair-namespaces"))
        } else {
            Ok(())
        }
    }

    /// What makes it unsafe or useless, whoever asks.
    pub(crate) fn check_safety(&self, node: &Node, now: Time) -> Result<(), Hold> {
        self.check_consent(node)?;
        match &node.desired.listing {
            Listing::Complete => {}
            Listing::Awaited => Err(Wait::PodList("it has not been read yet".into()))?,
            Listing::Incomplete(why) => Err(Wait::PodList(why.clone()))?,
        }
        if let Some(why) = node.config.repairs.blind.as_ref().filter(|_| self.remedy.tears_down()) {
            return Err(Hold::Blind(why.clone()));
        }
        let strays = |place: &Place| node.observed.get(&(FindingKind::StrayData, place.clone()));
        match self.remedy {
            Remedy::Restore | Remedy::Unmount => return Ok(()),
            Remedy::Evict => return self.check_evictable(node),
            _ if strays(&self.key.1).is_some() => return Err(Hold::StrayData),
            _ => {}
        }
        let done = node.recorded.get(&self.site).is_some_and(|entry| entry.phase == Phase::Down);
        if done && node.is_last_record(&self.site) {
            return Err(Hold::LastRecord);
        }
        if self.remedy == Remedy::Unpublish && node.mounted.layers(&self.site).next().is_some() {
            return Err(Hold::Stacked);
        }
        Ok(plan(node, &self.site, Clearance::Vacant, now).map(drop)?)
    }

    fn check_consent(&self, node: &Node) -> Result<(), Hold> {
        let own = self.uid.as_ref().and_then(|uid| node.desired.known(uid));
        // A stage is shared, so each pod that has it has a say.
        let shared = self.volume.iter().filter(|_| self.site.pod().is_none()).flat_map(|id| {
            let left =
                node.recorded.targets_of(id).filter_map(|site| node.desired.known(site.pod()?));
            left.chain(node.desired.wants_of(id).map(|want| want.pod))
        });
        if own.into_iter().chain(shared).any(|pod| pod.details.opts_out) {
            return Err(Hold::OptedOut);
        }
        let is_static = own.is_some_and(|pod| pod.life == Life::Static)
            || self.uid.as_ref().is_some_and(PodUid::is_digest);
        if is_static { Err(Hold::StaticPod) } else { Ok(()) }
    }

    /// An eviction has kubelet unpublish every volume of the pod, which may erase what lies bare.
    fn check_evictable(&self, node: &Node) -> Result<(), Hold> {
        let pod = self.uid.as_ref().and_then(|uid| node.desired.pod(uid));
        let pod = pod.filter(|pod| pod.details.replaceable).ok_or(Hold::Irreplaceable)?;
        let uid = &pod.info.uid;
        let mut strays = node.observed.keys().filter(|(kind, _)| *kind == FindingKind::StrayData);
        if strays.any(|key| node.subjects(key).0 == Some(uid)) {
            return Err(Hold::StrayData);
        }
        let piled = |site: &Site| {
            node.mounted.layers(site).next().is_some() || node.mounted.has(site, Position::Below)
        };
        if node.recorded.of_pod(uid).any(piled) { Err(Hold::Stacked) } else { Ok(()) }
    }
}

/// A record for a pod that is gone, with no mount, would only stand in kubelet's way.
fn is_restorable(node: &Node, site: &Site) -> bool {
    let Some(entry) = node.recorded.get(site) else { return false };
    let needed = node.mounted.occupies(site)
        || node.want_at(site).is_some()
        || site.pod().is_some_and(|uid| node.desired.pod(uid).is_some());
    needed && entry.identity().is_some() && !matches!(entry.fault, Some(RecordFault::Unreadable(_)))
}

impl Node {
    /// Whether this target's record is the only one of a volume that is still staged.
    pub(crate) fn is_last_record(&self, site: &Site) -> bool {
        let Some(id) = self.volume_at(site).filter(|_| site.pod().is_some()) else { return false };
        let sound = |other: &Site| self.recorded.get(other).is_some_and(|it| it.fault.is_none());
        self.recorded.stages_of(id).any(|stage| self.mounted.occupies(stage))
            && !self.recorded.targets_of(id).any(|other| other != site && sound(other))
    }
}
