//! Answers the requests that come through a handle.

use std::mem;

use mountwarden_core::{Input, ProposedRepair};
use mountwarden_pacing::{cpu_timed, sleep_until_some};
use tokio::{select, sync::mpsc::Receiver, time::Instant};

use crate::{
    agent::Agent,
    drain,
    handle::{Condition, Inspection, RepairAnswer, RepairDecision, RepairRequest, Request, Wait},
};

pub(crate) struct Responder {
    inbox: Receiver<Request>,
    /// The requests that have been received, and have no answer yet.
    open: Vec<Request>,
}

impl Responder {
    pub(crate) fn new(inbox: Receiver<Request>) -> Self {
        Self { inbox, open: Vec::new() }
    }

    /// Resolves when a request has come or a wait is due to be checked. It is cancel safe.
    pub(crate) async fn wait(&mut self) {
        let deadlines = self.open.iter().filter_map(|request| match request {
            Request::Wait(wait) => wait.deadline.into_iter().chain(wait.checks.due()).min(),
            _ => None,
        });
        select! {
            () = sleep_until_some(deadlines.min()) => {}
            Some(request) = self.inbox.recv() => self.open.push(request),
        }
    }

    /// Answers every open request, except the waits that go on.
    pub(crate) fn answer(&mut self, agent: &mut Agent) {
        for request in mem::take(&mut self.open) {
            match request {
                Request::Inspect(reply) => _ = reply.send(inspect(agent)),
                Request::Bundle(reply, log_reply) => {
                    _ = reply.send(inspect(agent));
                    let (now, reconciler) = (agent.state.clock.now(), &agent.state.reconciler);
                    match &mut agent.subscribers.replay_log {
                        Some(recorder) => recorder.0.snapshot(now, reconciler, |log| {
                            _ = log_reply.send(log.map_err(|error| error.to_string()));
                        }),
                        None => {
                            _ = log_reply.send(Err("the agent keeps no tape (--tape-mib)".into()))
                        }
                    }
                }
                Request::Trace(reply) => {
                    if let Some(tracer) = &mut agent.subscribers.tracer {
                        tracer.note_in_flight(&agent.state);
                        _ = reply.send(tracer.history());
                    }
                }
                // A caller that has left must not start a repair, or keep the Node being read.
                Request::Repair(_, reply) if reply.is_closed() => {}
                Request::Wait(wait) if wait.reply.is_closed() => {}
                Request::Repair(request, reply) => _ = reply.send(repair(agent, &request)),
                Request::Wait(mut wait) => match check_if_due(agent, &mut wait) {
                    Some(answer) => _ = wait.reply.send(answer),
                    None => self.open.push(Request::Wait(wait)),
                },
            }
        }
    }
}

fn inspect(agent: &Agent) -> Inspection {
    (agent.snapshot(), agent.state.mounts.watcher().table().clone())
}

fn check_if_due(agent: &mut Agent, wait: &mut Wait) -> Option<Result<(), String>> {
    let now = Instant::now();
    wait.checks.request(now);
    if !wait.checks.is_due(now) && wait.deadline.is_none_or(|deadline| deadline > now) {
        return None;
    }
    wait.checks.begin();
    let (answer, cost) = cpu_timed(|| check(agent, wait));
    wait.checks.charge(now, cost);
    answer
}

/// Returns `None` if the wait goes on.
fn check(agent: &mut Agent, wait: &Wait) -> Option<Result<(), String>> {
    let (state, monitor) = (&agent.state, &mut agent.subscribers.monitor);
    let holds = match &wait.condition {
        Condition::PodReady(pod) => state.reconciler.pod_ready(pod),
        Condition::PodReleased(pod) => state.reconciler.pod_released(pod),
        Condition::NodeReleased => {
            monitor.watch_node(state, wait.asked);
            drain::released(state, monitor, wait.asked)
        }
    };
    if wait.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
        // A pod that the agent has not seen may be in a manifest that it can't read.
        return Some(holds.map_err(|why| match state.source.problems().first() {
            Some(problem) if !why.contains(problem) => format!("{why}; also, {problem}"),
            _ => why,
        }));
    }
    // Just after boot a pod can be ready a moment before the first list is complete or has failed.
    // Waiting for that too means that a status taken next agrees.
    let is_listed = || state.reconciler.is_ready() || !agent.snapshot().problems().is_empty();
    (holds.is_ok() && is_listed()).then_some(holds)
}

fn repair(agent: &mut Agent, request: &RepairRequest) -> RepairAnswer {
    let mut found = agent.snapshot().findings();
    found.retain(|it| !request.id.is_empty() && it.id.starts_with(&request.id));
    let tracked = match found.pop() {
        Some(tracked) if found.is_empty() => Box::new(tracked),
        Some(_) => return RepairAnswer::Ambiguous,
        None => return RepairAnswer::NotFound,
    };
    let (finding, state) = (&tracked.finding, &agent.state);
    let key = (finding.kind, finding.location.clone());
    let allowed = finding.repair.as_ref().is_some_and(|it| request.allow.contains(&it.remedy));
    let proposed = state.reconciler.propose_on_request(state.clock.now(), &key, allowed);
    let Some(ProposedRepair { remedy, hold }) = proposed else {
        return RepairAnswer::NoRemedy(tracked);
    };
    let decision = match hold {
        Some(hold) => RepairDecision::Held(hold),
        None if request.dry_run => RepairDecision::Planned,
        None => {
            agent.input(Input::Repair(key.0, key.1.clone()));
            RepairDecision::Started(agent.subscribers.repair_waiters.add(key.0, key.1))
        }
    };
    RepairAnswer::Decided(tracked, remedy, decision)
}
