//! Formats a node's status and findings as text.

use std::collections::BTreeSet;

use mountwarden_proto::control::{Finding, Pod, PodVolume, StartGate, Status};
use mountwarden_trace::Escaped;

use crate::print::table;

/// How many findings of one kind the text spells out.
const EXAMPLES: usize = 3;

/// Formats the whole status.
pub fn text(status: &Status) -> String {
    let sections = [summary(status), pods(status), volumes(status), findings(&status.findings)];
    sections.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
}

fn yes(answer: bool) -> String {
    if answer { "yes" } else { "no" }.into()
}

fn summary(status: &Status) -> String {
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
    labelled(
        lines
            .into_iter()
            .chain(gate)
            .chain(held)
            .chain(caveats(&status.problems, &status.blind_spots)),
    )
}

/// Labels problems and blind spots, for [`labelled`].
pub fn caveats<'a>(
    problems: &'a [String],
    blind_spots: &'a [String],
) -> impl Iterator<Item = (&'static str, String)> + 'a {
    let problems = problems.iter().map(|problem| ("Problem", problem.clone()));
    problems.chain(blind_spots.iter().map(|spot| ("Blind spot", spot.clone())))
}

/// Formats a line for each label and its text.
pub fn labelled(lines: impl Iterator<Item = (&'static str, String)>) -> String {
    lines.map(|(label, text)| format!("{:<14}{}\n", format!("{label}:"), Escaped(text))).collect()
}

fn pods(status: &Status) -> String {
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
    let rows = status.pods.iter().flat_map(|pod| {
        let blank = pod.volumes.is_empty().then(PodVolume::default);
        pod.volumes.iter().cloned().chain(blank).map(move |volume| row(pod, volume))
    });
    table(["POD", "READY", "VOLUME", "STATE", "PATH OR REASON"], rows)
}

fn volumes(status: &Status) -> String {
    if status.volumes.is_empty() {
        return String::new();
    }
    let rows = status.volumes.iter().map(|v| [v.driver.clone(), yes(v.staged), v.handle.clone()]);
    table(["DRIVER", "STAGED", "HANDLE"], rows)
}

/// Formats one section for each kind, in the order given.
pub fn findings(findings: &[Finding]) -> String {
    if findings.is_empty() {
        return "No findings.\n".into();
    }
    findings.chunk_by(|a, b| a.kind == b.kind).map(kind).collect::<Vec<_>>().join("\n")
}

fn kind(all: &[Finding]) -> String {
    let Finding { severity, kind, advice, .. } = &all[0];
    let mut lines = vec![format!("{severity}: {kind} ({})", all.len())];
    let (shown, rest) = all.split_at(all.len().min(EXAMPLES));
    for finding in shown {
        lines.push(format!("  {}", finding.message));
        lines.push(format!("    at {}", finding.path));
        lines.push(format!("    id {}, since {}", finding.id, finding.since));
        lines.extend(finding.repair.iter().map(|repair| format!("    {}", repair.message)));
    }
    if !rest.is_empty() {
        let pods = BTreeSet::from_iter(rest.iter().filter_map(|one| Some(&one.pod.as_ref()?.uid)));
        let pods = if pods.len() > 1 { format!(" in {} pods", pods.len()) } else { String::new() };
        lines.push(format!("  and {} more{pods}, which -o json lists", rest.len()));
    }
    lines.push(format!("  {advice}"));
    lines.into_iter().map(|line| format!("{}\n", Escaped(line))).collect()
}
