//! Turns what the main loop sees into the trace.

pub(crate) mod calls;
mod flags;
pub(crate) mod names;
mod news;

use std::{collections::BTreeMap, time::Duration};

use mountwarden_core::{Action, Input, Step, VolumeDir};
use mountwarden_trace::{self as trace, Event, History, Kind, Recorder, State, Volume};
use tokio::time::{Instant, sleep_until};

use self::{
    calls::Joiner,
    names::Names,
    news::{desired, ended, repair},
};
use super::{Scene, announcer::Announcement, kernel::Changes};
use crate::args::RunArgs;

/// How long a CSI call runs before it is in flight.
const SLOW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct TracerFlags {
    /// How much disk the flight recorder may take, in `<state-dir>/trace`.
    #[arg(long, env = "MOUNTWARDEN_TRACE_MIB", value_name = "MIB", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    trace_mib: u32,
}

pub(crate) struct Tracer {
    recorder: Recorder,
    joiner: Joiner,
    /// The CSI calls that have not ended: each one's event, its start, and whether it was told.
    calls: BTreeMap<VolumeDir, (Event, Instant, bool)>,
}

fn names(scene: &Scene) -> Names<'_> {
    Names { layout: &scene.layout, reconciler: Some(&scene.reconciler) }
}

fn event(kind: Kind, state: State, message: Option<&str>) -> Event {
    Event { state: Some(state), message: message.map(Into::into), ..Event::new(kind) }
}

fn micros(began: Instant) -> Option<u64> {
    began.elapsed().as_micros().try_into().ok()
}

impl Tracer {
    pub(super) fn start(args: &RunArgs, scene: &Scene) -> Self {
        let limit = u64::from(args.tracer.trace_mib) << 20;
        let recorder = Recorder::start(args.node.state_dir.join("trace"), limit);
        let (version, source) = (env!("CARGO_PKG_VERSION"), scene.kernel.watcher().source().name());
        let how = format!("mountwarden {version} follows mounts through {source}");
        recorder.record(event(Kind::Agent, State::Started, Some(&how)));
        let joiner = Joiner::new(scene.cgroups.clone(), scene.layout.resolved_root());
        Self { recorder, joiner, calls: BTreeMap::new() }
    }

    /// The recorded events, for a thread that may block.
    pub(crate) fn history(&self) -> History {
        self.recorder.history()
    }

    /// Resolves when the table should catch up for the trace's sake.
    pub(super) async fn due(tracer: Option<&Self>) {
        match tracer.and_then(|tracer| tracer.joiner.due()) {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    /// The mount table has caught up. The reconciler has not heard of it yet.
    pub(super) fn kernel(&mut self, scene: &Scene, changes: &Changes) {
        for event in self.joiner.join(scene.kernel.watcher(), changes) {
            self.recorder.record(names(scene).complete(event));
        }
    }

    /// Records each mount call and CSI call that has been running for a while, once.
    pub(crate) fn note_in_flight(&mut self, scene: &Scene) {
        for event in self.joiner.in_flight(scene.kernel.watcher()) {
            self.recorder.record(names(scene).complete(event));
        }
        for (call, began, told) in self.calls.values_mut() {
            if began.elapsed() >= SLOW && !std::mem::replace(told, true) {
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

    /// The reconciler is about to hear this.
    pub(super) fn input(&mut self, scene: &Scene, input: &Input) {
        let driver = |name: &dyn ToString, state| {
            let volume = Some(Volume { driver: Some(name.to_string()), ..Volume::default() });
            Some(Event { volume, ..event(Kind::Driver, state, None) })
        };
        let event = match input {
            Input::Desired(update) => desired(scene, update),
            Input::DriverUp(name, _) => driver(name, State::Added),
            Input::DriverDown(name) => driver(name, State::Removed),
            Input::Finished(dir, outcome) => {
                self.calls.remove(dir).map(|(call, began, _)| ended(call, began, outcome))
            }
            _ => None,
        };
        event.into_iter().for_each(|event| self.recorder.record(event));
    }

    /// The reconciler has asked for this.
    pub(super) fn action(&mut self, scene: &Scene, action: &Action) {
        let decision = |dir, state, why: &str| {
            names(scene).about(dir, event(Kind::Decision, state, Some(why)))
        };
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
                    Event { call, ..decision(dir, State::Started, &scene.reconciler.motive(dir)) };
                if matches!(step, Step::Call(_)) {
                    let call =
                        Event { kind: Kind::Csi, state: None, message: None, ..started.clone() };
                    self.calls.insert(dir.clone(), (call, Instant::now(), false));
                }
                started
            }
            Action::InUse(id, listed) => {
                let what = if *listed {
                    "the Node is to list it as in use"
                } else {
                    "the Node is to list it no more"
                };
                Event {
                    volume: Some(names::volume(id)),
                    ..event(Kind::Decision, State::Changed, Some(what))
                }
            }
            Action::Wait(dir, why) => decision(dir, State::Waiting, why),
            Action::OperationFailed(failed) if failed.new => {
                decision(&failed.dir, State::Failed, &failed.message)
            }
            Action::OperationFailed(_) => return,
            Action::Repair(news) => repair(scene, news),
        };
        self.recorder.record(event);
    }

    pub(super) fn finding(&mut self, scene: &Scene, announcement: &Announcement) {
        let (state, finding) = match announcement {
            Announcement::Raised(finding) => (State::Raised, finding.clone()),
            Announcement::Cleared(finding) => (State::Cleared, finding.clone()),
        };
        let mut volume = names(scene).of_path(&finding.path).2;
        if finding.handle.is_some() {
            let volume = volume.get_or_insert_default();
            (volume.driver, volume.handle) = (finding.driver, finding.handle);
        }
        let (id, severity) = (Some(finding.id), Some(finding.severity));
        self.recorder.record(Event {
            target: Some(finding.path),
            target_hex: finding.path_hex,
            pod: finding.pod.map(|pod| trace::Pod {
                uid: pod.uid,
                namespace: pod.namespace,
                name: pod.name,
            }),
            claim: finding.claim,
            volume,
            finding: Some(trace::Finding { id, kind: finding.kind, severity }),
            ..event(Kind::Finding, state, Some(&finding.message))
        });
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.recorder.problem()
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.recorder.record(event(Kind::Agent, State::Stopped, None));
    }
}
