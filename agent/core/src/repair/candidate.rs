//! Chooses the repair for a finding, and makes the checks that all repairs share.

use serde::{Deserialize, Serialize};

use super::{Hold, Precondition, Remedy, heal, republish, restore};
use crate::{
    FindingKind, Life, Location, ObjectRef, PluginSource, PodUid, PodVolume, Position, Time,
    VolumeDir, VolumeId,
    plan::Wait,
    store::{Key, Listing},
    world::WorldState,
};

/// A fault that has a repair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub(crate) key: Key,
    pub(crate) remedy: Remedy,
    /// Where its steps run. A republish begins at the stage, if that is not seen mounted.
    #[serde(rename = "site")]
    pub(crate) dir: VolumeDir,
    pub(crate) uid: Option<PodUid>,
    pub(crate) volume: Option<VolumeId>,
}

impl Candidate {
    /// Returns `None` for a fault that is only reported.
    pub(crate) fn of(node: &WorldState, key: &Key) -> Option<Self> {
        use FindingKind::*;
        let (uid, volume) = node.subjects(key);
        let pod = uid.and_then(|uid| node.desired.pod(uid));
        let at = |remedy, dir: &VolumeDir| {
            let (key, dir) = (key.clone(), dir.clone());
            Some(Self { key, remedy, dir, uid: uid.cloned(), volume: volume.cloned() })
        };
        let evict = || {
            let pod = pod.filter(|pod| pod.life == Life::Active)?;
            at(Remedy::Evict, &VolumeDir::Pod(pod.info.uid.clone()))
        };
        let allows = |remedy| node.config.repairs.allow.contains(&remedy);
        let has_mounts = |dir| {
            node.mounted.occupies(dir)
                || volume.is_some() && node.mounted.has(dir, Position::SubPath)
        };
        match key {
            (kind, _) if !kind.has_remedy() => None,
            (MissingMount, _) if allows(Remedy::Evict) && !allows(Remedy::Republish) => evict(),
            _ if allows(Remedy::Evict)
                && node.unhealed.contains(key)
                && let Some(evict) = evict()
                && evict.remedy.repair().check(node, &evict, Time::default()).is_ok() =>
            {
                Some(evict)
            }
            (MissingMount | MissingStage, Location::Path(_))
                if let Some(mount) = republish::plugin_mount(node, key) =>
            {
                let (uid, dir) =
                    (Some(mount.pod.uid.clone()), VolumeDir::Pod(mount.pod.uid.clone()));
                Some(Self { uid, ..at(Remedy::Republish, &dir)? })
            }
            (WrongDevice, location) if republish::may_take_bare_bind(node, key) => {
                at(Remedy::Republish, location.dir().unwrap_or(&VolumeDir::Pod(uid?.clone())))
            }
            (StrayData, location) if allows(Remedy::Rescue) => {
                at(Remedy::Rescue, location.dir().unwrap_or(&VolumeDir::Pod(uid?.clone())))
            }
            (DeadMount | HungMount | StaleContainer, _)
                if allows(Remedy::Heal)
                    && (key.0 == HungMount
                        || !allows(Remedy::Evict)
                        || heal::can_help(node, key)) =>
            {
                at(Remedy::Heal, &heal::dir_of(node, key)?)
            }
            (MissingMount, Location::VolumeDir(dir)) => {
                let spec = node.want_at(dir)?.spec;
                let stages = node.drivers.get(&spec.id.driver).is_some_and(|it| it.can.stage);
                let stage = node.stage_of(spec).filter(|_| stages).map(VolumeDir::from);
                let unseen = stage.filter(|stage| !node.mounted.holds_volume(stage));
                at(Remedy::Republish, unseen.as_ref().unwrap_or(dir))
            }
            (MissingStage, Location::VolumeDir(dir)) => at(Remedy::Republish, dir),
            (MissingMount | WrongDevice | DeadMount | StaleContainer, _) => evict(),
            (OrphanMount, Location::Path(_)) if node.observed.get(key)?.0.unmountable => {
                at(Remedy::Unmount, &VolumeDir::Pod(uid?.clone()))
            }
            (OrphanMount | OrphanRecord, Location::VolumeDir(dir)) if has_mounts(dir) => {
                at(Remedy::Unpublish, dir)
            }
            (StuckTeardown, Location::VolumeDir(dir)) if pod.is_some() && has_mounts(dir) => {
                at(Remedy::Unpublish, dir)
            }
            (OrphanRecord, Location::VolumeDir(dir)) => at(Remedy::Clear, dir),
            (OrphanStage, Location::VolumeDir(dir)) => at(Remedy::Unstage, dir),
            (BadRecord, Location::VolumeDir(dir)) if restore::is_needed(node, dir) => {
                at(Remedy::Restore, dir)
            }
            _ => None,
        }
    }

