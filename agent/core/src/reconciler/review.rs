//! Decides which repairs start now. A review looks at every fault, so it is made a few times a
//! second at most, and only after an input or when a grace or a pause is over.

use std::{collections::BTreeSet, time::Duration};

use super::Reconciler;
use crate::{
    DriverName, FindingKind, Location, Mode, ProposedRepair, Remedy, RepairHistory, Step, Time,
    Workload,
    repair::{Candidate, Hold, Present},
    store::Key,
    time::LONGEST_BACKOFF,
};

const REVIEW_GAP: Duration = Duration::from_millis(250);
/// What each fault adds to that.
const GAP_PER_FAULT: Duration = Duration::from_micros(50);
/// How many repairs run at once.
const BATCH: usize = 500;

impl Reconciler {
    /// Why repairs that unmount or evict are all held, if they are.
    pub fn repair_problem(&self) -> Option<String> {
        let blind = self.node.config.repairs.blind.clone();
        let problem = blind.or_else(|| Some(Hold::Breaker(self.repairs.tripped?).to_string()));
        problem.filter(|_| self.node.config.mode == Mode::Repair)
    }

    /// Whether the breaker is tripped.
    pub fn is_breaker_tripped(&self) -> bool {
        self.repairs.tripped.is_some()
    }

    /// What the next run is to be given as [`Input::History`](crate::Input::History).
    pub fn history(&self, now: Time) -> RepairHistory {
        RepairHistory { opt_outs: self.node.opt_outs.pods.clone(), ..self.repairs.history(now) }
    }

    /// A number that rises whenever the [`history`](Self::history) changes. Save the history before
    /// starting the steps of the poll that changed it.
    pub fn history_revision(&self) -> u64 {
        self.repairs.revision
    }

    pub(super) fn inherit(&mut self, now: Time, mut history: RepairHistory) {
        self.node.opt_outs.pods.append(&mut history.opt_outs);
        self.repairs.inherit(now, history);
    }

    /// What would come of a person's request to repair a finding. `allowed` stands for `--allow`.
    pub fn propose_on_request(
        &self,
        now: Time,
        key: &(FindingKind, Location),
        allowed: bool,
    ) -> Option<ProposedRepair> {
        let candidate = self.candidate(key)?;
        let hold = self.check_request(now, &candidate, allowed).err();
        Some(ProposedRepair { remedy: candidate.remedy, hold: hold.map(|hold| hold.to_string()) })
    }

    pub(crate) fn propose(&self, now: Time, key: &Key, since: Time) -> Option<ProposedRepair> {
        let candidate = self.candidate(key)?;
        let observes = self.node.config.mode == Mode::Observe;
        let served =
            if observes { Some(now.since(since)) } else { self.repairs.grace_served(now, key) };
        let checked = self.check_unobstructed(now, &candidate);
        let hold = match checked.and_then(|()| self.check_due(now, &candidate, served)) {
            _ if self.operation_at(&candidate.dir).is_some_and(|it| it.key == *key) => None,
            Err(hold) => Some(hold),
            Ok(()) if observes => None,
            Ok(()) => {
                let tripped = self.repairs.tripped.filter(|_| candidate.remedy.is_paced());
                Some(tripped.map_or(Hold::Turn, Hold::Breaker))
            }
        };
        Some(ProposedRepair { remedy: candidate.remedy, hold: hold.map(|hold| hold.to_string()) })
    }

    pub(super) fn request(&mut self, now: Time, key: &Key) {
        let candidate = self.candidate(key);
        if let Some(candidate) = candidate.filter(|it| self.check_request(now, it, true).is_ok()) {
            self.timers.insert((now, candidate.dir.clone()));
            self.repairs.applied.remove(key);
            self.begin(candidate, true, self.is_vouched());
        }
    }

    /// A manager mends by its own plans, which only leave a running container's mounts to `heal`.
    fn candidate(&self, key: &Key) -> Option<Candidate> {
        Candidate::of(&self.node, key)
            .filter(|it| !self.node.manages() || it.remedy == Remedy::Heal)
    }

    fn starts_repairs(&self) -> bool {
        self.node.config.mode == Mode::Repair || self.makes_repair(Remedy::Heal)
    }

    fn check_allowed(&self, remedy: Remedy) -> Result<(), Hold> {
        let listed = self.node.config.repairs.allow.contains(&remedy);
        if remedy.is_opt_in() && !listed { Err(Hold::NotAllowed(remedy)) } else { Ok(()) }
    }

