//! The checks of the kernel, the process's rights, and the root.

use std::{fs, path::Path};

use mountwarden_core::PodUid;
use mountwarden_disk::{Access, CgroupError, Cgroups, Disk};
use mountwarden_host::{Namespace, ProcSnapshot};
use mountwarden_mounts::{ActiveSource, EbpfError, ReportedCalls, Watcher};
use nix::unistd::{AccessFlags, access};
use rustix::{
    fs::{CWD, Mode as FileMode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

use super::verdict::{
    Status::{self, Failed, Warning},
    Verdict, ok,
};
use crate::args::{Mode, NodeArgs};

const OLDEST: [u32; 2] = [5, 10];

/// What an observer can do without is only a warning to it.
fn unless_observing(mode: Mode) -> Status {
    if mode == Mode::Observe { Warning } else { Failed }
}

pub(super) fn kernel() -> Verdict {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    let linux = format!("Linux {}", release.trim());
    match openat2(CWD, "/", OFlags::PATH, FileMode::empty(), ResolveFlags::empty()) {
        Err(Errno::NOSYS) => Warning.because(
            format!("{linux} has no openat2, so a look at the root can wait on a dead NFS server"),
            "use Linux 5.10 or later, and let seccomp allow openat2",
        ),
        Err(errno) => {
            Failed.because(format!("{linux} refuses openat2: {errno}"), "let seccomp allow it")
        }
        Ok(_) if numbers.take(2).lt(OLDEST) => Warning
            .because(format!("{linux} is older than any that was tested"), "use 5.10 or later"),
        Ok(_) => ok(linux),
    }
}

/// Loads the programs, as the agent would, and unloads them.
pub(super) fn mount_events(node: &NodeArgs) -> Verdict {
    let remedy = "see the reason given, or choose another --mount-events or --call-probes";
    let watcher = match Watcher::open_lazily(node.kernel.options(ReportedCalls::Preparations)) {
        Ok(watcher) => watcher,
        Err(error) => return Failed.because(error, remedy),
    };
    match watcher.source() {
        source @ ActiveSource::Mountinfo { why } if *why != EbpfError::Disabled => Warning.because(
            format!("{source}, so no event names its process"),
            "run privileged on a kernel with BTF; a confined agent needs kernel.perf_event_paranoid at 2 or less",
        ),
        source @ ActiveSource::Tracepoints { .. } => Warning.because(
            format!("{source}, so an event's cost grows with the table"),
            "use a kernel that allows fentry, or Linux 6.15 or later with CAP_SYS_ADMIN; a node with under a thousand mounts hardly notices",
        ),
        source => ok(source),
    }
}

pub(super) fn privileges(mode: Mode) -> Verdict {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let reading = [(2, "CAP_DAC_READ_SEARCH"), (19, "CAP_SYS_PTRACE")];
    let changing =
        [(0, "CAP_CHOWN"), (1, "CAP_DAC_OVERRIDE"), (3, "CAP_FOWNER"), (21, "CAP_SYS_ADMIN")];
    let needed = reading.iter().chain(changing.iter().filter(|_| mode != Mode::Observe));
    let lacking = Vec::from_iter(
        needed.filter(|(bit, _)| held.unwrap_or(0) >> bit & 1 == 0).map(|(_, name)| *name),
    );
    if lacking.is_empty() {
        return ok("it has each capability that the mode needs");
    }
    Failed.because(
        format!("it lacks {}", lacking.join(", ")),
        "run it as root, or in a privileged pod",
    )
}

pub(super) fn processes(node: &NodeArgs, mode: Mode) -> Verdict {
    let Some(hidden) = ProcSnapshot::take().hidden_processes() else {
        return ok("the host's processes are in sight");
    };
    let holds_repairs = mode == Mode::Repair && node.cgroup_root.is_none();
    let text = hidden.to_string();
    let (detail, remedy) = text.split_once("; ").unwrap_or((&text, "run privileged"));
    (if holds_repairs { Failed } else { Warning }).because(detail, remedy)
}

pub(super) fn cgroups(node: &NodeArgs, mode: Mode) -> Verdict {
    let checked =
        PodUid::new("none").map(|pod| Cgroups::new(node.cgroup_root.clone()).check_empty(&pod));
    match checked {
        Ok(Err(CgroupError::CannotLook { path, reason })) => {
            let (detail, remedy) =
                reason.split_once("; ").unwrap_or((&reason, "check --cgroup-root"));
            unless_observing(mode)
                .because(format!("no pod can be shown to have ended: {path:?}: {detail}"), remedy)
        }
        _ => ok("they show whether a pod still has processes"),
    }
}

pub(super) fn root(NodeArgs { root_dir: root, state_dir, .. }: &NodeArgs, mode: Mode) -> Verdict {
    let disk = match Disk::open(root, state_dir, "", Access::ReadOnly) {
        Ok(disk) => disk,
        Err(error) => {
            return Failed.because(error, "name a directory with --root-dir, and run as root");
        }
    };
    let (scan, writable) = (disk.scan(), is_writable(root));
    match (mode, disk.live_kubelet()) {
        (Mode::Manage, Some(kubelet)) => Failed.because(
            format!("{root:?} belongs to a running kubelet ({kubelet})"),
            "use --mode observe, stop the kubelet, or choose another --root-dir",
        ),
        (Mode::Observe | Mode::Repair, _) if !root.exists() => {
            Failed.because(format!("{root:?} does not exist"), "name kubelet's with --root-dir")
        }
        (Mode::Observe | Mode::Repair, _)
            if let Some(why) = mountwarden_disk::why_no_root(root) =>
        {
            Failed.because(why, "kubelet's own --root-dir shows where its root is")
        }
        (Mode::Repair | Mode::Manage, _) if !writable => Failed
            .because(format!("{root:?} can't be written"), "mount it writable, and run as root"),
        _ => match scan.problems.first() {
            Some(problem) => {
                Warning.because(problem, "`mountwarden check` lists all that can't be read")
            }
            None => {
                ok(format!("{root:?} has {} volume and pod directories", scan.volume_dirs.len()))
            }
        },
    }
}

pub(super) fn propagation(node: &NodeArgs, mode: Mode) -> Verdict {
    let root = nearest(&node.root_dir).canonicalize().unwrap_or_default();
    let (proc, own) = (ProcSnapshot::take(), Namespace::id_of(std::process::id()).ok());
    let here = proc.namespaces().find(|namespace| Some(namespace.id()) == own);
    let Some(mount) = here.and_then(|namespace| namespace.mount_for(&root)) else {
        return Warning.because("the root's mount can't be found", "check that /proc is mounted");
    };
    let (at, given) = (&mount.target, node.root_dir.display());
    let share = format!("mount --bind {given} {given} && mount --make-rshared {given}");
    match (mount.propagation.shared, mount.propagation.master, mode) {
        (Some(_), ..) => ok(format!("the root is on {at:?}, which is shared")),
        (_, Some(_), Mode::Observe) => ok(format!("the root is on {at:?}, which follows the host")),
        (.., Mode::Manage) => Warning.because(
            format!("the root is on {at:?}, which is not shared, so a driver in a container can't mount there"),
            share,
        ),
        (_, Some(_), _) => Failed.because(
            format!("the root is on {at:?}, from which no unmount reaches the host"),
            "give its volumeMount `mountPropagation: Bidirectional`",
        ),
        _ if Namespace::id_of(1).ok() == own && proc.hidden_processes().is_none() => Warning.because(
            format!("the root is on {at:?}, which is not shared, as a kubelet in this namespace would make it"),
            "if kubelet has a mount namespace of its own, name that with --mount-namespace",
        ),
        _ => Failed.because(
            format!("the root is on {at:?}, which is private: it misses the host's mounts, and pins its volumes"),
            "give its volumeMount `mountPropagation: HostToContainer`, or pass --mount-namespace 1",
        ),
    }
}

pub(super) fn state(NodeArgs { state_dir, .. }: &NodeArgs) -> Verdict {
    if is_writable(state_dir) {
        return ok(format!("{state_dir:?} can be written"));
    }
    Warning.because(
        format!("{state_dir:?} can't be written, so no history outlasts a restart"),
        "choose another --state-dir, or run as root",
    )
}

/// As much of a path as exists.
fn nearest(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."))
}

/// Whether a directory can be written, or made.
fn is_writable(dir: &Path) -> bool {
    nearest(dir).is_dir() && access(nearest(dir), AccessFlags::W_OK).is_ok()
}
