//! One run of the agent: the real reconciler, and stand-ins for its watch and its mount table.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{
    self as core, Action, Capabilities, Content, Input, Life, ObjectRef, Observation, OtherMount,
    Owner, PodDetails, PodInfo, PodVolume, Position, Propagation, Reconciler, Resolution, Stage,
    Step, Time, Update, VolumeDir,
};

use super::{
    cast::{Controller, Plugin},
    drivers::Condition,
    kernel::{Dir, Mount, ROOT, Shows},
    world::World,
};
use crate::Violation;

pub(super) struct Agent {
    pub(super) core: Reconciler,
    booted: u64,
    /// The steps in flight, each with the time at which it takes effect.
    pub(super) steps: BTreeMap<VolumeDir, (Step, u64)>,
    pub(super) watch_silent: bool,
    /// What the watch has last told of each pod.
    pub(super) pods: BTreeMap<usize, Watched>,
    processes: BTreeMap<usize, bool>,
    registered: BTreeSet<usize>,
    /// When the auditors next look, and what they have last said.
    pub(super) next_audit: Option<u64>,
    pub(super) observations: Vec<Observation>,
    saved_revision: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Watched {
    pub(super) life: Life,
    running: bool,
    pub(super) opts_out: bool,
    /// One bit for each volume whose claim could not be read.
    pub(super) unread: u8,
}

impl Agent {
    pub(super) fn time(&self, now: u64) -> Time {
        Time(Duration::from_millis(now - self.booted))
    }
}

impl World {
    pub(super) fn boot_agent(&mut self) {
        self.agent = Some(Agent {
            core: Reconciler::new(self.cast.config.clone()),
            booted: self.now,
            steps: BTreeMap::new(),
            watch_silent: false,
            pods: BTreeMap::new(),
            processes: BTreeMap::new(),
            registered: BTreeSet::new(),
            next_audit: Some(self.now),
            observations: Vec::new(),
            saved_revision: 0,
        });
        self.tell(Input::MountedElsewhere(OtherMount {
            volume: None,
            id: ROOT,
            path: "/".into(),
            content: Content { device: (8, 0), root: "/".into() },
            parent: 0,
            propagation: Propagation { shared: Some(ROOT), master: None },
            owner: Owner::Host,
        }));
        self.kernel.changed = self.kernel.mounts.keys().copied().collect();
        self.hear_kernel();
        for dir in Vec::from_iter(self.disk.keys().copied()) {
            if let Some((volume_dir, found)) = self.volume_dir(dir).zip(self.inspect(dir)) {
                self.tell(Input::Found(volume_dir, found));
            }
        }
        let (mut history, away) =
            (self.saved.0.clone(), Duration::from_millis(self.now - self.saved.1));
        let ages = (history.graces.values_mut().chain(history.paced.values_mut()))
            .chain(history.failures.values_mut().map(|(_, age, _)| age))
            .chain(history.evictions.values_mut().map(|(_, age)| age));
        ages.for_each(|age| *age += away);
        self.tell(Input::History(history));
        self.hear_drivers();
        self.hear_pods();
        self.tell(Input::Desired(Update::Complete));
    }

    pub(super) fn tell(&mut self, input: Input) {
        if let Some(agent) = &mut self.agent {
            agent.core.handle(agent.time(self.now), input);
        }
    }

    /// When the agent next has something to do.
    pub(super) fn agent_deadline(&self) -> Option<u64> {
        let agent = self.agent.as_ref()?;
        let due = |Time(time)| agent.booted + time.as_micros().div_ceil(1000) as u64;
        let steps = agent.steps.values().map(|(_, at)| *at);
        steps.chain(agent.core.next_deadline().map(due)).chain(agent.next_audit).min()
    }

