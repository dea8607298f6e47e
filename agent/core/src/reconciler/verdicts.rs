//! Follows a repair from its last step until its fault is seen to go, or to stay.

use std::mem;

use super::Reconciler;
use crate::{
    Action, RepairEvent, RepairState, Time,
    repair::{Applied, Before, Candidate, Present, Verdict},
};

impl Reconciler {
    /// A repair has taken its steps.
    pub(super) fn apply(
        &mut self,
        now: Time,
        candidate: Candidate,
        event: RepairEvent,
        before: Before,
    ) {
        self.repairs.restart_grace(&candidate.key);
        self.expect_sequels(now, &candidate);
        let applied = Applied { candidate, event, at: now, pod_left: None, before };
        let key = applied.candidate.key.clone();
        self.judge(applied, &Present { now, faults: &[] });
        if let Some(Applied { event, .. }) = self.repairs.applied.get(&key) {
            let state = RepairState::Applied;
            self.actions.push(Action::Repair(RepairEvent { state, ..event.clone() }));
        }
        self.mark_for_review(now);
    }

    /// A repair has stopped, or has not helped.
    pub(super) fn fail(
        &mut self,
        now: Time,
        candidate: &Candidate,
        event: RepairEvent,
        why: String,
        acted: bool,
    ) {
        if candidate.remedy.terms().tears_down {
            self.repairs.restart_grace(&candidate.key);
        }
        // A repair that its last checks have refused has unmounted and evicted nothing.
        if !acted && !event.manual && candidate.remedy.is_paced() {
            self.repairs.uncount_paced(&candidate.subject());
        }
        self.repairs.count_failure(now, candidate, &why, acted);

        self.actions.push(Action::Repair(RepairEvent { state: RepairState::Failed(why), ..event }));
        self.mark_for_review(now);
    }

    /// Asks for the verdict on each applied repair. Returns the times at which to ask again.
    pub(super) fn judge_all(&mut self, present: &Present<'_>) -> Vec<Time> {
        let all = mem::take(&mut self.repairs.applied).into_values();
        all.filter_map(|applied| self.judge(applied, present)).collect()
    }

    fn judge(&mut self, mut applied: Applied, present: &Present<'_>) -> Option<Time> {
        let (node, now) = (&self.node, present.now);
        if applied.candidate.uid.as_ref().is_some_and(|uid| node.desired.pod(uid).is_none()) {
            applied.pod_left.get_or_insert(now);
        }
        let again = match applied.candidate.remedy.repair().verdict(node, &applied, present) {
            Verdict::Pending(again) => again,
            Verdict::Unfinished => None,
            Verdict::Cured => {
                self.repairs.forget_failures(&applied.candidate.key);
                let state = RepairState::Done;
                self.actions.push(Action::Repair(RepairEvent { state, ..applied.event }));
                return None;
            }
            Verdict::Failed(why) => {
                self.fail(now, &applied.candidate, applied.event, why, true);
                return None;
            }
        };
        self.repairs.applied.insert(applied.candidate.key.clone(), applied);
        again
    }

    /// Whether this fault's last repair still waits for its verdict.
    pub(super) fn awaits_verdict(&self, now: Time, candidate: &Candidate) -> bool {
        self.repairs.applied.get(&candidate.key).is_some_and(|applied| {
            let repair = applied.candidate.remedy.repair();
            let verdict = repair.verdict(&self.node, applied, &Present { now, faults: &[] });
            !matches!(verdict, Verdict::Unfinished)
        })
    }
}
