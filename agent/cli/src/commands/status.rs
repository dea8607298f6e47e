//! `mountwarden status`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use mountwarden_proto::control::{Finding, GetStatusRequest, Pod, PodVolume, Status};

use super::{PATIENCE, answer, connect, json, print, table};
use crate::{
    args::{Output, ShowArgs},
    text::Text,
};

/// How many findings of one kind the text spells out.
const EXAMPLES: usize = 3;

pub(crate) async fn status(args: &ShowArgs) -> Result<ExitCode> {
    let mut agent = connect(&args.control.socket).await?;
    let status = answer(agent.get_status(GetStatusRequest {}), PATIENCE).await?;
    print(&match args.output {
        Output::Json => json(&status)?,
        Output::Text => {
            let sections = [summary(&status), pods(&status), volumes(&status), findings(&status)];
            sections.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
        }
    })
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
    let problems = status.problems.iter().map(|problem| ("Problem", problem.clone()));
    let line = |(label, text)| format!("{:<14}{}\n", format!("{label}:"), Text(text));
    lines.into_iter().chain(problems).map(line).collect()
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

fn findings(status: &Status) -> String {
    let mut kinds: BTreeMap<&str, Vec<&Finding>> = BTreeMap::new();
    for finding in &status.findings {
        kinds.entry(&finding.kind).or_default().push(finding);
    }
    if kinds.is_empty() {
        return "No findings.\n".into();
    }
    let mut lines = Vec::new();
    for (kind, all) in kinds {
        lines.push(format!("{}: {kind} ({})", all[0].severity, all.len()));
        for finding in all.iter().take(EXAMPLES) {
            lines.extend([format!("  {}", finding.message), format!("    at {}", finding.path)]);
        }
        if all.len() > EXAMPLES {
            lines.push(format!("  and {} more, which -o json lists", all.len() - EXAMPLES));
        }
        lines.push(format!("  {}", all[0].advice));
    }
    lines.into_iter().map(|line| format!("{}\n", Text(line))).collect()
}
