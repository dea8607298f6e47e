//! What the main loop knows, as its parts and its servers may look at it.

use std::{sync::Arc, time::Duration};

use mountwarden_audit::NodeView;
use mountwarden_core::{Mode, Reconciler};
use mountwarden_disk::{Cgroups, Disk, Layout};
use mountwarden_kube::Source;

use super::{clock::Clock, kernel::Kernel};

pub(crate) struct Scene {
    pub(crate) mode: Mode,
    pub(crate) node: String,
    /// False for `check`, which looks once and writes nothing.
    pub(crate) lasting: bool,
    /// Zero for `check`, which judges from one look.
    pub(crate) grace: Duration,
    pub(crate) clock: Clock,
    pub(crate) reconciler: Reconciler,
    pub(crate) kernel: Kernel,
    pub(crate) layout: Layout,
    pub(crate) disk: Arc<Disk>,
    pub(crate) cgroups: Cgroups,
    pub(crate) source: Source,
}

impl Scene {
    pub(crate) fn facts(&self) -> NodeView<'_> {
        NodeView {
            table: self.kernel.watcher().table(),
            layout: &self.layout,
            reconciler: &self.reconciler,
            beside_kubelet: self.mode != Mode::Manage,
        }
    }
}
