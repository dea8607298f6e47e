//! What pods ask for. Only the populator writes here: reconstruction never adds a desired volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{index::Index, indexed_pod::IndexedPod};
use crate::{
    Container, ContainerMount, Life, Lifecycle, ObjectRef, PluginSpec, Pod, PodUid, PodVolume,
    Resolution, Stage, Target, VolumeId, VolumeSpec,
};

/// Whether every pod of the node is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Listing {
    /// The populator has not said yet.
    #[default]
    Awaited,
    Complete,
    Incomplete(String),
}

/// One volume that one pod asks for.
#[derive(Clone, Copy)]
pub(crate) struct DesiredVolume<'a> {
    pub(crate) pod: &'a Pod,
    pub(crate) spec: &'a Arc<VolumeSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Desired {
    pub(crate) listing: Listing,
    pub(crate) ever_complete: bool,
    pods: BTreeMap<PodUid, IndexedPod>,
    /// Pods that have left the source, kept for their names until their directories have gone.
    departed: BTreeMap<PodUid, IndexedPod>,
    by_name: Index<ObjectRef, PodUid>,
    by_volume: Index<VolumeId, Target>,
    by_stage: Index<Stage, Target>,
    /// Claims that a pod needs and that could not be read.
    unread: Index<ObjectRef, PodUid>,
    /// The pods with an inline volume that is not resolved. An in-tree one may be staged.
    #[serde(default)]
    unread_inline: BTreeSet<PodUid>,
}

impl Desired {
    /// Takes a pod in. Where a volume no longer resolves, its last resolution stands.
    pub(crate) fn put(&mut self, mut pod: Pod) {
        let uid = pod.info.uid.clone();
        if let Some(old) = self.take(&uid) {
            let resolved = old.volumes.iter().filter(|old| old.spec().is_some());
            let resolved = BTreeMap::from_iter(resolved.map(|old| (&old.name, old)));
            for volume in pod.volumes.iter_mut().filter(|volume| !volume.is_resolved()) {
                if let Some(old) = resolved.get(&volume.name).filter(|it| it.claim == volume.claim)
                {
                    volume.resolution = old.resolution.clone();
                }
            }
        }
        self.forget(&uid);
        self.by_name.set(pod.info.name.clone(), uid.clone(), true);
        self.index(&pod, true);
        self.pods.insert(uid, pod.into());
    }

    pub(crate) fn depart(&mut self, uid: &PodUid) {
        if let Some(pod) = self.take(uid) {
            self.by_name.set(pod.info.name.clone(), uid.clone(), true);
            self.departed.insert(uid.clone(), pod);
        }
    }

    /// Drops what is kept of a departed pod.
    pub(crate) fn forget(&mut self, uid: &PodUid) {
        if let Some(pod) = self.departed.remove(uid) {
            self.by_name.set(pod.info.name.clone(), uid.clone(), false);
        }
    }

    fn take(&mut self, uid: &PodUid) -> Option<IndexedPod> {
        let pod = self.pods.remove(uid)?;
        self.by_name.set(pod.info.name.clone(), uid.clone(), false);
        self.index(&pod, false);
        Some(pod)
    }

    fn index(&mut self, pod: &Pod, present: bool) {
        if !pod.needs_volumes() {
            return;
        }
        let uid = &pod.info.uid;
        for volume in &pod.volumes {
            match (&volume.resolution, pod.claim_of(volume)) {
                (Resolution::Csi(spec), _) => {
                    self.by_volume.set(spec.id.clone(), spec.target(uid), present);
                    if spec.lifecycle == Lifecycle::Persistent {
                        self.by_stage.set(Stage::of(spec), spec.target(uid), present);
                    }
                }
                (Resolution::Unknown(_), Some(claim)) => {
                    self.unread.set(claim, uid.clone(), present);
                }
                (Resolution::Unknown(_), None) if present => {
                    _ = self.unread_inline.insert(uid.clone())
                }
                (Resolution::Unknown(_), None) => _ = self.unread_inline.remove(uid),
                _ => {}
            }
        }
    }

    pub(crate) fn has_unread_inline_volume(&self) -> bool {
        !self.unread_inline.is_empty()
    }

