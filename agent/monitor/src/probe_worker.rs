//! The disposable process that touches a mount, so that the agent itself never has to.
//!
//! It is this binary under another name. It reads questions, each a letter and a path that ends
//! with a zero, and answers each with a fixed number of 64-bit words.

use std::{
    ffi::OsStr,
    io::{self, BufRead, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
    process::{ExitCode, Stdio},
};

use nix::sys::{prctl, signal::Signal};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

use crate::probe_calls::{Answer, Handle, Words};

const NAME: &str = "mountwarden-probe";
const STAT_ONLY: u8 = b's';
const CHECK_FREEZE: u8 = b'f';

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

    /// Starts the probe of a mount, and returns whether it holds the mount itself, for want of a
    /// clone. [`answer`](Self::answer) must be awaited next.
    pub(crate) async fn ask(&mut self, path: &Path, check_freeze: bool) -> io::Result<bool> {
        let questions = self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let kind = [if check_freeze { CHECK_FREEZE } else { STAT_ONLY }];
        questions.write_all(&[&kind, path.as_os_str().as_bytes(), b"\0"].concat()).await?;
        Ok(self.read().await? != 0)
    }

    /// After `check_freeze`, [`thawed`](Self::thawed) must be awaited next.
    pub(crate) async fn answer(&mut self) -> io::Result<Answer> {
        let mut words = Words::default();
        for word in &mut words {
            *word = self.read().await?;
        }
        Ok(Answer::from_words(words))
    }

    /// Resolves once the filesystem that was last asked about is not frozen.
    pub(crate) async fn thawed(&mut self) -> io::Result<()> {
        self.read().await.map(drop)
    }

    async fn read(&mut self) -> io::Result<u64> {
        self.0.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.read_u64().await
    }

    /// Whether it waits for a FUSE daemon that has never answered the kernel's first request.
    pub(crate) fn awaits_fuse_init(&self) -> bool {
        let wchan = self.pid().and_then(|pid| std::fs::read(format!("/proc/{pid}/wchan")).ok());
        wchan.is_some_and(|function| function.starts_with(b"fuse_get_req"))
    }

    /// Resolves once it is gone, which a filesystem can put off for ever.
    pub(crate) async fn end(mut self) {
        let _ = self.0.kill().await;
    }
}

/// Serves probes if this process was started as a worker, and else returns `None`. A binary that
/// runs a monitor must call this first.
pub fn run_as_probe_worker() -> Option<ExitCode> {
    std::env::args_os().next().filter(|name| name == NAME)?;
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = prctl::set_name(c"mountwarden-prb");
    let served = io::stdin().lock().split(0).try_for_each(|question| serve(&question?));
    Some(if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn serve(question: &[u8]) -> io::Result<()> {
    let (&kind, path) = question.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let send = |words: &[u64]| {
        let mut answers = io::stdout().lock();
        words.iter().try_for_each(|word| answers.write_all(&word.to_be_bytes()))?;
        answers.flush()
    };
    let mount = Handle::open(OsStr::from_bytes(path));
    send(&[mount.as_ref().is_ok_and(|mount| !mount.is_clone).into()])?;
    let answer = mount.as_ref().map_or_else(Answer::of_lookup, Handle::stat);
    send(&answer.into_words())?;
    if kind == CHECK_FREEZE {
        if let Ok(mount) = mount {
            mount.await_thaw();
        }
        send(&[0])?;
    }
    Ok(())
}
