//! Writes text, JSON and errors, with other people's text escaped.

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use mountwarden_trace::{Escaped, inert_json};
use serde::Serialize;

use crate::Screen;

/// The exit code of a command that could not do its job. 1 is for an answer of "no".
pub const FAILED: u8 = 2;

/// The values of `--output`.
#[derive(Clone, Copy, ValueEnum)]
#[expect(missing_docs, reason = "a variant's comment would change the layout of --help")]
pub enum Output {
    Text,
    Json,
    Wide,
}

impl Output {
    /// Prints a value as JSON, or as the text that `text` makes of it.
    pub fn print<T: Serialize>(
        self,
        value: &T,
        text: impl FnOnce(Screen, &T) -> String,
    ) -> Result<ExitCode> {
        print(&match self {
            Self::Json => json(value)?,
            Self::Text => text(Screen::of_stdout(false), value),
            Self::Wide => text(Screen::of_stdout(true), value),
        })
    }
}

/// Writes an error to standard error, and returns [`FAILED`].
pub fn complain(error: &anyhow::Error) -> ExitCode {
    let _ = writeln!(io::stderr(), "mountwarden: {}", Escaped(format_args!("{error:#}")));
    ExitCode::from(FAILED)
}

/// Formats indented JSON that can't act on a terminal.
pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(inert_json(&serde_json::to_string_pretty(value)?) + "\n")
}

/// Writes to standard output. A reader that has seen enough, as `head` has, is no error.
pub fn print(text: &str) -> Result<ExitCode> {
    match anstream::AutoStream::always(io::stdout()).write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("can't write to standard output")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
