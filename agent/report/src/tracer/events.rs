//! Makes the trace's events for pods, CSI calls, repairs and findings.

use mountwarden_core::{Failure, FindingKind, Life, Outcome, RepairEvent, RepairState, Update};
use mountwarden_node::{NodeState, StartDecision, StartResult, TrackedFinding};
use mountwarden_provisioner::ControllerCall;
use mountwarden_trace::{self as trace, Event, Kind, State, Volume, name};
use tokio::time::Instant;
use tonic::Code;

use crate::{
    findings::{message, path_of},
    names::{self, Names, trace_pod},
};

pub(super) fn names(node: &NodeState) -> Names<'_> {
    Names { layout: &node.layout, reconciler: Some(&node.reconciler) }
}

pub(super) fn event(kind: Kind, state: State, message: Option<&str>) -> Event {
    Event { state: Some(state), message: message.map(Into::into), ..Event::new(kind) }
}

pub(super) fn micros(began: Instant) -> Option<u64> {
    began.elapsed().as_micros().try_into().ok()
}

pub(super) fn desired(node: &NodeState, update: &Update) -> Option<Event> {
    let desired = |state, message: &str| event(Kind::Desired, state, Some(message));
    Some(match update {
        Update::Pod(pod) => {
            let old = node.reconciler.listed_pod(&pod.info.uid);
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
            let pod = Some(trace_pod(&pod.info.uid, Some(&pod.info)));
            Event { pod, ..desired(old.map_or(State::Added, |_| State::Changed), &message) }
        }
        Update::PodGone(uid) => {
            Event { pod: Some(names(node).pod(uid)), ..desired(State::Removed, "the pod is gone") }
        }
        Update::Complete => desired(State::Changed, "the list of pods is complete"),
        Update::Incomplete(why) => {
            desired(State::Changed, &format!("the list of pods is not complete: {why}"))
        }
        Update::Node { .. } | Update::DependencyChanged => return None,
    })
}

pub(super) fn ended(call: Event, began: Instant, outcome: &Outcome) -> Event {
    let call = Event { time: trace::Timestamp::now(), duration_micros: micros(began), ..call };
    with_result(call, if let Outcome::Failed(failure) = outcome { Some(failure) } else { None })
}

pub(super) fn controller_call(call: &ControllerCall) -> Event {
    let (claim, name) =
        call.claim.as_ref().map(|(claim, name)| (claim.to_string(), name.clone())).unzip();
    let created = || Some(call.exchange.reply.as_ref()?["volume"]["volumeId"].as_str()?.into());
    let handle = call.handle.as_ref().map(ToString::to_string).or_else(created);
    let event = Event {
        call: Some(call.method.into()),
        claim,
        volume: Some(Volume {
            name,
            driver: Some(call.driver.to_string()),
            handle,
            ..Volume::default()
        }),
        request: call.exchange.request.clone().map(Box::new),
        reply: call.exchange.reply.clone().map(Box::new),
        duration_micros: call.duration.as_micros().try_into().ok(),
        ..Event::new(Kind::Csi)
    };
    with_result(event, call.failure.as_ref())
}

fn with_result(call: Event, failure: Option<&Failure>) -> Event {
    let Some(failure) = failure else {
        return Event { state: Some(State::Done), code: Some(0), ..call };
    };
    let error = failure.code.map(|code| format!("{:?}", Code::from_i32(code)));
    let message = Some(failure.message.clone());
    Event { state: Some(State::Failed), code: failure.code, error, message, ..call }
}

pub(super) fn repair(node: &NodeState, repair: &RepairEvent) -> Event {
    let (state, message) = match &repair.state {
        RepairState::Started => {
            (State::Started, repair.manual.then_some("a person has asked for it"))
        }
        RepairState::Applied => {
            (State::Waiting, Some("it has acted, and the fault has not been seen to go yet"))
        }
        RepairState::Done => (State::Done, repair.note.as_deref()),
        RepairState::Failed(why) => (State::Failed, Some(why.as_str())),
    };
    let (target, target_hex) = name(path_of(&node.layout, repair.kind, &repair.location));
    let (pod, claim, volume) = names(node).of_path(&target);
    let known = repair.pod.as_deref().map(|pod| trace_pod(&pod.uid, Some(pod)));
    let name = volume.and_then(|volume| volume.name);
    Event {
        call: Some(repair.remedy.name().into()),
        target: Some(target),
        target_hex,
        pod: known.or(pod),
        claim,
        volume: repair.volume.as_ref().map(|id| Volume { name, ..names::volume(id) }),
        finding: Some(trace::Finding { kind: repair.kind.name().into(), ..Default::default() }),
        ..event(Kind::Repair, state, message)
    }
}

pub(super) fn start(node: &NodeState, decision: &StartDecision) -> Event {
    let state = if decision.result == StartResult::Refused { State::Failed } else { State::Done };
    let (target, target_hex) = name(&decision.source);
    let (pod, claim, volume) = names(node).of_path(&target);
    Event {
        call: Some("CreateContainer".into()),
        target: Some(target),
        target_hex,
        pod,
        claim,
        volume,
        ..event(Kind::Decision, state, Some(&decision.message))
    }
}

pub(super) fn finding(node: &NodeState, state: State, tracked: &TrackedFinding) -> Event {
    let (finding, (target, target_hex)) = (&tracked.finding, name(&tracked.path));
    let mut volume = names(node).of_path(&target).2;
    if let Some(id) = &finding.volume
        && finding.kind != FindingKind::DriverMissing
    {
        let volume = volume.get_or_insert_default();
        (volume.driver, volume.handle) = (Some(id.driver.to_string()), Some(id.handle.to_string()));
    }
    let (id, severity) = (Some(tracked.id.clone()), Some(finding.severity.name().into()));
    Event {
        target: Some(target),
        target_hex,
        pod: finding.uid.as_ref().map(|uid| trace_pod(uid, finding.pod.as_deref())),
        claim: finding.claim.as_ref().map(ToString::to_string),
        volume,
        finding: Some(trace::Finding { id, kind: finding.kind.name().into(), severity }),
        ..event(Kind::Finding, state, Some(&message(node, tracked)))
    }
}