    fn check_request(&self, now: Time, candidate: &Candidate, allowed: bool) -> Result<(), Hold> {
        if !allowed {
            self.check_allowed(candidate.remedy)?;
        }
        candidate.check_safety(&self.node, now)?;
        // A person skips the grace, but can't know of kubelet's backoff.
        let backoff = self.node.config.grace.min(LONGEST_BACKOFF);
        let back =
            candidate.volume.as_ref().and_then(|id| self.repairs.drivers_back.get(&id.driver));
        if candidate.remedy == Remedy::Clear && back.is_some_and(|&at| now.since(at) < backoff) {
            return Err(Hold::DriverJustBack);
        }
        self.operation_at(&candidate.dir).map_or(Ok(()), |_| Err(Hold::Busy))
    }

    /// The grace runs only while this passes. kubelet's backoff starts from its last failure, so
    /// its turn begins when the last obstacle has gone.
    fn check_unobstructed(&self, now: Time, candidate: &Candidate) -> Result<(), Hold> {
        candidate.check_scope(&self.node)?;
        self.check_allowed(candidate.remedy)?;
        candidate.check_safety(&self.node, now)?;
        if candidate.remedy == Remedy::Evict {
            self.repairs.check_evictions(&self.node, candidate)?;
        }
        // A prompt repair serves a pod that lives, and that always has a process: its sandbox's.
        let terms = candidate.remedy.terms();
        let task =
            self.tasks.get(&candidate.dir).filter(|_| terms.reads_record && !terms.is_prompt);
        match task.and_then(|task| task.failure()) {
            Some((Step::CheckCgroupEmpty, failure)) => Err(Hold::Blind(failure.message.clone())),
            _ => Ok(()),
        }
    }

    fn check_due(
        &self,
        now: Time,
        candidate: &Candidate,
        served: Option<Duration>,
    ) -> Result<(), Hold> {
        let prompt = self.prompt_start(candidate);
        let in_grace = match prompt {
            Some(start) => now < start,
            None => served.is_none_or(|served| served < self.node.config.grace),
        };
        match self.repairs.last_failure(&candidate.key) {
            _ if self.operation_at(&candidate.dir).is_some() => Err(Hold::Busy),
            _ if self.awaits_verdict(now, candidate) => Err(Hold::Applied),
            Some((why, retry_at)) if now < retry_at || in_grace => Err(Hold::Failed(why.into())),
            _ if in_grace => Err(prompt.map_or(Hold::Grace, |_| Hold::HealAfter)),
            _ => Ok(()),
        }
    }

    /// A driver that comes back was away, even if no review saw that.
    pub(super) fn restart_graces_of(&mut self, now: Time, driver: &DriverName) {
        self.repairs.drivers_back.insert(driver.clone(), now);
        let served = |key: &&Key| self.node.subjects(key).1.is_some_and(|id| id.driver == *driver);
        for key in Vec::from_iter(self.repairs.faults_in_grace().filter(served).cloned()) {
            self.repairs.restart_grace(&key);
        }
        for key in Vec::from_iter(
            self.repairs.prompt_failures().map(|(key, _)| key).filter(served).cloned(),
        ) {
            self.repairs.forget_failures(&key);
        }
    }

    /// Has a review made soon. An observer needs one only to follow up what it already keeps.
    pub(super) fn mark_for_review(&mut self, now: Time) {
        let keeps = !self.repairs.applied.is_empty() || !self.node.opt_outs.pods.is_empty();
        if self.starts_repairs() || keeps {
            let soonest = now.max(self.repairs.last_review + self.repairs.review_gap);
            self.repairs.next_review = self.repairs.next_review.into_iter().chain([soonest]).min();
        }
    }

    pub(super) fn review(&mut self, now: Time) {
        if self.repairs.next_review.is_none_or(|due| due > now) {
            return;
        }
        let opt_outs = self.node.opt_outs.size();
        let next_prune = self.node.prune_opt_outs(now);
        self.repairs.unsaved |= self.node.opt_outs.size() != opt_outs;

        let faults: Vec<_> = self.faults().collect();
        self.note_unhealed(now);
        let mut candidates: Vec<_> = (faults.iter())
            .filter_map(|(key, since)| Some((self.candidate(key)?, *since)))
            .collect();
        candidates.sort_by_key(|(_, since)| *since);
        let gap = REVIEW_GAP + GAP_PER_FAULT * u32::try_from(faults.len()).unwrap_or(u32::MAX);
        let mut times = self.judge_all(&Present { now, faults: &faults });
        if self.starts_repairs() {
            times.extend(self.start_due(now, candidates));
        }
        let next = times.into_iter().chain(next_prune).filter(|&time| time > now).min();
        self.repairs.next_review = next.map(|next| next.max(now + gap));
        (self.repairs.last_review, self.repairs.review_gap) = (now, gap);
        self.repairs.revision += u64::from(std::mem::take(&mut self.repairs.unsaved));
    }

