//! `mountwarden repair`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use mountwarden_core::Remedy;
use mountwarden_proto::control::{RunRepairRequest, repairs_client::RepairsClient};

use crate::{
    args::{ShowArgs, opt_in},
    client::{answer, channel},
};

/// A repair may take several calls of a driver.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Args)]
pub(crate) struct RepairArgs {
    /// A finding's id, as `status` shows it, or enough of its start.
    finding: String,
    /// Only say what would be done.
    #[arg(long)]
    dry_run: bool,
    /// Allow an opt-in repair this once.
    #[arg(long, value_name = "REPAIR", value_delimiter = ',', value_parser = opt_in())]
    allow: Vec<Remedy>,
    #[command(flatten)]
    show: ShowArgs,
}

pub(crate) async fn repair(args: RepairArgs) -> Result<ExitCode> {
    let mut agent = RepairsClient::new(channel(&args.show.control.socket).await?);
    let allow = args.allow.iter().map(|remedy| remedy.name().into()).collect();
    let request = RunRepairRequest { finding: args.finding, dry_run: args.dry_run, allow };
    let report = answer(agent.run(request), PATIENCE).await?;
    args.show.output.print(&report, |screen, it| {
        screen.hanging("", 2, &format!("{}: {}", it.result, it.message))
    })?;
    let well = matches!(report.result.as_str(), "planned" | "done");
    Ok(if well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
