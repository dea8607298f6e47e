//! Where desired state comes from, and the settings of a [`Source`](crate::Source).

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use crate::claims::Bindings;

/// Where desired state comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// A watched folder of manifests.
    Manifests(PathBuf),
    /// The API server of this kubeconfig's current context.
    Kubeconfig(PathBuf),
    /// The API server of the cluster that this runs in, or else the one that kubectl would use.
    Infer,
    /// The API server of the cluster that this runs in, with the service account in this folder.
    ServiceAccount(PathBuf),
    /// None: no pod is ever known, and the list of pods is never complete.
    Nothing,
}

/// How to start a [`Source`](crate::Source).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where desired state comes from.
    pub origin: Origin,
    /// This node's name.
    pub node: String,
    /// Whether the agent is the node's volume manager, and so writes the Node, the CSINode and
    /// claims' statuses. Off by default.
    pub write_status: bool,
    /// About how often each claim in use is checked for expansion. Five minutes by default.
    pub expansion_period: Duration,
    /// How long a watch may be silent, at least, before it is opened again. 150 seconds by
    /// default, since a cluster in which anything changes sends a bookmark every minute.
    pub watch_silence: Duration,
    /// How often a repeated Event's count is brought up to date. Five minutes by default.
    pub event_period: Duration,
    /// Whether volumes may be mounted with an SELinux label. By default, whether SELinux is on.
    pub selinux: bool,
    /// Where to note which mount holds the manifests, for the next run. By default, nowhere.
    pub state_dir: Option<PathBuf>,
    /// The agent's root, which with the node's name makes the names of provisioned volumes unique.
    pub root_dir: PathBuf,
    /// What earlier runs have bound the claims of a folder to.
    pub bindings: Bindings,
}

impl Options {
    /// The defaults, which write nothing.
    pub fn new(origin: Origin, node: impl Into<String>) -> Self {
        Self {
            origin,
            node: node.into(),
            write_status: false,
            expansion_period: Duration::from_secs(300),
            watch_silence: Duration::from_secs(150),
            event_period: Duration::from_secs(300),
            selinux: Path::new("/sys/fs/selinux/enforce").exists(),
            state_dir: None,
            root_dir: PathBuf::new(),
            bindings: Bindings::new(),
        }
    }
}
