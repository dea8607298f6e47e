//! `cargo xtask bench`: builds the agent and its peers for release, and hands over to
//! `tests/bench`.

use std::ffi::OsString;

use anyhow::Result;
use mountwarden_test_rig::guest::{Guest, Kernel};

use crate::{kubelet, prerequisites, run::binary, shell, tools};

const PACKAGES: [&str; 3] = ["mountwarden", "mountwarden-bench", "mountwarden-test-driver"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Have `pods` time a real kubelet too. That part then runs in a guest, at a tenth of its size
    #[arg(long)]
    kubelet: bool,
    /// Arguments for mountwarden-bench, such as `events`, `--shrink 10` or `--help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    prerequisites::install()?;
    Guest::new(Kernel::Latest).cpus(2).install()?;
    tools::need_conda(&[("redis-server", "redis-server=8.8.0")])?;
    let packages = PACKAGES.iter().flat_map(|package| ["--package", package]);
    shell::run(shell::cargo().args(["build", "--release"]).args(packages))?;
    let mut bench = shell::sudo(binary("../release/mountwarden-bench")?)?;
    if options.kubelet {
        let (runtime, image) = kubelet::install()?;
        bench.args(["--guest", "--runtime"]).arg(runtime).arg("--image").arg(image);
    }
    shell::run(bench.args(&options.args))
}