    /// Tells the reconciler what has changed, and starts what it asks for.
    pub(super) fn run_agent(&mut self, changed: bool) -> Result<(), Violation> {
        if changed {
            self.hear_kernel();
            self.hear_drivers();
            self.hear_pods();
        }
        self.audit(changed);
        let Some(agent) = &mut self.agent else { return Ok(()) };
        let time = agent.time(self.now);
        let actions = agent.core.poll(time);
        if std::mem::replace(&mut agent.saved_revision, agent.core.history_revision())
            != agent.saved_revision
        {
            self.saved = (agent.core.history(time), self.now);
        }
        for action in actions {
            self.check_action(&action)?;
            if let Action::Start(volume_dir, step) = action {
                let longest = if matches!(step, Step::Call(_)) { 5_000 } else { 50 };
                let at = self.now + self.rng.u64(1..longest);
                self.agent.iter_mut().for_each(|agent| {
                    _ = agent.steps.insert(volume_dir.clone(), (step.clone(), at))
                });
            }
        }
        Ok(())
    }

    pub(super) fn hear_kernel(&mut self) {
        for id in std::mem::take(&mut self.kernel.changed) {
            self.tell(
                self.kernel.mounts.get(&id).map_or(Input::Unmounted(id), |it| self.locate(it)),
            );
        }
    }

    fn hear_drivers(&mut self) {
        for n in 0..self.drivers.len() {
            let (driver, Some(agent)) = (&self.cast.drivers[n], &mut self.agent) else { return };
            let can = Capabilities { stage: driver.stages, ..Capabilities::default() };
            match self.drivers[n] {
                Condition::Away if agent.registered.remove(&n) => {
                    self.tell(Input::DriverDown(driver.name.clone()));
                }
                Condition::Away => {}
                _ if agent.registered.insert(n) => {
                    self.tell(Input::DriverUp(driver.name.clone(), can))
                }
                _ => {}
            }
        }
    }

    fn hear_pods(&mut self) {
        for n in 0..self.pods.len() {
            let unread =
                self.workload_of(n).volumes.iter().filter(|it| self.unreadable_claims.contains(it));
            let unread = unread.fold(0, |bits, volume| bits | 1 << volume);
            let (pod, Some(agent)) = (&self.pods[n], &mut self.agent) else { return };
            let (uid, running, opts_out) = (pod.uid.clone(), pod.runs(), pod.opts_out);
            let watched = pod.life.map(|life| Watched { life, running, opts_out, unread });
            let update = match watched {
                _ if agent.watch_silent || agent.pods.get(&n) == watched.as_ref() => None,
                Some(watched) => {
                    agent.pods.insert(n, watched);
                    Some(Some(watched))
                }
                None => agent.pods.remove(&n).map(|_| None),
            };
            // The agent reads the cgroup of each pod that it knows of.
            let counted = agent.pods.contains_key(&n)
                && (running || agent.processes.contains_key(&n))
                && agent.processes.insert(n, running) != Some(running);
            match update {
                Some(Some(watched)) => {
                    self.ledger.opt_outs.extend(opts_out.then_some(n));
                    self.tell(Input::Desired(Update::Pod(self.resolve(n, watched))));
                }
                Some(None) => self.tell(Input::Desired(Update::PodGone(uid.clone()))),
                None => {}
            }
            if counted {
                self.tell(Input::Processes(uid, running));
            }
        }
    }

    fn resolve(&self, pod: usize, watched: Watched) -> core::Pod {
        let (uid, workload) = (&self.pods[pod].uid, self.workload_of(pod));
        let volume = |&n: &usize| {
            let volume = &self.cast.volumes[n];
            let resolution = match &volume.spec {
                _ if watched.unread >> n & 1 == 1 => Resolution::Unknown("500".into()),
                Some(spec) => Resolution::Csi(spec.clone()),
                None => Resolution::OtherPlugin(volume.plugin_spec().into()),
            };
            PodVolume {
                name: volume.name.to_string(),
                claim: Some(volume.name.to_string()),
                resolution,
            }
        };
        let controller = (workload.controller != Controller::None).then(|| core::Controller {
            kind: format!("{:?}", workload.controller),
            name: self.pods[pod].workload.to_string(),
        });
        let name = ObjectRef { namespace: "default".into(), name: uid.to_string() };
        core::Pod {
            info: Arc::new(PodInfo { uid: uid.clone(), name, service_account: String::new() }),
            life: watched.life,
            running: watched.running,
            volumes: workload.volumes.iter().map(volume).collect(),
            details: Arc::new(PodDetails {
                opts_out: watched.opts_out,
                replaceable: controller.is_some(),
                controller,
                ..PodDetails::default()
            }),
        }
    }

