//! `kubectl mountwarden trace`.

use std::{
    io::{BufReader, Read},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result};
use mountwarden_output::{
    FAILED, Screen,
    trace::{Form, Printer, exit_code},
};
use mountwarden_trace::{Filter, Reader};

use crate::cluster::Cluster;

/// Shows a node's trace. The agent can't know this terminal, so text for one is laid out here.
pub(crate) fn show(cluster: &Cluster, node: &str, mut flags: Vec<String>) -> Result<ExitCode> {
    let lays_out =
        Screen::of_stdout(false).is_narrow() && !flags.iter().any(|it| chooses_output(it));
    flags.extend(lays_out.then(|| "--output=json".into()));
    let args = ["trace"].into_iter().chain(flags.iter().map(String::as_str));
    let mut kubectl = cluster.exec(cluster.agent(node)?, args)?;
    if lays_out {
        kubectl.stdout(Stdio::piped());
    }
    let mut kubectl = kubectl.spawn().context("can't start kubectl")?;
    if let Some(Err(error)) = kubectl.stdout.take().map(lay_out) {
        kubectl.kill().and_then(|()| kubectl.wait())?;
        return exit_code(Err(error));
    }
    Ok(if kubectl.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}

/// Whether a flag names a form or asks for help. Short flags may be written together, as in `-fo`.
fn chooses_output(flag: &str) -> bool {
    ["--output", "--help", "-o", "-h", "-fo", "-fh"].iter().any(|it| flag.starts_with(it))
}

fn lay_out(lines: impl Read) -> Result<()> {
    let mut printer = Printer::new(Form::Text, Filter::default());
    for event in Reader::new(BufReader::new(lines)) {
        printer.print(&event.context("can't read the agent's trace")?)?;
        printer.flush()?;
    }
    Ok(())
}
