//! `mountwarden repair`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct RepairArgs {}

pub(crate) async fn repair(_args: RepairArgs) -> Result<ExitCode> {
    bail!("this build has no `repair`")
}
