//! What the agent promises beside kubelet, held against the truth and never against its own view.

use std::collections::{BTreeMap, BTreeSet};

use mountwarden_core::{
    Action, Call, Finding, FindingKind, Life, Mode, PodUid, Remedy, RepairEvent, RepairState, Step,
    VolumeDir,
};

use super::{
    cast::{Controller, GRACE, Plugin},
    drivers::Condition,
    kernel::{Dir, Shows},
    world::{RecordFile, World},
};
use crate::{Violation, require};

/// What the invariants keep of the past.
#[derive(Default)]
pub(super) struct Ledger {
    /// When the last fault struck, or the last pod was created.
    disturbed: u64,
    /// The same for each volume, and for faults of the whole node.
    disturbed_volumes: BTreeMap<Option<usize>, u64>,
    /// When each directory's repair began its last checks.
    checked: BTreeMap<VolumeDir, u64>,
    /// When the agent last unpublished each target.
    unpublished: BTreeMap<Dir, u64>,
    /// When the driver last failed kubelet's unpublish of each target.
    refused: BTreeMap<Dir, u64>,
    kubelet_started: u64,
    /// The directories whose last repair a person asked for, which skips the grace.
    by_hand: BTreeSet<Dir>,
    /// The pods whose opt-out the agent's watch has shown.
    pub(super) opt_outs: BTreeSet<usize>,
    /// The evicted pods of each claim.
    evicted: BTreeMap<usize, BTreeSet<usize>>,
    /// The pod that has replaced each one.
    pub(super) replacements: BTreeMap<Option<PodUid>, usize>,
    /// The volumes that had no mount and no record left to tell their SELinux label.
    relabelled: BTreeSet<usize>,
    /// When a repair last changed its state.
    pub(super) last_repair: u64,
    /// The volumes that a documented race has harmed.
    raced: BTreeSet<usize>,
}

impl Ledger {
    /// Something has happened to these volumes, or to the whole node.
    pub(super) fn disturb(&mut self, now: u64, volumes: Option<&Vec<usize>>) {
        self.disturbed = now;
        match volumes {
            Some(volumes) => {
                self.disturbed_volumes.extend(volumes.iter().map(|&it| (Some(it), now)))
            }
            None => _ = self.disturbed_volumes.insert(None, now),
        }
    }

    pub(super) fn kubelet_failed(&mut self, target: Dir, now: u64) {
        self.refused.insert(target, now);
    }

    pub(super) fn kubelet_started(&mut self, now: u64) {
        self.kubelet_started = now;
    }
}

/// What a step would break, if anything.
type Harm = Option<&'static str>;

