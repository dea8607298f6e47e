//! Answers to "how do things stand?", computed from the stores when asked and never cached.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use crate::{
    Certainty, FindingKind, Location, ObjectRef, Observation, OtherMount, PluginSpec, Pod, PodInfo,
    PodUid, PodVolume, Position, Reconciler, Resolution, Severity, Step, Target, VolumeDir,
    VolumeId, VolumeMode, VolumeSpec,
    plan::Wait,
    store::{Listing, Readiness},
};

/// How a pod stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodReport {
    /// The pod.
    pub info: Arc<PodInfo>,
    /// It needs its volumes, and each is set up and works. In `manage`, only those that it mounts count.
    pub ready: bool,
    /// Its volumes, in the order of its spec.
    pub volumes: Vec<VolumeReport>,
}

/// How one of a pod's volumes stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeReport {
    /// Its name in the pod's spec.
    pub name: String,
    /// Its state.
    pub state: VolumeState,
    /// Its target and identity, once it is resolved.
    pub location: Option<(Target, VolumeId)>,
    /// Where a volume that is not CSI's is mounted.
    pub mount_point: Option<PathBuf>,
    /// Why the pod can't use it, or why it has not gone. `None` when nothing is owed.
    pub reason: Option<String>,
}

/// The state of one of a pod's volumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    /// It has no mount of its own, or the agent manages the node and does not mount its kind.
    Unmanaged,
    /// Its claim gives no volume yet.
    Unresolved,
    /// It is wanted, and not mounted.
    Pending,
    /// The kernel shows it mounted.
    Mounted,
    /// Its driver, which mounts nothing, has published it.
    Published,
    /// It is not wanted or mounted, and its record is still there.
    Releasing,
    /// Nothing is left of it under the pod.
    Released,
}

impl Reconciler {
    /// Whether the first pod list has been complete.
    pub fn is_ready(&self) -> bool {
        self.node.desired.ever_complete
    }

    /// Why nothing is being torn down, if that is so.
    pub fn pod_list_problem(&self) -> Option<&str> {
        match &self.node.desired.listing {
            Listing::Incomplete(why) => Some(why),
            Listing::Awaited | Listing::Complete => None,
        }
    }

    /// Every pod in the source, and each that has left it and still has volumes.
    pub fn pods(&self) -> impl Iterator<Item = PodReport> {
        self.node.desired.all_known().map(|pod| self.report(pod))
    }

    /// Every volume that is wanted or recorded, and whether it is staged.
    pub fn volumes(&self) -> impl Iterator<Item = (&VolumeId, bool)> {
        let node = &self.node;
        let ids = node
            .volumes
            .keys()
            .filter(|id| node.desired.is_wanted(id) || node.recorded.has_volume(id));
        ids.map(|id| {
            let staged = node.recorded.stages_of(id).any(|dir| match dir {
                VolumeDir::Stage(stage) => node.is_staged(stage) || node.mounted.holds_volume(dir),
                _ => false,
            });
            (id, staged)
        })
    }

    /// Every claim that a pod here needs, with its volume.
    pub fn claims(&self) -> BTreeMap<ObjectRef, &VolumeId> {
        let pods = self.node.desired.all_known().filter(|pod| self.needs_volumes(pod));
        pods.flat_map(|pod| {
            pod.volumes
                .iter()
                .filter_map(|volume| Some((pod.claim_of(volume)?, &volume.spec()?.id)))
        })
        .collect()
    }

    /// The claim that a target is for.
    pub fn claim_at(&self, dir: &VolumeDir) -> Option<ObjectRef> {
        let VolumeDir::Target(target) = dir else { return None };
        let pod = self.node.desired.indexed(&target.pod)?;
        let mut here = pod.volumes_in(target.dir.as_str()).filter(|volume| volume.spec().is_some());
        here.find_map(|volume| pod.claim_of(volume))
    }

    /// The volume that a directory is recorded or wanted for.
    pub fn volume_at(&self, dir: &VolumeDir) -> Option<&VolumeId> {
        self.node.volume_at(dir)
    }

    /// Whether any pod wants this volume.
    pub fn is_wanted(&self, volume: &VolumeId) -> bool {
        self.node.desired.is_wanted(volume)
    }

    /// The pod of this UID, if it is in the source or has left volumes behind.
    pub fn pod(&self, uid: &PodUid) -> Option<&PodInfo> {
        self.node.desired.known(uid).map(|pod| &*pod.info)
    }

