//! The reconciler's news as events: pods, the ends of CSI calls, and repairs.

use mountwarden_core::{Life, Outcome, RepairEvent, RepairState, Update};
use mountwarden_trace::{self as trace, Event, Kind, State, Volume, name};
use tokio::time::Instant;
use tonic::Code;

use super::{event, micros, names};
use crate::{agent::Scene, serve::findings::place_path};

pub(super) fn desired(scene: &Scene, update: &Update) -> Option<Event> {
    let told = |state, message: &str| event(Kind::Desired, state, Some(message));
    Some(match update {
        Update::Pod(pod) => {
            let old = scene.reconciler.listed_pod(&pod.info.uid);
            if old.is_some_and(|old| {
                (old.life, old.running, &old.volumes) == (pod.life, pod.running, &pod.volumes)
            }) {
                return None;
            }
            let life = match pod.life {
                Life::Active => "active",
                Life::Terminating => "terminating",
                Life::Finished => "finished",
                Life::Static => "static",
            };
            let running = if pod.running { "a container runs" } else { "no container runs" };
            let message = format!("{life}, {running}, {} CSI volumes known", pod.specs().count());
            let (uid, name) = (pod.info.uid.to_string(), pod.info.name.clone());
            let pod =
                Some(trace::Pod { uid, namespace: Some(name.namespace), name: Some(name.name) });
            Event { pod, ..told(old.map_or(State::Added, |_| State::Changed), &message) }
        }
        Update::PodGone(uid) => {
            Event { pod: Some(names(scene).pod(uid)), ..told(State::Removed, "the pod is gone") }
        }
        Update::Complete => told(State::Changed, "the list of pods is complete"),
        Update::Incomplete(why) => {
            told(State::Changed, &format!("the list of pods is not complete: {why}"))
        }
        Update::Node { .. } | Update::DependencyChanged => return None,
    })
}

pub(super) fn ended(call: Event, began: Instant, outcome: &Outcome) -> Event {
    let call = Event { time: trace::Timestamp::now(), duration_micros: micros(began), ..call };
    let Outcome::Failed(failure) = outcome else {
        return Event { state: Some(State::Done), code: Some(0), ..call };
    };
    let error = failure.code.map(|code| format!("{:?}", Code::from_i32(code)));
    let message = Some(failure.message.clone());
    Event { state: Some(State::Failed), code: failure.code, error, message, ..call }
}

pub(super) fn repair(scene: &Scene, repair_event: &RepairEvent) -> Event {
    let (state, message) = match &repair_event.state {
        RepairState::Started => {
            (State::Started, repair_event.manual.then_some("a person has asked for it"))
        }
        RepairState::Applied => {
            (State::Waiting, Some("it has acted, and the fault has not been seen to go yet"))
        }
        RepairState::Done => (State::Done, None),
        RepairState::Failed(why) => (State::Failed, Some(why.as_str())),
    };
    let (target, target_hex) = name(place_path(scene, repair_event.kind, &repair_event.location));
    let (pod, claim, volume) = names(scene).of_path(&target);
    let known = repair_event.pod.as_ref().map(|pod| trace::Pod {
        uid: pod.uid.to_string(),
        namespace: Some(pod.name.namespace.clone()),
        name: Some(pod.name.name.clone()),
    });
    let name = volume.and_then(|volume| volume.name);
    Event {
        call: Some(repair_event.remedy.name().into()),
        target: Some(target),
        target_hex,
        pod: known.or(pod),
        claim,
        volume: repair_event.volume.as_ref().map(|id| Volume { name, ..names::volume(id) }),
        finding: Some(trace::Finding {
            kind: repair_event.kind.name().into(),
            ..Default::default()
        }),
        ..event(Kind::Repair, state, message)
    }
}
