//! One run of the agent: the real reconciler, and stand-ins for what does its I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mountwarden_core::{
    Action, Config, Effect, Failure, Input, Mode, Mount, Outcome, Pod, PodUid, Position,
    PublishContext, Reconciler, Resolution, Step, Time, Update, VolumeDir, VolumeId,
};

use super::{Cast, Fault, Violation, World, driver, invariants::Ledger, kernel};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Agent {
    pub(crate) core: Reconciler,
    pub(crate) now: Time,
    pub(crate) steps: BTreeMap<VolumeDir, (Step, Work)>,

    /// The kernel's events that are still to be heard.
    pub(crate) events: VecDeque<Input>,
    pub(crate) events_lost: bool,
    /// The mounts that the reconciler has been told of.
    pub(crate) mounts: BTreeMap<u64, Mount>,

    /// The populator's updates that are still to be heard.
    pub(crate) updates: VecDeque<Update>,
    pub(crate) resolved: BTreeSet<usize>,
    pub(crate) list_broken: bool,
    /// The pods that the reconciler has been told of, and whether it was told that that is all.
    pub(crate) pods: BTreeMap<PodUid, Pod>,
    pub(crate) complete: bool,

    pub(crate) node_read: bool,
    /// Changes to `volumesInUse` that have not reached the Node.
    pub(crate) unwritten: BTreeMap<VolumeId, bool>,
    pub(crate) ledger: Ledger,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Due,
    Ended(Outcome),
}

pub(crate) fn failed(effect: Effect, message: &str) -> Outcome {
    Outcome::Failed(Failure::new(effect, message))
}

impl Agent {
    pub(crate) fn is_caught_up(&self) -> bool {
        self.events.is_empty() && !self.events_lost
    }

    pub(crate) fn tell(&mut self, input: Input) {
        match &input {
            Input::Mounted(mount) => _ = self.mounts.insert(mount.id, mount.clone()),
            Input::Unmounted(id) => _ = self.mounts.remove(id),
            Input::Desired(Update::Pod(pod)) => {
                _ = self.pods.insert(pod.info.uid.clone(), pod.clone())
            }
            Input::Desired(Update::PodGone(uid)) => _ = self.pods.remove(uid),
            Input::Desired(Update::Complete) => self.complete = true,
            Input::Desired(Update::Incomplete(_)) => self.complete = false,
            _ => {}
        }
        self.ledger.told(&input);
        self.core.handle(self.now, input);
    }

    /// Hears one event, or after a loss, the whole difference.
    pub(crate) fn hear_kernel(&mut self, truth: &BTreeMap<u64, Mount>) {
        if std::mem::take(&mut self.events_lost) {
            let gone = self.mounts.values().filter(|mount| truth.get(&mount.id) != Some(mount));
            let new = truth.values().filter(|mount| self.mounts.get(&mount.id) != Some(mount));
            let gone = gone.map(|mount| Input::Unmounted(mount.id));
            let changes: Vec<_> = gone.chain(new.cloned().map(Input::Mounted)).collect();
            changes.into_iter().for_each(|change| self.tell(change));
        } else if let Some(event) = self.events.pop_front() {
            self.tell(event);
        }
    }
}

impl World {
    pub(crate) fn boot(&mut self, cast: &Cast) {
        let mut agent = Agent {
            core: Reconciler::new(Config::new(Mode::Manage)),
            now: Time::default(),
            steps: BTreeMap::new(),
            events: VecDeque::new(),
            events_lost: true,
            mounts: BTreeMap::new(),
            updates: VecDeque::new(),
            resolved: BTreeSet::new(),
            list_broken: false,
            pods: BTreeMap::new(),
            complete: false,
            node_read: false,
            unwritten: BTreeMap::new(),
            ledger: Ledger::default(),
        };
        agent.hear_kernel(&self.kernel.mounts);
        self.disk.scan().for_each(|(dir, found)| agent.tell(Input::Found(dir, found)));
        if self.driver.up {
            agent.tell(Input::DriverUp(cast.driver.clone(), driver::capabilities(cast)));
        }
        self.agent = Some(agent);
        self.list(cast);
    }

    pub(crate) fn list(&mut self, cast: &Cast) {
        (0..self.pods.len()).for_each(|pod| self.announce(cast, pod));
        self.agent.iter_mut().for_each(|agent| agent.updates.push_back(Update::Complete));
    }

    /// Has the populator send a pod as it is now.
    pub(crate) fn announce(&mut self, cast: &Cast, n: usize) {
        let Some(agent) = self.agent.as_mut().filter(|agent| !agent.list_broken) else { return };
        let Some(life) = self.pods[n].object else {
            agent.resolved.remove(&n);
            return agent.updates.push_back(Update::PodGone(cast.pods[n].info.uid.clone()));
        };
        let mut pod = Pod { life, running: self.pods[n].running, ..cast.pods[n].clone() };
        if !agent.resolved.contains(&n) {
            pod.volumes.iter_mut().for_each(|v| v.resolution = Resolution::Unknown("500".into()));
        }
        agent.updates.push_back(Update::Pod(pod));
    }

