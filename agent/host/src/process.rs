//! One process, as `/proc` names it.

use std::{fmt, fs, path::PathBuf};

use crate::Owner;

/// A process of the host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    /// The process id, in the reader's PID namespace.
    pub pid: u32,
    /// The command's name, which the process chooses itself.
    pub comm: String,
    /// The process's pod and container.
    pub owner: Owner,
}

impl Process {
    /// Reads a process, or returns `None` if it has exited.
    pub fn of(pid: u32) -> Option<Self> {
        let comm = fs::read(entry(pid, "comm")).ok()?;
        let comm = String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm)).into();
        Some(Self { pid, comm, owner: Owner::of_pid(pid)? })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.comm, self.pid)
    }
}

pub(crate) fn entry(pid: u32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

/// The entries of a directory that are numbers: processes, threads or descriptors.
pub(crate) fn numbered(dir: impl Into<PathBuf>) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(dir.into()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The value of a `name: value` line, as in `status` and `fdinfo`.
pub(crate) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}
