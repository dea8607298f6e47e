//! What a process has used, by the kernel's own counts.

use std::{fs, thread, time::Duration};

use nix::{time::ClockId, unistd::Pid};

/// The seconds of CPU that all of a process's threads have had.
pub(crate) fn cpu(pid: u32) -> f64 {
    seconds(ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed())).unwrap())
}

/// The same for the calling thread.
pub(crate) fn own_cpu() -> f64 {
    seconds(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

fn seconds(clock: ClockId) -> f64 {
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

/// Waits until a process has used under 2% of a core for half a second.
pub(crate) fn await_quiet(pid: u32) {
    loop {
        let before = cpu(pid);
        thread::sleep(Duration::from_millis(500));
        if cpu(pid) - before < 0.01 {
            return;
        }
    }
}

fn field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.split_once(':'));
    line.unwrap_or_default().1.trim().trim_end_matches(" kB").into()
}

fn status(pid: u32, name: &str) -> f64 {
    field(&format!("/proc/{pid}/status"), name).parse().unwrap()
}

/// Its resident memory in MiB, its program's own pages included.
pub(crate) fn resident(pid: u32) -> f64 {
    status(pid, "VmRSS") / 1024.0
}

/// The part of that which is no file's.
pub(crate) fn anonymous(pid: u32) -> f64 {
    status(pid, "RssAnon") / 1024.0
}

/// The most that has been resident.
pub(crate) fn peak(pid: u32) -> f64 {
    status(pid, "VmHWM") / 1024.0
}

pub(crate) fn threads(pid: u32) -> f64 {
    status(pid, "Threads")
}

pub(crate) fn descriptors(pid: u32) -> f64 {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64
}

pub(crate) fn cores() -> usize {
    thread::available_parallelism().unwrap().get()
}

pub(crate) fn machine() -> String {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    format!(
        "{} cores of {}, Linux {}",
        cores(),
        field("/proc/cpuinfo", "model name"),
        release.trim()
    )
}
