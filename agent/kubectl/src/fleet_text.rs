//! Formats the fleet's status. It says "No findings" only of a fleet that was seen whole.

use mountwarden_output::{Screen, status};
use mountwarden_proto::control::Finding;

use crate::fleet_report::{Fleet, Report};

/// How many nodes the text names for each way of being unseen.
const NAMED: usize = 5;

pub(crate) fn text(screen: Screen, fleet: &Fleet<'_>) -> String {
    let Fleet { nodes, nodes_without_agent, .. } = fleet;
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

    let (mut lines, others) =
        (unseen(fleet), nodes.iter().map(|it| it.other_findings).sum::<usize>());
    let found = match (findings.is_empty(), lines.is_empty()) {
        (true, false) => "Nothing was found in what could be seen. The rest is unknown.\n".into(),
        (true, true) if others > 0 => "Nothing was found in this namespace.\n".into(),
        _ => status::findings(screen, &findings),
    };
    lines.extend((others > 0).then(|| format!("{others} findings are outside this namespace")));
    let lines = String::from_iter(lines.iter().map(|line| screen.hanging("", 2, line)));
    let answered = nodes.iter().filter(|report| !report.from_events).count();
    let table = if screen.is_wide { format!("\n{}", table(screen, fleet)) } else { String::new() };
    let all = nodes.len() + nodes_without_agent.len();
    format!("{answered} of {all} nodes answered.\n{lines}\n{found}{table}")
}

fn unseen(fleet: &Fleet<'_>) -> Vec<String> {
    let Fleet { nodes, nodes_without_agent, nodes_error, events_error, not_asked } = fleet;
    let silent = nodes
        .iter()
        .filter_map(|it| Some(format!("node {} gave no answer: {}", it.node, it.error.as_ref()?)));
    let blind = nodes.iter().filter_map(|it| {
        Some(format!("node {} has a blind spot: {}", it.node, it.blind_spots.first()?))
    });
    let without = nodes_without_agent.iter().map(|node| format!("node {node} has no agent"));
    let mut lines = [
        some_of(silent, "gave no answer"),
        some_of(without, "have no agent"),
        some_of(blind, "have a blind spot"),
    ]
    .concat();
    lines.extend(
        nodes_error.iter().map(|why| format!("nodes with no agent can't be counted: {why}")),
    );
    if let Some(why) = not_asked {
        let count = nodes.iter().filter(|it| it.from_events && it.error.is_none()).count();
        let known = match events_error {
            None => "their findings are from Events, which show no notice or blind spot".into(),
            Some(error) => format!("their Events can't be listed: {error}"),
        };
        lines.push(format!("{count} agents were not asked, since {why}; {known}"));
    }
    lines
}

/// The first few lines, and how many more there are.
fn some_of(lines: impl Iterator<Item = String>, others: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(lines);
    if lines.len() > NAMED {
        let more = lines.split_off(NAMED).len();
        lines.push(format!("{more} more nodes {others}, which -o wide lists"));
    }
    lines
}

fn table(screen: Screen, fleet: &Fleet<'_>) -> String {
    let row = |report: &Report<'_>| {
        let agent = match (&report.error, report.from_events) {
            (Some(_), _) => "no answer",
            (None, true) => "not asked",
            (None, false) => "answered",
        };
        let ([mode, events, gate], count) = (report.settings.clone(), report.findings.len());
        let unseen = Vec::from_iter(report.error.iter().chain(&report.blind_spots).cloned());
        let count = if report.from_events && count == 0 { "?".into() } else { count.to_string() };
        [report.node.into(), agent.into(), mode, events, gate, count, unseen.join("; ")]
    };
    let bare = |node: &&str| [node, "none", "", "", "", "?", ""].map(String::from);
    let rows = fleet.nodes.iter().map(row).chain(fleet.nodes_without_agent.iter().map(bare));
    screen
        .table(["NODE", "AGENT", "MODE", "MOUNT EVENTS", "START GATE", "FINDINGS", "UNSEEN"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_findings_is_said_only_of_a_fleet_that_was_seen_whole() {
        let shown = |change: fn(&mut Fleet<'_>)| {
            let nodes = vec![Report { node: "a", ..Report::default() }];
            let mut fleet = Fleet { nodes, ..Fleet::default() };
            change(&mut fleet);
            text(Screen::default(), &fleet)
        };
        assert_eq!(shown(|_| {}), "1 of 1 nodes answered.\n\nNo findings.\n");
        assert!(shown(|it| it.nodes[0].other_findings = 2).ends_with("in this namespace.\n"));
        for partly in [
            shown(|it| it.nodes_without_agent.push("b")),
            shown(|it| it.nodes[0].blind_spots.push("probes can't run".into())),
            shown(|it| (it.nodes[0].from_events, it.not_asked) = (true, Some("it was late"))),
        ] {
            assert!(partly.ends_with("The rest is unknown.\n"), "{partly}");
        }
    }
}
