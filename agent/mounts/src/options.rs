//! How a watcher is asked to follow the kernel, and how it does.

use std::fmt;

use crate::EbpfError;

/// Where news of changes should come from.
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

/// The settings of [`Watcher::open`](crate::Watcher::open). Fill in the rest with
/// `..Options::default()`, since more may be added.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where news of changes should come from.
    pub source: Source,
    /// The size of the ring buffer, which is rounded up to a power of two of at least a page.
    pub ring_bytes: u32,
    /// Whether to hook the kernel functions that name the changed mounts. Without them, eBPF uses
    /// only the tracepoints.
    pub hooks: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { source: Source::Auto, ring_bytes: 1 << 20, hooks: true }
    }
}

/// How a watcher follows the kernel. It displays as a phrase for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActiveSource {
    /// eBPF names each changed mount, and statmount describes it.
    Hooks,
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
            Self::Hooks | Self::Tracepoints { .. } => None,
        }
    }
}

impl fmt::Display for ActiveSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hooks => f.write_str("eBPF hooks and statmount"),
            Self::Tracepoints { why, statmount } => {
                let details = if *statmount { "statmount" } else { "mountinfo" };
                write!(f, "eBPF tracepoints and {details} (no hooks: {why})")
            }
            Self::Mountinfo { why } => write!(f, "mountinfo (no eBPF: {why})"),
        }
    }
}
