//! Counts what has happened since the agent started, for the metrics.

use std::collections::BTreeMap;

use mountwarden_core::{
    Action, DriverName, Effect, FindingKind, Input, Outcome, Remedy, RepairState, Step, VolumeDir,
};
use mountwarden_node::{Event, NodeState, Subscriber};
use tokio::time::Instant;
use tonic::Code;

/// A driver and one of its methods.
pub(crate) type Method = (DriverName, &'static str);

/// The findings, repairs and CSI calls so far.
#[derive(Clone, Default)]
pub struct Counters {
    pub(crate) raised: BTreeMap<FindingKind, u64>,
    /// By remedy, and whether it did its work.
    pub(crate) repairs: BTreeMap<(Remedy, bool), u64>,
    pub(crate) calls: BTreeMap<Method, Calls>,
    in_flight: BTreeMap<VolumeDir, (Method, Instant)>,
}

/// The calls of one method that have ended.
#[derive(Clone, Default)]
pub(crate) struct Calls {
    /// By the name of their gRPC code.
    pub(crate) codes: BTreeMap<String, u64>,
    pub(crate) seconds: f64,
}

impl Subscriber for Counters {
    fn on_event(&mut self, _: &NodeState, event: Event<'_>) {
        match event {
            Event::Raised(raised) => *self.raised.entry(raised.finding.kind).or_default() += 1,
            Event::Polled(_, actions) => actions.iter().for_each(|action| self.on_action(action)),
            Event::Input(_, Input::Finished(dir, outcome)) => self.on_outcome(dir, outcome),
            _ => {}
        }
    }
}

impl Counters {
    fn on_action(&mut self, action: &Action) {
        match action {
            Action::Start(dir, step @ Step::Call(call)) => {
                let method = (call.volume().driver.clone(), step.name());
                self.in_flight.insert(dir.clone(), (method, Instant::now()));
            }
            Action::Repair(repair)
                if matches!(repair.state, RepairState::Done | RepairState::Failed(_)) =>
            {
                let done = repair.state == RepairState::Done;
                *self.repairs.entry((repair.remedy, done)).or_default() += 1;
            }
            _ => {}
        }
    }

    fn on_outcome(&mut self, dir: &VolumeDir, outcome: &Outcome) {
        let Some((method, began)) = self.in_flight.remove(dir) else { return };
        let code = match outcome {
            Outcome::Failed(failure) => match (failure.code, failure.effect) {
                (Some(code), _) => format!("{:?}", Code::from_i32(code)),
                (None, Effect::None) => "NotSent".into(),
                (None, _) => format!("{:?}", Code::Unknown),
            },
            _ => "OK".into(),
        };
        let (calls, seconds) =
            (self.calls.entry(method).or_default(), began.elapsed().as_secs_f64());
        *calls.codes.entry(code).or_default() += 1;
        calls.seconds += seconds;
    }
}
