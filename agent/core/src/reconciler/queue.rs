//! What is kept of repairs between reviews: graces, failures, evictions and the pace.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    DriverName, FindingKind, PodUid, RepairHistory, Time, VolumeDir, Workload,
    repair::{Applied, Candidate, Hold},
    store::Key,
    world::WorldState,
};

/// For how many paces a paced repair counts toward the breaker.
const REMEMBERED_PACES: u32 = 120;
/// The pause after a failure. It doubles up to the longest.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));
/// For a repair that gives a pod its volume back, it doubles only after each so many attempts, since a
/// daemon or a server is mostly back within seconds.
const PROMPT_ATTEMPTS: u32 = 8;
/// How many pods of one workload are evicted before a person has to look.
const MOST_EVICTIONS: usize = 2;
/// A workload's evictions are forgotten when it has had no fault for this long.
const EVICTIONS_REMEMBERED: Duration = Duration::from_secs(24 * 3600);
/// How exactly the time of a workload's last fault is kept. Each change is written to disk.
const FAULT_RESOLUTION: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RepairQueue {
    pub(super) next_review: Option<Time>,
    pub(super) last_review: Time,
    /// The count that is over the limit, while the breaker is tripped.
    pub(super) tripped: Option<usize>,
    pub(super) applied: BTreeMap<Key, Applied>,
    /// Rises whenever the history has changed.
    pub(super) revision: u64,
    /// The history has changed in a way that can wait for the next review. Thousands of repairs
    /// then share one copy of it.
    pub(super) unsaved: bool,
    /// The least time between two reviews, which grows with their cost.
    pub(super) review_gap: Duration,
    /// When each driver last registered.
    pub(super) drivers_back: BTreeMap<DriverName, Time>,
    /// The faults that the last repairs leave in a pod, each with the time until which it is awaited.
    pub(super) sequels: BTreeMap<(VolumeDir, FindingKind), Time>,
    graces: BTreeMap<Key, Grace>,
    /// How much of its grace each fault had behind it in the last run, until it is seen again.
    inherited: BTreeMap<Key, Moment>,
    failures: BTreeMap<Key, Failures>,
    evictions: BTreeMap<Workload, (BTreeSet<PodUid>, Moment)>,
    /// When each pod or stage last had a paced repair.
    paced: BTreeMap<VolumeDir, Moment>,
}

/// A moment that may lie before this run began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Moment {
    known_at: Time,
    age_then: Duration,
}

impl Moment {
    fn at(time: Time) -> Self {
        Self { known_at: time, age_then: Duration::ZERO }
    }

    fn age(self, now: Time) -> Duration {
        self.age_then.saturating_add(now.since(self.known_at))
    }

