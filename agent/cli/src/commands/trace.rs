//! `mountwarden trace`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct TraceArgs {}

pub(crate) async fn trace(_args: TraceArgs) -> Result<ExitCode> {
    bail!("this build has no `trace`")
}
