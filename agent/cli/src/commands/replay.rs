//! `mountwarden replay`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct ReplayArgs {}

pub(crate) async fn replay(_args: ReplayArgs) -> Result<ExitCode> {
    bail!("this build has no `replay`")
}
