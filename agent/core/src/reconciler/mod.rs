//! The one owner of state. Inputs mark directories as dirty; polling plans those directories and no
//! others.

mod audits;
mod identity;
mod inputs;
mod operation;
mod outcome;
mod promptness;
mod queue;
mod review;
mod task;
mod verdicts;
mod volumes_in_use;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

pub(crate) use task::Task;

use serde::{Deserialize, Serialize};

use crate::{Action, Config, DriverName, Input, Time, VolumeDir, VolumeId, world::WorldState};

/// Compares what is desired, recorded and mounted, and asks for the steps that close the
/// difference.
///
/// At boot, give it the mount table and all that reconstruction found before the first [`poll`].
/// From then on, poll after any inputs and at each [`next_deadline`].
///
/// [`poll`]: Self::poll
/// [`next_deadline`]: Self::next_deadline
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reconciler {
    pub(crate) node: WorldState,
    pub(crate) tasks: BTreeMap<VolumeDir, Task>,
    /// Volumes with a step in flight.
    busy: BTreeSet<VolumeId>,
    /// The directories that wait for their turn at each busy volume.
    queues: BTreeMap<VolumeId, BTreeSet<VolumeDir>>,
    timers: BTreeSet<(Time, VolumeDir)>,
    #[serde(rename = "changed")]
    dirty: Dirty,
    /// Directories that wait for a claim to be read.
    held: BTreeSet<VolumeDir>,
    /// Volumes with nothing left here, that can't be withdrawn from the Node yet.
    #[serde(rename = "lingering")]
    awaiting_withdrawal: BTreeSet<VolumeId>,
    /// Drivers whose absence has been reported.
    missed: BTreeSet<DriverName>,
    #[serde(alias = "docket")]
    pub(crate) repairs: queue::RepairQueue,
    actions: Vec<Action>,
}

/// What must be planned again at the next poll.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Dirty {
    /// Directories whose step has just ended. They go first, while what it verified still holds.
    finished: BTreeSet<VolumeDir>,
    #[serde(rename = "sites")]
    dirs: BTreeSet<VolumeDir>,
    /// Volumes with any change. It affects their stages and the Node's `volumesInUse`.
    volumes: BTreeSet<VolumeId>,
    /// Volumes with a change that affects each of their targets too.
    throughout: BTreeSet<VolumeId>,
}

impl Reconciler {
    /// A reconciler that knows nothing yet.
    pub fn new(config: Config) -> Self {
        Self {
            node: WorldState::new(config),
            tasks: BTreeMap::new(),
            busy: BTreeSet::new(),
            queues: BTreeMap::new(),
            timers: BTreeSet::new(),
            dirty: Dirty::default(),
            held: BTreeSet::new(),
            awaiting_withdrawal: BTreeSet::new(),
            missed: BTreeSet::new(),
            repairs: queue::RepairQueue::default(),
            actions: Vec::new(),
        }
    }

    /// Applies one event. Decisions wait for the next [`poll`](Self::poll).
    pub fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Desired(update) => self.apply_update(now, update),
            Input::Found(dir, found) => self.record(&dir, found.into()),
            Input::Mounted(mount) => self.mounted(mount),
            Input::MountedElsewhere(mount) => {
                self.unmounted(mount.id);
                self.node.mounted.insert_other(mount);
            }
            Input::Unmounted(id) => self.unmounted(id),
            Input::DriverUp(name, can) => self.driver_up(now, &name, can),
            Input::DriverDown(name) => self.driver_down(&name),
            Input::Finished(dir, outcome) => self.finished(now, &dir, outcome),
            Input::Observed(report) => self.observed(now, report),
            Input::Processes(uid, live) => self.processes(uid, live),
            Input::Repair(kind, location) => self.request(now, &(kind, location)),
            Input::Suspect(dir) => self.reread(dir),
            Input::StageMounted(stage) => self.stage_mounted(stage),
            Input::VolumesInUse(volumes) => self.volumes_in_use_read(now, volumes),
            Input::History(history) => self.inherit(now, history),
        }
        self.mark_for_review(now);
    }

    /// Decides on all that has changed or come due. Start the actions in the order given.
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        while let Some((_, dir)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.dirty.dirs.insert(dir.clone());
            self.timers.pop_first();
        }
        self.dirty.volumes.append(&mut self.awaiting_withdrawal);
        self.finish_awaited_mounts(now);
        self.reconstruct(now);
        self.advance_dirty(now);
        // A review goes by each directory's symptoms, which are now up to date.
        self.review(now);
        self.advance_dirty(now);
        mem::take(&mut self.actions)
    }

    fn advance_dirty(&mut self, now: Time) {
        let Dirty { finished, dirs, volumes, .. } = mem::take(&mut self.dirty);
        for volume in &volumes {
            self.update_in_use(volume);
        }
        for dir in finished.iter().chain(dirs.difference(&finished)) {
            self.advance(now, dir);
        }
        for volume in &volumes {
            while let Some(dir) = self.next_in_queue(volume) {
                self.advance(now, &dir);
            }
        }
    }

    fn next_in_queue(&mut self, volume: &VolumeId) -> Option<VolumeDir> {
        let queue = self.queues.get_mut(volume).filter(|_| !self.busy.contains(volume))?;
        let next = queue.pop_first();
        if queue.is_empty() {
            self.queues.remove(volume);
        }
        next
    }

    /// When to poll again if no input comes. `None` means never.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due).into_iter().chain(self.repairs.next_review).min()
    }
}

#[cfg(test)]
mod tests;
