//! The findings of every node, and the nodes of which nothing is known.
//!
//! Asking an agent takes a kubectl process and the right to `exec`. So agents are asked only until
//! the time is up, those in trouble first, and the Events stand in for the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::ExitCode,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use mountwarden_output::{FAILED, Output, status::is_in};
use mountwarden_proto::control::Status;

use crate::{
    cluster::{AgentPod, Cluster, json_within},
    events,
    fleet_report::{Fleet, Report},
    fleet_text,
};

/// How many agents are asked at once.
const ASKERS: usize = 16;
/// How long one agent gets, however late it is asked.
const PATIENCE: Duration = Duration::from_secs(15);

/// Exits 2 if some agent gave no answer or was not asked in time, after listing what the others said.
pub(crate) fn list(
    cluster: &Cluster,
    selector: Option<&str>,
    timeout: Duration,
    output: Output,
) -> Result<ExitCode> {
    let agents = cluster.agents()?;
    let (nodes, nodes_error) = match cluster.linux_nodes(selector) {
        Ok(nodes) => match selector.filter(|_| nodes.is_empty()) {
            Some(selector) => bail!("no Linux Node has the labels {selector:?}"),
            None => (nodes, None),
        },
        Err(error) if selector.is_some() => return Err(error),
        Err(error) => (BTreeSet::new(), Some(format!("{error:#}"))),
    };
    let (mut told, events_error) = match events::standing(cluster) {
        Ok(told) => (told, None),
        Err(error) => (BTreeMap::new(), Some(format!("{error:#}"))),
    };
    let mut chosen =
        Vec::from_iter(agents.iter().filter(|it| selector.is_none() || nodes.contains(it.0)));
    chosen.sort_by_key(|(node, pod)| (!told.contains_key(*node), pod.is_ready));
    let is_forbidden = chosen.first().is_some_and(|(_, pod)| cluster.forbids_exec(pod));
    let mut answers = ask(cluster, if is_forbidden { &[] } else { &chosen }, timeout);
    let why = if is_forbidden { "you may not exec in their pods" } else { "--timeout was over" };
    let not_asked = (answers.len() < chosen.len()).then_some(why);

    chosen.sort_by_key(|(node, _)| *node);
    let reports = chosen.into_iter().map(|(node, pod)| {
        let mut report = match answers.remove(node) {
            Some(Ok(status)) => answered(node, status),
            other => Report {
                node,
                findings: told.remove(node).unwrap_or_default(),
                blind_spots: Vec::from_iter(
                    (!pod.is_ready).then(|| "its agent's pod is not ready".into()),
                ),
                error: other.and_then(Result::err).map(|error| format!("{error:#}")),
                from_events: true,
                ..Report::default()
            },
        };
        if let Some(namespace) = &cluster.namespace {
            report.other_findings =
                report.findings.extract_if(.., |it| !is_in(it, namespace)).count();
        }
        report
    });
    let without = nodes.iter().filter(|node| !agents.contains_key(*node)).map(String::as_str);
    let (nodes, nodes_without_agent) = (reports.collect(), without.collect());
    let fleet = Fleet { nodes, nodes_without_agent, nodes_error, events_error, not_asked };
    output.print(&fleet, fleet_text::text)?;
    let is_blind = fleet.not_asked.is_some() && (!is_forbidden || fleet.events_error.is_some());
    let whole = !is_blind && fleet.nodes.iter().all(|report| report.error.is_none());
    Ok(if whole { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}

fn ask<'a>(
    cluster: &Cluster,
    agents: &[(&'a String, &AgentPod)],
    timeout: Duration,
) -> BTreeMap<&'a String, Result<Status>> {
    let (began, unasked) = (Instant::now(), Mutex::new(agents.iter()));
    let next = || unasked.lock().ok().filter(|_| began.elapsed() < timeout)?.next();
    let ask = |&(node, pod): &(&'a String, &AgentPod)| {
        let json =
            cluster.exec(pod, ["status", "-o", "json"]).and_then(|it| json_within(it, PATIENCE));
        let status = json.and_then(|json| Ok(serde_json::from_value(json)?));
        (node, status.map(|status| Status { pods: Vec::new(), volumes: Vec::new(), ..status }))
    };
    thread::scope(|scope| {
        let asker = || Vec::from_iter(std::iter::from_fn(next).map(ask));
        let askers = Vec::from_iter((0..ASKERS).map(|_| scope.spawn(asker)));
        askers.into_iter().flat_map(|asker| asker.join().unwrap_or_default()).collect()
    })
}

fn answered(node: &str, status: Status) -> Report<'_> {
    let Status { findings, ready, problems, blind_spots, mode, mount_events, start_gate, .. } =
        status;
    let unready = (!ready).then(|| "its agent is not ready".to_owned());
    let blind_spots = problems.into_iter().chain(blind_spots).chain(unready).collect();
    let settings = [mode, mount_events, start_gate.map_or("off".into(), |gate| gate.mode)];
    Report { node, findings, blind_spots, settings, ..Report::default() }
}
