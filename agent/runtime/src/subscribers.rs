//! The list of all that follows the main loop's events.

use std::sync::Arc;

use mountwarden_core::{Action, FindingKind, Location, RepairState};
use mountwarden_executor::RepairHistoryFile;
use mountwarden_monitor::Monitor;
use mountwarden_node::{Event, NodeState, Subscriber};
use mountwarden_replay::Recorder;
use mountwarden_report::{
    Counters, EventRecorder, FindingEvents, FindingLog, FindingTracker, Tracer, VolumeLog,
};
use tokio::{sync::oneshot, time::Instant};

/// A single check has none of the optional ones, since it leaves nothing behind.
pub(crate) struct Subscribers {
    pub(crate) monitor: Monitor,
    pub(crate) counters: Arc<Counters>,
    pub(crate) repair_waiters: RepairWaiters,
    pub(crate) findings: Option<FindingTracker>,
    pub(crate) finding_log: Option<FindingLog>,
    pub(crate) finding_events: Option<FindingEvents>,
    pub(crate) tracer: Option<Tracer>,
    pub(crate) replay_log: Option<ReplayRecorder>,
    pub(crate) repair_history: Option<RepairHistoryFile>,
}

impl Subscribers {
    /// Gives an event to every subscriber.
    pub(crate) fn dispatch(&mut self, state: &NodeState, event: Event<'_>) {
        self.for_each(|subscriber| subscriber.on_event(state, event));
    }

    /// The earliest of their deadlines.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        let mut earliest = None;
        self.for_each(|it| earliest = earliest.into_iter().chain(it.deadline()).min());
        earliest
    }

    fn for_each(&mut self, visit: impl FnMut(&mut dyn Subscriber)) {
        let all: [&mut dyn Subscriber; _] = [
            &mut VolumeLog,
            &mut EventRecorder,
            &mut self.monitor,
            Arc::<Counters>::make_mut(&mut self.counters),
            &mut self.repair_waiters,
            &mut self.findings,
            &mut self.finding_log,
            &mut self.finding_events,
            &mut self.tracer,
            &mut self.replay_log,
            &mut self.repair_history,
        ];
        all.into_iter().for_each(visit);
    }
}

/// Keeps the reconciler's inputs and decisions, so that a bundle can rerun them.
pub(crate) struct ReplayRecorder(pub(crate) Recorder);

impl ReplayRecorder {
    /// Call it when the reconciler has boot's mounts and records, and has not been polled.
    pub(crate) fn start(state: &NodeState, bytes: usize) -> Option<Self> {
        if bytes == 0 {
            return None;
        }
        let recorder = Recorder::start(&state.reconciler, bytes).map(Self);
        recorder.inspect_err(|error| tracing::warn!("bundles will have no tape: {error}")).ok()
    }
}

impl Subscriber for ReplayRecorder {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        match event {
            Event::Input(now, input) => self.0.input(now, input),
            Event::Polled(now, actions) => self.0.polled(now, actions, &state.reconciler),
            _ => {}
        }
    }
}

/// The callers that wait for a repair that they have asked for.
#[derive(Default)]
pub(crate) struct RepairWaiters(Vec<(FindingKind, Location, oneshot::Sender<RepairState>)>);

impl RepairWaiters {
    /// The receiver resolves when the repair of this finding has ended, or has taken its last step.
    pub(crate) fn add(
        &mut self,
        kind: FindingKind,
        location: Location,
    ) -> oneshot::Receiver<RepairState> {
        let (sender, receiver) = oneshot::channel();
        self.0.retain(|(.., sender)| !sender.is_closed());
        self.0.push((kind, location, sender));
        receiver
    }
}

impl Subscriber for RepairWaiters {
    fn on_event(&mut self, _: &NodeState, event: Event<'_>) {
        let Event::Polled(_, actions) = event else { return };
        for action in actions {
            if let Action::Repair(repair) = action
                && repair.state != RepairState::Started
            {
                let ended = self.0.extract_if(.., |(kind, location, _)| {
                    (*kind, &*location) == (repair.kind, &repair.location)
                });
                for (.., sender) in ended {
                    _ = sender.send(repair.state.clone());
                }
            }
        }
    }
}
