//! What can go wrong on disk. Each message says what was tried, on what, and what to do.

use std::{
    ffi::OsString,
    fmt, io,
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use crate::layout::KUBELET_SOCKET;

/// How many of a directory's entries a message names.
const NAMES_SHOWN: usize = 5;

/// The result of work on disk.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure on disk. Its message is complete, and quotes paths escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("can't {action} {path:?}: {}", explain(.cause))]
    Io {
        /// What was tried.
        action: &'static str,
        /// The path that it was tried on.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The request would do harm, or makes no sense.
    #[error("won't {action} {path:?}: {reason}")]
    Refused {
        /// What was asked.
        action: &'static str,
        /// The path that it was asked for.
        path: PathBuf,
        /// Why not, and what to do.
        reason: &'static str,
    },
    /// A mount blocks the step.
    #[error("something is mounted on {0:?}, so it is left alone until that is unmounted")]
    Mounted(PathBuf),
    /// A symlink or file lies where the layout has a directory.
    #[error("{0:?} should be a directory, but is a file or a symlink: move it out of the way")]
    NotADirectory(PathBuf),
    /// An entry's name has no place in the layout.
    #[error("{0:?} is not named as kubelet's layout names things, so it is left alone")]
    OddName(PathBuf),
    /// A directory can't go, because it holds files that may not be removed.
    #[error("{path:?} still holds {}: look at that, and move or delete it by hand", list(.names))]
    Remains {
        /// The directory.
        path: PathBuf,
        /// What it holds.
        names: Vec<OsString>,
    },
    /// An `emptyDir` holds this file, among others perhaps.
    #[error(
        "an emptyDir holds {0:?}, which would be erased with the pod; the annotation \
         mountwarden/safe-to-evict allows it"
    )]
    Scratch(PathBuf),
    /// A second manager holds the root.
    #[error("another mountwarden already manages {0:?}: stop it, or choose another --root-dir")]
    Held(PathBuf),
    /// A kubelet runs on the root.
    #[error(
        "{root:?} belongs to a running kubelet ({kubelet}), and two managers would remove each \
         other's mounts: use --mode observe, stop the kubelet, or choose another --root-dir"
    )]
    LiveKubelet {
        /// The root.
        root: PathBuf,
        /// How the kubelet was found.
        kubelet: Kubelet,
    },
    /// The root has pods that another manager set up.
    #[error(
        "{0:?} has pods that mountwarden did not set up, and managing it would release their \
         volumes: pass --adopt to take them over, or choose another --root-dir"
    )]
    NotAdopted(PathBuf),
    /// The root's marker is of a later format.
    #[error("{path:?} has format {version}, from a later mountwarden: run that release instead")]
    NewerFormat {
        /// The marker.
        path: PathBuf,
        /// The marker's version.
        version: u64,
    },
}

/// How a running kubelet was detected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kubelet {
    /// The kubelet's socket in the root takes connections. This also finds one that is embedded in
    /// another program, or in another PID namespace.
    Socket,
    /// The process with this id is a kubelet, and the root is its own.
    Process(u32),
}

impl fmt::Display for Kubelet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket => write!(f, "it listens on {KUBELET_SOCKET}"),
            Self::Process(pid) => write!(f, "process {pid}"),
        }
    }
}

impl Error {
    /// The kernel's error number, if a system call failed.
    pub(crate) fn errno(&self) -> Option<Errno> {
        match self {
            Self::Io { cause, .. } => Errno::from_io_error(cause),
            _ => None,
        }
    }

    pub(crate) fn io(action: &'static str, path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Io { action, path: path.into(), cause: cause.into() }
    }

    pub(crate) fn refused(action: &'static str, path: &Path, reason: &'static str) -> Self {
        Self::Refused { action, path: path.into(), reason }
    }
}

/// Names what a system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path, cause))
    }
}

fn explain(cause: &io::Error) -> String {
    let advice = match Errno::from_io_error(cause) {
        Some(Errno::NOSPC) => "the disk is full; free some space or inodes on it",
        Some(Errno::DQUOT) => "the disk quota is used up; free some space or raise it",
        Some(Errno::ROFS) => {
            "the disk is read-only; check the kernel's log, and remount it writable"
        }
        Some(Errno::IO) => "the disk reports an error; check the kernel's log",
        Some(Errno::ACCESS | Errno::PERM) => "it is not permitted; run as root, or privileged",
        Some(Errno::BUSY) => "it is in use; find what holds it, or is mounted on or in it",
        Some(Errno::NOSYS) => {
            "a system call is missing; this takes Linux 5.10, and no filter on it"
        }
        _ => return cause.to_string(),
    };
    format!("{advice} [{cause}]")
}

fn list(names: &[OsString]) -> String {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
