//! `mountwarden check`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use mountwarden_core::{Mode, Severity};
use mountwarden_kube::Origin;
use mountwarden_output::{Output, Screen, status};
use mountwarden_proto::control::CheckReport;

use crate::args::NodeArgs;

#[derive(Args)]
pub(crate) struct CheckArgs {
    /// The form of the output.
    #[arg(short, long, default_value = "text")]
    output: Output,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

pub(crate) async fn check(args: CheckArgs) -> Result<ExitCode> {
    let mut config = args.node.config(Mode::Observe, Origin::Nothing)?;
    config.reconciler.grace = Duration::ZERO;
    let snapshot = mountwarden_runtime::check(config).await?;
    let report = CheckReport {
        node: snapshot.state.node.clone(),
        pods_known: snapshot.state.reconciler.is_ready(),
        findings: snapshot.finding_views(),
        problems: snapshot.problems(),
        blind_spots: snapshot.blind_spots(),
    };
    args.output.print(&report, text)?;
    let sound = report.findings.iter().all(|finding| finding.severity == Severity::Notice.name());
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(screen: Screen, report: &CheckReport) -> String {
    let unknown =
        "not read, so missing mounts and orphans go unseen; name --kubeconfig or --manifests";
    let pods = (!report.pods_known).then(|| ("Pods", unknown.into()));
    let lines = [("Node", report.node.clone())].into_iter().chain(pods);
    let head = screen.labelled(lines.chain(status::caveats(&report.problems, &report.blind_spots)));
    format!("{}\n{head}", status::findings(screen, &report.findings))
}