    /// `Ok` if the pod of this name is ready, and else why not.
    pub fn pod_ready(&self, name: &ObjectRef) -> Result<(), String> {
        // A new pod may bear the name of one that is still on its way out.
        let pod = self.node.desired.named(name).max_by_key(|pod| self.needs_volumes(pod));
        let pod = pod.ok_or("the agent has not seen this pod")?;
        if !self.needs_volumes(pod) {
            return Err("the pod has ended or been deleted".into());
        }
        first_reason(self.report(pod))
    }

    /// `Ok` if no pod of this name has or wants a volume here, and else why not.
    pub fn pod_released(&self, name: &ObjectRef) -> Result<(), String> {
        let (desired, recorded) = (&self.node.desired, &self.node.recorded);
        if !self.is_ready() && recorded.pods().any(|uid| desired.known(uid).is_none()) {
            return Err("the list of pods has not been read yet".into());
        }
        for pod in desired.named(name) {
            let needed = self.needs_volumes(pod);
            let managed = |v: &PodVolume| v.spec().is_some() || !v.is_resolved();
            let has_plugins = self.node.managed_plugins(pod).next().is_some();
            if needed && (has_plugins || pod.volumes.iter().any(managed)) {
                return Err("the pod still needs its volumes".into());
            }
            let left = |dir: &&VolumeDir| {
                matches!(dir, VolumeDir::Target(_)) || !needed && self.node.manages()
            };
            let mut mounts = self.node.mounted.of_pod(&pod.info.uid);
            if let Some(mount) = mounts.find_map(|id| self.node.mounted.other(id))
                && !self.node.manages()
            {
                return Err(format!("{} is still mounted", mount.path.display()));
            }
            if let Some(dir) = recorded.of_pod(&pod.info.uid).find(left) {
                let obstacle = self.obstacle(dir).unwrap_or_else(|| "it is still there".into());
                return Err(format!("{dir}: {obstacle}"));
            }
        }
        Ok(())
    }

    /// Whether the agent manages the node, and mounts this volume itself.
    pub fn manages_plugin(&self, spec: &PluginSpec) -> bool {
        self.node.manages_plugin(spec)
    }

    fn needs_volumes(&self, pod: &Pod) -> bool {
        pod.needs_volumes() && self.node.desired.pod(&pod.info.uid).is_some()
    }

    fn has_targets(&self, pod: &Pod) -> bool {
        self.node.recorded.of_pod(&pod.info.uid).any(|dir| matches!(dir, VolumeDir::Target(_)))
    }

    /// How one pod stands.
    pub fn report(&self, pod: &Pod) -> PodReport {
        let needed = self.needs_volumes(pod);
        let volumes: Vec<_> = pod.volumes.iter().map(|v| self.volume(pod, v, needed)).collect();
        let ready = needed && volumes.iter().all(|volume| volume.reason.is_none());
        PodReport { info: pod.info.clone(), ready, volumes }
    }

    fn volume(&self, pod: &Pod, volume: &PodVolume, needed: bool) -> VolumeReport {
        let node = &self.node;
        let location = volume.spec().map(|spec| (node.serving_target(pod, spec), spec.id.clone()));
        let mount =
            volume.plugin_spec().and_then(|it| node.mounted.volume_of(&pod.info.uid, &it.dir));
        let (state, reason) = match &volume.resolution {
            Resolution::OtherPlugin(spec) => self.plugin_state(pod, spec, mount, needed),
            Resolution::Unmanaged(_) => (VolumeState::Unmanaged, None),
            // The claims of a pod that was first seen finished are never read.
            Resolution::Unknown(_) if !needed && !self.has_targets(pod) => {
                (VolumeState::Released, None)
            }
            Resolution::Blocked(why) | Resolution::Unknown(why) => {
                (VolumeState::Unresolved, Some(why.clone()))
            }
            Resolution::Csi(spec) => {
                self.state(&node.serving_target(pod, spec).into(), spec, needed)
            }
        };
        let mount_point = mount.map(|mount| mount.path.clone());
        VolumeReport { name: volume.name.clone(), state, location, mount_point, reason }
    }

