//! The desired and actual state of the node, and the queries that planning and reporting share.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Capabilities, Config, Content, DriverName, FindingKind, Life, Lifecycle, Location, Mode,
    ObjectRef, PluginSource, PluginSpec, Pod, PodUid, PodVolume, Position, PublishContext, Record,
    Severity, Stage, Target, Time, VolumeDir, VolumeId, VolumeMode, VolumeSpec,
    store::{
        Desired, DesiredVolume, Entry, Key, Listing, Mounted, Observed, OptOuts, Phase, Readiness,
        Recorded,
    },
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct WorldState {
    pub(crate) config: Config,
    pub(crate) desired: Desired,
    pub(crate) recorded: Recorded,
    pub(crate) mounted: Mounted,
    pub(crate) observed: Observed,
    /// Whether each pod has a process, where its cgroup has told.
    pub(crate) processes: BTreeMap<PodUid, bool>,
    pub(crate) drivers: BTreeMap<DriverName, Driver>,
    pub(crate) volumes: BTreeMap<VolumeId, Volume>,
    /// From each known volume's hashed stage back to it.
    #[serde(rename = "homes")]
    pub(crate) hashed_stages: BTreeMap<Stage, VolumeId>,
    #[serde(default)]
    pub(crate) opt_outs: OptOuts,
    /// What kubelet lists in the Node's `volumesInUse`, as last read.
    #[serde(default)]
    pub(crate) in_use: BTreeSet<VolumeId>,
    /// The faults that `heal` or `republish` has failed at for a whole grace.
    #[serde(default)]
    pub(crate) unhealed: BTreeSet<Key>,
    /// What each volume that a manager mounts itself last showed, by its pod and directory.
    #[serde(default)]
    pub(crate) lost_mounts: BTreeMap<PodUid, BTreeMap<String, Content>>,
}

/// A driver that has registered in this run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Driver {
    pub(crate) can: Capabilities,
    pub(crate) present: bool,
}

/// What this run has learnt of a volume that is wanted, recorded or listed as in use.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Volume {
    /// Its hashed stage.
    #[serde(rename = "home")]
    pub(crate) hashed_stage: Stage,
    /// The last claim that was seen to stand for it.
    pub(crate) claim: Option<ObjectRef>,
    pub(crate) attachment: Attachment,
    /// Staging it is known to mount something. Not every driver's does.
    pub(crate) stage_mounts: bool,
    /// The subdirectory of the staging directory on which its driver was seen to mount it.
    #[serde(default)]
    pub(crate) stage_subdir: Option<String>,
    /// It was seen published while its stage held no mount. So a later mount below the staging
    /// directory is the driver's own business, as Trident's is while it grows a filesystem.
    #[serde(default)]
    pub(crate) published_unstaged: bool,
    /// The size that it has been expanded to.
    pub(crate) grown_to: u64,
    /// When its usage was last asked for.
    pub(crate) measured: Option<Time>,
}

/// A volume's part in the interlock with the attach/detach controller.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Attachment {
    /// Nothing says that it needs attaching.
    Unneeded,
    /// It needs attaching, and the Node does not list it as in use.
    Unlisted,
    /// The Node is to list it. Holds the publish context once the attachment has been read.
    Listed(Option<PublishContext>),
}

