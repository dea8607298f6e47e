//! What is fixed for one history: the drivers, volumes and workloads, and the agent's flags.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use mountwarden_core::{
    Config, DirName, DriverName, Lifecycle, Mode, PluginSource, PluginSpec, Record, Remedy,
    VolumeHandle, VolumeId, VolumeSpec,
};

/// `--grace` in milliseconds. It is a little more than kubelet's longest backoff.
pub(super) const GRACE: u64 = 150_000;

#[derive(Debug)]
pub(super) struct Cast {
    pub(super) config: Config,
    pub(super) drivers: Vec<Driver>,
    pub(super) volumes: Vec<Volume>,
    pub(super) workloads: Vec<Workload>,
    /// Pods have cgroups of their own. Those from before a reboot have none.
    pub(super) pod_cgroups: bool,
}

#[derive(Debug)]
pub(super) struct Driver {
    pub(super) name: DriverName,
    pub(super) stages: bool,
    pub(super) attaches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plugin {
    /// With the number of its driver.
    Csi(usize),
    /// Each pod has a mount of its own.
    Nfs,
    /// Each pod binds a global mount, as with iSCSI.
    Fc,
    /// Each pod binds a directory of the host.
    Local,
}

#[derive(Debug)]
pub(super) struct Volume {
    pub(super) plugin: Plugin,
    /// The name of its PersistentVolume, and of its claim.
    pub(super) name: DirName,
    /// What the agent makes of a CSI volume.
    pub(super) spec: Option<Arc<VolumeSpec>>,
    /// Two volumes with one number show the same network share.
    pub(super) share: usize,
    /// kubelet's feature gates give it an SELinux label, of which the agent's spec knows nothing.
    pub(super) labelled: bool,
    /// A daemon or a server is behind it, and no block device.
    pub(super) is_remote: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Controller {
    None,
    /// It makes a new pod as soon as the old one is terminating.
    ReplicaSet,
    /// It makes a new pod when the old one has gone.
    StatefulSet,
    Job,
}

#[derive(Debug)]
pub(super) struct Workload {
    pub(super) controller: Controller,
    pub(super) replicas: usize,
    pub(super) volumes: Vec<usize>,
    pub(super) subpaths: bool,
    /// Its pods keep files in an `emptyDir`.
    pub(super) scratch: bool,
    pub(super) opts_out: bool,
    /// A PodDisruptionBudget refuses every eviction.
    pub(super) protected: bool,
    /// Each of its pods loses its first volume soon after it starts.
    pub(super) relapses: bool,
}

#[allow(clippy::unwrap_used, reason = "the names are made here, and are valid")]
impl Cast {
    pub(super) fn random(seed: u64, rng: &mut Rng) -> Self {
        let mode = if seed % 9 == 8 { Mode::Observe } else { Mode::Repair };
        let mut config = Config { grace: Duration::from_millis(GRACE), ..Config::new(mode) };
        let opt_in =
            [Remedy::Republish, Remedy::Unstage, Remedy::Evict, Remedy::Heal, Remedy::Rescue]
                .iter()
                .enumerate();
        let allowed = opt_in.filter(|(bit, _)| seed >> bit & 1 == 1);
        config.repairs.allow = allowed.map(|(_, remedy)| *remedy).collect();
        if config.repairs.allow.contains(&Remedy::Heal) {
            config.repairs.allow.insert(Remedy::Republish);
        }
        config.repairs.heal_after = Some(Duration::from_secs(2));
        config.repairs.pace = config.grace / 10;
        config.repairs.burst = [2, 10, 10][rng.usize(..3)];

        let driver = |n| Driver {
            name: DriverName::new(&format!("driver-{n}")).unwrap(),
            stages: rng.u8(..3) > 0,
            attaches: rng.bool(),
        };
        let drivers = (0..2).map(driver).collect();
        let mut cast = Self {
            config,
            drivers,
            volumes: Vec::new(),
            workloads: Vec::new(),
            pod_cgroups: rng.bool(),
        };
        for n in 0..rng.usize(1..=3) {
            cast.volumes.push(cast.random_volume(n, rng));
        }
        for _ in 0..rng.usize(1..=3) {
            cast.workloads.push(cast.random_workload(rng));
        }
        cast
    }