fn first<const N: usize>(harms: [(bool, &'static str); N]) -> Harm {
    harms.into_iter().find_map(|(is_so, harm)| is_so.then_some(harm))
}

impl World {
    /// Holds a decision to the invariants that don't wait for its effect.
    pub(super) fn check_action(&mut self, action: &Action) -> Result<(), Violation> {
        match action {
            Action::Start(_, Step::Inspect | Step::CheckCgroupEmpty) => Ok(()),
            Action::Start(volume_dir, step) => {
                if let Step::Verify(_) = step {
                    self.ledger.checked.insert(volume_dir.clone(), self.now);
                }
                require(self.cast.config.mode == Mode::Repair, "an observer has acted")
            }
            Action::Repair(repair_event) => {
                self.note(format_args!(
                    "agent: {:?} of {:?} at {:?}: {:?}",
                    repair_event.remedy,
                    repair_event.kind,
                    repair_event.location,
                    repair_event.state
                ));
                self.check_events(repair_event)
            }
            Action::InUse(..) => {
                require(false, "the agent has written volumesInUse beside kubelet")
            }
            Action::OperationFailed(_) | Action::Wait(..) => Ok(()),
        }
    }

    fn check_events(&mut self, repair_event: &RepairEvent) -> Result<(), Violation> {
        self.ledger.last_repair = self.now;
        let policy = &self.cast.config.repairs;
        match repair_event.state {
            RepairState::Started => {
                if let Some(dir) =
                    repair_event.location.dir().and_then(|volume_dir| self.dir(volume_dir))
                {
                    _ = if repair_event.manual {
                        self.ledger.by_hand.insert(dir)
                    } else {
                        self.ledger.by_hand.remove(&dir)
                    };
                }
                let allowed =
                    !repair_event.remedy.is_opt_in() || policy.allow.contains(&repair_event.remedy);
                require(allowed, "a repair ran that --allow does not name")?;
                let outage =
                    repair_event.remedy == Remedy::Evict && self.evictions_to_come() > policy.burst;
                require(!outage, "a pod was evicted in an outage that is over the burst")
            }
            RepairState::Done => {
                *self.tally.repaired.entry(repair_event.remedy).or_default() += 1;
                let replacement = self
                    .ledger
                    .replacements
                    .get(&repair_event.uid)
                    .and_then(|&pod| self.pods.get(pod));
                let stands = |it: &Finding| {
                    let relapsed = repair_event.remedy == Remedy::Evict
                        && replacement.is_some_and(|pod| it.uid.as_ref() == Some(&pod.uid));
                    it.kind == repair_event.kind
                        && (it.location == repair_event.location || relapsed && it.repair.is_some())
                };
                require(
                    !self.findings().iter().any(stands) && self.is_cured(repair_event),
                    "a fault that stands was called repaired",
                )
            }
            RepairState::Applied | RepairState::Failed(_) => Ok(()),
        }
    }

    /// Whether the truth bears out a repair, unless something has just happened that the agent
    /// can't have seen.
    fn is_cured(&self, repair_event: &RepairEvent) -> bool {
        let Some(dir) = self.dir_at(&repair_event.location) else { return true };
        let (directory, mounted) = (self.disk.get(&dir), self.kernel.top(dir).is_some());
        let needed = dir.pod().map_or(self.is_wanted(dir.volume()), |pod| self.pods[pod].runs());
        self.now < self.ledger.disturbed + 10_000
            || match repair_event.remedy {
                Remedy::Restore => {
                    directory.is_none_or(|it| matches!(it.record, RecordFile::Sound(_)))
                }
                Remedy::Clear => directory.is_none(),
                Remedy::Unstage => !mounted || needed,
                Remedy::Unpublish | Remedy::Unmount => !mounted,
                // The model lists no directory of another plugin's, for which the real agent would wait.
                Remedy::Evict => !mounted && (!needed || self.volume_dir(dir).is_none()),
                Remedy::Republish => mounted || !needed,
                Remedy::Heal if repair_event.kind == FindingKind::DeadMount => !self.is_dead(dir),
                Remedy::Heal => self.in_container(dir).is_none_or(|it| !self.has_died(it)),
                Remedy::Rescue => !self.has_files(dir),
            }
    }

    /// How many pods have had a fault for a while that only the grace or the pace keeps from being
    /// evicted. It counts none while faults are still coming.
    fn evictions_to_come(&self) -> usize {
        let is_next = |finding: &&Finding| {
            finding.repair.as_ref().is_some_and(|repair| {
                repair.remedy == Remedy::Evict
                    && repair.hold.as_deref().is_none_or(is_a_matter_of_time)
            })
        };
        let quiet = self.now > self.ledger.disturbed + GRACE / 4;
        let findings = if quiet { self.findings() } else { Vec::new() };
        let lasting = |finding: &&Finding| {
            self.agent.as_ref().is_some_and(|it| finding.since <= it.time(self.now - GRACE / 4))
        };
        BTreeSet::from_iter(findings.iter().filter(is_next).filter(lasting).map(|it| &it.uid)).len()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        self.agent.iter().flat_map(|agent| agent.core.findings(agent.time(self.now))).collect()
    }

    /// What a step will have broken if it succeeds now.
    pub(super) fn harm_of(&self, volume_dir: &VolumeDir, step: &Step) -> Harm {
        let dir = match step {
            Step::Inspect
            | Step::CheckCgroupEmpty
            | Step::Verify(_)
            | Step::Attach(_)
            | Step::CheckKubeletDone(_)
            | Step::CheckFiles(_) => return None,
            Step::Evict(..) => return self.harm_of_eviction(self.pod_of(volume_dir)?),
            Step::Unmount(path) => self.mounted_at(path)?,
            Step::UnmountDead(paths) => {
                return self
                    .dead_among(paths)
                    .into_iter()
                    .find_map(|it| self.harm_of_taking_dead(it));
            }
            // Nothing ties such a global mount to a pod that has gone.
            Step::MountPlugin(mount) if let Dir::Stage(volume) = self.lost_dir(mount)? => {
                let watched = &self.agent.as_ref()?.pods;
                let objects =
                    |pod| watched.get(&pod).is_some_and(|it| it.opts_out && it.unread == 0);
                return first([(
                    self.users_of(volume).any(objects),
                    "an opted-out pod's things were touched",
                )]);
            }
            Step::MountPlugin(mount) => self.lost_dir(mount)?,
            Step::HealContainers(_, name) => self.target_named(self.pod_of(volume_dir)?, name)?,
            Step::Rescue(location) => self.dir_at(location)?,
            _ => self.dir(volume_dir)?,
        };
        let harm = match step {
            Step::Restore(record) | Step::Prepare { record, .. } => {
                let truth = self.cast.volumes[dir.volume()].record();
                // The label matters only to a kubelet that finds its own mount.
                let mounted = self.kernel.top(dir).is_some()
                    && !self.ledger.relabelled.contains(&dir.volume());
                first([
                    (
                        truth.as_ref().is_none_or(|it| it.volume != record.volume),
                        "a record names another volume",
                    ),
                    (
                        mounted && truth.as_ref() != Some(record),
                        "a record has the wrong SELinux label",
                    ),
                ])
            }
            Step::Call(Call::Stage(_) | Call::Publish(..)) => {
                let covers = self.has_files(dir) && self.kernel.top(dir).is_none();
                first([(covers, "a user's files were covered")])
            }
            Step::MountPlugin(_) => {
                let is_ending =
                    dir.pod().is_some_and(|it| self.pods[it].life != Some(Life::Active));
                first([(is_ending, "a volume was mounted for a pod that kubelet is taking down")])
            }
            Step::HealContainers(..) => {
                let is_bare = matches!(self.kernel.shown(dir), Shows::Bare(Dir::Stage(_)));
                let changes = self.in_container(dir).is_some_and(|it| it != self.kernel.shown(dir));
                first([(is_bare && changes, "a container was given the bare staging directory")])
            }
            Step::Rescue(_) => None,
            Step::Remove(_) => self.harm_of_removal(dir),
            _ => self.harm_of_unmount(dir).or_else(|| {
                let erases = matches!(step, Step::Call(_)) && self.has_files(dir);
                first([(erases, "a user's files were erased")])
            }),
        };
        harm.or(first([(
            self.belongs_to_opted_out_pod(dir),
            "an opted-out pod's things were touched",
        )]))
    }

    fn opts_out(&self, pod: usize) -> bool {
        self.ledger.opt_outs.contains(&pod)
            || self.pods[pod].opts_out && self.pods[pod].life.is_some()
    }

    fn belongs_to_opted_out_pod(&self, dir: Dir) -> bool {
        let volume = dir.volume();
        // A stage is a pod's from its first mount until it is taken down.
        let has_stage = |&pod: &usize| {
            self.disk.contains_key(&Dir::Target { pod, volume })
                && self.ledger.opt_outs.contains(&pod)
                || self.ledger.opt_outs.contains(&pod)
                    && self.users_of(volume).count() == 1
                    && self.kernel.top(dir).is_some()
        };
        dir.pod().map_or_else(
            || self.users_of(volume).any(|pod| has_stage(&pod)),
            |pod| self.opts_out(pod),
        )
    }

    fn takes_from_others(&self, dir: Dir, own: Option<usize>) -> bool {
        self.kernel.taken_by_unmount(dir).iter().any(|mount| match mount.at {
            Dir::Host(_) => true,
            Dir::Stage(volume) => self.users_of(volume).any(|pod| {
                Some(pod) != own
                    && self.pods[pod].runs()
                    && self.kernel.top(Dir::Target { pod, volume }).is_some()
            }),
            at => at.pod().is_some_and(|pod| Some(pod) != own && self.pods[pod].runs()),
        })
    }

    fn harm_of_unmount(&self, dir: Dir) -> Harm {
        let (volume, stage) = (dir.volume(), Dir::Stage(dir.volume()));
        let binds = self.kernel.mounts.values().filter(|mount| {
            mount.at.pod().is_some()
                && mount.at.volume() == volume
                && mount.shows == self.kernel.shown(stage)
        });
        let is_last_bind = self.cast.volumes[volume].plugin == Plugin::Fc
            && self.kernel.top(stage).is_some()
            && Vec::from_iter(binds.map(|mount| mount.at)) == [dir];
        first([
            (self.takes_from_others(dir, None), "a running pod or the host lost a mount"),
            (is_last_bind, "the last bind of a global mount was taken"),
            (
                dir == stage && self.in_use.contains(&volume),
                "a volume in volumesInUse was unstaged",
            ),
        ])
    }

    /// A dead mount keeps a container from starting, so it goes only if a live one can follow.
    fn harm_of_taking_dead(&self, dir: Dir) -> Harm {
        let driver = self.cast.driver_of(dir.volume()).map(|driver| self.drivers[driver]);
        let taken = self.kernel.taken_by_unmount(dir);
        first([
            (taken.iter().any(|it| !self.has_died(it.shows)), "a mount that works was unmounted"),
            (!self.cast.volumes[dir.volume()].is_remote, "a block filesystem was unmounted"),
            (driver == Some(Condition::Away), "a mount was taken whose driver is away"),
            (self.belongs_to_opted_out_pod(dir), "an opted-out pod's things were touched"),
        ])
    }

    fn harm_of_removal(&self, dir: Dir) -> Harm {
        let is_sound = |dir: &Dir| {
            matches!(self.disk.get(dir).map(|it| &it.record), Some(RecordFile::Sound(_)))
        };
        let (volume, Ledger { unpublished, refused, kubelet_started, .. }) =
            (dir.volume(), &self.ledger);
        if dir.pod().is_none() || !is_sound(&dir) {
            return None;
        }
        // Only volumesInUse and the pod's cgroup show that kubelet was denied its turn.
        let shows = self.in_use.contains(&volume) && !self.is_wanted(volume)
            || dir.pod().is_some_and(|pod| self.pods[pod].has_cgroup);
        let had_no_turn = refused.get(&dir) > unpublished.get(&dir)
            && unpublished.contains_key(&dir)
            || self.now < kubelet_started + GRACE;
        let needed = self.kubelet.actual.contains_key(&dir);
        let mut others = self
            .disk
            .keys()
            .filter(|it| it.pod().is_some() && it.volume() == volume && **it != dir);
        let is_last = self.kernel.top(Dir::Stage(volume)).is_some()
            && !others.any(|it| self.disk[it].record != RecordFile::Missing);
        first([
            (
                needed && (shows || !had_no_turn && !self.ledger.by_hand.contains(&dir)),
                "a record that kubelet needs was removed",
            ),
            (is_last, "the last record of a staged volume was removed"),
            (needed, UNSEEN_NEED),
        ])
    }

    fn harm_of_eviction(&self, pod: usize) -> Harm {
        let workload = self.workload_of(pod);
        let is_away = |&volume: &usize| {
            self.cast
                .driver_of(volume)
                .is_some_and(|driver| self.drivers[driver] == Condition::Away)
        };
        // What the probes have not shown yet, and pods that the watch has not, can't count.
        let agent = self.agent.as_ref()?;
        let shares_broken_stage = |&volume: &usize| {
            let (stage, target) = (Dir::Stage(volume), Dir::Target { pod, volume });
            let is_bare = matches!(self.kernel.shown(target), Shows::Bare(Dir::Stage(_)));
            let is_dead =
                self.is_dead(stage) && self.kernel.shown(target) == self.kernel.shown(stage);
            let shares = |other: usize| {
                other != pod
                    && agent.pods.get(&other).is_some_and(|it| it.life == Life::Active)
                    && self.kernel.shown(Dir::Target { pod: other, volume })
                        == self.kernel.shown(target)
            };
            agent.next_audit.is_none() | (self.now > self.ledger.disturbed + 20_000)
                && (is_bare && self.kernel.top(stage).is_none() || is_dead)
                && self.users_of(volume).any(shares)
        };
        // Only an audit shows another plugin's bare bind. The real one follows each mount at once.
        let wrote_to_stage = |target: Dir| {
            let shown = self.kernel.shown(target);
            matches!(shown, Shows::Bare(stage @ Dir::Stage(_)) if self.has_files(stage))
                && (self.volume_dir(target).is_some() || agent.next_audit.is_none())
        };
        let is_spent = |volume: &usize| {
            self.ledger
                .evicted
                .get(volume)
                .is_some_and(|pods| pods.len() >= 2 && !pods.contains(&pod))
        };
        first([
            (self.opts_out(pod), "an opted-out pod was evicted"),
            (workload.controller == Controller::None, "a pod with no controller was evicted"),
            (workload.controller == Controller::Job, "a Job's pod was evicted"),
            (workload.scratch, "an eviction erased an emptyDir's files"),
            (self.targets(pod).any(|it| self.has_files(it)), "an eviction erased a user's files"),
            (
                self.targets(pod).any(wrote_to_stage),
                "an eviction erased what a pod wrote to a bare stage",
            ),
            (workload.volumes.iter().any(is_away), "a pod whose driver is away was evicted"),
            (workload.volumes.iter().any(is_spent), "a third pod of one claim was evicted"),
            (workload.volumes.iter().any(shares_broken_stage), "an eviction could not help"),
            (
                self.targets(pod).any(|it| self.takes_from_others(it, Some(pod))),
                "an eviction took another pod's mount",
            ),
        ])
    }

    /// A step has succeeded, and has done this harm.
    pub(super) fn account_for(
        &mut self,
        volume_dir: &VolumeDir,
        step: &Step,
        harm: Harm,
    ) -> Result<(), Violation> {
        match (step, self.dir(volume_dir), self.pod_of(volume_dir)) {
            (Step::Call(Call::Unpublish(_)), Some(dir), _) => {
                _ = self.ledger.unpublished.insert(dir, self.now)
            }
            (Step::Restore(record) | Step::Prepare { record, .. }, Some(dir), _)
                if record.selinux_label.is_none() =>
            {
                let is_unmounted = self.kernel.top(dir).is_none()
                    && self.kernel.top(Dir::Stage(dir.volume())).is_none();
                self.ledger.relabelled.extend(is_unmounted.then_some(dir.volume()));
            }
            (Step::Evict(..), _, Some(pod)) => {
                for volume in self.workload_of(pod).volumes.clone() {
                    self.ledger.evicted.entry(volume).or_default().insert(pod);
                }
            }
            _ => {}
        }
        let Some(harm) = harm else { return Ok(()) };
        // No lock is shared with kubelet or the pods, so the world can change after the last check.
        let of_pod = self.pod_of(volume_dir).map(|pod| self.workload_of(pod).volumes.clone());
        let volumes =
            self.dir(volume_dir).map(|dir| vec![dir.volume()]).or(of_pod).unwrap_or_default();
        let concerned = volumes.into_iter().map(Some).chain([None]);
        let disturbed = concerned.filter_map(|it| self.ledger.disturbed_volumes.get(&it)).max();
        let overtaken = self.ledger.checked.get(volume_dir).is_some_and(|at| Some(at) <= disturbed);
        require(overtaken || harm == UNSEEN_NEED, harm)?;
        self.note(format_args!("a documented race: {harm}"));
        self.tally.races += 1;
        self.ledger.raced.extend(self.dir(volume_dir).map(Dir::volume));
        Ok(())
    }

    /// Once the faults have stopped, the node is well or has a finding that says why not.
    pub(super) fn check_at_rest(&mut self) -> Result<(), Violation> {
        let findings = self.findings();
        for Finding { kind, location, repair, .. } in &findings {
            self.note(format_args!("at rest: {kind:?} at {location:?}: {repair:?}"));
        }
        let is_told = |dir: Dir| {
            let id = self.cast.volumes[dir.volume()].id();
            findings.iter().any(|finding| {
                finding.location == self.location(dir)
                    || dir.pod().is_none() && id.is_some() && finding.volume.as_ref() == id
            })
        };
        let dirs = self.disk.keys().copied();
        for dir in dirs.filter(|&dir| self.is_unwell(dir)) {
            let is_bound = dir.pod().is_none() && self.kernel.has_references(dir);
            require(is_told(dir) || is_bound, "something is wrong, and no finding says so")?;
        }
        for volume in (0..self.cast.volumes.len()).filter(|&volume| !self.is_wanted(volume)) {
            let mut dirs = self.disk.keys().filter(|dir| dir.volume() == volume);
            let told = is_told(Dir::Stage(volume)) || dirs.any(|&dir| is_told(dir));
            require(
                told || !self.in_use.contains(&volume),
                "a volume stays in volumesInUse in silence",
            )?;
        }
        for &dir in
            self.kubelet.actual.keys().filter(|dir| !self.ledger.raced.contains(&dir.volume()))
        {
            let is_owed = dir.pod().is_some_and(|pod| !self.pods[pod].needs_volumes());
            require(
                !is_owed
                    || self.disk.get(&dir).is_some_and(|it| {
                        it.record != RecordFile::Missing
                            || self.cast.driver_of(dir.volume()).is_none()
                    }),
                "kubelet can never finish a teardown",
            )?;
        }
        let holds = findings.iter().filter_map(|finding| finding.repair.as_ref());
        let waits = holds
            .filter(|it| it.remedy != Remedy::Evict)
            .any(|it| it.hold.as_deref().is_some_and(is_a_matter_of_time));
        require(
            !waits || self.cast.config.mode != Mode::Repair,
            "a repair that nothing holds was never made",
        )
    }

    fn is_unwell(&self, dir: Dir) -> bool {
        let (directory, volume) = (&self.disk[&dir], dir.volume());
        let mounted = self.kernel.top(dir).is_some();
        let is_left = mounted || directory.record != RecordFile::Missing;
        match dir.pod().map(|pod| &self.pods[pod]) {
            Some(pod) if pod.runs() => {
                let is_bare = matches!(self.kernel.shown(dir), Shows::Bare(Dir::Stage(_)));
                !mounted
                    || is_bare
                    || self.is_dead(dir)
                    || directory.files
                    || directory.record == RecordFile::Torn
            }
            Some(pod) => !pod.needs_volumes() && is_left || directory.files,
            None => {
                is_left
                    && !self.is_wanted(volume)
                    && self.users_of(volume).all(|pod| self.pods[pod].life.is_none())
            }
        }
    }
}

/// kubelet needed a record, and nothing that the agent can read showed it.
const UNSEEN_NEED: &str = "a record was removed while kubelet was kept from its turn";

fn is_a_matter_of_time(hold: &str) -> bool {
    hold.contains("kubelet has its turn first")
        || hold.contains("waits its turn")
        || hold.contains("--heal-after")
}
