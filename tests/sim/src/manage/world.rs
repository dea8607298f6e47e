//! The world's state, and what each event does to it.

use std::collections::BTreeSet;

use mountwarden_core::{
    Call, Content, Effect, Input, Life, Lifecycle, Position, Record, Setup, Stage, Step, Update,
    VolumeDir, VolumeId, VolumeMode,
};

use super::{
    Cast, Event, Violation,
    agent::{Agent, Work, failed},
    cast::{Staging, Start},
    disk::Disk,
    driver::{self, Driver},
    kernel::{FOREIGN, Kernel},
};

/// A cluster and one node of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub(crate) pods: Vec<PodState>,
    /// The Node's `volumesInUse`.
    pub(crate) in_use: BTreeSet<VolumeId>,
    /// The volumes whose files have been given to their pods' group.
    pub(crate) owned: BTreeSet<VolumeId>,
    pub(crate) kernel: Kernel,
    pub(crate) disk: Disk,
    pub(crate) driver: Driver,
    pub(crate) agent: Option<Agent>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PodState {
    pub(crate) object: Option<Life>,
    /// What its status says, which lags behind `processes`.
    pub(crate) running: bool,
    pub(crate) processes: bool,
}

impl World {
    /// The world before the agent first starts.
    pub fn new(cast: &Cast) -> Self {
        let mut world =
            Self { pods: vec![PodState::default(); cast.pods.len()], ..Self::default() };
        if cast.start != Start::Empty {
            world.run_kubelet(cast);
        }
        world
    }

    fn run_kubelet(&mut self, cast: &Cast) {
        self.pods[0] = PodState { object: Some(Life::Active), running: true, processes: true };
        for (target, spec) in cast.volumes(0) {
            let stages = cast.staging != Staging::None && spec.lifecycle == Lifecycle::Persistent;
            let stage = stages.then(|| match (cast.start, spec.mode) {
                (Start::OldKubelet, VolumeMode::Filesystem) => Stage::Legacy(spec.dir.clone()),
                _ => Stage::of(spec),
            });
            let pod = cast.pods[0].info.clone();
            let setup = Setup { pod, spec: spec.clone(), publish_context: Default::default() };
            let staging = stage.clone().map(|stage| (stage.into(), Call::Stage(setup.clone())));
            for (volume_dir, call) in
                staging.into_iter().chain([(target.clone(), Call::Publish(setup, stage))])
            {
                let dir = self.disk.mkdir(&volume_dir);
                (dir.record, dir.synced) = (Ok(Record::from(&**spec)), false);
                _ = self.serve(cast, &volume_dir, &call, false);
            }
            if spec.mode == VolumeMode::Block
                && self.kernel.top(&target, Position::DeviceMap).is_none()
            {
                self.kernel.mount(&target, Position::DeviceMap, cast.content(&spec.id));
            }
            self.in_use.extend(spec.policy.attach_required.then(|| spec.id.clone()));
            self.owned.insert(spec.id.clone());
        }
        self.kernel.changes.clear();
    }

    /// Lets one thing happen, and checks the invariants.
    pub fn apply(&mut self, cast: &Cast, event: &Event) -> Result<(), Violation> {
        let heard = self.change(cast, event)?;
        let changes = std::mem::take(&mut self.kernel.changes);
        let remounted = !changes.is_empty();
        if let Some(agent) = self.agent.as_mut().filter(|agent| !agent.events_lost) {
            agent.events.extend(changes);
        }
        if heard {
            self.poll(cast)?;
            self.check_readiness(cast)?;
        }
        if remounted || matches!(event, Event::Work(_) | Event::Fail(..)) {
            self.check_remembered()?;
        }
        Ok(())
    }

