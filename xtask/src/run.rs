//! `cargo xtask run` and `sim`: build as the user, then become the program. Nothing stays in
//! between, so signals and the exit code pass as they are.

use std::{env, ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{shell, tools};

/// Runs the demo.
pub(crate) fn demo() -> Result<()> {
    let mut demo = shell::sudo(binary("xtask")?)?;
    tools::need_apt(&[("mkfs.ext4", "e2fsprogs")])?;
    build()?;
    exec(demo.arg("demo"))
}

/// Runs mountwarden with these arguments. Flags alone are taken as flags of `run`.
pub(crate) fn agent(args: &[OsString]) -> Result<()> {
    build()?;
    let asks = |arg: &OsString| ["--help", "-h", "--version", "-V"].iter().any(|flag| arg == flag);
    let program = binary("mountwarden")?;
    let mut agent =
        if args.iter().any(asks) { Command::new(program) } else { shell::sudo(program)? };
    if args.first().is_some_and(|first| first.as_encoded_bytes().starts_with(b"-") && !asks(first))
    {
        agent.arg("run");
    }
    exec(agent.args(args))
}

/// Runs the simulator with these arguments.
pub(crate) fn simulator(args: &[OsString]) -> Result<()> {
    let run = "run --release --package mountwarden-sim --bin mountwarden-sim --";
    exec(shell::cargo().args(run.split(' ')).args(args))
}

/// A debug binary of the workspace. They lie beside this one, wherever cargo was told to build.
pub(crate) fn binary(name: &str) -> Result<PathBuf> {
    Ok(env::current_exe().context("can't find xtask's own path")?.with_file_name(name))
}

/// With `--workspace --examples`, cargo picks the features that it picks for the tests. So a later
/// `cargo xtask test` compiles no dependency again.
fn build() -> Result<()> {
    let build = "build --workspace --examples --bin mountwarden --bin mountwarden-dev-driver";
    shell::run(shell::cargo().args(build.split(' ')))
}

fn exec(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("can't start {}", command.get_program().display()))
}