    /// Starts the repairs that are due. Returns the times at which others may be.
    fn start_due(&mut self, now: Time, mut candidates: Vec<(Candidate, Time)>) -> Vec<Time> {
        let node = &self.node;
        let evictable = candidates.iter().filter(|(it, _)| it.remedy == Remedy::Evict);
        self.repairs.note_faults(now, evictable.flat_map(|(it, _)| Workload::of(node, it)));
        let readiness: BTreeSet<_> = candidates.iter().map(|(it, _)| &it.key).collect();
        self.repairs.expire(node, now, |key| readiness.contains(key));

        let mut obstructed = Vec::new();
        candidates.retain(|(candidate, _)| {
            let passes = self.check_unobstructed(now, candidate).is_ok();
            if !passes && node.lists_all_pods() {
                obstructed.push(candidate.key.clone());
            }
            passes
        });
        for key in &obstructed {
            self.repairs.restart_grace(key);
        }
        let keys = candidates.iter().map(|(candidate, since)| (&candidate.key, *since));
        let mut times = self.repairs.run_graces(now, self.node.config.grace, keys);
        times.extend(candidates.iter().filter_map(|(candidate, _)| self.prompt_start(candidate)));

        let (paced, batched): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|(it, _)| it.remedy.is_paced());
        let (turn, next_turn) = self.take_turn(now, paced);
        let running = self.tasks.values().filter(|task| task.operation.is_some()).count();
        let batch =
            batched.into_iter().map(|(it, _)| it).filter(|candidate| self.is_due(now, candidate));
        let batch: Vec<_> = batch.take(BATCH.saturating_sub(running)).collect();
        let vouched = self.is_vouched();
        for candidate in turn.into_iter().chain(batch) {
            if self.operation_at(&candidate.dir).is_none() {
                self.begin(candidate, false, vouched);
            }
        }
        times.extend(self.repairs.retry_times().chain(next_turn));
        times
    }

    fn is_due(&self, now: Time, candidate: &Candidate) -> bool {
        self.check_due(now, candidate, self.repairs.grace_served(now, &candidate.key)).is_ok()
    }

    /// The one paced repair that may start now, and when to look again for the others.
    ///
    /// An outage reaches its pods one after another. So the breaker counts the faults that are
    /// still in their grace too, and trips before the first of them is acted on.
    fn take_turn(
        &mut self,
        now: Time,
        paced: Vec<(Candidate, Time)>,
    ) -> (Option<Candidate>, Option<Time>) {
        let (pace, burst) = (self.node.config.repairs.pace, self.node.config.repairs.burst);
        // An old fault's grace starts again when its obstacle goes, and it counts all the same.
        let is_lasting = |it: &Candidate, since| {
            self.repairs.is_lasting(&it.key) || now.since(since) >= self.node.config.grace / 10
        };
        let lasting = paced.iter().filter(|(it, since)| is_lasting(it, *since)).map(|(it, _)| it);
        let recent = self.repairs.recently_paced().cloned();
        let count = lasting.map(Candidate::subject).chain(recent).collect::<BTreeSet<_>>().len();
        let first =
            paced.into_iter().map(|(it, _)| it).find(|candidate| self.is_due(now, candidate));
        self.repairs.tripped = Some(count).filter(|&count| count > burst && first.is_some());
        match (first, self.repairs.next_turn(pace)) {
            (None, _) => (None, None),
            _ if self.repairs.tripped.is_some() => (None, self.repairs.next_expiry(pace)),
            (_, Some(turn)) if turn > now => (None, Some(turn)),
            (Some(first), _) => {
                self.repairs.count_paced(now, first.subject());
                (Some(first), Some(now + pace.max(REVIEW_GAP)))
            }
        }
    }

    /// A record that names another node suggests that the list of pods is another node's.
    fn is_vouched(&self) -> bool {
        let node = &self.node;
        let mut named =
            node.recorded.dirs().filter_map(|dir| node.recorded.get(dir)?.node.as_ref());
        named.all(|name| node.config.node.as_ref().is_none_or(|ours| ours == name))
    }
}
