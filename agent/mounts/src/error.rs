//! Why a table can't be kept, or can't be kept by eBPF.
//!
//! Each message is complete in itself, with its cause.

use std::error::Error as StdError;
use std::{io, iter};

use crate::mountinfo::ParseError;

/// A failure to open a watcher or to catch up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// eBPF was required, and can't be used.
    #[error("cannot follow mounts with eBPF: {0}")]
    Ebpf(EbpfError),
    /// The kernel's table is not in the known format.
    #[error("cannot understand mountinfo: {0}")]
    Parse(ParseError),
    /// The calling thread is not in the watched namespace.
    #[error("cannot catch up from a thread outside the watched mount namespace")]
    ForeignThread,
    /// A system call failed.
    #[error("cannot {action}: {error}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// What the kernel answered.
        error: io::Error,
    },
}

impl Error {
    pub(crate) fn io<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::Io { action, error: error.into() }
    }
}

/// Why eBPF, or a part of it, is not in use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EbpfError {
    /// The options turned it off.
    #[error("turned off by configuration")]
    Disabled,
    /// The process lacks the privilege.
    #[error("not permitted to {0}; run as root, with CAP_SYS_ADMIN and no seccomp filter on bpf")]
    Denied(String),
    /// The kernel does not describe its own types.
    #[error("cannot use the kernel's BTF, which needs CONFIG_DEBUG_INFO_BTF and /sys: {0}")]
    Btf(String),
    /// tracefs is not mounted, and could not be opened privately.
    #[error("tracefs is not mounted, and opening it failed: {0}; mount it on /sys/kernel/tracing")]
    Tracefs(String),
    /// The kernel's statmount is absent, or can't tell all that mountinfo does.
    #[error("the kernel has no statmount that gives a mount's source (Linux 6.13 and later do)")]
    NoStatmount,
    /// The kernel refused a step.
    #[error("cannot {action}: {cause}")]
    Refused {
        /// What was tried.
        action: String,
        /// What the kernel answered.
        cause: String,
    },
}

/// Describes a failed step on one line, by its deepest cause, and tells a lack of privilege apart.
pub(crate) fn refused<E: StdError + 'static>(
    action: impl Into<String>,
) -> impl FnOnce(E) -> EbpfError {
    /// The kernel's own code, for which libc has no words.
    const ENOTSUPP: i32 = 524;
    move |error| {
        let outer: &(dyn StdError + 'static) = &error;
        let deepest =
            iter::successors(Some(outer), |&error| error.source()).last().unwrap_or(outer);
        let errno = deepest.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        log::debug!("{error}");
        let cause = match errno {
            Some(nix::libc::EPERM) => return EbpfError::Denied(action.into()),
            Some(nix::libc::E2BIG) => {
                "too many programs are attached there, or this one is too complex".into()
            }
            Some(ENOTSUPP) => "the kernel does not support it".into(),
            _ => deepest.to_string(),
        };
        EbpfError::Refused { action: action.into(), cause }
    }
}
