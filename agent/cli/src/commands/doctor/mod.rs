//! `mountwarden doctor`: whether this machine has what the agent needs. It changes nothing on disk.

mod cluster;
mod machine;
mod start_gate;
mod verdict;

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use mountwarden_output::{Output, Screen};
use serde::Serialize;

use self::verdict::{Status, Verdict};
use crate::args::{GateArgs, Mode, NodeArgs};

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    output: Output,
    /// The mode that the agent is to run in.
    #[arg(long, env = "MOUNTWARDEN_MODE", default_value = "observe")]
    mode: Mode,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

pub(crate) async fn doctor(
    DoctorArgs { output, mode, node, gate }: DoctorArgs,
) -> Result<ExitCode> {
    let (pods, needed) = cluster::pods(&node, mode).await;
    let checks = [
        ("kernel", machine::kernel()),
        ("mount-events", machine::mount_events(&node)),
        ("privileges", machine::privileges(mode)),
        ("processes", machine::processes(&node, mode)),
        ("cgroups", machine::cgroups(&node, mode)),
        ("root", machine::root(&node, mode)),
        ("propagation", machine::propagation(&node, mode)),
        ("state", machine::state(&node)),
        ("pods", pods),
        ("drivers", cluster::drivers(&node, needed).await),
    ];
    let gate = gate.config().map(|gate| ("start-gate", start_gate::socket(&gate)));
    let checks = checks.into_iter().chain(gate).map(|(name, verdict)| Check { name, verdict });
    let report = Report { checks: checks.collect() };
    output.print(&report, |screen, report| {
        report.checks.iter().map(|it| line(screen, it)).collect()
    })?;
    let fails = report.checks.iter().any(|check| check.verdict.status == Status::Failed);
    Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn line(
    screen: Screen,
    Check { name, verdict: Verdict { status, detail, remedy } }: &Check,
) -> String {
    let word = match status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
    };
    let head = format!("{}{name:<14}", screen.paint(&word.to_lowercase(), &format!("{word:<9}")));
    let remedy = remedy.as_ref().map(|it| screen.hanging(&format!("{:23}Remedy: ", ""), 23, it));
    screen.hanging(&head, 23, detail) + &remedy.unwrap_or_default()
}
