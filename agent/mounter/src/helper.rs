//! The agent's side of a disposable process.

use std::{io, path::PathBuf, process::Stdio, time::Duration};

use mountwarden_disk::Cgroups;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::{
    error::{Doing, Error, Result},
    job::{Answer, Job, NAME},
};

/// Runs a job, and returns whether it has changed anything.
///
/// The process leaves the agent's cgroup for the top of `hierarchies` before it is given the job. So
/// it finishes even if the agent's pod is killed, and a FUSE daemon that it starts lives on.
pub(crate) async fn run(job: &Job, hierarchies: &[PathBuf], deadline: Duration) -> Result<bool> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).env_clear().current_dir("/").process_group(0);
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().doing("start a process")?;
    let (pid, input) = (child.id(), child.stdin.take());
    pid.into_iter().for_each(|pid| Cgroups::move_to_top(pid, hierarchies));
    let work = async {
        input.ok_or(io::ErrorKind::BrokenPipe)?.write_all(&serde_json::to_vec(job)?).await?;
        child.wait_with_output().await
    };
    let mut work = std::pin::pin!(work);
    let Ok(output) = timeout(deadline, &mut work).await else {
        // It has not been waited for, so its id is still its own.
        if let Some(group) = pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        return Err(Error::TimedOut(deadline));
    };
    let output = output.doing("run a process")?;
    let answer = serde_json::from_slice::<Answer>(&output.stdout);
    let ended = || format!("the process that did it ended with {}", output.status);
    answer.unwrap_or_else(|_| Err(ended())).map_err(Error::Failed)
}
