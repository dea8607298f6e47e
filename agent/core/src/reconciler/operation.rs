//! One repair in flight. It asks the API server, reads the disk, and then takes its repair's steps.
//! Any failure ends it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Reconciler, Task};
use crate::{
    Action, Location, Precondition, Remedy, RepairEvent, RepairState, Step, Time, VolumeDir,
    plan::Verified,
    repair::{Before, Candidate, Next, Turn},
    store::{Phase, Progress, Readiness},
};

/// How old the API server's answer may be when a change is prepared.
const FRESH: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Operation {
    #[serde(alias = "case")]
    candidate: Candidate,
    #[serde(alias = "premise")]
    precondition: Precondition,
    /// The names to report, which the stores forget as the repair succeeds.
    #[serde(rename = "news")]
    event: RepairEvent,
    state: State,
    /// When the API server last confirmed the precondition.
    #[serde(default, rename = "verified")]
    verified_at: Time,
    /// It has started a step that changes something.
    #[serde(default)]
    acted: bool,
    #[serde(default)]
    before: Before,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum State {
    Granted,
    Verifying,
    /// The disk is still to be read, and the fault to be seen again.
    Verified(Time),
    Acting,
    Failed(String),
}

impl Operation {
    /// Whether its directory is being set up, and so must not be taken as set up already.
    pub(super) fn sets_up(&self) -> bool {
        self.candidate.remedy == Remedy::Republish
    }

    pub(super) fn started(&mut self, step: &Step) {
        match step {
            Step::Verify(_) => self.state = State::Verifying,
            Step::Inspect | Step::CheckCgroupEmpty | Step::Attach(_) => {}
            Step::CheckKubeletDone(_) | Step::CheckFiles(_) => {}
            _ => (self.state, self.acted) = (State::Acting, true),
        }
    }

    pub(super) fn note(&mut self, note: &str) {
        self.event.note = Some(note.into());
    }

    /// A step that was in flight before the operation began does not count for it.
    pub(super) fn finished(&mut self, now: Time, failure: Option<&str>) {
        match (&self.state, failure) {
            (State::Granted, _) => {}
            (_, Some(why)) => self.state = State::Failed(why.into()),
            (State::Verifying, None) => {
                (self.state, self.verified_at) = (State::Verified(now), now)
            }
            _ => {}
        }
    }
}

impl Reconciler {
    pub(super) fn operation_at(&self, dir: &VolumeDir) -> Option<&Candidate> {
        self.tasks.get(dir)?.operation.as_ref().map(|operation| &operation.candidate)
    }

    pub(super) fn begin(&mut self, candidate: Candidate, manual: bool, vouched: bool) {
        let pod = candidate.uid.as_ref().and_then(|uid| self.node.desired.known(uid));
        let event = RepairEvent {
            remedy: candidate.remedy,
            kind: candidate.key.0,
            location: candidate.key.1.clone(),
            uid: candidate.uid.clone(),
            pod: pod.map(|pod| pod.info.clone()),
            volume: candidate.volume.clone(),
            manual,
            state: RepairState::Started,
            note: None,
        };
        // The second half of a repair is no new one.
        if self.repairs.applied.remove(&candidate.key).is_none() {
            self.actions.push(Action::Repair(event.clone()));
        }
        let precondition = candidate.precondition(&self.node, vouched);
        let (state, verified_at) = (State::Granted, Time::default());
        let before = Before::of(&self.node, &candidate);
        self.assign(Operation {
            candidate,
            precondition,
            event,
            state,
            verified_at,
            acted: false,
            before,
        });
    }

    fn assign(&mut self, operation: Operation) {
        let dir = operation.candidate.dir.clone();
        self.dirty.dirs.insert(dir.clone());
        self.tasks.entry(dir).or_default().operation = Some(Box::new(operation));
    }

    /// The next step of a task's operation. `None` if it has none, or that has just ended.
    pub(super) fn next_repair_step(
        &mut self,
        now: Time,
        task: &mut Task,
        verified: Verified,
    ) -> Option<(Step, Verified)> {
        let operation = task.operation.as_ref()?;
        let failure = match self.next(now, operation, verified) {
            Ok(Next::Step(step, grants)) => {
                if let Step::Evict(..) = step {
                    self.repairs.count_eviction(&self.node, &operation.candidate, now);
                }
                return Some((step, grants));
            }
            Ok(Next::End) if operation.acted => None,
            Ok(Next::End) => Some("the fault has gone".into()),
            Err(why) => Some(why),
        };
        let operation = *task.operation.take()?;
        if operation.candidate.remedy == Remedy::Unpublish && failure.is_none() {
            // All that is left is the record, which is a new state and gets a grace of its own.
            task.symptoms.remove(&operation.candidate.key.0);
        }
        self.end(now, operation, failure);
        None
    }

    fn next(&self, now: Time, operation: &Operation, verified: Verified) -> Result<Next, String> {
        let Operation { candidate, precondition, state, verified_at, acted, event, .. } = operation;
        let (node, remedy) = (&self.node, candidate.remedy);
        let verify = Next::Step(Step::Verify(precondition.clone()), Verified::None);
        match state {
            State::Failed(why) => return Err(why.clone()),
            State::Granted | State::Verifying => return Ok(verify),
            State::Verified(at) if now.since(*at) > FRESH => return Ok(verify),
            State::Verified(_) if verified == Verified::None && remedy.terms().reads_record => {
                return Ok(Next::Step(Step::Inspect, Verified::Inspected));
            }
            State::Verified(_) if !acted && !self.stands(candidate) => return Ok(Next::End),
            State::Verified(_) | State::Acting => {}
        }
        let turn = Turn { node, candidate, verified, acted: *acted, manual: event.manual, now };
        let next = remedy.repair().next(&turn);
        if let Ok(Next::End) = next {
            return Ok(Next::End);
        }
        candidate.check_safety(node, now).map_err(|hold| hold.to_string())?;
        // If nothing is verified, it has waited, or a call has ended, and either can take minutes.
        if verified == Verified::None && now.since(*verified_at) > FRESH {
            return Ok(verify);
        }
        next.map_err(|hold| hold.to_string())
    }

    /// Whether the stores, as they are this moment, still give the fault and the same repair.
    fn stands(&self, candidate: &Candidate) -> bool {
        let fresh = Candidate::of(&self.node, &candidate.key);
        self.node.has_fault(&candidate.key) && fresh.is_some_and(|it| it.remedy == candidate.remedy)
    }

    fn end(&mut self, now: Time, mut operation: Operation, failure: Option<String>) {
        let dir = operation.candidate.dir.clone();
        if operation.sets_up() {
            // Ownership and size were kubelet's to see to, and it has.
            if let Some(entry) = self.node.recorded.get_mut(&dir)
                && matches!(entry.phase, Phase::Up(_))
            {
                (entry.phase, entry.readiness) =
                    (Phase::Up(Progress::Settled(now)), Readiness::Serving);
            }
            // The stage is back, and the pod's own mount comes next.
            if let (Location::VolumeDir(target), None) = (&operation.candidate.key.1, &failure)
                && *target != dir
                && self.operation_at(target).is_none()
            {
                self.timers.insert((now, target.clone()));
                (operation.candidate.dir, operation.state) = (target.clone(), State::Granted);
                operation.acted = false;
                return self.assign(operation);
            }
        }
        let Operation { candidate, event, acted, before, .. } = operation;
        match failure {
            Some(why) => self.fail(now, &candidate, event, why, acted),
            None => self.apply(now, candidate, event, before),
        }
    }
}
