//! The `mountwarden` binary: the agent, and the commands that ask it things.
//!
//! The agent's main loop is in [`agent`].

mod agent;
mod args;
mod commands;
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
    run(Cli::parse().command).unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "mountwarden: {}", Text(format_args!("{error:#}")));
        ExitCode::from(FAILED)
    })
}

fn run(command: Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("can't start the runtime")?;
    let result = runtime.block_on(async {
        match command {
            Command::Run(args) => agent::run(*args).await.map(|()| ExitCode::SUCCESS),
            Command::Status(args) => commands::status(&args).await,
            Command::Wait(args) => commands::wait(&args).await,
            Command::Mounts(args) => commands::mounts(&args).await,
        }
    });
    // A step may be stuck in the kernel. Each is safe to abandon, so none delays the exit.
    runtime.shutdown_background();
    result
}