    fn random_volume(&self, n: usize, rng: &mut Rng) -> Volume {
        use Plugin::*;
        let plugin = [Csi(0), Csi(0), Csi(0), Csi(1), Csi(1), Nfs, Fc, Local][rng.usize(..8)];
        let name = DirName::new(&format!("pv-{n}")).unwrap();
        let Csi(driver) = plugin else {
            return Volume {
                plugin,
                name,
                spec: None,
                share: n,
                labelled: false,
                is_remote: plugin == Nfs,
            };
        };
        let driver = &self.drivers[driver];
        let handle = VolumeHandle::new(&format!("handle-{n}")).unwrap();
        let mut spec =
            VolumeSpec::new(VolumeId { driver: driver.name.clone(), handle }, name.clone());
        spec.policy.attach_required = driver.attaches;
        let twin = self.volumes.first().is_some_and(|it| it.plugin == plugin) && rng.u8(..3) == 0;
        let (share, labelled) = (if twin { 0 } else { n }, rng.u8(..5) == 0);
        Volume {
            plugin,
            name,
            spec: Some(Arc::new(spec)),
            share,
            labelled,
            is_remote: self.volumes.get(share).map_or(rng.u8(..4) > 0, |it| it.is_remote),
        }
    }

    fn random_workload(&self, rng: &mut Rng) -> Workload {
        use Controller::*;
        let mut volumes =
            Vec::from_iter((0..rng.usize(1..=2)).map(|_| rng.usize(..self.volumes.len())));
        volumes.dedup();
        Workload {
            controller: [None, None, ReplicaSet, ReplicaSet, StatefulSet, Job][rng.usize(..6)],
            replicas: [1, 1, 2][rng.usize(..3)],
            volumes,
            subpaths: rng.u8(..6) == 0,
            scratch: rng.u8(..8) == 0,
            opts_out: rng.u8(..10) == 0,
            protected: rng.u8(..12) == 0,
            relapses: rng.u8(..12) == 0,
        }
    }

    pub(super) fn driver_of(&self, volume: usize) -> Option<usize> {
        match self.volumes[volume].plugin {
            Plugin::Csi(driver) => Some(driver),
            _ => None,
        }
    }

    /// Whether a volume has a global mount.
    pub(super) fn is_staged(&self, volume: usize) -> bool {
        let stages = self.driver_of(volume).is_some_and(|driver| self.drivers[driver].stages);
        stages || self.volumes[volume].plugin == Plugin::Fc
    }

    pub(super) fn is_attached(&self, volume: usize) -> bool {
        self.driver_of(volume).is_some_and(|driver| self.drivers[driver].attaches)
    }
}

impl Volume {
    pub(super) fn id(&self) -> Option<&VolumeId> {
        self.spec.as_ref().map(|spec| &spec.id)
    }

    /// What the agent makes of a volume that is not CSI's.
    pub(super) fn plugin_spec(&self) -> PluginSpec {
        let source = match self.plugin {
            Plugin::Fc => {
                PluginSource::Fc { targets: Vec::new(), lun: 0, wwids: vec![self.name.to_string()] }
            }
            Plugin::Local => PluginSource::Local { path: self.name.to_string() },
            _ => PluginSource::Nfs { server: String::new() },
        };
        PluginSpec { dir: self.name.to_string(), source: Some(source), ..PluginSpec::default() }
    }

    /// The `vol_data.json` that kubelet writes for it.
    pub(super) fn record(&self) -> Option<Record> {
        let selinux_label = self.labelled.then(|| "container_file_t".into());
        Some(Record { volume: self.id()?.clone(), lifecycle: Lifecycle::Persistent, selinux_label })
    }
}
