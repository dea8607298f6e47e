//! A child process that never outlives its test.

use std::{
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
};

use nix::{
    sys::{
        prctl,
        signal::{self, Signal},
    },
    unistd::{Pid, getpid, getppid},
};

const TAIL_LINES: usize = 60;

/// A running program. It is killed on drop, and by the kernel if the test itself is killed.
#[derive(Debug)]
pub struct Process {
    child: Child,
    name: String,
    log: PathBuf,
    /// The child's parent thread lives as long as this does.
    _parent: mpsc::Sender<()>,
}

impl Process {
    /// Starts `command` in the calling thread's namespaces, appending both its outputs to `log`.
    #[track_caller]
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let name = command.get_program().display().to_string();
        match redirect(command, log).and_then(|()| spawn_tied(command)) {
            Ok((child, parent)) => Self { child, name, log: log.into(), _parent: parent },
            Err(error) => panic!("can't start {name} with the log {}: {error}", log.display()),
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal, unless it has exited.
    pub fn signal(&mut self, signal: Signal) {
        if self.exited().is_none() {
            let pid = Pid::from_raw(self.pid().cast_signed());
            signal::kill(pid, signal).expect("a child takes a signal");
        }
    }

    /// Kills it with SIGKILL, and waits until it is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits for it to exit, and panics if that takes longer than [`PATIENCE`](crate::PATIENCE).
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        crate::eventually(&format!("{} exits", self.name), || self.exited())
    }

    /// How it ended, or `None` while it runs.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child can be waited for")
    }

    /// All that its log holds so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
            eprintln!("---- the end of the log of {} ----\n{tail}", self.name);
        }
    }
}

fn redirect(command: &mut Command, log: &Path) -> io::Result<()> {
    let log = File::options().create(true).append(true).open(log)?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    Ok(())
}

/// The kernel's parent-death signal follows the *thread* that forked. The caller's may be a pool's
/// and end early, so each child gets a parent thread of its own.
fn spawn_tied(command: &mut Command) -> io::Result<(Child, mpsc::Sender<()>)> {
    die_with_parent(command);
    let mut lent = std::mem::replace(command, Command::new(""));
    let (report, reported) = mpsc::channel();
    let (keep, kept) = mpsc::channel();
    thread::spawn(move || {
        let child = lent.spawn();
        let _ = report.send((lent, child));
        let _ = kept.recv();
    });
    let (returned, child) = reported.recv().map_err(io::Error::other)?;
    *command = returned;
    Ok((child?, keep))
}

#[expect(unsafe_code, reason = "only the child can ask for its parent-death signal")]
fn die_with_parent(command: &mut Command) {
    let test = getpid();
    let ask = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The test may have died just before. In a new PID namespace the parent shows as 0.
        let orphaned = ![test, Pid::from_raw(0)].contains(&getppid());
        if orphaned { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    };
    // SAFETY: between fork and exec, `ask` makes two system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(ask) };
}
