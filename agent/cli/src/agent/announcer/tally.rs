//! Counts what has happened since the agent started, for the metrics.

use std::collections::BTreeMap;

use mountwarden_core::{
    Action, DriverName, Effect, FindingKind, Input, Outcome, Remedy, RepairState, Step, VolumeDir,
};
use tokio::time::Instant;
use tonic::Code;

/// A driver and one of its methods.
pub(crate) type Method = (DriverName, &'static str);

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) raised: BTreeMap<FindingKind, u64>,
    /// By remedy, and whether it did its work.
    pub(crate) repairs: BTreeMap<(Remedy, bool), u64>,
    pub(crate) calls: BTreeMap<Method, Calls>,
    in_flight: BTreeMap<VolumeDir, (Method, Instant)>,
}

/// The calls of one method that have ended.
#[derive(Default)]
pub(crate) struct Calls {
    /// By the name of their gRPC code.
    pub(crate) codes: BTreeMap<String, u64>,
    pub(crate) seconds: f64,
}

impl Tally {
    pub(super) fn raised(&mut self, kind: FindingKind) {
        *self.raised.entry(kind).or_default() += 1;
    }

    pub(super) fn action(&mut self, action: &Action) {
        match action {
            Action::Start(dir, step @ Step::Call(call)) => {
                let method = (call.volume().driver.clone(), step.name());
                self.in_flight.insert(dir.clone(), (method, Instant::now()));
            }
            Action::Repair(news)
                if matches!(news.state, RepairState::Done | RepairState::Failed(_)) =>
            {
                let done = news.state == RepairState::Done;
                *self.repairs.entry((news.remedy, done)).or_default() += 1;
            }
            _ => {}
        }
    }

    pub(super) fn input(&mut self, input: &Input) {
        let Input::Finished(dir, outcome) = input else { return };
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
