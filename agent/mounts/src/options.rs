//! How a watcher is asked to follow the kernel, and how it does.

use std::fmt;

use crate::EbpfError;

/// Where the events of changes should come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// eBPF where it works, and otherwise mountinfo.
    #[default]
    Auto,
    /// eBPF, or an error.
    Ebpf,
    /// The kernel's wake-up on mountinfo, which needs no privilege.
    Mountinfo,
}

/// Where eBPF meets the system calls that change mounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallProbes {
    /// At their tracepoints. While any is in use, each system call on the machine takes the
    /// kernel's slower way in and out.
    #[default]
    Tracepoints,
    /// At their own functions, which costs other calls nothing. Where the kernel refuses that, at
    /// the tracepoints.
    Fentry,
    /// With fentry, else with kprobes, else at the tracepoints. Only those cost other calls
    /// anything.
    Auto,
}

/// Which calls [`Watcher::take_calls`](crate::Watcher::take_calls) gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReportedCalls {
    /// Those that can change a table, if they are made in the watched namespace, change it from
    /// outside, or fail.
    #[default]
    Changes,
    /// Also the calls by which a privileged caller of the new mount API prepares a change, in any
    /// namespace.
    Preparations,
    /// Every call of every namespace.
    All,
}

/// The settings of [`Watcher::open`](crate::Watcher::open). Fill in the rest with
/// `..Options::default()`, since more may be added.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where the events of changes should come from.
    pub source: Source,
    /// The size of the ring buffer, which is rounded up to a power of two of at least a page.
    pub ring_bytes: u32,
    /// Whether to hook the kernel functions that name the changed mounts.
    pub hooks: bool,
    /// Whether fanotify may name them, where the hooks don't. Without either, eBPF only reports the
    /// calls.
    pub fanotify: bool,
    /// Where eBPF meets the calls.
    pub calls: CallProbes,
    /// Which calls are reported.
    pub reported: ReportedCalls,
}

impl Default for Options {
    fn default() -> Self {
        let (source, calls, reported) = Default::default();
        Self { source, ring_bytes: 1 << 20, hooks: true, fanotify: true, calls, reported }
    }
}

/// How a watcher follows the kernel. It displays as a phrase for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActiveSource {
    /// eBPF names each changed mount, and statmount describes it.
    Hooks,
    /// eBPF names each changed mount, and describes it too. Only
    /// [`Watcher::open_lazily`](crate::Watcher::open_lazily) takes this way.
    HooksAlone,
    /// fanotify names each mount that comes, goes or moves, and eBPF reports the calls.
    Fanotify {
        /// Why the hooks are not in use.
        why: EbpfError,
    },
    /// eBPF reports the calls, and each burst of them costs a fetch of the whole table.
    Tracepoints {
        /// Whether that is done with listmount and statmount, rather than mountinfo.
        statmount: bool,
        /// Why the hooks are not in use.
        why: EbpfError,
    },
    /// Each wake-up on mountinfo costs a read of it.
    Mountinfo {
        /// Why eBPF is not in use.
        why: EbpfError,
    },
}

impl ActiveSource {
    /// `ebpf` or `mountinfo`.
    #[must_use]
    pub fn name(&self) -> &'static str {
        if self.is_ebpf() { "ebpf" } else { "mountinfo" }
    }

    /// Whether eBPF is in use.
    #[must_use]
    pub fn is_ebpf(&self) -> bool {
        self.why_not_ebpf().is_none()
    }

    /// Why eBPF is not in use, if it isn't.
    #[must_use]
    pub fn why_not_ebpf(&self) -> Option<&EbpfError> {
        match self {
            Self::Mountinfo { why } => Some(why),
            Self::Hooks | Self::HooksAlone | Self::Fanotify { .. } | Self::Tracepoints { .. } => {
                None
            }
        }
    }
}

impl fmt::Display for ActiveSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hooks => f.write_str("eBPF hooks and statmount"),
            Self::HooksAlone => f.write_str("eBPF hooks alone"),
            Self::Fanotify { why } => write!(f, "eBPF, fanotify and statmount (no hooks: {why})"),
            Self::Tracepoints { why, statmount } => {
                let details = if *statmount { "statmount" } else { "mountinfo" };
                write!(f, "eBPF and {details} (no hooks: {why})")
            }
            Self::Mountinfo { why } => write!(f, "mountinfo (no eBPF: {why})"),
        }
    }
}
