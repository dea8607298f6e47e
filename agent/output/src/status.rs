//! Formats a node's status and findings as text.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::Result;

use mountwarden_proto::control::{
    Claim, DriverDetails, Finding, Pod, PodVolume, StartGate, Status,
};
use mountwarden_trace::Escaped;

use crate::{Output, Screen};

/// How many findings of one kind the text spells out.
const EXAMPLES: usize = 3;

/// Formats the whole status, with what is wrong first.
pub fn text(screen: Screen, status: &Status) -> String {
    text_without(screen, status, 0)
}

/// `others` is the number of findings that `-n` has left out.
fn text_without(screen: Screen, status: &Status, others: usize) -> String {
    let mut found = match (status.findings.is_empty(), status.ready, others) {
        (true, false, _) => "Nothing is found so far, and the agent is not ready.\n".into(),
        (true, _, 1..) => "Nothing was found in this namespace.\n".into(),
        _ => findings(screen, &status.findings),
    };
    found.extend(
        (others > 0).then(|| format!("{others} findings outside this namespace are left out.\n")),
    );
    let sections = [
        found,
        summary(screen, status),
        pods(screen, status),
        claims(screen, &status.claims),
        volumes(screen, status),
    ];
    let sections =
        sections.into_iter().chain(status.driver_details.iter().map(|it| driver(screen, it)));
    sections.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
}

fn yes(answer: bool) -> String {
    if answer { "yes" } else { "no" }.into()
}

fn summary(screen: Screen, status: &Status) -> String {
    let counters = status.counters.unwrap_or_default();
    let why = status.mount_events_reason.iter().map(|why| format!(" ({why})")).collect::<String>();
    let drivers = if status.drivers.is_empty() { "none".into() } else { status.drivers.join(", ") };
    let lines = [
        ("Mode", status.mode.clone()),
        ("Ready", yes(status.ready)),
        ("Mount events", format!("{}{why}", status.mount_events)),
        ("Mountinfo", format!("{} reads since boot", counters.mountinfo_reads_since_boot)),
        ("Drivers", drivers),
    ];
    let held = status.repair_problem.iter().map(|why| ("Repairs held", why.clone()));
    let gate = status.start_gate.iter().map(|gate| {
        let asked =
            gate.runtime.as_ref().map_or("not connected".into(), |it| format!("asked by {it}"));
        let StartGate { mode, refused, warned, doubted, .. } = gate;
        (
            "Start gate",
            format!("{mode}, {asked}; {refused} refused, {warned} warned, {doubted} in doubt"),
        )
    });
    screen.labelled(
        caveats(&status.problems, &status.blind_spots)
            .chain(held)
            .chain(lines)
            .chain(gate)
            .chain(status.skipped.iter().map(|it| ("Skipped", it.clone()))),
    )
}

