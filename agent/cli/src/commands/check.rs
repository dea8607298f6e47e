//! `mountwarden check`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct CheckArgs {
    #[command(flatten)]
    pub(crate) node: crate::args::NodeArgs,
}

pub(crate) async fn check(_args: CheckArgs) -> Result<ExitCode> {
    bail!("this build has no `check`")
}
