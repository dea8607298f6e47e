//! The one owner of state. Inputs mark sites as changed; polling plans those sites and no others.

mod audits;
mod identity;
mod interlock;
mod news;
mod operation;
mod outcome;
mod queue;
mod review;
mod task;
mod verdicts;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

pub(crate) use task::Task;

use serde::{Deserialize, Serialize};

use crate::{Action, Config, DriverName, Input, Site, Time, VolumeId, node::Node};

/// Compares what is desired, recorded and mounted, and asks for the steps that close the difference.
///
/// At boot, give it the mount table and all that reconstruction found before the first [`poll`].
/// From then on, poll after any inputs and at each [`next_deadline`].
///
/// [`poll`]: Self::poll
/// [`next_deadline`]: Self::next_deadline
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reconciler {
    pub(crate) node: Node,
    pub(crate) tasks: BTreeMap<Site, Task>,
    /// Volumes with a step in flight.
    busy: BTreeSet<VolumeId>,
    /// The sites that wait for their turn at each busy volume.
    queues: BTreeMap<VolumeId, BTreeSet<Site>>,
    timers: BTreeSet<(Time, Site)>,
    changed: Changed,
    /// Sites that wait for a claim to be read.
    held: BTreeSet<Site>,
    /// Volumes with nothing left here, that can't be withdrawn from the Node yet.
    lingering: BTreeSet<VolumeId>,
    /// Drivers whose absence has been told.
    missed: BTreeSet<DriverName>,
    #[serde(alias = "docket")]
    pub(crate) repairs: queue::RepairQueue,
    actions: Vec<Action>,
}

/// What needs a new look at the next poll.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Changed {
    /// Sites whose step has just ended. They go first, while their clearance is fresh.
    finished: BTreeSet<Site>,
    sites: BTreeSet<Site>,
    /// Volumes with news of any kind. That bears on their stages, and on the Node's list.
    volumes: BTreeSet<VolumeId>,
    /// Those with news that bears on every one of their targets too.
    throughout: BTreeSet<VolumeId>,
}

impl Reconciler {
    /// A reconciler that knows nothing yet.
    pub fn new(config: Config) -> Self {
        Self {
            node: Node::new(config),
            tasks: BTreeMap::new(),
            busy: BTreeSet::new(),
            queues: BTreeMap::new(),
            timers: BTreeSet::new(),
            changed: Changed::default(),
            held: BTreeSet::new(),
            lingering: BTreeSet::new(),
            missed: BTreeSet::new(),
            repairs: queue::RepairQueue::default(),
            actions: Vec::new(),
        }
    }

    /// Takes in one piece of news. It decides nothing.
    pub fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Desired(update) => self.desire(now, update),
            Input::Found(site, found) => self.record(&site, found.into()),
            Input::Mounted(mount) => self.mounted(mount),
            Input::MountedElsewhere(mount) => {
                self.unmounted(mount.id);
                self.node.mounted.insert_other(mount);
            }
            Input::Unmounted(id) => self.unmounted(id),
            Input::DriverUp(name, can) => self.driver_up(now, &name, can),
            Input::DriverDown(name) => self.driver_down(&name),
            Input::Finished(site, outcome) => self.finished(now, &site, outcome),
            Input::Observed(account) => self.observed(now, account),
            Input::Processes(uid, live) => self.processes(uid, live),
            Input::Repair(kind, place) => self.request(now, &(kind, place)),
            Input::Suspect(site) => self.reread(site),
            Input::StageMounted(stage) => self.stage_mounted(stage),
            Input::VolumesInUse(volumes) => self.volumes_in_use_read(now, volumes),
            Input::History(history) => self.inherit(now, history),
        }
        self.mark_for_review(now);
    }

    /// Decides on all that has changed or come due. Start the actions in the order given.
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        while let Some((_, site)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.changed.sites.insert(site.clone());
            self.timers.pop_first();
        }
        self.changed.volumes.append(&mut self.lingering);
        self.learn(now);
        self.advance_changed(now);
        // A review goes by each directory's symptoms, which are now up to date.
        self.review(now);
        self.advance_changed(now);
        mem::take(&mut self.actions)
    }

    fn advance_changed(&mut self, now: Time) {
        let Changed { finished, sites, volumes, .. } = mem::take(&mut self.changed);
        volumes.iter().for_each(|volume| self.interlock(volume));
        for site in finished.iter().chain(sites.difference(&finished)) {
            self.advance(now, site);
        }
        for volume in &volumes {
            while let Some(site) = self.next_in_queue(volume) {
                self.advance(now, &site);
            }
        }
    }

    fn next_in_queue(&mut self, volume: &VolumeId) -> Option<Site> {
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