    /// A pod that is in the source.
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.pods.get(uid).map(Deref::deref)
    }

    /// A pod that is in the source, or has departed.
    pub(crate) fn known(&self, uid: &PodUid) -> Option<&Pod> {
        self.indexed(uid).map(Deref::deref)
    }

    pub(crate) fn indexed(&self, uid: &PodUid) -> Option<&IndexedPod> {
        self.pods.get(uid).or_else(|| self.departed.get(uid))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Deref::deref)
    }

    pub(crate) fn all_known(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().chain(self.departed.values()).map(Deref::deref)
    }

    pub(crate) fn named(&self, name: &ObjectRef) -> impl Iterator<Item = &Pod> {
        self.by_name.get(name).filter_map(|uid| self.known(uid))
    }

    pub(crate) fn want(&self, target: &Target) -> Option<DesiredVolume<'_>> {
        let pod = self.pods.get(&target.pod).filter(|pod| pod.needs_volumes())?;
        Some(DesiredVolume { pod, spec: pod.spec_at(target)? })
    }

    pub(crate) fn wants_of<'a>(
        &'a self,
        volume: &'a VolumeId,
    ) -> impl Iterator<Item = DesiredVolume<'a>> {
        let wants = self.by_volume.get(volume).filter_map(|target| self.want(target));
        wants.filter(move |want| want.spec.id == *volume)
    }

    pub(crate) fn is_wanted(&self, volume: &VolumeId) -> bool {
        self.wants_of(volume).next().is_some()
    }

    /// A wanted volume that would be staged here, if it is staged nowhere yet.
    pub(crate) fn volume_for(&self, stage: &Stage) -> Option<&VolumeId> {
        self.by_stage.get(stage).find_map(|target| self.want(target)).map(|want| &want.spec.id)
    }

    /// An unread claim that may stand for a volume, given the claim last seen to, if any.
    pub(crate) fn unread_claim<'a>(&'a self, last: Option<&'a ObjectRef>) -> Option<&'a ObjectRef> {
        match last {
            Some(claim) => self.unread.contains(claim).then_some(claim),
            None => self.unread.keys().next(),
        }
    }
}

impl Pod {
    /// Whether kubelet may take its volumes down while it still runs, with no sign of that
    /// anywhere. A kubelet that starts after a static pod's manifest has gone does so, and only
    /// then stops the pod and deletes its mirror.
    pub fn may_end_unseen(&self) -> bool {
        self.life == Life::Static
    }

    /// Whether its volumes are to be kept mounted.
    pub fn needs_volumes(&self) -> bool {
        match self.life {
            Life::Active | Life::Static => true,
            Life::Terminating | Life::Finished => self.running,
        }
    }

    /// What it asks of CSI drivers.
    pub fn specs(&self) -> impl Iterator<Item = &Arc<VolumeSpec>> {
        self.volumes.iter().filter_map(PodVolume::spec)
    }

    /// Where its containers have the volume whose directory has this name.
    pub(crate) fn uses_of<'a>(
        &'a self,
        dir: &str,
    ) -> impl Iterator<Item = (&'a Container, &'a ContainerMount)> {
        let containers = self.details.containers.iter();
        let mounts = containers.flat_map(|it| it.mounts.iter().map(move |mount| (it, mount)));
        mounts.filter(move |(_, mount)| {
            self.volumes.iter().any(|it| it.name == mount.volume && it.dir() == Some(dir))
        })
    }

    /// The claim that one of its volumes names.
    pub fn claim_of(&self, volume: &PodVolume) -> Option<ObjectRef> {
        let namespace = self.info.name.namespace.clone();
        volume.claim.clone().map(|name| ObjectRef { namespace, name })
    }
}

impl PodVolume {
    /// What it asks of its CSI driver, if it has one.
    pub fn spec(&self) -> Option<&Arc<VolumeSpec>> {
        match &self.resolution {
            Resolution::Csi(spec) => Some(spec),
            _ => None,
        }
    }

    /// What it asks of a plugin that is not CSI, if that mounts it.
    pub fn plugin_spec(&self) -> Option<&PluginSpec> {
        match &self.resolution {
            Resolution::OtherPlugin(spec) => Some(spec),
            _ => None,
        }
    }

    /// The name of its directory under the pod's. A claim that is not resolved has none.
    pub fn dir(&self) -> Option<&str> {
        match &self.resolution {
            Resolution::Csi(spec) => Some(spec.dir.as_str()),
            Resolution::OtherPlugin(spec) => Some(&spec.dir),
            _ => self.claim.is_none().then_some(&self.name),
        }
    }

    /// Whether its claim could not be read, so that it may be any volume.
    pub fn is_unread(&self) -> bool {
        matches!(self.resolution, Resolution::Unknown(_))
    }

    pub(crate) fn is_resolved(&self) -> bool {
        !matches!(self.resolution, Resolution::Blocked(_) | Resolution::Unknown(_))
    }
}
