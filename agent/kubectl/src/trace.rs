//! `kubectl mountwarden trace`.

use std::{
    io::BufReader,
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result};
use mountwarden_output::{
    FAILED, Screen,
    trace::{Form, Printer},
};
use mountwarden_trace::{Filter, Reader};

use crate::cluster::Cluster;

/// Shows a node's trace. The agent can't know this terminal, so text for one is laid out here.
pub(crate) fn show(
    cluster: &Cluster,
    node: &str,
    form: Option<&str>,
    flags: &[String],
) -> Result<ExitCode> {
    let form = form.unwrap_or("text");
    let lays_out = form == "text" && Screen::of_stdout(false).is_narrow();
    let args = ["trace", "-o", if lays_out { "json" } else { form }];
    let mut kubectl = cluster
        .exec(cluster.agent(node)?, args.into_iter().chain(flags.iter().map(String::as_str)));
    if lays_out {
        kubectl.stdout(Stdio::piped());
    }
    let mut kubectl = kubectl.spawn().context("can't start kubectl")?;
    if let Some(lines) = kubectl.stdout.take() {
        let mut printer = Printer::new(Form::Text, Filter::default());
        for event in Reader::new(BufReader::new(lines)) {
            printer.print(&event.context("can't read the agent's trace")?)?;
            printer.flush()?;
        }
    }
    Ok(if kubectl.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}
