//! `mountwarden replay`.

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mountwarden_proto::control::{Finding, Status};
use mountwarden_replay::bundle::{self, Bundle, Manifest};
use mountwarden_trace::{JsonSize, Reader, Timeline};
use serde::Serialize;

use crate::{Output, Screen, status};

/// What a bundle's status may hold. That is room for some 100,000 findings.
const MOST_OBJECTS: usize = 300_000;
const MOST_VALUES: usize = 4_000_000;

/// The arguments of `replay`.
#[derive(Args)]
pub struct ReplayArgs {
    /// A file that `bundle` or `trace -o json` wrote.
    file: PathBuf,
    /// Also write its history as a page, with a lane for each volume.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    output: Output,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    manifest: Manifest,
    events: usize,
    inputs: usize,
    decisions: usize,
    /// `same`, `diverged` or `skipped`.
    rerun: &'static str,
    message: String,
    findings: Vec<Finding>,
}

/// Exits 1 if this build decides otherwise than the agent did.
pub fn replay(args: ReplayArgs) -> Result<ExitCode> {
    let unreadable = || format!("can't read the bundle {:?}", args.file);
    let mut file = BufReader::new(File::open(&args.file).with_context(unreadable)?);
    let (mut timeline, mut events) = (Timeline::default(), 0);
    let mut read_trace = |lines: &mut dyn BufRead| {
        Reader::new(lines).try_for_each(|event| {
            events += 1;
            event.map(|event| timeline.push(event)).map_err(std::io::Error::other)
        })
    };
    let (report, status) = if bundle::is_gzip(&mut file).with_context(unreadable)? {
        let bundle = bundle::read(file, read_trace).with_context(unreadable)?;
        let status = read_status(&bundle.status).with_context(unreadable)?;
        (Report { events, findings: status.findings.clone(), ..rerun(bundle) }, Some(status))
    } else {
        let neither = || format!("{:?} is not a bundle, nor a trace", args.file);
        read_trace(&mut file).with_context(neither)?;
        ensure!(events > 0, "{}", neither());
        let message = "skipped: a trace holds no inputs, which only a bundle has".into();
        (Report { events, rerun: "skipped", message, ..Report::default() }, None)
    };

    let Manifest { node, release, kernel, taken, .. } = &report.manifest;
    let mut lines = match status {
        Some(_) => vec![
            ("Node", format!("{node}, Linux {kernel}, mountwarden {release}")),
            ("Taken", format!("{taken}, with {events} events of history")),
        ],
        None => vec![("Trace", format!("{events} events, which `trace --file` lists"))],
    };
    lines.push(("Rerun", report.message.clone()));
    if let Some(path) = &args.html {
        let is_input = |page| args.file.canonicalize().is_ok_and(|bundle| bundle == page);
        ensure!(!path.canonicalize().is_ok_and(is_input), "--html {path:?} is the input itself");
        if status.is_some() {
            timeline.title = format!("Volumes of node {node}");
        }
        timeline.notes.extend(lines.iter().map(|(label, text)| format!("{label}: {text}")));
        let notes =
            report.findings.iter().take(10).map(|it| format!("{}: {}", it.kind, it.message));
        timeline.notes.extend(notes);
        let written =
            File::create(path).and_then(|mut file| file.write_all(timeline.to_string().as_bytes()));
        written.with_context(|| format!("can't write {path:?}"))?;
    }
    args.output.print(&report, |screen: Screen, _| {
        let status = status.map(|status| format!("\n{}", status::text(screen, &status)));
        screen.labelled(lines.into_iter()) + &status.unwrap_or_default()
    })?;
    Ok(if report.rerun == "diverged" { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn read_status(json: &[u8]) -> Result<Status> {
    let JsonSize { objects, values } = JsonSize::of(json);
    ensure!(
        objects <= MOST_OBJECTS && values <= MOST_VALUES,
        "\"status.json\" in it is over the limit of {MOST_OBJECTS} objects and {MOST_VALUES} values"
    );
    Ok(serde_json::from_slice(json)?)
}

fn rerun(Bundle { manifest, tape, .. }: Bundle) -> Report {
    let skipped = |why: String| Report {
        rerun: "skipped",
        message: format!("skipped: {why}"),
        ..Report::default()
    };
    let report = match tape.map(|tape| tape.rerun()) {
        None => skipped(manifest.omissions.join("; ")),
        Some(Err(error)) => skipped(format!("{error}; use mountwarden {}", manifest.release)),
        Some(Ok(run)) => {
            let (inputs, decisions) = (run.inputs, run.decisions);
            let (rerun, message) = match run.divergence {
                None => (
                    "same",
                    format!(
                        "{inputs} inputs led to the same decisions ({decisions}) and findings ({})",
                        run.findings
                    ),
                ),
                Some(first) => {
                    let [recorded, now] =
                        [first.recorded, first.rerun].map(|it| it.unwrap_or("nothing".into()));
                    (
                        "diverged",
                        format!(
                            "at {:.3?} the agent came to {recorded}, and this build to {now}",
                            first.at.0
                        ),
                    )
                }
            };
            Report { inputs, decisions, rerun, message, ..Report::default() }
        }
    };
    Report { manifest, ..report }
}