impl WorldState {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            desired: Desired::default(),
            recorded: Recorded::default(),
            mounted: Mounted::default(),
            observed: Observed::default(),
            processes: BTreeMap::new(),
            drivers: BTreeMap::new(),
            volumes: BTreeMap::new(),
            hashed_stages: BTreeMap::new(),
            opt_outs: OptOuts::default(),
            in_use: BTreeSet::new(),
            unhealed: BTreeSet::new(),
            lost_mounts: BTreeMap::new(),
        }
    }

    pub(crate) fn manages(&self) -> bool {
        self.config.mode == Mode::Manage
    }

    pub(crate) fn lists_all_pods(&self) -> bool {
        self.desired.listing == Listing::Complete
    }

    pub(crate) fn mounts_nothing(&self, volume: &VolumeId) -> bool {
        self.config.no_mount_drivers.contains(&volume.driver)
    }

    /// Whether a pod has processes: by its cgroup, and failing that by its status.
    pub(crate) fn runs(&self, pod: &Pod) -> bool {
        let by_status = pod.running && matches!(pod.life, Life::Active | Life::Static);
        self.processes.get(&pod.info.uid).copied().unwrap_or(by_status)
    }

    /// Whether kubelet may be taking a pod's volumes down, which it does before the status says so.
    pub(crate) fn may_be_ending(&self, pod: &Pod) -> bool {
        let unstarted = pod.life == Life::Active && !pod.details.exited;
        pod.may_end_unseen()
            || !self.runs(pod) && (!unstarted || self.processes.contains_key(&pod.info.uid))
    }

    /// The kinds of observation that say that a filesystem has failed.
    pub(crate) const SIGNS_OF_DEATH: [FindingKind; 2] =
        [FindingKind::DeadMount, FindingKind::FilesystemError];

    /// Whether the mount table, a probe or sysfs shows that this directory's filesystem has failed.
    pub(crate) fn is_dead(&self, dir: &VolumeDir) -> bool {
        let is_seen = |kind| self.observed.mentions(&(kind, Location::VolumeDir(dir.clone())));
        self.mounted.is_aborted(dir) || Self::SIGNS_OF_DEATH.into_iter().any(is_seen)
    }

    /// Whether the start gate keeps a container from the faulty volume at this place. One that it
    /// has let through is critical.
    pub(crate) fn holds_up_a_start(&self, location: &Location) -> bool {
        self.observed.severity(&(FindingKind::UnsafeStart, location.clone()))
            == Some(Severity::Warning)
    }

    /// The pod and the volume that a finding is about.
    pub(crate) fn subjects<'a>(
        &'a self,
        key: &'a Key,
    ) -> (Option<&'a PodUid>, Option<&'a VolumeId>) {
        let seen = self.observed.get(key).map(|(seen, _)| seen);
        let dir = key.1.dir();
        (
            dir.and_then(VolumeDir::pod).or_else(|| seen?.pod.as_ref()),
            dir.and_then(|dir| self.volume_at(dir)).or_else(|| seen?.volume.as_ref()),
        )
    }

    /// The pod that a finding is about, and the name of its volume's directory under the pod's.
    pub(crate) fn pod_and_volume_name<'a>(&'a self, key: &'a Key) -> Option<(&'a Pod, &'a str)> {
        let mount = || self.mounted.get(self.observed.get(key)?.0.mount?);
        let name = match (key.1.dir().or_else(|| Some(&mount()?.dir)), &key.1) {
            (Some(VolumeDir::Target(target)), _) => target.dir.as_str(),
            (None, Location::Path(path)) => path.file_name()?.to_str()?,
            _ => return None,
        };
        Some((self.desired.pod(self.subjects(key).0?)?, name))
    }

    /// An active pod's volume that is not CSI's, if the agent can mount it.
    pub(crate) fn mountable_plugin(&self, uid: &PodUid, dir: &str) -> Option<(&Pod, &PluginSpec)> {
        let pod = self.desired.pod(uid).filter(|pod| pod.life == Life::Active)?;
        let mut specs = pod.volumes.iter().filter_map(PodVolume::plugin_spec);
        Some((pod, specs.find(|spec| spec.dir == dir && spec.source.is_some())?))
    }

    /// Whether a manager mounts this volume. A FlexVolume driver that mounts nothing is left alone.
    pub(crate) fn manages_plugin(&self, spec: &PluginSpec) -> bool {
        let mounts = |source: &PluginSource| match source {
            PluginSource::Flex { driver, .. } => {
                let name = driver.rsplit('/').next();
                self.config.no_mount_drivers.iter().all(|it| Some(it.as_str()) != name)
            }
            _ => true,
        };
        self.manages() && spec.source.as_ref().is_some_and(mounts)
    }

    pub(crate) fn managed_plugins<'a>(&self, pod: &'a Pod) -> impl Iterator<Item = &'a PluginSpec> {
        pod.volumes.iter().filter_map(PodVolume::plugin_spec).filter(|it| self.manages_plugin(it))
    }

    /// Whether `republish` knows how to mount the volume that a finding is about.
    pub(crate) fn can_mount_again(&self, key: &Key) -> bool {
        let mountable = |(pod, dir): (&Pod, _)| self.mountable_plugin(&pod.info.uid, dir).is_some();
        key.1.dir().is_some_and(|dir| self.want_at(dir).is_some())
            || self.pod_and_volume_name(key).is_some_and(mountable)
    }

    /// The volume that a directory is recorded for, or else wanted for.
    pub(crate) fn volume_at(&self, dir: &VolumeDir) -> Option<&VolumeId> {
        match (self.recorded.get(dir), dir) {
            (Some(entry), _) => entry.volume(),
            (None, VolumeDir::Target(target)) => {
                self.desired.want(target).map(|want| &want.spec.id)
            }
            (None, VolumeDir::Stage(stage)) => self.desired.volume_for(stage),
            (None, VolumeDir::Pod(_)) => None,
        }
    }

    /// The desired volume that maps to a directory. There is none if the directory is recorded for
    /// another volume.
    pub(crate) fn want_at<'a>(&'a self, dir: &VolumeDir) -> Option<DesiredVolume<'a>> {
        let volume = self.volume_at(dir)?;
        match dir {
            VolumeDir::Target(target) => self.desired.want(target).filter(|w| w.spec.id == *volume),
            VolumeDir::Stage(stage) => self
                .desired
                .wants_of(volume)
                .find(|&want| self.stage_of(want.spec).as_ref() == Some(stage) && self.fits(want)),
            VolumeDir::Pod(_) => None,
        }
    }

    /// Where a volume is really staged, or else where it will be. An inline volume never is.
    pub(crate) fn stage_of(&self, spec: &VolumeSpec) -> Option<Stage> {
        if spec.lifecycle == Lifecycle::Ephemeral {
            return None;
        }
        let recorded = self.recorded.stages_of(&spec.id).filter_map(|dir| match dir {
            VolumeDir::Stage(stage) if stage.mode() == spec.mode => Some((dir, stage)),
            _ => None,
        });
        let best = recorded.min_by_key(|(dir, _)| !self.mounted.holds_volume(dir));
        Some(match (best, spec.mode, self.volumes.get(&spec.id)) {
            (Some((_, stage)), ..) => stage.clone(),
            (None, VolumeMode::Filesystem, Some(volume)) => volume.hashed_stage.clone(),
            (None, ..) => Stage::of(spec),
        })
    }

    /// Whether a desired volume can be published from its stage, which has one SELinux label for
    /// all pods.
    pub(crate) fn fits(&self, want: DesiredVolume<'_>) -> bool {
        let begun = self.recorded.get(&want.spec.target(&want.pod.info.uid).into()).is_some();
        let staged = self.stage_of(want.spec).and_then(|stage| self.recorded.get(&stage.into()));
        let label = staged.and_then(Entry::identity).map(|record| &record.selinux_label);
        begun || label.is_none_or(|label| *label == want.spec.selinux_label)
    }

    pub(crate) fn is_staged(&self, stage: &Stage) -> bool {
        let entry = self.recorded.get(&stage.clone().into());
        entry.is_some_and(|entry| matches!(entry.phase, Phase::Up(_)))
    }

    /// The stage whose bare directory is bound at a target, in place of a volume.
    pub(crate) fn bare_bind(&self, dir: &VolumeDir) -> Option<&Stage> {
        if !matches!(dir, VolumeDir::Target(_)) || self.mounts_nothing(self.volume_at(dir)?) {
            return None;
        }
        self.mounted.at(dir, Position::At).find_map(|mount| mount.bare_stage.as_ref())
    }

    /// Whether the kernel shows a volume at a target, as far as its driver makes it show at all.
    pub(crate) fn shows(&self, dir: &VolumeDir, spec: &VolumeSpec) -> bool {
        match spec.mode {
            // A driver may publish a device as a link or a node, but the map is always a mount.
            VolumeMode::Block => self.mounted.has(dir, Position::DeviceMap),
            VolumeMode::Filesystem if self.mounts_nothing(&spec.id) => true,
            VolumeMode::Filesystem if self.recorded.get(dir).is_some_and(|it| it.is_symlink) => {
                true
            }
            VolumeMode::Filesystem => {
                self.mounted.has(dir, Position::At) && self.bare_bind(dir).is_none()
            }
        }
    }

    /// The target that serves a pod's volume. kubelet mounts a handle once for each pod, so of two
    /// PersistentVolumes with one handle only one gets a directory.
    pub(crate) fn serving_target(&self, pod: &Pod, spec: &VolumeSpec) -> Target {
        let own = spec.target(&pod.info.uid);
        let exists = |target: &Target| self.recorded.get(&target.clone().into()).is_some();
        if self.manages() || exists(&own) {
            return own;
        }
        let same = pod.specs().filter(|other| other.id == spec.id && other.mode == spec.mode);
        same.map(|other| other.target(&pod.info.uid)).find(exists).unwrap_or(own)
    }

    /// Whether a pod could use this volume now.
    pub(crate) fn is_ready(&self, dir: &VolumeDir, spec: &VolumeSpec) -> bool {
        let serving = self.recorded.get(dir).is_some_and(|entry| {
            entry.readiness == Readiness::Serving && entry.volume() == Some(&spec.id)
        });
        // A stage that is only being repeated, and has lost nothing, takes nothing from a pod.
        let staged = self.missing_stage(spec).is_none_or(|stage| {
            self.recorded.get(&stage.into()).is_some_and(|e| e.readiness == Readiness::Serving)
        });
        serving && staged && self.shows(dir, spec)
    }

    /// The stage that a volume should have and lacks. Where nothing tells, none is expected.
    pub(crate) fn missing_stage(&self, spec: &VolumeSpec) -> Option<Stage> {
        let stage = self.stage_of(spec)?;
        let expected = match self.drivers.get(&spec.id.driver) {
            Some(driver) if self.manages() || !driver.can.stage => driver.can.stage,
            _ => self.recorded.get(&stage.clone().into()).is_some(),
        };
        (expected && !self.is_staged(&stage)).then_some(stage)
    }
}

impl From<&VolumeSpec> for Record {
    fn from(spec: &VolumeSpec) -> Self {
        Self {
            volume: spec.id.clone(),
            lifecycle: spec.lifecycle,
            selinux_label: spec.selinux_label.clone(),
        }
    }
}
