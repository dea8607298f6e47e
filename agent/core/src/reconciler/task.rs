//! Turns a directory's plan into a step in flight, subject to the mode, the backoff, and the rule
//! of one step at a time for a volume.

use std::{collections::BTreeMap, mem};

use serde::{Deserialize, Serialize};

use super::{Reconciler, operation::Operation};
use crate::{
    Action, Call, Failure, FindingKind, Found, OperationFailed, Pod, Step, Time, VolumeDir,
    VolumeId,
    plan::{Plan, Verified, Wait, plan},
    store::{Entry, Phase, Readiness},
    symptom::symptoms,
    time::backoff,
};

/// The work under way at one directory. A directory at rest has a task only while it is recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Task {
    pub(super) running: Option<Box<Running>>,
    #[serde(rename = "clearance")]
    pub(super) verified: Verified,
    pub(crate) retry: Option<Box<Retry>>,
    pub(crate) waiting: Option<Wait>,
    wake: Option<Time>,
    /// The disk is to be read before anything else is decided.
    pub(super) suspect: bool,
    /// The repair in flight here.
    #[serde(alias = "warrant")]
    pub(super) operation: Option<Box<Operation>>,
    /// The faults of this directory, and when each began.
    pub(crate) symptoms: BTreeMap<FindingKind, Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Running {
    pub(super) step: Step,
    pub(super) volume: Option<VolumeId>,
    pub(super) grants: Verified,
    /// No call for the directory had reached the driver before this step.
    pub(super) first: bool,
    /// One of the directory's mounts has gone since this step began.
    pub(super) saw_unmount: bool,
    /// The driver has answered OK, and its mount is awaited until this time.
    #[serde(default)]
    pub(super) mount_due: Option<Time>,
}

/// The attempts that have come to nothing since the directory was last at rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Retry {
    pub(crate) attempts: u32,
    /// No step starts before this.
    pub(super) at: Option<Time>,
    /// The last step that failed, and why.
    pub(crate) failure: Option<(Step, Failure)>,
}

impl Task {
    pub(crate) fn step(&self) -> Option<&Step> {
        self.running.as_ref().map(|running| &running.step)
    }

    pub(crate) fn failure(&self) -> Option<&(Step, Failure)> {
        self.retry.as_ref()?.failure.as_ref()
    }

    /// Whatever was or is being established no longer counts.
    pub(super) fn forget_verified(&mut self) {
        self.verified = Verified::None;
        if let Some(running) = &mut self.running {
            running.grants = Verified::None;
        }
    }

    pub(super) fn back_off(&mut self, now: Time, step: &Step, dir: &VolumeDir, seed: Option<u64>) {
        let retry = self.retry.get_or_insert_default();
        retry.attempts = retry.attempts.saturating_add(1);
        retry.at = Some(now + backoff(step, retry.attempts, dir, seed));
    }
}

impl Reconciler {
    pub(super) fn advance(&mut self, now: Time, dir: &VolumeDir) {
        let mut task = self.tasks.remove(dir).unwrap_or_default();
        if let Some(due) = task.wake.take() {
            self.timers.remove(&(due, dir.clone()));
        }
        if task.running.is_none() {
            self.decide(now, dir, &mut task);
        }
        let since = |kind| (kind, task.symptoms.get(&kind).copied().unwrap_or(now));
        task.symptoms = symptoms(&self.node, dir).into_iter().map(since).collect();
        if let Some(due) = task.wake {
            self.timers.insert((due, dir.clone()));
        }
        if task != Task::default() || self.node.recorded.get(dir).is_some() {
            self.tasks.insert(dir.clone(), task);
        }
    }

