//! Serves a directory through bindfs, which is a real FUSE daemon.

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use anyhow::{Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::mounts::is_mounted;

/// The daemon ends with the driver, as one does that runs in its driver's container.
pub(crate) fn mount(dir: &Path, on: &Path) -> Result<()> {
    let mut command = Command::new("bindfs");
    command.arg("-f").arg(dir).arg(on).stdin(Stdio::null());
    #[expect(unsafe_code, reason = "std has no safe way to set a child's death signal")]
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    // The signal comes when the thread that started the daemon ends, so that thread stays.
    let (sender, ended) = channel();
    thread::spawn(move || sender.send(command.status()));
    while !is_mounted(on) {
        match ended.recv_timeout(Duration::from_millis(5)) {
            Err(RecvTimeoutError::Timeout) => {}
            ended => bail!("bindfs, which `backing: fuse` needs, did not mount: {ended:?}"),
        }
    }
    Ok(())
}
