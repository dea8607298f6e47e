//! `mountwarden completions` and `mountwarden man`, both made from the command line's own
//! definition.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use mountwarden_output::print;

#[derive(Args)]
pub(crate) struct CompletionsArgs {
    /// The shell.
    shell: Shell,
}

#[derive(Args)]
pub(crate) struct ManArgs {
    /// Where to write them, as in /usr/local/share/man/man1.
    dir: PathBuf,
}

pub(crate) fn completions(args: &CompletionsArgs, mut cli: Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "mountwarden", &mut script);
    print(&String::from_utf8(script)?)
}

pub(crate) fn man(ManArgs { dir }: &ManArgs, cli: Command) -> Result<ExitCode> {
    let written = fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(cli, dir));
    written
        .map(|()| ExitCode::SUCCESS)
        .with_context(|| format!("can't write the manual to {dir:?}"))
}
