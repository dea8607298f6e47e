//! Why the agent can't start, or must stop.

use std::path::PathBuf;

/// Each of these ends the agent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The start gate has no thread.
    #[error("can't start the start gate")]
    Gate(#[source] std::io::Error),
    /// The source of pods can't be used.
    #[error(transparent)]
    Source(#[from] mountwarden_kube::Error),
    /// The root can't be used, or a kubelet has it.
    #[error(transparent)]
    Disk(#[from] mountwarden_disk::Error),
    /// The mount table can't be followed.
    #[error(transparent)]
    Mounts(#[from] mountwarden_node::WatchError),
    /// The drivers' registry can't be followed.
    #[error(transparent)]
    Registry(#[from] mountwarden_csi::StartError),
    /// A kubelet renews this Node's Lease, which the second field describes.
    #[error(
        "Node {0:?} belongs to a running kubelet ({1}), and two managers would undo each other's \
         work: use --mode observe, stop the kubelet and let its Lease run out, or choose another \
         --node-name"
    )]
    KubeletLease(String, String),
    /// A task has panicked.
    #[error("a task was cut short by a bug")]
    Panic(#[from] tokio::task::JoinError),
    /// A check has no root to look at.
    #[error("{0:?} is no directory: name kubelet's with --root-dir")]
    NoRoot(PathBuf),
    /// A check was given a directory that is no kubelet's root.
    #[error("{0}")]
    NotARoot(String),
    /// A check can't read the source of pods that it was given.
    #[error("can't read the node's pods: {0}")]
    NoPods(String),
}
