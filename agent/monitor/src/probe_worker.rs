//! The disposable process that touches a mount, so that the agent itself never has to.
//!
//! It is this binary under another name. It reads paths, each ended by a zero, and answers each
//! with an error number and a device number.

use std::{
    ffi::OsStr,
    io::{self, BufRead, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use nix::{
    errno::Errno,
    sys::{prctl, signal::Signal},
};
use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

/// A filesystem's major and minor device numbers.
pub(crate) type Device = (u32, u32);

const NAME: &str = "mountwarden-probe";

pub(crate) struct Worker(Child);

impl Worker {
    pub(crate) fn start() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // One that outlives the agent must not keep the agent's log open.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        command.arg0(NAME).env_clear().current_dir("/").kill_on_drop(true).spawn().map(Self)
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        self.0.id()
    }

    /// Returns 0 if the filesystem answers, ENOENT if another is there by now, and else its error.
    pub(crate) async fn ask(&mut self, path: &Path, expected: Device) -> io::Result<i32> {
        let Child { stdin: Some(questions), stdout: Some(answers), .. } = &mut self.0 else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        questions.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat()).await?;
        let errno = answers.read_i32().await?;
        let device = (answers.read_u32().await?, answers.read_u32().await?);
        Ok(if errno == 0 && device != expected { Errno::ENOENT as i32 } else { errno })
    }

    /// Resolves once it is gone, which a filesystem can put off for ever.
    pub(crate) async fn end(mut self) {
        let _ = self.0.kill().await;
    }
}

/// Moves a worker to the top of these cgroup hierarchies. A process that a filesystem never lets go
/// of would otherwise keep the agent's pod from being removed.
pub(crate) fn leave_cgroup(pid: u32, hierarchies: &[PathBuf]) {
    for top in hierarchies {
        if let Err(error) = std::fs::write(top.join("cgroup.procs"), pid.to_string()) {
            tracing::debug!("a slow probe stays in the agent's cgroup: {top:?}: {error}");
        }
    }
}

/// Serves probes if this process was started as a worker, and else returns `None`. A binary that
/// runs a monitor must call this first.
pub fn run_as_probe_worker() -> Option<ExitCode> {
    std::env::args_os().next().filter(|name| name == NAME)?;
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = prctl::set_name(c"mountwarden-prb");
    let answer = |path: io::Result<Vec<u8>>| {
        let touched = touch(OsStr::from_bytes(&path?));
        let errno = touched.err().map_or(0, |errno| errno.raw_os_error());
        let (major, minor) = touched.unwrap_or_default();
        let answer = [errno.to_be_bytes(), major.to_be_bytes(), minor.to_be_bytes()];
        let mut answers = io::stdout();
        answers.write_all(answer.as_flattened()).and_then(|()| answers.flush())
    };
    let served = io::stdin().lock().split(0).try_for_each(answer);
    Some(if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Both calls go past the kernel's caches, and neither reads a file or changes a time.
fn touch(path: &OsStr) -> rustix::io::Result<Device> {
    let flags = AtFlags::STATX_FORCE_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    let status = statx(CWD, path, flags, StatxFlags::BASIC_STATS)?;
    statfs(path).map(|_| (status.stx_dev_major, status.stx_dev_minor))
}
