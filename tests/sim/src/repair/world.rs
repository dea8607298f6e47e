//! The node and its cluster as they truly are, and the passing of time.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Arguments,
};

use fastrand::Rng;
use mountwarden_core::{Life, PodUid, Record, RepairHistory};

use super::{
    Tally,
    agent::Agent,
    cast::{Cast, Controller, Workload},
    drivers::Condition,
    invariants::Ledger,
    kernel::{Dir, Kernel, Shows},
    kubelet::Kubelet,
};
use crate::Violation;

/// Controllers make no more pods than this, so that an agent which evicts for ever is caught and
/// does not hang the run.
const MOST_PODS: usize = 24;

pub(super) struct World {
    pub(super) cast: Cast,
    pub(super) rng: Rng,
    /// In milliseconds.
    pub(super) now: u64,
    pub(super) pods: Vec<Pod>,
    /// The Node's `volumesInUse`.
    pub(super) in_use: BTreeSet<usize>,
    pub(super) kernel: Kernel,
    /// The directories that exist under kubelet's root.
    pub(super) disk: BTreeMap<Dir, Directory>,
    pub(super) drivers: Vec<Condition>,
    /// The filesystems whose daemon has died.
    pub(super) dead: BTreeSet<u32>,
    pub(super) last_device: u32,
    /// The mounts that a process of the host has a file open in.
    pub(super) held: BTreeSet<Dir>,
    pub(super) kubelet: Kubelet,
    pub(super) agent: Option<Agent>,
    /// The agent's state directory, and when it was written.
    pub(super) saved: (RepairHistory, u64),
    /// The API server fails the agent's reads of these claims.
    pub(super) unreadable_claims: BTreeSet<usize>,
    pub(super) ledger: Ledger,
    pub(super) tally: Tally,
    pub(super) story: Option<Vec<String>>,
}