    /// True if the reconciler may have something new to decide.
    fn change(&mut self, cast: &Cast, event: &Event) -> Result<bool, Violation> {
        match event {
            Event::Create(n) => self.edit(cast, *n, |pod| pod.object = Some(Life::Active)),
            Event::Terminate(n) => self.edit(cast, *n, |pod| pod.object = Some(Life::Terminating)),
            Event::Delete(n) => {
                self.edit(cast, *n, |pod| (pod.object, pod.running) = (None, false))
            }
            Event::Report(n) => self.edit(cast, *n, |pod| pod.running = pod.processes),
            Event::Start(n) => self.start(cast, *n),
            Event::Exit(n) => self.pods[*n].processes = false,
            Event::SyncNode => self.sync_node(),
            Event::Work(volume_dir) => self.work(cast, volume_dir, None)?,
            Event::Fail(volume_dir, fault) => self.work(cast, volume_dir, Some(*fault))?,
            Event::Land(index) => {
                let (volume_dir, call) = self.driver.abandoned.remove(*index);
                self.serve(cast, &volume_dir, &call, false)?;
            }
            Event::Unmount(id) => _ = self.kernel.unmount(*id),
            Event::Cover(id, position) => {
                let volume_dir = self.kernel.mounts[id].dir.clone();
                self.kernel.mount(
                    &volume_dir,
                    *position,
                    Content { device: FOREIGN, root: volume_dir.to_string().into() },
                );
            }
            Event::WriteStray(volume_dir) => self.disk.mkdir(volume_dir).stray = true,
            Event::Tear(volume_dir) => self.disk.mkdir(volume_dir).tear(),
            Event::Crash => self.crash(cast),
            Event::Reboot => self.reboot(),
            Event::Resolve(_) | Event::Relist | Event::BreakList => self.populate(cast, event),
            _ => {
                self.inform(cast, event);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn populate(&mut self, cast: &Cast, event: &Event) {
        let Some(agent) = &mut self.agent else { return };
        match event {
            Event::Resolve(n) => {
                agent.resolved.insert(*n);
                self.announce(cast, *n);
            }
            Event::Relist => {
                agent.list_broken = false;
                self.list(cast);
            }
            _ => {
                agent.list_broken = true;
                agent.updates.push_back(Update::Incomplete("the folder is gone".into()));
                agent.updates.extend(cast.pods.iter().map(|p| Update::PodGone(p.info.uid.clone())));
                agent.resolved.clear();
            }
        }
    }

    fn inform(&mut self, cast: &Cast, event: &Event) {
        match event {
            Event::Boot => self.boot(cast),
            Event::Answer(volume_dir) => self.answer(volume_dir),
            Event::DriverStart => self.driver.up = true,
            Event::DriverStop => self.driver = Driver::default(),
            _ => {}
        }
        let Some(agent) = &mut self.agent else { return };
        match event {
            Event::HearUpdate => {
                agent.updates.pop_front().into_iter().for_each(|u| agent.tell(Input::Desired(u)));
            }
            Event::HearKernel => agent.hear_kernel(&self.kernel.mounts),
            Event::LoseEvents => (agent.events, agent.events_lost) = (Default::default(), true),
            Event::Tick => agent.now = agent.core.next_deadline().unwrap_or(agent.now),
            Event::DriverStart => {
                agent.tell(Input::DriverUp(cast.driver.clone(), driver::capabilities(cast)));
            }
            Event::DriverStop => {
                for (step, work) in agent.steps.values_mut() {
                    if let (Step::Call(_), Work::Ended(_)) = (step, &work) {
                        *work = Work::Ended(failed(Effect::Unknown, "the connection was lost"));
                    }
                }
                agent.tell(Input::DriverDown(cast.driver.clone()));
            }
            _ => {}
        }
    }

    fn edit(&mut self, cast: &Cast, n: usize, change: impl FnOnce(&mut PodState)) {
        change(&mut self.pods[n]);
        self.announce(cast, n);
    }

    fn start(&mut self, cast: &Cast, n: usize) {
        self.pods[n].processes = true;
        for (volume_dir, spec) in cast.volumes(n).filter(|_| cast.subpaths) {
            if spec.mode == VolumeMode::Filesystem
                && self.kernel.top(&volume_dir, Position::SubPath).is_none()
            {
                self.kernel.mount(&volume_dir, Position::SubPath, cast.content(&spec.id));
            }
        }
    }

    /// Calls that were on their way may still reach the driver.
    fn crash(&mut self, cast: &Cast) {
        for (volume_dir, step) in self.agent.take().into_iter().flat_map(|agent| agent.steps) {
            if let (Step::Call(call), Work::Due) = step {
                self.abandon(cast, &volume_dir, &call);
            }
        }
    }

    fn reboot(&mut self) {
        (self.agent, self.kernel, self.driver) = Default::default();
        self.pods.iter_mut().for_each(|pod| pod.processes = false);
        self.disk.lose_power();
    }

    /// Whether only the passing of time would make the reconciler act.
    pub fn awaits_time(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.core.next_deadline().is_some())
    }

    /// The step in flight at a directory.
    pub fn step_at(&self, volume_dir: &VolumeDir) -> Option<&Step> {
        self.agent.as_ref()?.steps.get(volume_dir).map(|(step, _)| step)
    }

    /// Whether the agent says that a pod is ready.
    pub fn is_called_ready(&self, cast: &Cast, pod: usize) -> bool {
        self.agent.as_ref().is_some_and(|a| a.core.pod_ready(&cast.pods[pod].info.name).is_ok())
    }
}