    /// When it will be so old.
    fn plus(self, age: Duration) -> Time {
        self.known_at + age.saturating_sub(self.age_then)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Grace {
    began: Moment,
    /// It has outlasted what a healthy pod passes through, so it is saved and the breaker counts
    /// it.
    lasting: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Failures {
    count: u32,
    last: Moment,
    why: String,
    /// One of them got as far as a change. Failed checks are not worth saving.
    acted: bool,
    /// The last of them was of a repair that gives a pod its volume back.
    #[serde(default)]
    is_prompt: bool,
}

impl Failures {
    fn retry_at(&self) -> Time {
        let attempts = if self.is_prompt { PROMPT_ATTEMPTS } else { 1 };
        let doublings = (self.count.saturating_sub(1) / attempts).min(16);
        self.last.plus(PAUSE.0.saturating_mul(1 << doublings).min(PAUSE.1))
    }
}

impl RepairQueue {
    /// Runs the graces of these faults, each given with the time since which it has stood, and ends
    /// all others. Returns the times at which one of them becomes lasting or is over.
    pub(super) fn run_graces<'a>(
        &mut self,
        now: Time,
        length: Duration,
        unobstructed: impl Iterator<Item = (&'a Key, Time)>,
    ) -> Vec<Time> {
        let (mut old, mut times) = (std::mem::take(&mut self.graces), Vec::new());
        for (key, since) in unobstructed {
            let running = old.remove(key).filter(|grace| grace.began.known_at >= since);
            let mut grace = running.unwrap_or_else(|| {
                // Nobody watched while the agent was away, so the last tenth is always served.
                let served = self.inherited.remove(key).map(|began| began.age_then);
                let age_then = served.unwrap_or_default().min(length - length / 10);
                Grace { began: Moment { known_at: now, age_then }, lasting: false }
            });
            if !grace.lasting && grace.began.age(now) >= length / 10 {
                (grace.lasting, self.unsaved) = (true, true);
            }
            times.extend([grace.began.plus(length / 10), grace.began.plus(length)]);
            self.graces.insert(key.clone(), grace);
        }
        self.unsaved |= old.values().any(|grace| grace.lasting);
        times
    }

    pub(super) fn restart_grace(&mut self, key: &Key) {
        let lasting = self.graces.remove(key).is_some_and(|grace| grace.lasting);
        self.unsaved |= self.inherited.remove(key).is_some() || lasting;
    }

    pub(super) fn faults_in_grace(&self) -> impl Iterator<Item = &Key> {
        self.graces.keys()
    }

    /// How long nothing has stood in the way of this fault's repair.
    pub(super) fn grace_served(&self, now: Time, key: &Key) -> Option<Duration> {
        self.graces.get(key).map(|grace| grace.began.age(now))
    }

    /// How long a fault had lasted before this run, as far as that counts.
    pub(crate) fn head_start(&self, key: impl FnOnce() -> Key) -> Duration {
        if self.graces.is_empty() {
            return Duration::ZERO;
        }
        self.graces.get(&key()).map_or(Duration::ZERO, |grace| grace.began.age_then)
    }

    pub(super) fn is_lasting(&self, key: &Key) -> bool {
        self.graces.get(key).is_some_and(|grace| grace.lasting)
    }

    pub(super) fn count_failure(
        &mut self,
        now: Time,
        candidate: &Candidate,
        why: &str,
        acted: bool,
    ) {
        let key = &candidate.key;
        // Files keep a bare bind in place until a person moves them, so haste would only fill the log.
        let is_prompt =
            candidate.remedy.is_prompt() && (acted || key.0 != crate::FindingKind::WrongDevice);
        let (count, before) = self.failures.get(key).map_or((0, false), |it| (it.count, it.acted));
        let (count, last, acted) = (count.saturating_add(1), Moment::at(now), acted || before);
        self.failures
            .insert(key.clone(), Failures { count, last, why: why.into(), acted, is_prompt });
        self.unsaved |= acted;
    }

    pub(super) fn forget_failures(&mut self, key: &Key) {
        self.unsaved |= self.failures.remove(key).is_some_and(|it| it.acted);
    }

    /// The faults whose volume could not be given back at the last attempt, each with its failures.
    pub(super) fn prompt_failures(&self) -> impl Iterator<Item = (&Key, u32)> {
        self.failures.iter().filter(|(_, it)| it.is_prompt).map(|(key, it)| (key, it.count))
    }

    /// Why the last attempt failed, and when the next may start.
    pub(super) fn last_failure(&self, key: &Key) -> Option<(&str, Time)> {
        self.failures.get(key).map(|it| (it.why.as_str(), it.retry_at()))
    }

    pub(super) fn retry_times(&self) -> impl Iterator<Item = Time> {
        self.failures.values().map(Failures::retry_at)
    }

    /// An eviction counts from before its request, whose answer may be lost. So each pod counts
    /// once.
    pub(super) fn count_eviction(&mut self, node: &WorldState, candidate: &Candidate, now: Time) {
        for workload in Workload::of(node, candidate) {
            let entry = self.evictions.entry(workload);
            let (pods, last_fault) = entry.or_insert_with(|| (BTreeSet::new(), Moment::at(now)));
            pods.extend(candidate.uid.clone());
            (*last_fault, self.revision) = (Moment::at(now), self.revision + 1);
        }
    }

    /// The eviction was refused outright, as by a PodDisruptionBudget.
    pub(super) fn uncount_eviction(&mut self, uid: &PodUid) {
        self.evictions.retain(|_, (pods, _)| !pods.remove(uid) || !pods.is_empty());
        self.unsaved = true;
    }

    pub(super) fn check_evictions(
        &self,
        node: &WorldState,
        candidate: &Candidate,
    ) -> Result<(), Hold> {
        let spent = |workload: &Workload| {
            let pods = self.evictions.get(workload).into_iter().flat_map(|(pods, _)| pods);
            pods.filter(|uid| Some(*uid) != candidate.uid.as_ref()).count() >= MOST_EVICTIONS
        };
        let spent = Workload::of(node, candidate).into_iter().find(spent);
        spent.map_or(Ok(()), |workload| Err(Hold::EvictedTwice(workload)))
    }

    /// These workloads have a fault now, so their evictions are remembered for longer.
    pub(super) fn note_faults(&mut self, now: Time, workloads: impl Iterator<Item = Workload>) {
        for workload in workloads {
            if let Some((_, last_fault)) = self.evictions.get_mut(&workload)
                && last_fault.age(now) >= FAULT_RESOLUTION
            {
                (*last_fault, self.unsaved) = (Moment::at(now), true);
            }
        }
    }

    pub(super) fn count_paced(&mut self, now: Time, subject: VolumeDir) {
        self.paced.insert(subject, Moment::at(now));
        self.unsaved = true;
    }

    pub(super) fn uncount_paced(&mut self, subject: &VolumeDir) {
        let is_latest =
            |it: &Moment| self.paced.values().all(|other| other.known_at <= it.known_at);
        if self.paced.get(subject).is_some_and(is_latest) {
            self.unsaved |= self.paced.remove(subject).is_some();
        }
    }

    pub(super) fn recently_paced(&self) -> impl Iterator<Item = &VolumeDir> {
        self.paced.keys()
    }

    /// When the next paced repair may start.
    pub(super) fn next_turn(&self, pace: Duration) -> Option<Time> {
        self.paced.values().map(|last| last.plus(pace)).max()
    }

    /// When the breaker's count next falls by itself.
    pub(super) fn next_expiry(&self, pace: Duration) -> Option<Time> {
        self.paced.values().map(|last| last.plus(pace.saturating_mul(REMEMBERED_PACES))).min()
    }

    /// Drops what is too old to matter. `stands` tells whether a fault is there now.
    pub(super) fn expire(&mut self, node: &WorldState, now: Time, stands: impl Fn(&Key) -> bool) {
        let (grace, pace) = (node.config.grace, node.config.repairs.pace);
        self.paced.retain(|_, last| last.age(now) < pace.saturating_mul(REMEMBERED_PACES));
        self.evictions.retain(|_, (_, last_fault)| last_fault.age(now) < EVICTIONS_REMEMBERED);
        self.failures.retain(|key, failures| stands(key) || now < failures.retry_at() + grace);
        self.sequels.retain(|_, until| now < *until);
        self.inherited.retain(|_, began| now.since(began.known_at) < grace);
    }

    pub(super) fn history(&self, now: Time) -> RepairHistory {
        let graces =
            self.graces.iter().filter(|(_, it)| it.lasting).map(|(key, it)| (key, &it.began));
        let graces = self.inherited.iter().chain(graces);
        let failures = self.failures.iter().filter(|(_, failures)| failures.acted);
        RepairHistory {
            opt_outs: BTreeMap::new(),
            graces: graces.map(|(key, began)| (key.clone(), began.age(now))).collect(),
            failures: failures
                .map(|(key, it)| (key.clone(), (it.count, it.last.age(now), it.why.clone())))
                .collect(),
            evictions: (self.evictions.iter())
                .map(|(workload, (pods, last))| (workload.clone(), (pods.clone(), last.age(now))))
                .collect(),
            paced: self.paced.iter().map(|(dir, last)| (dir.clone(), last.age(now))).collect(),
        }
    }

    pub(super) fn inherit(&mut self, now: Time, history: RepairHistory) {
        let ago = |age_then| Moment { known_at: now, age_then };
        let failures = history.failures.into_iter().map(|(key, (count, age, why))| {
            (key, Failures { count, last: ago(age), why, acted: true, is_prompt: false })
        });
        self.failures.extend(failures);
        self.inherited.extend(history.graces.into_iter().map(|(key, age)| (key, ago(age))));
        self.paced.extend(history.paced.into_iter().map(|(dir, age)| (dir, ago(age))));
        let evictions = history.evictions.into_iter();
        self.evictions
            .extend(evictions.map(|(workload, (pods, age))| (workload, (pods, ago(age)))));
    }
}
