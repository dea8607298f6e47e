//! The agent's settings.

use std::{path::PathBuf, time::Duration};

use mountwarden_gate::GateConfig;
use mountwarden_kube::{Options, Origin};
use mountwarden_report::LogFormat;

/// Describes the node, for a daemon and for a single check alike.
pub struct Config {
    /// The Node's name.
    pub node: String,
    /// The directory in kubelet's layout.
    pub root_dir: PathBuf,
    /// The directory of the agent's own files.
    pub state_dir: PathBuf,
    /// Where pods come from.
    pub origin: Origin,
    /// The sockets of the drivers that have no registrar.
    pub csi_endpoints: Vec<PathBuf>,
    /// A directory that holds every pod's cgroup, if the host's own is not to be used.
    pub cgroup_root: Option<PathBuf>,
    /// How long a probe waits before its filesystem counts as hung.
    pub probe_timeout: Duration,
    /// The mode, the grace and the bounds on repairs.
    pub reconciler: mountwarden_core::Config,
}

impl Config {
    /// How to start a source that writes nothing.
    pub(crate) fn source_options(&self) -> Options {
        let mut options = Options::new(self.origin.clone(), &self.node);
        if matches!(self.origin, Origin::Manifests(_)) {
            options.root_dir =
                std::path::absolute(&self.root_dir).unwrap_or_default().components().collect();
            options.bindings = mountwarden_provisioner::stored_bindings(&self.root_dir);
        }
        options
    }
}

/// The settings that only a daemon has.
pub struct DaemonConfig {
    /// How to follow the mount table.
    pub mounts: mountwarden_mounts::Options,
    /// Whether `manage` may take over pods that another manager left in the root.
    pub adopt: bool,
    /// The deadline of each CSI call.
    pub csi_timeout: Duration,
    /// The sockets of the controllers that are apart from their drivers' node services.
    pub controller_endpoints: Vec<PathBuf>,
    /// Whether to delete a provisioned volume once its claim has gone, if its class says so.
    pub delete_volumes: bool,
    /// The node's directory of FlexVolume drivers.
    pub volume_plugin_dir: PathBuf,
    /// The time between health rounds. Zero means that there are none.
    pub probe_interval: Duration,
    /// About how often to ask whether a volume in use has grown.
    pub resize_interval: Duration,
    /// Whether to keep the Node's condition `VolumeProblem`.
    pub node_condition: bool,
    /// Whether each finding is a Kubernetes Event too.
    pub events: bool,
    /// The start gate, unless it is off.
    pub start_gate: Option<GateConfig>,
    /// The form of the log's lines.
    pub log_format: LogFormat,
    /// How much disk the trace may take.
    pub trace_bytes: u64,
    /// How much of the reconciler's inputs to keep for a bundle. Zero means none.
    pub replay_log_bytes: usize,
}