    pub(crate) fn sync_node(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        if !std::mem::replace(&mut agent.node_read, true) {
            let in_use = self.in_use.clone();
            agent.updates.push_back(Update::Node { attached: in_use.clone(), in_use });
        }
        for (volume, listed) in std::mem::take(&mut agent.unwritten) {
            _ = if listed { self.in_use.insert(volume) } else { self.in_use.remove(&volume) };
        }
    }

    /// Lets the reconciler decide, and holds each of its requests to the invariants.
    pub(crate) fn poll(&mut self, cast: &Cast) -> Result<(), Violation> {
        let Some(mut agent) = self.agent.take() else { return Ok(()) };
        let actions = agent.core.poll(agent.now);
        agent.ledger.polled(&agent.core, &agent.mounts);
        let checked = actions.into_iter().try_for_each(|action| {
            self.check_action(cast, &mut agent, &action)?;
            match action {
                Action::Start(dir, step) => _ = agent.steps.insert(dir, (step, Work::Due)),
                Action::InUse(volume, listed) => _ = agent.unwritten.insert(volume, listed),
                Action::OperationFailed(_) | Action::Wait(..) | Action::Repair(_) => {}
            }
            Ok(())
        });
        self.agent = Some(agent);
        checked
    }

    pub(crate) fn work(
        &mut self,
        cast: &Cast,
        dir: &VolumeDir,
        fault: Option<Fault>,
    ) -> Result<(), Violation> {
        let Some((step, _)) = self.agent.as_ref().and_then(|a| a.steps.get(dir)).cloned() else {
            return Ok(());
        };
        let outcome = match (&step, fault) {
            (Step::Call(call), _) => self.call(cast, dir, call, fault)?,
            (_, Some(Fault::Lie)) => Outcome::Done,
            (_, Some(Fault::ErrorBefore)) => failed(Effect::Ended, "injected"),
            _ => match self.work_locally(cast, dir, &step, fault.is_none()) {
                Ok(_) if fault.is_some() => failed(Effect::Ended, "injected"),
                Ok(outcome) => outcome,
                Err(why) => failed(Effect::Ended, why),
            },
        };
        if let Some(agent) = &mut self.agent {
            agent.steps.insert(dir.clone(), (step, Work::Ended(outcome)));
        }
        Ok(())
    }

    fn work_locally(
        &mut self,
        cast: &Cast,
        dir: &VolumeDir,
        step: &Step,
        whole: bool,
    ) -> Result<Outcome, &'static str> {
        let pod = cast.pod_at(dir);
        let shown = self.kernel.top(dir, Position::At).map(|mount| mount.content.clone());
        let must = |done: bool, why| done.then_some(()).ok_or(why);
        match step {
            Step::Inspect => return Ok(Outcome::Inspected(self.disk.inspect(dir))),
            Step::Attach(volume) => {
                self.sync_node();
                must(self.in_use.contains(volume), "the volume is not listed as in use")?;
                return Ok(Outcome::Attached(PublishContext::new()));
            }
            Step::CheckCgroupEmpty => {
                must(pod.is_none_or(|n| !self.pods[n].processes), "it still runs")?
            }
            Step::Restore(record) => self.disk.restore(dir, record),
            Step::Prepare { .. } if !whole => _ = self.disk.mkdir(dir),
            Step::Prepare { record, rescue, .. } => self.disk.prepare(dir, record, *rescue),
            Step::Settle { late } => self.disk.settle(dir, late.as_ref()),
            Step::Remove(removal) => {
                must(self.kernel.at(dir).next().is_none(), "something is mounted there")?;
                self.disk.remove(dir, removal, whole)?;
            }
            Step::Own { .. } => {
                must(shown.is_some(), "it is not a mount")?;
                let volumes = pod.into_iter().flat_map(|n| cast.volumes(n));
                self.owned.extend(volumes.filter(|(at, _)| at == dir).map(|(_, s)| s.id.clone()));
            }
            Step::Map if shown.is_some() && self.kernel.top(dir, Position::DeviceMap).is_some() => {
            }
            Step::Map => self.kernel.mount(dir, Position::DeviceMap, shown.ok_or("no device")?),
            Step::Unmap => must(self.kernel.unmount_top(dir, Position::DeviceMap), "busy")?,
            Step::Unmount(path) => {
                let subpath = *path == kernel::path(Position::SubPath);
                let position = if subpath { Position::SubPath } else { Position::At };
                must(self.kernel.unmount_top(dir, position), "busy")?;
            }
            Step::Call(_) | Step::Measure(_) | Step::UnmountPlugins(_) => {}
            Step::Verify(_)
            | Step::CheckKubeletDone(_)
            | Step::CheckFiles(_)
            | Step::Evict(..)
            | Step::MountPlugin(_)
            | Step::UnmountDead(_)
            | Step::HealContainers(..)
            | Step::Rescue(_) => {
                unreachable!("a manager makes no repairs")
            }
        }
        Ok(Outcome::Done)
    }

    /// The table catches up before the reconciler hears how a step ended.
    pub(crate) fn answer(&mut self, dir: &VolumeDir) {
        let Some(agent) = &mut self.agent else { return };
        while !agent.is_caught_up() {
            agent.hear_kernel(&self.kernel.mounts);
        }
        if let Some((step, Work::Ended(outcome))) = agent.steps.remove(dir) {
            agent.ledger.answered(dir, &step, &outcome, &agent.mounts);
            agent.tell(Input::Finished(dir.clone(), outcome));
        }
    }
}
