//! The parts of a turn: decide, wait for one event, catch up with the kernel, and apply the event.

use std::sync::Arc;

use mountwarden_core::{Action, Input, Mode, RepairHistory, Update};
use mountwarden_csi::{DriverEvent, Registry};
use mountwarden_executor::{Executor, FinishedStep, RepairHistoryFile};
use mountwarden_gate::{Gate, Message};
use mountwarden_monitor::Monitor;
use mountwarden_mounts::Watcher;
use mountwarden_node::{Event, MountChanges, NodeState};
use mountwarden_pacing::sleep_until_some;
use mountwarden_provisioner::{ControllerCall, Provisioner};
use mountwarden_report::{FindingTracker, Snapshot, Tracer};
use tokio::{select, sync::mpsc::Receiver, time::Instant};

use crate::{
    error::Error, exclusion::KubeletExclusion, heap, locator::Locator, root_mount::RootMount,
    rounds::Rounds, subscribers::Subscribers,
};

/// Owns the reconciler, gives it its inputs, and starts what it asks for.
pub(crate) struct Agent {
    pub(crate) state: NodeState,
    pub(crate) executor: Executor,
    pub(crate) provisioner: Option<Provisioner>,
    pub(crate) subscribers: Subscribers,
    pub(crate) locator: Locator,
    pub(crate) root_mount: RootMount,
    pub(crate) exclusion: KubeletExclusion,
    pub(crate) gate: Option<Gate>,
    pub(crate) pods: Receiver<Update>,
    pub(crate) drivers: Receiver<DriverEvent>,
    pub(crate) registry: Registry,
    /// The entries of the root that boot could not read.
    pub(crate) unreadable: Vec<String>,
    pub(crate) rounds: Rounds,
}

/// What has ended a wait.
pub(crate) enum Wake {
    Steps(Vec<FinishedStep>),
    Pod(Update),
    Driver(DriverEvent),
    Round,
    History(RepairHistory),
    Gate(Message),
    ControllerCall(Box<ControllerCall>),
    /// The mount table, a deadline, a request or background work needs a turn.
    Other,
}

impl Agent {
    /// Acts on all that is known.
    pub(crate) fn decide(&mut self) {
        // Each audit sees what the one before has told the reconciler.
        for poll in [Monitor::count_processes, Monitor::poll_audits, Monitor::poll_health] {
            for input in poll(&mut self.subscribers.monitor, &self.state) {
                self.input(input);
            }
        }
        self.poll_gate();
        let now = self.state.clock.now();
        let actions = Arc::make_mut(&mut self.state.reconciler).poll(now);
        let Self { state, subscribers, executor, .. } = self;
        subscribers.dispatch(state, Event::Polled(now, &actions));
        for action in actions {
            match action {
                Action::Start(dir, step) => executor.start(dir, step, &state.reconciler),
                Action::InUse(volume, listed) => state.source.set_in_use(volume, listed),
                Action::OperationFailed(_) | Action::Repair(_) | Action::Wait(..) => {}
            }
        }
        if let Some(provisioner) = &mut self.provisioner {
            provisioner.poll(&state.reconciler);
        }
        if let Some(tracker) = &mut subscribers.findings {
            tracker.poll(state).events().for_each(|event| subscribers.dispatch(state, event));
        }
    }

    /// Answers the runtime before anything is planned, since it waits.
    fn poll_gate(&mut self) {
        let Self { gate: Some(gate), state, subscribers, root_mount, .. } = self else { return };
        let auditor = subscribers.monitor.auditor();
        gate.answer(state, auditor, root_mount.problem(state).is_none());
        if let Some(report) = gate.poll(state, auditor) {
            self.input(Input::Observed(report));
        }
    }

    fn on_gate_message(&mut self, message: Message) {
        let Self { gate: Some(gate), state, subscribers, .. } = self else { return };
        match message {
            Message::Question(question) => {
                subscribers.monitor.hurry();
                gate.ask(question);
            }
            Message::Containers(containers) => {
                gate.created(&containers);
                subscribers.monitor.containers_created(containers);
            }
            Message::Decided(decision) => {
                gate.decided(&decision);
                subscribers.dispatch(state, Event::Start(&decision));
            }
        }
    }

