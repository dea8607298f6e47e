//! `mountwarden check`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use mountwarden_proto::control::CheckReport;

use super::{json, print, status};
use crate::{
    agent::once,
    args::{NodeArgs, Output},
    serve::findings::{self, Severity},
};

#[derive(Args)]
pub(crate) struct CheckArgs {
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    output: Output,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

pub(crate) async fn check(args: CheckArgs) -> Result<ExitCode> {
    let agent = once::look(&args.node).await?;
    let report = CheckReport {
        node: agent.scene.node.clone(),
        pods_known: agent.scene.reconciler.is_ready(),
        findings: findings::all(&agent),
        problems: agent.problems(),
        blind_spots: agent.blind_spots(),
    };
    print(&match args.output {
        Output::Json => json(&report)?,
        Output::Text => text(&report),
    })?;
    let sound = report.findings.iter().all(|finding| finding.severity == Severity::Notice.name());
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(report: &CheckReport) -> String {
    let unknown =
        "not read, so missing mounts and orphans go unseen; name --kubeconfig or --manifests";
    let pods = (!report.pods_known).then(|| ("Pods", unknown.into()));
    let lines = [("Node", report.node.clone())].into_iter().chain(pods);
    let head =
        status::labelled(lines.chain(status::caveats(&report.problems, &report.blind_spots)));
    format!("{head}\n{}", status::findings(&report.findings))
}
