//! `cargo xtask deploy`: renders the plain manifests from the chart, and checks `deploy/`.

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub(crate) struct Options {}

pub(crate) fn run(_options: &Options) -> Result<()> {
    bail!("this build has no `deploy`")
}
