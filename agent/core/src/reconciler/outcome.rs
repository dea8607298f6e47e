//! Applies the end of a step. An OK counts only where the kernel bears it out.

use std::time::Duration;

use super::{Reconciler, task::Running};
use crate::{
    Call, Effect, Failure, Found, Outcome, Position, Step, Time, VolumeDir, VolumeMode,
    repair::Hold,
    store::{Entry, Phase, Progress, Readiness},
    world::Attachment,
};

/// How long after its OK a driver's mount may still come. Some start a FUSE daemon and do not wait
/// for it, and would mount twice if they were called again meanwhile.
const LATE_MOUNT: Duration = Duration::from_secs(4);

const NOTHING_MOUNTED: &str = "it answered OK, but nothing is mounted there. Check that the driver \
    uses this root directory, and has it with Bidirectional mount propagation";

impl Reconciler {
    /// Ends each call that waited for its mount, once that has come or its time is up.
    pub(super) fn finish_awaited_mounts(&mut self, now: Time) {
        let is_awaited = |dir: &&VolumeDir| {
            let running = self.tasks.get(*dir).and_then(|task| task.running.as_ref());
            running.is_some_and(|running| running.mount_due.is_some())
        };
        for dir in Vec::from_iter(self.dirty.dirs.iter().filter(is_awaited).cloned()) {
            self.finished(now, &dir, Outcome::Done);
        }
    }

    /// Keeps a call in flight if it has answered OK, and its mount may still come.
    fn awaits_mount(&mut self, now: Time, dir: &VolumeDir) -> bool {
        let running = self.tasks.get(dir).and_then(|task| task.running.as_deref());
        let Some(running) = running.filter(|running| !running.saw_unmount) else { return false };
        let due = running.mount_due.unwrap_or(now + LATE_MOUNT);
        if due <= now || self.contradiction(dir, running) != Some(NOTHING_MOUNTED) {
            self.timers.remove(&(due, dir.clone()));
            return false;
        }
        if let Some(running) = self.tasks.get_mut(dir).and_then(|task| task.running.as_mut()) {
            running.mount_due = Some(due);
        }
        self.timers.insert((due, dir.clone()));
        true
    }

    pub(super) fn finished(&mut self, now: Time, dir: &VolumeDir, outcome: Outcome) {
        if outcome == Outcome::Done && self.awaits_mount(now, dir) {
            return;
        }
        let Some(running) = self.tasks.get_mut(dir).and_then(|task| task.running.take()) else {
            return;
        };
        if let Some(volume) = &running.volume {
            self.busy.remove(volume);
            self.volume_mut(volume);
        }
        self.dirty.finished.insert(dir.clone());
        self.mark_dirty(dir);
        let result = match outcome {
            Outcome::Failed(failure) => Err(failure),
            Outcome::OptedOut(uid) => {
                self.set_opt_out(&uid, true);
                Err(Failure::new(Effect::None, Hold::OptedOut.to_string()))
            }
            outcome => self.confirm(dir, &running).map(|()| outcome),
        };
        if let Some(operation) = self.tasks.get_mut(dir).and_then(|task| task.operation.as_mut()) {
            if let Ok(Outcome::Noted(note)) = &result {
                operation.note(note);
            }
            operation.finished(now, result.as_ref().err().map(|failure| failure.message.as_str()));
        }
        match result {
            Ok(outcome) => {
                if let Some(task) = self.tasks.get_mut(dir) {
                    task.verified = running.grants;
                    // A poll that has come good leaves no backoff to the steps after it.
                    let polled = matches!(running.step, Step::CheckCgroupEmpty | Step::Attach(_));
                    task.retry.take_if(|retry| {
                        polled
                            && retry.failure.as_ref().is_some_and(|(step, _)| *step == running.step)
                    });
                }
                self.succeeded(now, dir, &running.step, outcome);
            }
            Err(failure) => self.failed(now, dir, *running, failure),
        }
    }

