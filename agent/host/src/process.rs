//! One process, as `/proc` names it.

use std::{
    fmt, fs,
    path::PathBuf,
    time::{Duration, SystemTime},
};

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

/// The processes that have `/dev/fuse` open, other than by an unusually high descriptor.
pub fn fuse_daemons() -> Vec<u32> {
    const DESCRIPTORS: usize = 256;
    let is_daemon = |pid: &u32| {
        let links = numbered(entry(*pid, "fd")).take(DESCRIPTORS);
        let mut files = links.filter_map(|fd| fs::read_link(entry(*pid, &format!("fd/{fd}"))).ok());
        files.any(|file| file.ends_with("dev/fuse"))
    };
    numbered("/proc").filter(is_daemon).collect()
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

/// When a process started, by the wall clock.
pub(crate) fn start_time(pid: u32) -> Option<SystemTime> {
    /// `USER_HZ` is 100 on every architecture that Kubernetes runs on.
    const TICK_MILLIS: u64 = 10;
    Some(boot_time()? + Duration::from_millis(Start::of(pid)?.ticks * TICK_MILLIS))
}

pub(crate) fn boot_time() -> Option<SystemTime> {
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    Some(
        SystemTime::now()
            - Duration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?).ok()?,
    )
}

/// The fields `ppid` and `starttime` of `/proc/<pid>/stat`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Start {
    pub(crate) parent: u32,
    pub(crate) ticks: u64,
}

impl Start {
    pub(crate) fn of(pid: u32) -> Option<Self> {
        Self::parse(&fs::read(entry(pid, "stat")).ok()?)
    }

    fn parse(stat: &[u8]) -> Option<Self> {
        // The command's name comes before these fields, in parentheses, and may hold any byte.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let fields = Vec::from_iter(str::from_utf8(after_name).ok()?.split_ascii_whitespace());
        Some(Self { parent: fields.get(1)?.parse().ok()?, ticks: fields.get(19)?.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commands_name_cannot_pass_for_the_fields_after_it() {
        let stat =
            b"9 (a) S 1 \xff) S 7 9 9 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 4242 5500 224\n";
        assert_eq!(Start::parse(stat), Some(Start { parent: 7, ticks: 4242 }));
    }
}