    /// What the pace and the breaker count: its pod, or else its stage.
    pub(crate) fn subject(&self) -> VolumeDir {
        self.uid.clone().map_or_else(|| self.dir.clone(), VolumeDir::Pod)
    }

    /// What the API server is asked just before the first change.
    pub(crate) fn precondition(&self, node: &WorldState, vouched: bool) -> Precondition {
        Precondition {
            expected: self.remedy.repair().expects(node, self),
            vouched,
            consenting: self.pods_concerned(node).cloned().collect(),
        }
    }

    /// Applies the administrator's lists. A person's request overrides these.
    pub(crate) fn check_scope(&self, node: &WorldState) -> Result<(), Hold> {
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

    /// Makes the checks that nobody can override: those of all repairs, and then this repair's.
    pub(crate) fn check_safety(&self, node: &WorldState, now: Time) -> Result<(), Hold> {
        self.check_consent(node)?;
        match &node.desired.listing {
            Listing::Complete => {}
            Listing::Awaited => Err(Wait::PodList("it has not been read yet".into()))?,
            Listing::Incomplete(why) => Err(Wait::PodList(why.clone()))?,
        }
        if self.remedy.terms().tears_down
            && let Some(why) = &node.config.repairs.blind
        {
            return Err(Hold::Blind(why.clone()));
        }
        self.remedy.repair().check(node, self, now)
    }

    fn check_consent(&self, node: &WorldState) -> Result<(), Hold> {
        if self.pods_concerned(node).any(|uid| node.opt_outs.contains(uid)) {
            return Err(Hold::OptedOut);
        }
        let own = self.uid.as_ref().and_then(|uid| node.desired.known(uid));
        let is_static = own.is_some_and(|pod| pod.life == Life::Static)
            || self.uid.as_ref().is_some_and(PodUid::is_digest);
        if is_static { Err(Hold::StaticPod) } else { Ok(()) }
    }

    /// Its own pod and, since a stage is shared, each pod that has or had that stage.
    fn pods_concerned<'a>(&'a self, node: &'a WorldState) -> impl Iterator<Item = &'a PodUid> {
        let staged = self.volume.iter().filter(|_| self.dir.pod().is_none());
        let sharing = staged.flat_map(|id| {
            (node.recorded.targets_of(id).filter_map(VolumeDir::pod))
                .chain(node.desired.wants_of(id).map(|want| &want.pod.info.uid))
                .chain(node.opt_outs.of_volume(id))
                .chain(node.opt_outs.pods.keys().filter(|uid| has_unknown_volume(node, uid)))
        });
        self.uid.iter().chain(sharing).chain(self.sharers_of_global_mount(node))
    }

    /// The pods of a volume that is not CSI's, if this repair makes or takes its global mount.
    fn sharers_of_global_mount<'a>(
        &self,
        node: &'a WorldState,
    ) -> impl Iterator<Item = &'a PodUid> + use<'a> {
        let own = || {
            let dir = match (self.remedy, self.key.0) {
                (Remedy::Republish, FindingKind::MissingStage) => {
                    &node.observed.get(&self.key)?.0.lost.as_ref()?.dir
                }
                (Remedy::Heal, FindingKind::DeadMount) => node.pod_and_volume_name(&self.key)?.1,
                _ => return None,
            };
            let (_, spec) = node.mountable_plugin(self.uid.as_ref()?, dir)?;
            (!matches!(spec.source, Some(PluginSource::Nfs { .. }))).then_some(spec)
        };
        own().into_iter().flat_map(|own| {
            let is_same =
                |it: &PodVolume| it.plugin_spec().is_some_and(|it| it.source == own.source);
            node.desired
                .all()
                .filter(move |pod| pod.volumes.iter().any(is_same))
                .map(|pod| &pod.info.uid)
        })
    }
}

/// A directory with no record may be any stage's.
fn has_unknown_volume(node: &WorldState, uid: &PodUid) -> bool {
    node.recorded.of_pod(uid).any(|dir| node.recorded.anonymous().contains(dir))
}
