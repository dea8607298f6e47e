//! The log: one line for each thing that happens to a volume, and none while nothing does.

use std::io::{IsTerminal, stderr};

use mountwarden_core::{Input, Position, Reconciler, Update, VolumeDir};
use mountwarden_mounts::{self as mounts, Change};
use mountwarden_node::{Event, Label, NodeState, Subscriber};
use mountwarden_trace::Escaped;
use tracing::info;
use tracing_subscriber::{
    EnvFilter,
    filter::{ParseError, filter_fn},
    prelude::*,
    util::TryInitError,
};

use crate::{json_log::JsonLines, stderr::LossyStderr};

/// The form of the log's lines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    /// Lines for people.
    Text,
    /// One JSON object a line.
    Json,
}

/// The log can't be started.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The filter can't be parsed.
    #[error("bad --log {0:?}")]
    Filter(String, #[source] ParseError),
    /// The process already has a log.
    #[error(transparent)]
    Started(#[from] TryInitError),
}

/// Sends this process's log to standard error.
pub fn start_log(filter: &str, format: LogFormat) -> Result<(), LogError> {
    let filter = EnvFilter::try_new(filter).map_err(|why| LogError::Filter(filter.into(), why))?;
    // Other crates' logs can quote requests and replies, and with them secrets.
    let ours = filter_fn(|event| event.target().starts_with("mountwarden"));
    let colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| LossyStderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_target(false).with_ansi(colour).boxed(),
        LogFormat::Json => lines.event_format(JsonLines).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines.with_filter(ours)).try_init()?;
    Ok(())
}

/// Logs the pods that come and go, and the kernel's events at their volumes.
pub struct VolumeLog;

impl Subscriber for VolumeLog {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        match event {
            Event::Input(_, input) => log_input(input, &state.reconciler),
            Event::Mounts(changes) => log_mounts(state, &changes.updates),
            _ => {}
        }
    }
}

fn log_input(input: &Input, names: &Reconciler) {
    match input {
        Input::Desired(Update::Pod(pod)) if names.pod(&pod.info.uid).is_none() => {
            info!("pod {}: added", Escaped(&pod.info.name));
        }
        Input::Desired(Update::PodGone(uid)) => {
            info!("{}: deleted", Label::of(&VolumeDir::Pod(uid.clone()), names));
        }
        Input::Desired(Update::Complete) if !names.is_ready() => {
            info!("ready: the list of pods is complete");
        }
        _ => {}
    }
}

fn log_mounts(state: &NodeState, updates: &[mounts::Update]) {
    let mut last = None;
    let is_news = |update: &&_| !state.mounts.watcher().only_learnt_options(update);
    for mounts::Update { change, cause, .. } in updates.iter().filter(is_news) {
        let (verb, mounts) = match change {
            Change::Added(new) => ("mounted", [new, new]),
            Change::Removed(old) => ("unmounted", [old, old]),
            Change::Changed { old, new } => ("changed", [new, old]),
        };
        let located =
            mounts.iter().find_map(|it| Some((&it.target, state.layout.locate(&it.target)?)));
        let Some((path, (dir, position))) = located else { continue };
        // One line stands for all the mounts that a call has stacked on one path.
        if last.replace((verb, path)) == last {
            continue;
        }
        let what = match position {
            Position::At | Position::Below | Position::Hidden => "",
            Position::SubPath => "a subPath ",
            Position::DeviceMap => "the device map ",
        };
        let by = cause.as_ref().map(|cause| match cause.pid {
            Some(pid) => format!(" by {:?} (pid {pid})", cause.comm),
            None => format!(" by {:?}", cause.comm),
        });
        let label = Label::of(&dir, &state.reconciler);
        info!("{label}: kernel event: {what}{verb}{}", by.unwrap_or_default());
    }
}
