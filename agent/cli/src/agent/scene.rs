//! What the main loop knows, as its parts and its servers may look at it.

use std::{sync::Arc, time::Duration};

use mountwarden_core::{Mode, Reconciler};
use mountwarden_disk::{Disk, Layout};
use mountwarden_kube::Source;

use super::{clock::Clock, kernel::Kernel};

pub(crate) struct Scene {
    pub(crate) mode: Mode,
    pub(crate) node: String,
    /// Zero for `check`, which judges from one look.
    pub(crate) grace: Duration,
    pub(crate) clock: Clock,
    pub(crate) reconciler: Reconciler,
    pub(crate) kernel: Kernel,
    /// The root's paths, resolved as the watched namespace has them.
    pub(crate) layout: Layout,
    pub(crate) disk: Arc<Disk>,
    pub(crate) source: Source,
}