    /// The reconciler's name for a CSI volume's directory.
    pub(super) fn volume_dir(&self, dir: Dir) -> Option<VolumeDir> {
        let spec = self.cast.volumes[dir.volume()].spec.as_ref()?;
        Some(
            dir.pod().map_or_else(
                || Stage::of(spec).into(),
                |pod| spec.target(&self.pods[pod].uid).into(),
            ),
        )
    }

    /// The directory of a target or a stage.
    pub(super) fn dir(&self, volume_dir: &VolumeDir) -> Option<Dir> {
        let mut volumes = self.cast.volumes.iter();
        match volume_dir {
            VolumeDir::Target(target) => Some(Dir::Target {
                pod: self.pod_of(volume_dir)?,
                volume: volumes.position(|volume| volume.name == target.dir)?,
            }),
            VolumeDir::Stage(stage) => {
                let is_here = |spec: &Arc<_>| Stage::of(spec) == *stage;
                volumes.position(|volume| volume.spec.as_ref().is_some_and(is_here)).map(Dir::Stage)
            }
            VolumeDir::Pod(_) => None,
        }
    }

    pub(super) fn pod_of(&self, volume_dir: &VolumeDir) -> Option<usize> {
        self.pods.iter().position(|pod| Some(&pod.uid) == volume_dir.pod())
    }

    fn locate(&self, mount: &Mount) -> Input {
        let Mount { id, parent, at, shows, group } = *mount;
        let volume = &self.cast.volumes[at.volume()];
        let propagation = Propagation { shared: Some(group), master: None };
        let content = content(shows);
        let Some(volume_dir) = self.volume_dir(at) else {
            let owner = match at.pod() {
                Some(pod) => Owner::Pod(self.pods[pod].uid.clone()),
                None if volume.plugin == Plugin::Fc => Owner::Global,
                None => Owner::Host,
            };
            let path = path(at);
            return Input::MountedElsewhere(OtherMount {
                volume: at.pod().map(|_| volume.name.to_string()),
                id,
                path,
                content,
                parent,
                propagation,
                owner,
            });
        };
        Input::Mounted(core::Mount {
            id,
            parent,
            dir: volume_dir,
            position: if matches!(at, Dir::SubPath { .. }) {
                Position::SubPath
            } else {
                Position::At
            },
            path: path(at),
            content,
            is_aborted: false,
            bare_stage: volume
                .spec
                .as_deref()
                .filter(|_| matches!(shows, Shows::Bare(Dir::Stage(_))))
                .map(Stage::of),
            propagation,
            has_context: volume.labelled,
        })
    }
}

pub(super) fn path(dir: Dir) -> PathBuf {
    match dir {
        Dir::Target { pod, volume } => format!("/pods/{pod}/volumes/pv-{volume}"),
        Dir::SubPath { pod, volume } => format!("/pods/{pod}/volume-subpaths/{volume}"),
        Dir::Stage(volume) => format!("/plugins/{volume}"),
        Dir::Host(volume) => format!("/mnt/{volume}"),
    }
    .into()
}

pub(super) fn content(shows: Shows) -> Content {
    match shows {
        Shows::Bare(dir) => Content { device: (8, 0), root: path(dir) },
        Shows::Filesystem(device) => Content { device: (0, device), root: "/".into() },
        Shows::Part(device) => Content { device: (0, device), root: "/part".into() },
        Shows::Rescued => Content { device: (8, 0), root: "/rescued".into() },
    }
}
