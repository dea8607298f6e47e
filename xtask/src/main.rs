//! Builds, tests and runs mountwarden: `cargo xtask --help`.

mod bench;
mod demo;
mod deploy;
mod dist;
mod e2e;
mod ebpf;
mod fuzz;
mod gate;
mod kubelet;
mod lint;
mod mutants;
mod nextest;
mod prerequisites;
mod run;
mod shell;
mod tools;
mod vm;

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::Parser;

/// Builds, tests and runs mountwarden.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the agent and the dev driver on example pods; or, after `--`, mountwarden itself
    Run {
        /// Arguments for mountwarden, such as `status` or `--mode observe`
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Install what is missing, then check formatting and lints, and run the tests as root
    Test(gate::Options),
    /// Build the release binary, target/release/mountwarden
    Build,
    /// Build the static binary, its OCI image and their SBOM, in target/dist
    Dist(dist::Options),
    /// Pack the kubectl plugin and write its krew manifest, in target/dist
    Plugin(dist::plugin::Options),
    /// Render deploy's plain manifests from its chart
    Deploy,
    /// Test the DaemonSet beside a real kubelet, in a QEMU guest
    E2e {
        /// Arguments for mountwarden-e2e, such as `--pods 20` or `--hold`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run the kernel suites on five kernels, in QEMU guests
    Vm(vm::Options),
    /// Measure the agent beside its peers
    Bench(bench::Options),
    /// Rebuild the eBPF object from its sources
    Ebpf,
    /// Run the simulator, built for release
    Sim {
        /// Arguments for mountwarden-sim, such as `--help`
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Put each known fault into the core, and see the simulator catch it
    Mutants {
        /// Try only those whose name contains this
        name: Option<String>,
    },
    /// Fuzz the parsers with libFuzzer
    Fuzz {
        /// The one parser to fuzz, such as `mountinfo` [default: each in turn]
        target: Option<String>,
        /// How long to fuzz each
        #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// The part of `run` that needs root
    #[command(hide = true)]
    Demo,
}

fn main() -> ExitCode {
    let done = perform(Task::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    ExitCode::from(if done.is_ok() { 0 } else { 2 })
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Run { args } if args.is_empty() => run::demo(),
        Task::Run { args } => run::agent(&args),
        Task::Test(options) => gate::run(&options),
        Task::Build => shell::run(shell::cargo().args(["build", "--release", "-p", "mountwarden"])),
        Task::Dist(options) => dist::run(&options),
        Task::Plugin(options) => dist::plugin::run(&options),
        Task::Deploy => deploy::run(),
        Task::E2e { args } => e2e::run(&args),
        Task::Vm(options) => vm::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Ebpf => ebpf::build(),
        Task::Sim { args } => run::simulator(&args),
        Task::Mutants { name } => mutants::run(name.as_deref().unwrap_or_default()),
        Task::Fuzz { target, seconds } => fuzz::run(target.as_deref(), seconds),
        Task::Demo => demo::run(),
    }
}
