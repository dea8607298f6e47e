//! `mountwarden explain`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct ExplainArgs {}

pub(crate) async fn explain(_args: ExplainArgs) -> Result<ExitCode> {
    bail!("this build has no `explain`")
}
