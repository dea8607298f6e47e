//! `cargo xtask dist`: the static binary and its OCI image.

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub(crate) struct Options {}

pub(crate) fn run(_options: &Options) -> Result<()> {
    bail!("this build has no `dist`")
}
