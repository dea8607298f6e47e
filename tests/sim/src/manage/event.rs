//! Everything that can happen in the world, and when it can.

use mountwarden_core::{Call, Life, Position, Step, VolumeDir, VolumeMode};

use super::{Cast, World, agent::Work};

/// One thing that happens. Pods are named by their place in the cast, and mounts by id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// The pod appears in the API server.
    Create(usize),
    /// The runtime starts its containers, having been told that it is ready.
    Start(usize),
    /// It gets a deletion timestamp.
    Terminate(usize),
    /// Its object goes, whether or not it still runs.
    Delete(usize),
    /// Its processes end.
    Exit(usize),
    /// Its status catches up with its processes.
    Report(usize),

    /// The agent starts.
    Boot,
    /// The populator reads a pod's claims, having failed to until now.
    Resolve(usize),
    /// The populator reads the Node, or writes what is due to it.
    SyncNode,
    /// The populator gets a whole list again.
    Relist,
    /// The reconciler hears the populator's next update.
    HearUpdate,
    /// It hears the kernel's next event, or resyncs after losing some.
    HearKernel,
    /// A step does its work.
    Work(VolumeDir),
    /// The reconciler hears how a step ended.
    Answer(VolumeDir),
    /// A call that nobody waits for any more does its work.
    Land(usize),
    /// The driver starts and registers.
    DriverStart,
    /// Time passes, up to the reconciler's next deadline.
    Tick,

    /// A step goes wrong.
    Fail(VolumeDir, Fault),
    /// The driver dies, and its calls with it.
    DriverStop,
    /// The populator loses sight of every pod.
    BreakList,
    /// The ring buffer overflows.
    LoseEvents,
    /// Someone else unmounts this.
    Unmount(u64),
    /// Someone mounts another filesystem on top of this, or inside it.
    Cover(u64, Position),
    /// A running pod writes to a target at which nothing is mounted.
    WriteStray(VolumeDir),
    /// A record is cut short, as kubelet's can be.
    Tear(VolumeDir),
    /// The agent is killed.
    Crash,
    /// The node loses power, and with it every mount and unsynced write.
    Reboot,
}

/// A way for a step to go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// It fails, having done nothing.
    ErrorBefore,
    /// It fails, having done its work. On disk, that is half of it.
    ErrorAfter,
    /// The call never reaches the driver.
    Unsent,
    /// The driver answers OK and does nothing.
    Lie,
    /// The deadline passes, and the call lives on in the driver.
    Timeout,
    /// The driver mounts again over its own mount.
    MountTwice,
}

impl World {
    /// What pods' owners and their runtime can do now.
    pub fn workload(&self, cast: &Cast) -> Vec<Event> {
        let mut events = Vec::new();
        for (n, pod) in self.pods.iter().enumerate() {
            let active = pod.object == Some(Life::Active);
            let start = active && !pod.processes && self.is_called_ready(cast, n);
            let possible = [
                (pod.object.is_none() && !pod.processes, Event::Create(n)),
                (start, Event::Start(n)),
                (active, Event::Terminate(n)),
                (pod.object.is_some(), Event::Delete(n)),
                (active && pod.processes, Event::Exit(n)),
            ];
            events.extend(possible.into_iter().filter_map(|(can, event)| can.then_some(event)));
        }
        events
    }

    /// What will happen of itself, sooner or later, time aside.
    pub fn progress(&self) -> Vec<Event> {
        let mut events = Vec::new();
        for (n, pod) in self.pods.iter().enumerate() {
            if pod.processes && pod.object != Some(Life::Active) {
                events.push(Event::Exit(n));
            } else if pod.object.is_some() && pod.running != pod.processes {
                events.push(Event::Report(n));
            }
        }
        events.extend((0..self.driver.abandoned.len()).map(Event::Land));
        events.extend((!self.driver.up).then_some(Event::DriverStart));
        let Some(agent) = &self.agent else {
            events.push(Event::Boot);
            return events;
        };
        let unresolved = |n: &usize| self.pods[*n].object.is_some() && !agent.resolved.contains(n);
        events.extend((0..self.pods.len()).filter(unresolved).map(Event::Resolve));
        let possible = [
            (!agent.node_read || !agent.unwritten.is_empty(), Event::SyncNode),
            (agent.list_broken, Event::Relist),
            (!agent.updates.is_empty(), Event::HearUpdate),
            (!agent.is_caught_up(), Event::HearKernel),
        ];
        events.extend(possible.into_iter().filter_map(|(can, event)| can.then_some(event)));
        events.extend(agent.steps.iter().map(|(volume_dir, (_, work))| match work {
            Work::Due => Event::Work(volume_dir.clone()),
            Work::Ended(_) => Event::Answer(volume_dir.clone()),
        }));
        events
    }

    /// The ways in which the steps in flight can go wrong.
    pub fn step_faults(&self) -> Vec<Event> {
        use Fault::*;
        let steps = self.agent.iter().flat_map(|agent| &agent.steps);
        let due = steps.filter(|(_, (_, work))| *work == Work::Due);
        due.flat_map(|(volume_dir, (step, _))| {
            let faults: &[Fault] = match step {
                Step::Call(Call::Publish(..)) => {
                    &[ErrorBefore, ErrorAfter, Unsent, Lie, Timeout, MountTwice]
                }
                Step::Call(_) => &[ErrorBefore, ErrorAfter, Unsent, Lie, Timeout],
                Step::Prepare { .. } | Step::Remove(_) | Step::Map => &[ErrorBefore, ErrorAfter],
                Step::Unmount(_) | Step::Unmap => &[ErrorBefore, Lie],
                Step::Inspect | Step::Settle { .. } | Step::Measure(_) => &[],
                _ => &[ErrorBefore],
            };
            faults.iter().map(|&fault| Event::Fail(volume_dir.clone(), fault))
        })
        .collect()
    }

    /// What else can go wrong now.
    pub fn mishaps(&self, cast: &Cast) -> Vec<Event> {
        let mut events = vec![Event::Reboot];
        events.extend(self.driver.up.then_some(Event::DriverStop));
        if let Some(agent) = &self.agent {
            events.push(Event::Crash);
            events.extend((!agent.list_broken).then_some(Event::BreakList));
            events.extend((!agent.events.is_empty()).then_some(Event::LoseEvents));
        }
        for mount in self.kernel.leaves() {
            events.push(Event::Unmount(mount.id));
            let in_use = cast.pod_at(&mount.dir).is_some_and(|n| self.pods[n].processes);
            let files =
                matches!(&mount.dir, VolumeDir::Target(at) if at.mode == VolumeMode::Filesystem);
            if in_use && files && mount.position == Position::At {
                events.extend([Position::At, Position::Below].map(|at| Event::Cover(mount.id, at)));
            }
        }
        for (volume_dir, dir) in &self.disk.dirs {
            events.extend(dir.record.is_ok().then(|| Event::Tear(volume_dir.clone())));
            let in_use = cast.pod_at(volume_dir).is_some_and(|n| self.pods[n].processes);
            if in_use && !dir.stray && self.kernel.top(volume_dir, Position::At).is_none() {
                events.push(Event::WriteStray(volume_dir.clone()));
            }
        }
        events
    }
}
