//! The `mountwarden` binary: the agent, and the commands that ask it things.
//!
//! It has only flags and commands. The main loop is in the crate `mountwarden-runtime`.

mod args;
mod client;
mod commands;
mod namespace;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use mountwarden_output::{complain, replay};

use crate::{
    args::ShowArgs,
    commands::{
        bundle, check, conditions, delete_volume, doctor, exec, explain, manual, mounts, repair,
        run, status, trace, wait,
    },
};

/// Keeps a Kubernetes node's volumes true to the kernel.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent until SIGTERM or SIGINT. It leaves every mount in place.
    Run(Box<run::RunArgs>),
    /// Show pods, volumes and findings.
    Status(status::StatusArgs),
    /// Wait until volumes are ready or released. Exits 1 on time-out, with the reason.
    Wait(wait::WaitArgs),
    /// Show the agent's mount table.
    Mounts(ShowArgs),
    /// Audit the node once, with no agent running. Exits 1 if a finding is above `notice`.
    Check(Box<check::CheckArgs>),
    /// Say whether this machine has what the agent needs, and what to do if not. Exits 1 if it does
    /// not.
    Doctor(Box<doctor::DoctorArgs>),
    /// Run the repair of one finding. Exits 1 if it is refused or fails.
    Repair(repair::RepairArgs),
    /// Say how a pod, claim, volume or path stands, how it got there, and what to do.
    Explain(explain::ExplainArgs),
    /// Show what has happened to mounts and volumes, or follow it live.
    Trace(Box<trace::TraceArgs>),
    /// Run a command of the host with a container's volumes, in `manage`. Exits as the command does.
    Exec(exec::ExecArgs),
    /// Delete a volume that `manage` has provisioned and whose claim has gone, with all its data.
    DeleteVolume(delete_volume::DeleteVolumeArgs),
    /// Save the node's state and history in one file, for a bug report.
    Bundle(bundle::BundleArgs),
    /// Read a bundle, and run its inputs through the reconciler; or read a trace. It needs no root.
    Replay(replay::ReplayArgs),
    /// Take the condition VolumeProblem off every Node, once no agent keeps it.
    RemoveConditions(conditions::ConditionsArgs),
    /// Print the script that completes commands and flags in a shell.
    Completions(manual::CompletionsArgs),
    /// Write a manual page for each command.
    Man(manual::ManArgs),
}

fn main() -> ExitCode {
    mountwarden_runtime::configure_allocator();
    let worker = mountwarden_monitor::run_as_probe_worker()
        .or_else(mountwarden_mounter::run_as_helper)
        .map(Ok);
    let other_role = worker.or_else(mountwarden_kubectl::run_as_plugin);
    other_role.unwrap_or_else(|| run(Cli::parse().command)).unwrap_or_else(|error| complain(&error))
}

fn run(command: Command) -> Result<ExitCode> {
    let kernel = match &command {
        Command::Run(args) => Some(&args.node.kernel),
        Command::Check(args) => Some(&args.node.kernel),
        Command::Doctor(args) => Some(&args.node.kernel),
        Command::Trace(args) if args.standalone => Some(&args.kernel),
        _ => None,
    };
    if let Some(namespace) = kernel.and_then(|flags| flags.mount_namespace.as_deref()) {
        namespace::enter(namespace)?;
    }
    let runtime = mountwarden_runtime::tokio_runtime().context("can't start the runtime")?;
    let result = runtime.block_on(async {
        match command {
            Command::Run(args) => run::run(&args).await,
            Command::Status(args) => status::status(&args).await,
            Command::Wait(args) => wait::wait(&args).await,
            Command::Mounts(args) => mounts::mounts(&args).await,
            Command::Check(args) => check::check(*args).await,
            Command::Doctor(args) => doctor::doctor(*args).await,
            Command::Completions(args) => manual::completions(&args, Cli::command()),
            Command::Man(args) => manual::man(&args, Cli::command()),
            Command::Repair(args) => repair::repair(args).await,
            Command::Explain(args) => explain::explain(args).await,
            Command::Trace(args) => trace::trace(*args).await,
            Command::Exec(args) => exec::exec(args).await,
            Command::DeleteVolume(args) => delete_volume::delete(args).await,
            Command::Bundle(args) => bundle::bundle(args).await,
            Command::Replay(args) => replay::replay(args),
            Command::RemoveConditions(args) => conditions::remove(args).await,
        }
    });
    // A step may be stuck in the kernel. Each is safe to abandon, so none delays the exit.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_of_run_reads_its_own_variable() {
        let cli = Cli::command();
        for flag in cli.find_subcommand("run").unwrap().get_arguments() {
            let name = flag.get_long().unwrap().to_uppercase().replace('-', "_");
            assert_eq!(flag.get_env().unwrap().to_str().unwrap(), format!("MOUNTWARDEN_{name}"));
        }
    }
}