    /// When the next turn is due if nothing happens.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        let own = self.state.reconciler.next_deadline().map(|it| self.state.clock.instant(it));
        own.into_iter().chain(self.subscribers.deadline()).min()
    }

    /// Waits for one event or the deadline. It is cancel safe, and changes nothing that a snapshot
    /// shares.
    pub(crate) async fn wait(&mut self, deadline: Option<Instant>) -> Result<Wake, Error> {
        let round = self.rounds.next(self.state.probe_interval);
        let takes_pods = self.exclusion.is_clear() && !self.subscribers.monitor.awaits_devices();
        let history = async { Some(self.subscribers.repair_history.as_mut()?.read_late().await) };
        let from_gate = async { self.gate.as_mut()?.next().await };
        let provisioned = async { Some(self.provisioner.as_mut()?.wait().await) };
        Ok(select! {
            Some(message) = from_gate => Wake::Gate(message),
            changed = self.state.mounts.changed() => changed.map(|()| Wake::Other)?,
            steps = self.executor.finished() => Wake::Steps(steps?),
            Some(call) = provisioned => call?.map(Box::new).map_or(Wake::Other, Wake::ControllerCall),
            Some(event) = self.drivers.recv() => Wake::Driver(event),
            Some(update) = self.pods.recv(), if takes_pods => Wake::Pod(update),
            Some(history) = history => Wake::History(history),
            () = sleep_until_some(round) => Wake::Round,
            () = sleep_until_some(deadline) => Wake::Other,
            () = self.subscribers.monitor.wake() => Wake::Other,
            checked = self.exclusion.check() => checked.map(|()| Wake::Other)?,
        })
    }

    /// Brings the mount table up to date, and only then gives the event to the reconciler. So a
    /// driver's answer is judged by what the driver really did.
    pub(crate) fn handle(&mut self, wake: Wake) -> Result<(), Error> {
        self.catch_up(&wake).map(|changes| self.apply(wake, &changes))
    }

    /// Brings the mount table up to date. It changes nothing that a snapshot shares.
    pub(crate) fn catch_up(&mut self, wake: &Wake) -> Result<MountChanges, Error> {
        Ok(match wake {
            Wake::Round => self.rounds.check(&mut self.state.mounts)?,
            _ => self.state.mounts.update(Watcher::catch_up)?,
        })
    }

    /// Gives the changed mounts to the reconciler, and then the event.
    pub(crate) fn apply(&mut self, wake: Wake, changes: &MountChanges) {
        let is_round = matches!(wake, Wake::Round);
        let inputs = match wake {
            Wake::Steps(steps) => {
                for (dir, exchange) in steps.iter().filter_map(FinishedStep::exchange) {
                    self.subscribers.dispatch(&self.state, Event::Exchanged(dir, exchange));
                }
                steps.into_iter().map(|it| self.executor.conclude(it)).collect()
            }
            Wake::ControllerCall(call) => {
                self.subscribers.dispatch(&self.state, Event::ControllerCalled(&call));
                Vec::new()
            }
            Wake::Pod(update) => vec![Input::Desired(update)],
            Wake::Driver(event) => vec![self.on_driver_event(event)],
            Wake::History(history) => vec![Input::History(history)],
            Wake::Gate(message) => {
                self.on_gate_message(message);
                Vec::new()
            }
            Wake::Round | Wake::Other => Vec::new(),
        };
        self.on_mounts(changes);
        for input in inputs {
            self.input(input);
        }
        if is_round {
            heap::trim();
            self.subscribers.dispatch(&self.state, Event::Round);
        }
    }

    fn on_mounts(&mut self, changes: &MountChanges) {
        self.root_mount.mounts_changed(&self.state, &changes.updates);
        self.subscribers.dispatch(&self.state, Event::Mounts(changes));
        for input in self.locator.translate(self.state.mounts.watcher().table(), &changes.updates) {
            self.input(input);
        }
    }

    fn on_driver_event(&mut self, event: DriverEvent) -> Input {
        self.exclusion.announce(&event);
        match event {
            DriverEvent::Up(driver) => {
                let input = Input::DriverUp(driver.name().clone(), driver.capabilities());
                self.provisioner.iter_mut().for_each(|it| it.add_driver(driver.clone()));
                self.executor.add_driver(driver);
                input
            }
            DriverEvent::Down(name) | DriverEvent::Withdrawn(name) => {
                self.provisioner.iter_mut().for_each(|it| it.remove_driver(&name));
                self.executor.remove_driver(&name);
                Input::DriverDown(name)
            }
        }
    }

    /// Gives an input to the subscribers and the reconciler. After boot, every input goes this way.
    pub(crate) fn input(&mut self, input: Input) {
        let now = self.state.clock.now();
        self.subscribers.dispatch(&self.state, Event::Input(now, &input));
        Arc::make_mut(&mut self.state.reconciler).handle(now, input);
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let Self { state, subscribers, executor, .. } = self;
        let mut loop_problems = Vec::from_iter(self.exclusion.problem());
        loop_problems.extend_from_slice(&self.unreadable);
        if state.mode != Mode::Observe && state.reconciler.pod_list_problem().is_some() {
            loop_problems.push("nothing is torn down until the list of pods is complete".into());
        }
        Snapshot {
            state: state.share(),
            origins: subscribers.findings.as_ref().map(FindingTracker::origins).unwrap_or_default(),
            counters: subscribers.counters.clone(),
            drivers: executor.drivers().cloned().collect(),
            usage: executor.usage(),
            loop_problems,
            gate: self.gate.as_ref().map(|gate| Arc::new(gate.status()) as _),
            root_problem: self.root_mount.problem(state),
            monitor_blind_spots: subscribers.monitor.blind_spots(),
            registration_failures: self.registry.failures(),
            trace: subscribers.tracer.as_ref().map(Tracer::history),
            repair_history_problem: subscribers
                .repair_history
                .as_ref()
                .map(RepairHistoryFile::problem),
            behind_since: None,
        }
    }
}
