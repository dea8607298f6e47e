//! `cargo xtask e2e`: the DaemonSet beside a real kubelet, in a guest.

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub(crate) struct Options {}

pub(crate) fn run(_options: &Options) -> Result<()> {
    bail!("this build has no `e2e`")
}