    fn decide(&mut self, now: Time, dir: &VolumeDir, task: &mut Task) {
        let verified = mem::take(&mut task.verified);
        let waited = task.waiting.take();
        if let Some((step, grants)) = self.next_repair_step(now, task, verified) {
            self.start_in_turn(dir, task, step, grants);
            task.waiting =
                waited.filter(|it| matches!(it, Wait::Driver(_))).or(task.waiting.take());
            return;
        }
        // Others write the disk beside an observer, and a person may restore a record that is lost.
        let rereads = !self.node.manages() || self.node.recorded.anonymous().contains(dir);
        let next = match plan(&self.node, dir, verified, now) {
            _ if task.suspect => Ok((Step::Inspect, Verified::Inspected)),
            Ok(Plan::Rest(until)) => {
                (task.retry, task.wake) = (None, until);
                return;
            }
            _ if rereads && verified == Verified::None => Ok((Step::Inspect, Verified::Inspected)),
            Ok(Plan::Do(step, grants)) if self.node.config.mode.permits(&step) => {
                Ok((step, grants))
            }
            Ok(Plan::Do(..)) => Err(Wait::Observing),
            Err(wait) => Err(wait),
        };
        let resting_until = task.retry.as_ref().and_then(|retry| retry.at).filter(|&at| at > now);
        match next {
            Ok(_) if resting_until.is_some() => (task.wake, task.waiting) = (resting_until, waited),
            Ok((step, grants)) => {
                // An observer reads the disk again and again while it waits for a driver.
                let goes_on = step == Step::Inspect && !self.node.manages();
                self.start_in_turn(dir, task, step, grants);
                if let Some(wait @ Wait::Driver(_)) = waited.filter(|_| goes_on) {
                    task.waiting = Some(wait);
                }
            }
            Err(wait) => {
                if rereads {
                    // What was left before this run is in no hurry to go, and there may be
                    // thousands.
                    let old = dir.pod().is_some_and(|uid| self.node.desired.known(uid).is_none());
                    if old && !self.node.manages() {
                        task.retry.get_or_insert_default().attempts = u32::MAX;
                    }
                    task.back_off(now, &Step::Inspect, dir, self.node.config.jitter);
                    task.wake = task.retry.as_ref().and_then(|retry| retry.at);
                }
                self.wait(dir, &wait, waited.as_ref() != Some(&wait));
                task.waiting = Some(wait);
            }
        }
    }

    fn wait(&mut self, dir: &VolumeDir, wait: &Wait, new: bool) {
        if new && self.node.manages() {
            self.actions.push(Action::Wait(dir.clone(), wait.to_string()));
        }
        let first = match wait {
            Wait::Claim(_) | Wait::UnreadVolume => {
                self.held.insert(dir.clone());
                return;
            }
            _ if !new => return,
            Wait::Driver(name) => self.missed.insert(name.clone()),
            Wait::Exclusive(_) | Wait::Label | Wait::OtherMode | Wait::WrongDevice => true,
            Wait::MountedElsewhere(_) | Wait::Obstructed | Wait::OtherNode(_) => true,
            _ => return,
        };
        self.report_failure(dir, wait.to_string(), first);
    }

    /// Reports that set-up or teardown is held up. Only `manage` does such work.
    pub(super) fn report_failure(&mut self, dir: &VolumeDir, message: String, new: bool) {
        let node = &self.node;
        if !node.manages() {
            return;
        }
        let pods = match (dir.pod(), node.volume_at(dir)) {
            (Some(uid), _) => Vec::from_iter(node.desired.pod(uid).map(|pod| pod.info.clone())),
            (None, Some(id)) => node.desired.wants_of(id).map(|w| w.pod.info.clone()).collect(),
            (None, None) => Vec::new(),
        };
        self.actions.push(Action::OperationFailed(OperationFailed {
            dir: dir.clone(),
            volume: node.volume_at(dir).cloned(),
            wanted: node.want_at(dir).is_some() || matches!(dir, VolumeDir::Pod(uid) if node.desired.pod(uid).is_some_and(Pod::needs_volumes)),
            pods,
            message,
            new,
        }));
    }

    fn start_in_turn(&mut self, dir: &VolumeDir, task: &mut Task, step: Step, grants: Verified) {
        // A question to the API server need not wait for the volume's other steps, and many share
        // an answer.
        let volume = self.node.volume_at(dir).filter(|_| !matches!(step, Step::Verify(_))).cloned();
        if let Some(volume) = volume.as_ref().filter(|volume| self.busy.contains(volume)) {
            self.queues.entry(volume.clone()).or_default().insert(dir.clone());
            task.waiting = Some(Wait::Busy);
            return;
        }
        self.busy.extend(volume.clone());
        if let Some(operation) = &mut task.operation {
            operation.started(&step);
        }
        task.suspect &= step != Step::Inspect;
        match (&step, self.node.recorded.get(dir)) {
            (Step::Prepare { record, .. }, None) => {
                self.node.recorded.insert(dir, Entry::new(record.clone()));
            }
            (Step::MountPlugin(_), None) if self.node.manages() => {
                self.node.recorded.insert(dir, Found::unrecorded().into());
            }
            _ => {}
        }
        let entry = self.node.recorded.get_mut(dir);
        let first = entry.as_ref().is_some_and(|entry| entry.phase == Phase::Unasked);
        match (entry, &step) {
            (Some(entry), Step::Call(Call::Stage(_) | Call::Publish(..))) => {
                entry.phase = Phase::Uncertain;
            }
            (Some(entry), Step::Unmap | Step::Call(Call::Unpublish(_) | Call::Unstage(_))) => {
                (entry.phase, entry.readiness) = (Phase::Uncertain, Readiness::Unfinished);
            }
            _ => {}
        }
        self.actions.push(Action::Start(dir.clone(), step.clone()));
        task.running = Some(Box::new(Running {
            step,
            volume,
            grants,
            first,
            saw_unmount: false,
            mount_due: None,
        }));
    }
}
