//! Turns what the main loop sees into the trace.

mod budget;
mod calls;
mod changes;
mod events;
mod flags;
mod requests;

use std::{collections::BTreeMap, path::Path, time::Duration};

use mountwarden_core::{Action, Input, Step, VolumeDir};
use mountwarden_node::{Event as LoopEvent, NodeState, Subscriber};
use mountwarden_trace::{self as trace, Event, History, Kind, Recorder, State, Volume};
use tokio::time::Instant;

pub use self::calls::CallJoiner;
use self::events::{controller_call, desired, ended, event, finding, micros, names, repair, start};
use crate::names;

/// How long a CSI call runs before it is in flight.
const SLOW: Duration = Duration::from_secs(1);

/// Records what the main loop sees and decides.
pub struct Tracer {
    recorder: Recorder,
    joiner: CallJoiner,
    /// The CSI calls that have not ended: each one's event, its start, and whether it was recorded
    /// as in flight.
    calls: BTreeMap<VolumeDir, (Event, Instant, bool)>,
}

impl Subscriber for Tracer {
    fn on_event(&mut self, node: &NodeState, event: LoopEvent<'_>) {
        match event {
            LoopEvent::Mounts(changes) => {
                for event in self.joiner.join(node.mounts.watcher(), changes) {
                    self.recorder.record(names(node).complete(event));
                }
            }
            LoopEvent::Input(_, input) => self.on_input(node, input),
            LoopEvent::Polled(_, actions) => actions.iter().for_each(|it| self.on_action(node, it)),
            LoopEvent::Raised(it) => self.recorder.record(finding(node, State::Raised, it)),
            LoopEvent::Cleared(it) => self.recorder.record(finding(node, State::Cleared, it)),
            LoopEvent::Start(decision) => self.recorder.record(start(node, decision)),
            LoopEvent::Exchanged(dir, exchange) => {
                if let Some((call, ..)) = self.calls.get_mut(dir) {
                    call.request = exchange.request.clone().map(Box::new);
                    call.reply = exchange.reply.clone().map(Box::new);
                }
            }
            LoopEvent::ControllerCalled(call) => self.recorder.record(controller_call(call)),
            LoopEvent::Round => self.note_in_flight(node),
            LoopEvent::Worsened(_) => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.joiner.due()
    }
}

impl Tracer {
    /// Continues the trace in the state directory, and keeps it within `limit` bytes.
    pub fn start(node: &NodeState, state_dir: &Path, limit: u64) -> Self {
        let recorder = Recorder::start(state_dir.join("trace"), limit);
        let (version, source) = (env!("CARGO_PKG_VERSION"), node.mounts.watcher().source().name());
        let how = format!("mountwarden {version} follows mounts through {source}");
        recorder.record(event(Kind::Agent, State::Started, Some(&how)));
        let joiner = CallJoiner::new(node.cgroups.clone(), node.layout.resolved_root());
        Self { recorder, joiner, calls: BTreeMap::new() }
    }

    /// The recorded events, for a thread that may block.
    pub fn history(&self) -> History {
        self.recorder.history()
    }

    /// Records each mount call and CSI call that has been running for a while, once.
    pub fn note_in_flight(&mut self, node: &NodeState) {
        for event in self.joiner.in_flight(node.mounts.watcher()) {
            self.recorder.record(names(node).complete(event));
        }
        for (call, began, reported) in self.calls.values_mut() {
            if began.elapsed() >= SLOW && !std::mem::replace(reported, true) {
                let (time, duration_micros) = (trace::Timestamp::now(), micros(*began));
                self.recorder.record(Event {
                    kind: Kind::InFlight,
                    time,
                    duration_micros,
                    ..call.clone()
                });
            }
        }
    }

    fn on_input(&mut self, node: &NodeState, input: &Input) {
        let driver = |name: &dyn ToString, state| {
            let volume = Some(Volume { driver: Some(name.to_string()), ..Volume::default() });
            Some(Event { volume, ..event(Kind::Driver, state, None) })
        };
        let event = match input {
            Input::Desired(update) => desired(node, update),
            Input::DriverUp(name, _) => driver(name, State::Added),
            Input::DriverDown(name) => driver(name, State::Removed),
            Input::Finished(dir, outcome) => {
                self.calls.remove(dir).map(|(call, began, _)| ended(call, began, outcome))
            }
            _ => None,
        };
        if let Some(event) = event {
            self.recorder.record(event);
        }
    }

    fn on_action(&mut self, node: &NodeState, action: &Action) {
        let decision =
            |dir, state, why: &str| names(node).about(dir, event(Kind::Decision, state, Some(why)));
        let event = match action {
            // These only look, or are the bookkeeping around a call.
            Action::Start(
                _,
                Step::Inspect | Step::CheckCgroupEmpty | Step::Measure(_) | Step::Verify(_),
            )
            | Action::Start(_, Step::Attach(_) | Step::Prepare { .. } | Step::Settle { .. }) => {
                return;
            }
            Action::Start(dir, step) => {
                let call = Some(step.name().into());
                let started =
                    Event { call, ..decision(dir, State::Started, &node.reconciler.motive(dir)) };
                if matches!(step, Step::Call(_)) {
                    let call =
                        Event { kind: Kind::Csi, state: None, message: None, ..started.clone() };
                    self.calls.insert(dir.clone(), (call, Instant::now(), false));
                }
                started
            }
            Action::InUse(id, listed) => {
                let how = if *listed { "as in use" } else { "no more" };
                let changed = event(
                    Kind::Decision,
                    State::Changed,
                    Some(&format!("the Node is to list it {how}")),
                );
                Event { volume: Some(names::volume(id)), ..changed }
            }
            Action::Wait(dir, why) => decision(dir, State::Waiting, why),
            Action::OperationFailed(failure) if failure.new => {
                decision(&failure.dir, State::Failed, &failure.message)
            }
            Action::OperationFailed(_) => return,
            Action::Repair(update) => repair(node, update),
        };
        self.recorder.record(event);
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.recorder.record(event(Kind::Agent, State::Stopped, None));
    }
}