    /// Holds a step's claim of success against the mount table.
    fn confirm(&mut self, dir: &VolumeDir, running: &Running) -> Result<(), Failure> {
        let Some(message) = self.contradiction(dir, running) else { return Ok(()) };
        if let Some(entry) = self.node.recorded.get_mut(dir).filter(|_| message == NOTHING_MOUNTED)
        {
            entry.readiness = Readiness::Missing;
        }
        Err(Failure::new(Effect::Ended, format!("{}: {message}", running.step.name())))
    }

    /// Says how the mount table contradicts a step's success, if it does.
    fn contradiction(&self, dir: &VolumeDir, running: &Running) -> Option<&'static str> {
        let (node, mounted) = (&self.node, &self.node.mounted);
        let still = "it answered OK, but the kernel still shows a mount there";
        match &running.step {
            // As a failure it is backed off from. Else it would be staged anew without a pause.
            Step::Call(Call::Stage(_)) if mounted.is_aborted(dir) => {
                Some("it answered OK, but the kernel has shut the staged filesystem down")
            }
            Step::Call(Call::Stage(setup)) => {
                let expected = node.volumes.get(&setup.spec.id).is_some_and(|v| v.stage_mounts);
                (expected && !mounted.holds_volume(dir)).then_some(NOTHING_MOUNTED)
            }
            Step::Call(Call::Publish(..)) if node.bare_bind(dir).is_some() => {
                Some("it answered OK, but bound the bare staging directory and not the volume")
            }
            // A device is confirmed when it is mapped.
            Step::Call(Call::Publish(setup, _)) => (setup.spec.mode == VolumeMode::Filesystem
                && !node.shows(dir, &setup.spec))
            .then_some(NOTHING_MOUNTED),
            Step::Call(Call::Unpublish(_) | Call::Unstage(_)) => {
                mounted.occupies(dir).then_some(still)
            }
            Step::MountPlugin(mount) if node.manages() => {
                let shown = mounted.volume_of(&mount.pod.uid, &mount.spec.dir);
                shown.is_none().then_some("the kernel does not show the volume")
            }
            Step::Map => (!mounted.has(dir, Position::DeviceMap))
                .then_some("the kernel does not show the device bound"),
            Step::Unmap => mounted
                .has(dir, Position::DeviceMap)
                .then_some("the kernel still shows the device bound"),
            Step::Unmount(path) => {
                let mut all =
                    mounted.at(dir, Position::At).chain(mounted.at(dir, Position::SubPath));
                (!running.saw_unmount && all.any(|mount| mount.path == *path))
                    .then_some("the kernel still shows the mount, which its path does not reach")
            }
            _ => None,
        }
    }

    fn succeeded(&mut self, now: Time, dir: &VolumeDir, step: &Step, outcome: Outcome) {
        match (step, outcome) {
            (_, Outcome::Inspected(found)) => self.inspected(dir, found),
            (Step::Attach(id), Outcome::Attached(context)) => {
                if let Attachment::Listed(slot) = &mut self.volume_mut(id).attachment {
                    *slot = Some(context);
                }
            }
            (Step::Measure(id), _) => self.volume_mut(id).measured = Some(now),
            (Step::Remove(_), _) => self.erase(dir),
            (Step::Call(Call::Expand(setup, _)), _) => {
                self.volume_mut(&setup.spec.id).grown_to = setup.spec.grow_to.unwrap_or_default();
                self.progress(now, dir, step);
            }
            _ => self.progress(now, dir, step),
        }
    }

    /// Moves a directory past a step. One that has lost its mount meanwhile stays uncertain.
    fn progress(&mut self, now: Time, dir: &VolumeDir, step: &Step) {
        let Some(entry) = self.node.recorded.get_mut(dir) else { return };
        entry.phase = match (step, entry.phase) {
            (Step::Restore(_) | Step::Prepare { .. }, phase) => {
                (entry.fault, entry.node) = (None, None);
                phase
            }
            (Step::Call(Call::Stage(_)), _) => Phase::Up(Progress::Settling),
            (Step::Call(Call::Publish(..)), _) if entry.readiness == Readiness::Serving => {
                Phase::Up(Progress::Settling)
            }
            (Step::Call(Call::Publish(..)), _) => Phase::Up(Progress::Mapping),
            (Step::Call(Call::Unpublish(_) | Call::Unstage(_)), _) => Phase::Down,
            (Step::Map, Phase::Up(_)) => Phase::Up(Progress::Growing),
            (Step::Call(Call::Expand(..)), Phase::Up(Progress::Mapping | Progress::Growing)) => {
                Phase::Up(Progress::Owning(None))
            }
            (Step::Own { .. }, Phase::Up(_)) => Phase::Up(Progress::Settling),
            (Step::Settle { .. }, Phase::Up(_)) => {
                (entry.readiness, entry.doubt) = (Readiness::Serving, false);
                Phase::Up(Progress::Settled(now))
            }
            (_, phase) => phase,
        };
    }

    fn inspected(&mut self, dir: &VolumeDir, found: Option<Found>) {
        let Some(found) = found.or_else(|| self.node.mounted.occupies(dir).then(Found::unrecorded))
        else {
            return self.erase(dir);
        };
        let mut entry = Entry::from(found);
        if let Some(old) = self.node.recorded.get(dir) {
            if old.readiness == Readiness::Missing {
                entry.readiness = Readiness::Missing;
            }
            // A repair keeps the record of what it has unpublished. If that has been damaged since,
            // kubelet can't have had its turn, so the repair starts again and restores it.
            let kept = old.phase == Phase::Down && !self.node.manages() && entry.fault.is_none();
            if old.phase == Phase::Uncertain || kept {
                entry.phase = old.phase;
            }
        }
        self.record(dir, entry);
    }

    fn erase(&mut self, dir: &VolumeDir) {
        self.mark_dirty(dir);
        self.node.recorded.remove(dir);
        if let Some(pod) = dir.pod() {
            // The pod's own directory is reported only once its volumes have gone.
            let own = VolumeDir::Pod(pod.clone());
            self.dirty.dirs.extend(self.node.recorded.get(&own).is_some().then_some(own));
            self.forget_pod_if_gone(pod);
        }
    }

    /// Has a stage that rests on its driver's word alone repeated.
    fn doubt_stage(&mut self, stage: &VolumeDir) {
        let unseen = !self.node.mounted.holds_volume(stage);
        if let Some(entry) = self.node.recorded.get_mut(stage)
            && unseen
            && matches!(entry.phase, Phase::Up(_))
        {
            entry.phase = Phase::Uncertain;
            self.mark_dirty(stage);
        }
    }

    fn failed(&mut self, now: Time, dir: &VolumeDir, running: Running, failure: Failure) {
        let Running { step, volume, first, .. } = running;
        match (&step, self.node.recorded.get_mut(dir)) {
            // A volume of the old size is better than none. It is tried again once the pod has it.
            (Step::Call(Call::Expand(..)), _) => self.progress(now, dir, &step),
            (Step::Call(_), Some(entry)) => match failure.effect {
                Effect::None if first => entry.phase = Phase::Unasked,
                Effect::None | Effect::Ended => {}
                Effect::Unknown => entry.doubt = true,
            },
            (Step::Map, Some(entry)) => entry.phase = Phase::Uncertain,
            (Step::Evict(pod, _), _) if failure.effect == Effect::None => {
                self.repairs.uncount_eviction(&pod.uid);
            }
            _ => {}
        }
        // Its stage may have said OK and done nothing, which only a second stage can repair.
        if let Step::Call(Call::Publish(_, Some(stage))) = &step
            && failure.effect == Effect::Ended
        {
            self.doubt_stage(&stage.clone().into());
        }
        // The volume may have been attached anew, as another device.
        if let (Step::Call(Call::Stage(_) | Call::Publish(..)), Some(id)) = (&step, volume)
            && let Attachment::Listed(context) = &mut self.volume_mut(&id).attachment
        {
            *context = None;
        }
        let Some(task) = self.tasks.get_mut(dir) else { return };
        task.back_off(now, &step, dir, self.node.config.jitter);
        let last = task.retry.get_or_insert_default().failure.replace((step, failure.clone()));
        let new = last.is_none_or(|(_, last)| last.message != failure.message);
        self.report_failure(dir, failure.message, new);
    }
}
