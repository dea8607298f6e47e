//! The findings of every node, and the nodes of which nothing is known.

use std::{collections::BTreeSet, process::ExitCode, sync::Mutex, thread};

use anyhow::{Result, bail};
use mountwarden_output::{FAILED, Output, status};
use mountwarden_proto::control::{Finding, Status};
use mountwarden_trace::Escaped;
use serde::Serialize;

use crate::cluster::{Cluster, json_from};

/// How many agents are asked at once.
const ASKERS: usize = 16;
/// How many nodes the text names for each way of being unseen.
const NAMED: usize = 5;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    node: &'a str,
    findings: Vec<Finding>,
    /// How many findings `-n` has left out.
    other_findings: usize,
    /// What its agent can't read or look at.
    blind_spots: Vec<String>,
    /// Why its agent gave no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Fleet<'a> {
    nodes: Vec<Report<'a>>,
    nodes_without_agent: Vec<&'a str>,
    /// Why the Nodes can't be listed. Those with no agent are then unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes_error: Option<String>,
}

/// Exits 2 if some agent gave no answer, after listing what the others said.
pub(crate) fn list(cluster: &Cluster, selector: Option<&str>, output: Output) -> Result<ExitCode> {
    let agents = cluster.agents()?;
    let (nodes, nodes_error) = match cluster.linux_nodes(selector) {
        Ok(nodes) => match selector.filter(|_| nodes.is_empty()) {
            Some(selector) => bail!("no Linux Node has the labels {selector:?}"),
            None => (nodes, None),
        },
        Err(error) if selector.is_some() => return Err(error),
        Err(error) => (BTreeSet::new(), Some(format!("{error:#}"))),
    };
    let chosen = agents.iter().filter(|(node, _)| selector.is_none() || nodes.contains(*node));
    let (unasked, reports) = (Mutex::new(chosen), Mutex::new(Vec::new()));
    let next = || unasked.lock().ok()?.next();
    let ask = || {
        while let Some((node, pod)) = next() {
            let status = json_from(&mut cluster.exec(pod, ["status", "-o", "json"]));
            let report = match status.and_then(|json| Ok(serde_json::from_value::<Status>(json)?)) {
                Ok(status) => report(node, status, cluster.namespace.as_deref()),
                Err(error) => {
                    Report { node, error: Some(format!("{error:#}")), ..Report::default() }
                }
            };
            if let Ok(mut reports) = reports.lock() {
                reports.push(report);
            }
        }
    };
    thread::scope(|scope| (0..ASKERS).for_each(|_| _ = scope.spawn(ask)));
    let mut reports = reports.into_inner().unwrap_or_default();
    reports.sort_by_key(|report| report.node);
    let without = nodes.iter().filter(|node| !agents.contains_key(*node)).map(String::as_str);
    let fleet = Fleet { nodes: reports, nodes_without_agent: without.collect(), nodes_error };
    output.print(&fleet, text)?;
    let whole = fleet.nodes.iter().all(|report| report.error.is_none());
    Ok(if whole { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}

fn report<'a>(node: &'a str, status: Status, namespace: Option<&str>) -> Report<'a> {
    let Status { mut findings, ready, problems, blind_spots, .. } = status;
    let all = findings.len();
    findings.retain(|finding| {
        let of_pod = finding.pod.as_ref().and_then(|pod| pod.namespace.as_deref());
        let of_claim = finding.claim.as_deref().and_then(|claim| claim.split('/').next());
        namespace.is_none() || of_pod.or(of_claim) == namespace
    });
    let unready = (!ready).then(|| "its agent is not ready".to_owned());
    let blind_spots = problems.into_iter().chain(blind_spots).chain(unready).collect();
    Report { node, other_findings: all - findings.len(), findings, blind_spots, error: None }
}

/// The first few lines, and how many more there are.
fn some_of(lines: impl Iterator<Item = String>, others: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(lines);
    if lines.len() > NAMED {
        let more = lines.split_off(NAMED).len();
        lines.push(format!("{more} more nodes {others}, which -o json lists"));
    }
    lines
}

fn text(Fleet { nodes, nodes_without_agent, nodes_error }: &Fleet<'_>) -> String {
    let placed = |report: &Report<'_>| {
        let place = |it: &Finding| Finding {
            message: format!("node {}: {}", report.node, it.message),
            ..it.clone()
        };
        Vec::from_iter(report.findings.iter().map(place))
    };
    let mut findings = Vec::from_iter(nodes.iter().flat_map(placed));
    findings
        .sort_by_key(|it| (it.severity != "critical", it.severity == "notice", it.kind.clone()));

    let silent = nodes
        .iter()
        .filter_map(|it| Some(format!("node {} gave no answer: {}", it.node, it.error.as_ref()?)));
    let blind = nodes.iter().filter_map(|it| {
        Some(format!("node {} has a blind spot: {}", it.node, it.blind_spots.first()?))
    });
    let without = nodes_without_agent.iter().map(|node| format!("node {node} has no agent"));
    let unlisted =
        nodes_error.iter().map(|why| format!("nodes with no agent can't be counted: {why}"));
    let others: usize = nodes.iter().map(|report| report.other_findings).sum();
    let unseen = [
        some_of(silent, "gave no answer"),
        some_of(without, "have no agent"),
        some_of(blind, "have a blind spot"),
        unlisted.collect(),
        Vec::from_iter(
            (others > 0).then(|| format!("{others} findings are outside this namespace")),
        ),
    ];
    let unseen: String =
        unseen.iter().flatten().map(|line| format!("{}\n", Escaped(line))).collect();
    let found = match findings.is_empty() && !unseen.is_empty() {
        true => "Nothing was found in what could be seen. The rest is unknown.\n".into(),
        false => status::findings(&findings),
    };
    let answered = nodes.iter().filter(|report| report.error.is_none()).count();
    format!(
        "{answered} of {} nodes answered.\n{unseen}\n{found}",
        nodes.len() + nodes_without_agent.len()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_findings_is_said_only_of_a_fleet_that_was_seen_whole_and_the_text_stays_short() {
        let sound = || vec![Report { node: "a", ..Report::default() }];
        let mut fleet =
            Fleet { nodes: sound(), nodes_without_agent: Vec::new(), nodes_error: None };
        assert_eq!(text(&fleet), "1 of 1 nodes answered.\n\nNo findings.\n");
        fleet.nodes_without_agent = vec!["b"; 4999];
        let shown = text(&fleet);
        assert!(
            shown.starts_with("1 of 5000 nodes") && shown.contains("4994 more nodes have no agent")
        );
        assert!(!shown.contains("No findings") && shown.lines().count() < 10, "{shown}");
        fleet.nodes_without_agent.clear();
        fleet.nodes[0].other_findings = 2;
        let shown = text(&fleet);
        assert!(shown.contains("2 findings are outside") && !shown.contains("No findings"));
        fleet.nodes[0].other_findings = 0;
        fleet.nodes[0].blind_spots.push("probes can't run".into());
        assert!(!text(&fleet).contains("No findings"));
    }
}
