//! `mountwarden doctor`: whether this machine has what the agent needs. It changes nothing on disk.

mod cluster;
mod machine;

use std::{fmt::Display, process::ExitCode};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::{json, print};
use crate::{
    args::{Mode, NodeArgs, Output},
    text::Text,
};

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

#[derive(Serialize)]
struct Verdict {
    status: Status,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// The agent runs, and does less or costs more than it could.
    Warning,
    /// It can't do the mode's job.
    Failed,
}

fn ok(detail: impl Display) -> Verdict {
    Verdict { status: Status::Ok, detail: detail.to_string(), remedy: None }
}

impl Status {
    fn because(self, detail: impl Display, remedy: impl Display) -> Verdict {
        Verdict { status: self, detail: detail.to_string(), remedy: Some(remedy.to_string()) }
    }
}

pub(crate) async fn doctor(DoctorArgs { output, mode, node }: DoctorArgs) -> Result<ExitCode> {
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
    let report = Report { checks: checks.map(|(name, verdict)| Check { name, verdict }).into() };
    print(&match output {
        Output::Json => json(&report)?,
        Output::Text => report.checks.iter().map(line).collect(),
    })?;
    let fails = report.checks.iter().any(|check| check.verdict.status == Status::Failed);
    Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn line(Check { name, verdict: Verdict { status, detail, remedy } }: &Check) -> String {
    let word = match status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
    };
    let remedy = remedy.as_ref().map(|remedy| format!("{:23}Remedy: {}\n", "", Text(remedy)));
    format!("{word:<9}{name:<14}{}\n{}", Text(detail), remedy.unwrap_or_default())
}