/// Labels problems and blind spots, for [`Screen::labelled`].
pub fn caveats<'a>(
    problems: &'a [String],
    blind_spots: &'a [String],
) -> impl Iterator<Item = (&'static str, String)> + 'a {
    let problems = problems.iter().map(|problem| ("Problem", problem.clone()));
    problems.chain(blind_spots.iter().map(|spot| ("Blind spot", spot.clone())))
}

fn pods(screen: Screen, status: &Status) -> String {
    if status.pods.is_empty() {
        return "No pods.\n".into();
    }
    let row = |pod: &Pod, volume: PodVolume| {
        let (state, detail) = match volume.state.as_str() {
            "unmanaged" => ("not managed".into(), None),
            _ => (volume.state, volume.reason.or(volume.path)),
        };
        let name = format!("{}/{}", pod.namespace, pod.name);
        [name, yes(pod.ready), volume.name, state, detail.unwrap_or_default()]
    };
    let (ready, unready): (Vec<_>, Vec<_>) = status.pods.iter().partition(|pod| pod.ready);
    let rows = unready.into_iter().chain(ready).flat_map(|pod| {
        let blank = pod.volumes.is_empty().then(PodVolume::default);
        pod.volumes.iter().cloned().chain(blank).map(move |volume| row(pod, volume))
    });
    screen.table(["POD", "READY", "VOLUME", "STATE", "PATH OR REASON"], rows)
}

fn claims(screen: Screen, claims: &[Claim]) -> String {
    if claims.is_empty() {
        return String::new();
    }
    let rows = claims.iter().map(|it| {
        let detail = it.reason.as_ref().or(it.volume.as_ref());
        [it.name.clone(), it.state.clone(), detail.cloned().unwrap_or_default()]
    });
    let commands = claims.iter().filter_map(|it| {
        let command = Escaped(it.delete_command.as_ref()?);
        Some(format!(
            "To delete the volume of {}, with its data:\n  {command}\n",
            Escaped(&it.name)
        ))
    });
    screen.table(["CLAIM", "STATE", "VOLUME OR REASON"], rows) + &String::from_iter(commands)
}

fn driver(screen: Screen, driver: &DriverDetails) -> String {
    let list = |names: &[String]| {
        if names.is_empty() { "no capabilities".into() } else { names.join(", ") }
    };
    let limit = driver.max_volumes.map(|most| format!("at most {most} volumes"));
    let topology = driver.topology.iter().map(|(key, value)| format!("{key}={value}"));
    let node = Vec::from_iter([driver.node_id.clone()].into_iter().chain(limit).chain(topology));
    let lines = [
        ("Driver", driver.name.clone()),
        ("Node info", node.join(", ")),
        ("Node service", list(&driver.node_capabilities)),
    ];
    let controller = driver
        .controller_endpoint
        .iter()
        .map(|_| ("Controller", list(&driver.controller_capabilities)));
    screen.labelled(lines.into_iter().chain(controller))
}

fn volumes(screen: Screen, status: &Status) -> String {
    if status.volumes.is_empty() {
        return String::new();
    }
    let rows = status.volumes.iter().map(|v| [v.driver.clone(), yes(v.staged), v.handle.clone()]);
    screen.table(["DRIVER", "STAGED", "HANDLE"], rows)
}

/// Keeps the pods and findings of one namespace. Returns how many findings that leaves out.
fn keep_namespace(status: &mut Status, namespace: Option<&str>) -> usize {
    let (Some(namespace), all) = (namespace, status.findings.len()) else { return 0 };
    status.pods.retain(|pod| pod.namespace == namespace);
    status.claims.retain(|claim| claim.name.split('/').next() == Some(namespace));
    status.findings.retain(|finding| is_in(finding, namespace));
    all - status.findings.len()
}

/// Whether a finding's pod, or else its claim, is in this namespace.
pub fn is_in(finding: &Finding, namespace: &str) -> bool {
    let of_pod = finding.pod.as_ref().and_then(|pod| pod.namespace.as_deref());
    let of_claim = finding.claim.as_deref().and_then(|claim| claim.split('/').next());
    of_pod.or(of_claim) == Some(namespace)
}

/// Prints a status, or the part of it that concerns a namespace.
pub fn print(mut status: Status, namespace: Option<&str>, output: Output) -> Result<ExitCode> {
    let others = keep_namespace(&mut status, namespace);
    output.print(&status, |screen, status| text_without(screen, status, others))
}

/// Formats one section for each kind, in the order given.
pub fn findings(screen: Screen, findings: &[Finding]) -> String {
    if findings.is_empty() {
        return screen.paint("ok", "No findings.") + "\n";
    }
    let kinds = findings.chunk_by(|a, b| a.kind == b.kind);
    Vec::from_iter(kinds.map(|all| kind(screen, all))).join("\n")
}

fn kind(screen: Screen, all: &[Finding]) -> String {
    let Finding { severity, kind, advice, .. } = &all[0];
    let title = Escaped(format_args!("{severity}: {kind} ({})", all.len())).to_string();
    let mut text = screen.paint(severity, &title) + "\n";
    let (shown, rest) =
        all.split_at(if screen.is_wide { all.len() } else { all.len().min(EXAMPLES) });
    for finding in shown {
        text += &screen.hanging("  ", 2, &screen.shortened(&finding.message));
        text += &screen.hanging("    at ", 7, &screen.shortened(&finding.path));
        text += &screen.hanging("    ", 4, &format!("id {}, since {}", finding.id, finding.since));
        text.extend(finding.repair.iter().map(|it| screen.hanging("    ", 4, &it.message)));
    }
    if !rest.is_empty() {
        let pods = BTreeSet::from_iter(rest.iter().filter_map(|one| Some(&one.pod.as_ref()?.uid)));
        let pods = if pods.len() > 1 { format!(" in {} pods", pods.len()) } else { String::new() };
        text += &format!("  and {} more{pods}, which -o wide and -o json list\n", rest.len());
    }
    text + &screen.hanging("  To do: ", 9, advice)
}
