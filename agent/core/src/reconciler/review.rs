//! Decides which repairs run now. It looks at every finding, so it is done a few times a second at
//! most, and only after news.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::Reconciler;
use crate::{
    FindingKind, Mode, Place, Prospect, Site, Step, Time,
    repair::{Case, Hold},
    store::Key,
};

const REVIEW_GAP: Duration = Duration::from_millis(250);
/// How many repairs run at once.
const BATCH: usize = 500;
/// For how many paces a repair that unmounts or evicts counts toward the breaker.
const REMEMBERED_PACES: u32 = 120;
/// The pause after a repair that leaves its finding in place. It doubles up to the longest.
const RESPITE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));

/// What is kept of repairs between reviews.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Docket {
    pub(super) next_review: Option<Time>,
    last_review: Time,
    attempts: BTreeMap<Key, Attempt>,
    /// When each pod or stage last had a drastic repair.
    drastic: BTreeMap<Site, Time>,
    /// The count that is over the limit, while the breaker is tripped.
    tripped: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Attempt {
    count: u32,
    not_before: Time,
    failure: Option<String>,
}

impl Docket {
    pub(super) fn ended(&mut self, now: Time, key: &Key, failure: Option<String>) {
        let attempt = self.attempts.entry(key.clone()).or_default();
        let respite = RESPITE.0.saturating_mul(1 << attempt.count.min(16)).min(RESPITE.1);
        *attempt = Attempt { count: attempt.count + 1, not_before: now + respite, failure };
    }
}

impl Reconciler {
    /// Why repairs that unmount or evict are all held, if they are.
    pub fn repair_problem(&self) -> Option<String> {
        let blind = self.node.config.repairs.blind.clone();
        let problem = blind.or_else(|| Some(Hold::Breaker(self.docket.tripped?).to_string()));
        problem.filter(|_| self.node.config.mode == Mode::Repair)
    }

    /// Whether the breaker is tripped.
    pub fn is_breaker_tripped(&self) -> bool {
        self.docket.tripped.is_some()
    }

    /// What would come of a person's request to repair a finding. `allowed` stands for `--allow`.
    pub fn prospect_on_request(
        &self,
        now: Time,
        (kind, place): (FindingKind, Place),
        allowed: bool,
    ) -> Option<Prospect> {
        let case = Case::of(&self.node, &(kind, place)).filter(|_| !self.node.manages())?;
        let hold = self.check_request(now, &case, allowed).err();
        Some(Prospect { remedy: case.remedy, hold: hold.map(|hold| hold.to_string()) })
    }

    pub(crate) fn prospect(&self, now: Time, key: &Key, since: Time) -> Option<Prospect> {
        let case = Case::of(&self.node, key).filter(|_| !self.node.manages())?;
        let hold = match self.check_due(now, &case, since) {
            _ if self.warrant_at(&case.site).is_some_and(|running| running.key == *key) => None,
            Err(hold) => Some(hold),
            Ok(()) if self.node.config.mode == Mode::Observe => None,
            Ok(()) => {
                let tripped = self.docket.tripped.filter(|_| case.remedy.is_drastic());
                Some(tripped.map_or(Hold::Turn, Hold::Breaker))
            }
        };
        Some(Prospect { remedy: case.remedy, hold: hold.map(|hold| hold.to_string()) })
    }

    pub(super) fn request(&mut self, now: Time, key: &Key) {
        let case = Case::of(&self.node, key).filter(|_| !self.node.manages());
        if let Some(case) = case.filter(|case| self.check_request(now, case, true).is_ok()) {
            self.timers.insert((now, case.site.clone()));
            self.grant(case, true, self.is_vouched());
        }
    }

    fn check_request(&self, now: Time, case: &Case, allowed: bool) -> Result<(), Hold> {
        let listed = self.node.config.repairs.allow.contains(&case.remedy);
        if case.remedy.is_opt_in() && !allowed && !listed {
            return Err(Hold::NotAllowed(case.remedy));
        }
        case.check_safety(&self.node, now)?;
        self.warrant_at(&case.site).map_or(Ok(()), |_| Err(Hold::Busy))
    }

