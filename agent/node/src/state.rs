//! The state that the main loop owns, and that its subscribers read.

use std::{sync::Arc, time::Duration};

use mountwarden_audit::NodeView;
use mountwarden_core::{Mode, Reconciler};
use mountwarden_disk::{Cgroups, Disk, Layout};
use mountwarden_kube::Source;

use crate::{
    clock::Clock,
    mount_watcher::{MountStats, MountWatcher},
};

/// What the main loop knows of the node. A snapshot has [`MountStats`] in place of the watcher.
#[derive(Clone)]
pub struct NodeState<M = MountWatcher> {
    /// What the agent may do.
    pub mode: Mode,
    /// The Node's name.
    pub node: String,
    /// False for `check`, which looks once and writes nothing.
    pub is_daemon: bool,
    /// How long a passing state lasts before it is a finding. It is zero for `check`.
    pub grace: Duration,
    /// The time between health rounds. Zero means that there are none.
    pub probe_interval: Duration,
    /// The reconciler's time.
    pub clock: Clock,
    /// The stores and the planner. The loop copies them only to change what a reader still holds.
    pub reconciler: Arc<Reconciler>,
    /// The live mount table.
    pub mounts: M,
    /// The paths under the root.
    pub layout: Layout,
    /// The root on disk.
    pub disk: Arc<Disk>,
    /// The pods' cgroups.
    pub cgroups: Cgroups,
    /// The API server or the manifests.
    pub source: Source,
    /// Only a manager with manifests has one.
    pub provisioner: Option<mountwarden_provisioner::Handle>,
}

impl NodeState {
    /// Returns the state for a snapshot, at a cost that does not grow with the node.
    pub fn share(&self) -> NodeState<MountStats> {
        let watcher = self.mounts.watcher();
        NodeState {
            mode: self.mode,
            node: self.node.clone(),
            is_daemon: self.is_daemon,
            grace: self.grace,
            probe_interval: self.probe_interval,
            clock: self.clock,
            reconciler: self.reconciler.clone(),
            mounts: MountStats {
                count: watcher.table().len(),
                source: watcher.source().clone(),
                counters: watcher.counters(),
            },
            layout: self.layout.clone(),
            disk: self.disk.clone(),
            cgroups: self.cgroups.clone(),
            source: self.source.clone(),
            provisioner: self.provisioner.clone(),
        }
    }

    /// The part that an audit reads.
    pub fn view(&self) -> NodeView<'_> {
        NodeView {
            table: self.mounts.watcher().table(),
            layout: &self.layout,
            reconciler: &self.reconciler,
            beside_kubelet: self.mode != Mode::Manage,
        }
    }
}