    fn plugin_state(
        &self,
        pod: &Pod,
        spec: &PluginSpec,
        mount: Option<&OtherMount>,
        needed: bool,
    ) -> (VolumeState, Option<String>) {
        let manages = self.node.manages();
        let may_not_mount =
            !manages && spec.kind == "flexVolume" && self.no_mount_drivers().next().is_some();
        let obstacle = || self.obstacle(&VolumeDir::Pod(pod.info.uid.clone())).filter(|_| manages);
        match mount {
            _ if manages && !self.node.manages_plugin(spec) => (VolumeState::Unmanaged, None),
            Some(_) if needed && manages && self.is_changing(pod, spec) => {
                (VolumeState::Mounted, obstacle())
            }
            Some(mount) if needed => {
                let seen = self.observed_now().filter(|seen| seen.mount == Some(mount.id));
                (VolumeState::Mounted, why_unusable(seen))
            }
            Some(_) => {
                (VolumeState::Mounted, obstacle().or(Some("kubelet has not unmounted it".into())))
            }
            None if may_not_mount => (VolumeState::Unmanaged, None),
            None if needed => {
                let why = obstacle().map(|it| format!(": {it}")).unwrap_or_default();
                (
                    VolumeState::Pending,
                    Some(format!("this {} volume is not mounted{why}", spec.kind)),
                )
            }
            None => (VolumeState::Released, None),
        }
    }

    /// A mount may be yet to get its options, or be about to go.
    fn is_changing(&self, pod: &Pod, spec: &PluginSpec) -> bool {
        match self.tasks.get(&VolumeDir::Pod(pod.info.uid.clone())).and_then(|task| task.step()) {
            Some(Step::MountPlugin(mount)) => mount.spec.dir == spec.dir,
            step => matches!(step, Some(Step::UnmountPlugins(_))),
        }
    }

    fn state(
        &self,
        dir: &VolumeDir,
        spec: &VolumeSpec,
        needed: bool,
    ) -> (VolumeState, Option<String>) {
        let node = &self.node;
        let ours = node.volume_at(dir).is_none_or(|id| *id == spec.id);
        let entry = node.recorded.get(dir).filter(|_| ours);
        let by_word = spec.mode == VolumeMode::Filesystem
            && node.mounts_nothing(&spec.id)
            && !node.mounted.has(dir, Position::At);
        let state = match entry {
            Some(entry) if by_word && entry.readiness == Readiness::Serving => {
                VolumeState::Published
            }
            _ if ours && !by_word && node.shows(dir, spec) => VolumeState::Mounted,
            _ if needed => VolumeState::Pending,
            Some(_) => VolumeState::Releasing,
            None => return (VolumeState::Released, None),
        };
        if needed && node.is_ready(dir, spec) {
            let seen = |&kind| node.observed.get(&(kind, Location::VolumeDir(dir.clone())));
            return (state, why_unusable(UNUSABLE.iter().filter_map(seen).map(|(seen, _)| seen)));
        }
        let stage = node.missing_stage(spec).filter(|_| needed);
        let reason = match self.obstacle(dir).or_else(|| self.obstacle(&stage?.into())) {
            _ if !ours => "another volume has its directory".into(),
            Some(obstacle) => obstacle,
            None => "it is not set up".into(),
        };
        (state, Some(reason))
    }

    /// What a directory is waiting for or failing at, in words.
    pub(crate) fn obstacle(&self, dir: &VolumeDir) -> Option<String> {
        let task = self.tasks.get(dir)?;
        let failure = task.failure();
        match (&task.waiting, failure, task.step()) {
            (Some(wait @ Wait::Stage(stage)), ..) => {
                let own = || failure.map_or_else(|| wait.to_string(), |(_, why)| why.to_string());
                Some(self.obstacle(&stage.clone().into()).unwrap_or_else(own))
            }
            (None | Some(Wait::Busy | Wait::Observing), Some((_, why)), _) => Some(why.to_string()),
            (Some(Wait::Observing), ..) => None,
            (Some(wait), ..) => Some(wait.to_string()),
            (None, None, step) => step.map(|step| format!("{} is under way", step.name())),
        }
    }
}

/// The findings under which a volume that is mounted does not serve its pod.
const UNUSABLE: [FindingKind; 7] = {
    use FindingKind::*;
    [WrongDevice, WrongVolume, DeadMount, HungMount, ReadOnly, FilesystemError, DeviceGone]
};

fn why_unusable<'a>(mut seen: impl Iterator<Item = &'a Observation>) -> Option<String> {
    let is_grave = |seen: &&Observation| {
        UNUSABLE.contains(&seen.kind)
            && seen.certainty == Certainty::Certain
            && seen.severity.is_none_or(|it| it == Severity::Critical)
    };
    seen.find(is_grave).map(|seen| seen.message.clone())
}

fn first_reason(report: PodReport) -> Result<(), String> {
    let unready = report.volumes.into_iter().find_map(|v| Some((v.name, v.reason?)));
    unready.map_or(Ok(()), |(name, reason)| Err(format!("volume {name:?}: {reason}")))
}
