//! Processes that end with the test process, however that ends.
//!
//! A parent-death signal would follow the thread that happened to start the cluster. Instead a
//! shell waits on a pipe that only the test process holds open.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Becomes the program, having left a watcher that kills their own process group.
const SERVE: &str = r#"exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-"#;
/// The second try is for files that a dying server wrote during the first.
const SWEEP: &str = r#"read -r _; wipe() { rm -rf --one-file-system -- "$1"; }
wipe "$1" || { sleep 1; wipe "$1"; }"#;

pub(crate) struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub(crate) fn start(program: &Path, arguments: &[String], log: PathBuf) -> Self {
        let output = File::create(&log).expect("the log can be created");
        let mut command = shell(SERVE, program.as_os_str());
        command.args(arguments).stderr(output);
        Self { child: command.spawn().expect("sh starts"), log }
    }

    /// Removes `dir` when it is dropped, or the test process ends.
    pub(crate) fn sweeper(dir: &Path) -> Self {
        let child = shell(SWEEP, dir.as_os_str()).spawn().expect("sh starts");
        Self { child, log: PathBuf::new() }
    }

    pub(crate) fn exited(&mut self) -> bool {
        self.child.try_wait().expect("the child is ours").is_some()
    }

    pub(crate) fn log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines = Vec::from_iter(log.lines());
        lines[lines.len().saturating_sub(15)..].join("\n")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.child.wait();
    }
}

/// A shell in a process group of its own, so that Ctrl-C leaves it to do its job.
fn shell(script: &str, first: &OsStr) -> Command {
    // Started in a test's own mount namespace, it would keep that test's mounts alive.
    let home = format!("/proc/{}/ns/mnt", std::process::id());
    let isolated = fs::read_link(&home).ok() != fs::read_link("/proc/thread-self/ns/mnt").ok();
    let mut command = Command::new(if isolated { "nsenter" } else { "sh" });
    if isolated {
        command.args([&format!("--mount={home}"), "--", "sh"]);
    }
    command.args(["-c", script, "sh"]).arg(first).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