    fn check_due(&self, now: Time, case: &Case, since: Time) -> Result<(), Hold> {
        case.check_scope(&self.node)?;
        self.check_request(now, case, false)?;
        let failure = self.tasks.get(&case.site).and_then(|task| task.failure());
        match (failure, self.docket.attempts.get(&case.key)) {
            (Some((Step::Census, failure)), _) => Err(Hold::Blind(failure.message.clone())),
            _ if now.since(since) < self.node.config.grace => Err(Hold::Grace),
            (_, Some(attempt)) if now < attempt.not_before => {
                Err(attempt.failure.clone().map_or(Hold::JustDone, Hold::Failed))
            }
            _ => Ok(()),
        }
    }

    /// There is news, so a review is owed.
    pub(super) fn stir(&mut self, now: Time) {
        if self.node.config.mode == Mode::Repair {
            let soonest = now.max(self.docket.last_review + REVIEW_GAP);
            self.docket.next_review = self.docket.next_review.into_iter().chain([soonest]).min();
        }
    }

    pub(super) fn review(&mut self, now: Time) {
        if self.docket.next_review.is_none_or(|due| due > now) {
            return;
        }
        let raised: BTreeMap<Key, Time> = self.raised(now).into_iter().collect();
        self.docket.attempts.retain(|key, _| raised.contains_key(key));
        let mut due: Vec<_> = (raised.iter())
            .filter_map(|(key, &since)| Some((since, Case::of(&self.node, key)?)))
            .filter(|(since, case)| self.check_due(now, case, *since).is_ok())
            .collect();
        due.sort_by_key(|(since, _)| *since);
        let (drastic, gentle): (Vec<_>, Vec<_>) =
            due.into_iter().map(|(_, case)| case).partition(|case| case.remedy.is_drastic());

        let (turn, next_turn) = self.take_turn(now, drastic);
        let room =
            BATCH.saturating_sub(self.tasks.values().filter(|t| t.warrant.is_some()).count());
        let vouched = self.is_vouched();
        for case in turn.into_iter().chain(gentle.into_iter().take(room)) {
            if self.warrant_at(&case.site).is_none() {
                self.grant(case, false, vouched);
            }
        }

        let ripe = raised.values().map(|&since| since + self.node.config.grace);
        let rested = self.docket.attempts.values().map(|attempt| attempt.not_before);
        let times = ripe.chain(rested).chain(next_turn).chain(self.next_finding(now));
        let next = times.filter(|&time| time > now).min();
        self.docket.next_review = next.map(|next| next.max(now + REVIEW_GAP));
        self.docket.last_review = now;
    }

    /// The one drastic repair that may start now, and when to look again for the others.
    fn take_turn(&mut self, now: Time, due: Vec<Case>) -> (Option<Case>, Option<Time>) {
        let (policy, docket) = (&self.node.config.repairs, &mut self.docket);
        let memory = policy.pace.saturating_mul(REMEMBERED_PACES);
        docket.drastic.retain(|_, at| now.since(*at) < memory);
        let subject = |case: &Case| case.uid.clone().map_or_else(|| case.site.clone(), Site::Pod);
        let subjects: BTreeSet<_> =
            due.iter().map(subject).chain(docket.drastic.keys().cloned()).collect();
        docket.tripped = Some(subjects.len()).filter(|&n| n > policy.burst && !due.is_empty());
        let Some(first) = due.into_iter().next() else { return (None, None) };
        if docket.tripped.is_some() {
            return (None, docket.drastic.values().min().map(|&oldest| oldest + memory));
        }
        match docket.drastic.values().max().map(|&last| last + policy.pace) {
            Some(turn) if turn > now => (None, Some(turn)),
            _ => {
                docket.drastic.insert(subject(&first), now);
                (Some(first), Some(now + policy.pace.max(REVIEW_GAP)))
            }
        }
    }

    /// A record that names another node suggests that the list of pods is another node's.
    fn is_vouched(&self) -> bool {
        let node = &self.node;
        let mut named =
            node.recorded.sites().filter_map(|site| node.recorded.get(site)?.node.as_ref());
        named.all(|name| node.config.node.as_ref().is_none_or(|ours| ours == name))
    }
}
