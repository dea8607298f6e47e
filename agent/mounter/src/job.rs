//! The disposable process's side: it reads one job as JSON, does it, and writes the result.

use std::{io, path::PathBuf, process::ExitCode};

use serde::{Deserialize, Serialize};

use crate::{
    container::{Replacement, replace},
    dead,
    error::{Doing, Result},
    plugin::{PluginJob, Unmount},
};

pub(crate) const NAME: &str = "mountwarden-mount";

/// It has no `Debug`, since a plugin's options may be secrets.
#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    UnmountDead(Vec<PathBuf>),
    Replace(Box<Replacement>),
    MountPlugin(Box<PluginJob>),
    Unmount(Unmount),
}

/// Whether the job has changed anything, or why it has failed.
pub(crate) type Answer = Result<bool, String>;

/// Does a job if this process was started for one, and else returns `None`. A binary that has a
/// [`Mounter`](crate::Mounter) must call this first, before it starts any thread.
pub fn run_as_helper() -> Option<ExitCode> {
    std::env::args_os().next().filter(|name| name == NAME)?;
    // A trace would name the caller of each mount "exe", after `/proc/self/exe`.
    _ = std::fs::write("/proc/self/comm", "mountwarden");
    let job = serde_json::from_reader(io::stdin().lock()).doing("read the job");
    let answer: Answer = job.and_then(run).map_err(|error| error.to_string());
    // The job is finished even if the agent has been killed meanwhile, and nobody reads this.
    Some(
        serde_json::to_writer(io::stdout(), &answer)
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    )
}

fn run(job: Job) -> Result<bool> {
    match job {
        Job::UnmountDead(paths) => dead::unmount_all(&paths),
        Job::Replace(replacement) => replace(&replacement),
        Job::MountPlugin(job) => job.run().map(|()| true),
        Job::Unmount(job) => job.run().map(|()| true),
    }
}