pub(super) struct Pod {
    pub(super) uid: PodUid,
    pub(super) workload: usize,
    /// Its object in the API server, if it has one.
    pub(super) life: Option<Life>,
    pub(super) opts_out: bool,
    /// What its container has for each volume, while that runs.
    pub(super) container: Option<Vec<Shows>>,
    /// Its processes don't die when they are killed.
    pub(super) unkillable: bool,
    /// Its processes have ended, and kubelet can't stop its sandbox.
    pub(super) stalled: bool,
    pub(super) has_cgroup: bool,
    /// When its workload's fault strikes it.
    pub(super) relapse: Option<u64>,
    pub(super) replaced: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Directory {
    pub(super) record: RecordFile,
    /// A pod's files lie in it, on the node's own disk.
    pub(super) files: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum RecordFile {
    #[default]
    Missing,
    Torn,
    Sound(Record),
}

impl Pod {
    pub(super) fn runs(&self) -> bool {
        self.container.is_some()
    }

    /// Whether kubelet keeps its volumes in the desired state.
    pub(super) fn needs_volumes(&self) -> bool {
        self.life == Some(Life::Active) || self.runs() || self.stalled
    }
}

impl World {
    pub(super) fn new(seed: u64, story: Option<Vec<String>>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let cast = Cast::random(seed, &mut rng);
        let mut world = Self {
            drivers: vec![Condition::Well; cast.drivers.len()],
            cast,
            rng,
            now: 0,
            pods: Vec::new(),
            in_use: BTreeSet::new(),
            kernel: Kernel::default(),
            disk: BTreeMap::new(),
            dead: BTreeSet::new(),
            last_device: 0,
            held: BTreeSet::new(),
            kubelet: Kubelet::default(),
            agent: None,
            saved: Default::default(),
            unreadable_claims: BTreeSet::new(),
            ledger: Ledger::default(),
            tally: Tally::default(),
            story,
        };
        if let Some(story) = &mut world.story {
            let Cast { config, drivers, volumes, workloads, pod_cgroups } = &world.cast;
            story
                .push(format!("{:?} {:?} {pod_cgroups}\n{drivers:?}", config.mode, config.repairs));
            story.extend(
                volumes.iter().map(|it| format!("{:?}", (it.plugin, it.share, it.labelled))),
            );
            story.extend(workloads.iter().map(|workload| format!("{workload:?}")));
        }
        for workload in 0..world.cast.workloads.len() {
            for _ in 0..world.cast.workloads[workload].replicas {
                world.create_pod(workload);
            }
        }
        world
    }

    pub(super) fn note(&mut self, line: Arguments<'_>) {
        if let Some(story) = &mut self.story {
            story.push(format!("{:>9.3} {line}", self.now as f64 / 1000.0));
        }
    }

    pub(super) fn workload_of(&self, pod: usize) -> &Workload {
        &self.cast.workloads[self.pods[pod].workload]
    }

    /// The directories that a pod's volumes are published at.
    pub(super) fn targets(&self, pod: usize) -> impl Iterator<Item = Dir> {
        self.workload_of(pod).volumes.iter().map(move |&volume| Dir::Target { pod, volume })
    }

    pub(super) fn users_of(&self, volume: usize) -> impl Iterator<Item = usize> {
        (0..self.pods.len()).filter(move |&pod| self.workload_of(pod).volumes.contains(&volume))
    }

    pub(super) fn is_wanted(&self, volume: usize) -> bool {
        self.users_of(volume).any(|pod| self.pods[pod].needs_volumes())
    }

    pub(super) fn has_files(&self, dir: Dir) -> bool {
        self.disk.get(&dir).is_some_and(|directory| directory.files)
    }

    pub(super) fn is_dead(&self, dir: Dir) -> bool {
        self.has_died(self.kernel.shown(dir))
    }

    pub(super) fn has_died(&self, shows: Shows) -> bool {
        matches!(shows, Shows::Filesystem(device) | Shows::Part(device) if self.dead.contains(&device))
    }

    /// What a pod's container has in place of this target, while it runs.
    pub(super) fn in_container(&self, target: Dir) -> Option<Shows> {
        let pod = target.pod()?;
        let mut views = self.targets(pod).zip(self.pods[pod].container.as_ref()?);
        views.find_map(|(dir, shows)| (dir == target).then_some(*shows))
    }

    #[allow(clippy::unwrap_used, reason = "the name is made here, and is valid")]
    pub(super) fn create_pod(&mut self, workload: usize) {
        let pod = self.pods.len();
        if pod == MOST_PODS {
            return;
        }
        self.note(format_args!("pod {pod} of workload {workload} is created"));
        self.ledger.disturb(self.now, Some(&self.cast.workloads[workload].volumes));
        self.pods.push(Pod {
            uid: PodUid::new(&format!("pod-{pod:02}")).unwrap(),
            workload,
            life: Some(Life::Active),
            opts_out: self.cast.workloads[workload].opts_out,
            container: None,
            unkillable: false,
            stalled: false,
            has_cgroup: self.cast.pod_cgroups,
            relapse: None,
            replaced: false,
        });
    }

    /// Replaces the pods that were deleted or evicted. Returns whether there were any.
    fn run_controllers(&mut self) -> bool {
        let is_owed = |world: &Self, pod: usize| {
            let Pod { life, replaced, .. } = world.pods[pod];
            !replaced
                && match world.workload_of(pod).controller {
                    Controller::ReplicaSet => life != Some(Life::Active),
                    Controller::StatefulSet => life.is_none(),
                    Controller::None | Controller::Job => false,
                }
        };
        let Some(pod) = (0..self.pods.len()).find(|&pod| is_owed(self, pod)) else { return false };
        self.pods[pod].replaced = true;
        self.ledger.replacements.insert(Some(self.pods[pod].uid.clone()), self.pods.len());
        self.create_pod(self.pods[pod].workload);
        true
    }

    /// Lets everybody act until so many milliseconds have passed.
    pub(super) fn run_for(&mut self, time: u64) -> Result<(), Violation> {
        let end = self.now + time;
        let mut changed = true;
        loop {
            changed |= self.relapse() | self.finish_steps()?;
            if changed || self.kubelet.next_retry(self.now.saturating_sub(1)) == Some(self.now) {
                // The agent hears of each change, but is never faster than kubelet's next loop.
                while self.run_controllers() | self.run_kubelet() {
                    changed = true;
                }
            }
            self.run_agent(changed)?;
            if self.now == end {
                return Ok(());
            }
            let relapses = self.pods.iter().filter_map(|pod| pod.relapse);
            let times =
                relapses.chain(self.kubelet.next_retry(self.now)).chain(self.agent_deadline());
            (self.now, changed) = (times.fold(end, u64::min).max(self.now + 1), false);
        }
    }
}
