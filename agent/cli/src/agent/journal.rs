//! The log: one line for each thing that happens to a volume, and none while nothing does.

use std::{
    fmt::{self, Display},
    io::{IsTerminal, stderr},
};

use anyhow::{Context, Result};
use mountwarden_core::{
    Input, Mount, OperationFailed, Position, Reconciler, Stage, Update, VolumeDir, VolumeId,
};
use mountwarden_mounts::Cause;
use tracing::{debug, info, warn};
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

use super::announcer::{JsonLines, LogFormat};
use crate::{args::RunArgs, text::Text};

pub(super) fn start(args: &RunArgs) -> Result<()> {
    let filter = &args.log;
    let filter = EnvFilter::try_new(filter).with_context(|| format!("bad --log {filter:?}"))?;
    // Other crates' logs can quote requests and replies, and with them secrets.
    let ours = filter_fn(|event| event.target().starts_with("mountwarden"));
    let colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).log_internal_errors(false);
    let lines = match args.announcer.log_format {
        LogFormat::Text => lines.with_target(false).with_ansi(colour).boxed(),
        LogFormat::Json => lines.event_format(JsonLines).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines.with_filter(ours)).try_init()?;
    Ok(())
}

/// A directory, by the names that people know it by.
#[derive(Clone)]
pub(super) struct Subject(String);

impl Subject {
    pub(super) fn of(volume_dir: &VolumeDir, names: &Reconciler) -> Self {
        let pod = |uid| names.pod(uid).map_or(format!("{uid}"), |pod| pod.name.to_string());
        Self(match (volume_dir, names.volume_at(volume_dir)) {
            (VolumeDir::Target(target), _) => {
                format!("pod {}, volume {}", pod(&target.pod), target.dir)
            }
            (VolumeDir::Pod(uid), _) => format!("pod {}", pod(uid)),
            (VolumeDir::Stage(_), Some(VolumeId { handle, .. })) => format!("stage of {handle}"),
            (
                VolumeDir::Stage(Stage::Hashed(_, dir) | Stage::Legacy(dir) | Stage::Block(dir)),
                None,
            ) => {
                format!("stage {dir}")
            }
        })
    }
}

impl Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text(&self.0).fmt(f)
    }
}

pub(super) fn input(input: &Input, names: &Reconciler) {
    match input {
        Input::Desired(Update::Pod(pod)) if names.pod(&pod.info.uid).is_none() => {
            info!("pod {}: added", Text(&pod.info.name));
        }
        Input::Desired(Update::PodGone(uid)) => {
            info!("{}: deleted", Subject::of(&VolumeDir::Pod(uid.clone()), names));
        }
        Input::Desired(Update::Complete) if !names.is_ready() => {
            info!("ready: the list of pods is complete");
        }
        _ => {}
    }
}

pub(super) fn mount(verb: &str, mount: &Mount, cause: Option<&Cause>, names: &Reconciler) {
    let what = match mount.position {
        Position::At | Position::Below | Position::Hidden => "",
        Position::SubPath => "a subPath ",
        Position::DeviceMap => "the device map ",
    };
    let by = cause.map(|cause| match cause.pid {
        Some(pid) => format!(" by {:?} (pid {pid})", cause.comm),
        None => format!(" by {:?}", cause.comm),
    });
    let subject = Subject::of(&mount.dir, names);
    info!("{subject}: kernel event: {what}{verb}{}", by.unwrap_or_default());
}

pub(super) fn failed(failed: &OperationFailed, names: &Reconciler) {
    let (subject, message) = (Subject::of(&failed.dir, names), Text(&failed.message));
    if failed.new {
        warn!("{subject}: {message}");
    } else {
        debug!("{subject}: {message}");
    }
}
