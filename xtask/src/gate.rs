//! `cargo xtask test`: every check that a change must pass.

use std::{ffi::OsString, time::Instant};

use anyhow::Result;

use mountwarden_test_rig::guest::Guest;

use crate::{
    deploy, ebpf, fuzz, lint, nextest,
    prerequisites::{fetch_kernels, install, install_for_host, optional},
    shell, vm,
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave out all that boots a guest
    #[arg(long)]
    quick: bool,
    /// Run only the tests whose names contain one of these; or any arguments of `cargo nextest run`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filters: Vec<OsString>,
}

/// Runs the phases in order, up to the first that fails.
pub(crate) fn run(Options { quick, filters }: &Options) -> Result<()> {
    let cargo = |args: &str| shell::run(shell::cargo().args(args.split(' ')));
    phase("tools", || {
        nextest::install()?;
        if *quick { install_for_host() } else { install() }
    })?;
    phase("rustfmt", || cargo("fmt --all --check").and_then(|()| fuzz::lint()))?;
    phase("deploy", || optional(deploy::check()))?;
    phase("licences, scripts and workflows", || {
        lint::install().map_or_else(|error| optional(Err(error)), |()| lint::run())
    })?;
    phase("eBPF lints", ebpf::lint)?;
    phase("eBPF build", ebpf::build)?;
    phase("clippy", || cargo("clippy --workspace --all-targets -- -D warnings"))?;
    // Tests start other crates' binaries. Built along with them, those share their dependencies.
    phase("build", || cargo("build --workspace --bins --tests"))?;
    if !quick {
        phase("guest kernels", fetch_kernels)?;
    }
    phase("tests", || nextest::run(if *quick { "quick" } else { "default" }, filters))?;
    if filters.is_empty() {
        phase("doc tests", || cargo("test --quiet --workspace --doc"))?;
    }
    if filters.is_empty() && !quick {
        phase("the agent on Linux 5.10", || {
            if Guest::is_available() { vm::run_oldest() } else { Ok(()) }
        })?;
    }
    Ok(())
}

fn phase(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {name}");
    let start = Instant::now();
    let result = work();
    let verdict = if result.is_ok() { "passed" } else { "FAILED" };
    eprintln!("==> {name} {verdict} in {:.1} s", start.elapsed().as_secs_f64());
    result
}
