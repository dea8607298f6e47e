//! Builds, tests and runs mountwarden: `cargo xtask --help`.

mod ebpf;
mod shell;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests and runs mountwarden.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the release binary, target/release/mountwarden
    Build,
    /// Rebuild the eBPF object from its sources
    Ebpf,
}

fn main() -> ExitCode {
    perform(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn perform(task: Task) -> Result<ExitCode> {
    match task {
        Task::Build => {
            shell::run(shell::cargo().args(["build", "--release", "-p", "mountwarden"]))?
        }
        Task::Ebpf => ebpf::build()?,
    }
    Ok(ExitCode::SUCCESS)
}
