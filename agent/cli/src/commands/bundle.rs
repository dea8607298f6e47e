//! `mountwarden bundle`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct BundleArgs {}

pub(crate) async fn bundle(_args: BundleArgs) -> Result<ExitCode> {
    bail!("this build has no `bundle`")
}
