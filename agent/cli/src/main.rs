//! The `mountwarden` binary: the agent, and the commands that ask it things.
//!
//! The agent's main loop is in [`agent`].

mod agent;
mod args;
mod commands;
mod kubectl;
mod namespace;
mod serve;
mod text;

use std::{io::Write, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;

use crate::{
    args::{Cli, Command},
    text::Text,
};

/// The command could not do its job. 1 is for an answer of "no".
const FAILED: u8 = 2;

fn main() -> ExitCode {
    agent::heap::configure();
    let other_role = agent::health::run_as_worker().map(Ok).or_else(kubectl::run_as_plugin);
    other_role.unwrap_or_else(|| run(Cli::parse().command)).unwrap_or_else(|error| complain(&error))
}

fn complain(error: &anyhow::Error) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "mountwarden: {}", Text(format_args!("{error:#}")));
    ExitCode::from(FAILED)
}

fn run(command: Command) -> Result<ExitCode> {
    let kernel = match &command {
        Command::Run(args) => Some(&args.node.kernel),
        Command::Check(args) => Some(&args.node.kernel),
        Command::Doctor(args) => Some(&args.node.kernel),
        Command::Trace(args) if args.standalone => Some(&args.kernel),
        _ => None,
    };
    kernel.and_then(|flags| flags.mount_namespace.as_deref()).map(namespace::enter).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("can't start the runtime")?;
    let result = runtime.block_on(async {
        match command {
            Command::Run(args) => agent::run(*args).await.map(|()| ExitCode::SUCCESS),
            Command::Status(args) => commands::status::status(&args).await,
            Command::Wait(args) => commands::wait::wait(&args).await,
            Command::Mounts(args) => commands::mounts::mounts(&args).await,
            Command::Check(args) => commands::check::check(*args).await,
            Command::Doctor(args) => commands::doctor::doctor(*args).await,
            Command::Completions(args) => commands::manual::completions(&args),
            Command::Man(args) => commands::manual::man(&args),
            Command::Repair(args) => commands::repair::repair(args).await,
            Command::Explain(args) => commands::explain::explain(args).await,
            Command::Trace(args) => commands::trace::trace(*args).await,
            Command::Bundle(args) => commands::bundle::bundle(args).await,
            Command::Replay(args) => commands::replay::replay(args),
        }
    });
    // A step may be stuck in the kernel. Each is safe to abandon, so none delays the exit.
    runtime.shutdown_background();
    result
}
