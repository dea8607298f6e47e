//! Notices when the root is covered by another mount, or is unmounted.

use std::path::Path;

use mountwarden_core::{Content, Mode};
use mountwarden_host::{content_at, mount_for};
use mountwarden_mounts::{Table, Update};
use mountwarden_node::NodeState;

/// The directory that the root's path led to at boot. The mount table alone tells, so a mount that
/// hangs there holds nothing up.
pub(crate) struct RootMount {
    original: Option<Content>,
    is_displaced: bool,
}

/// kubelet binds its root onto itself, which leaves this the same.
fn directory_at(table: &Table, root: &Path) -> Option<Content> {
    content_at(mount_for(table.iter(), root)?, root)
}

impl RootMount {
    pub(crate) fn new(state: &NodeState) -> Self {
        let original = directory_at(state.mounts.watcher().table(), state.layout.resolved_root());
        Self { original, is_displaced: false }
    }

    /// Call it before the reconciler has the updates.
    pub(crate) fn mounts_changed(&mut self, state: &NodeState, updates: &[Update]) {
        let root = state.layout.resolved_root();
        if !updates.iter().any(|update| root.starts_with(&update.change.mount().target)) {
            return;
        }
        let now = directory_at(state.mounts.watcher().table(), root);
        // An agent may start before kubelet's disk is mounted. It has seen nothing to lose then.
        let is_unused = state.reconciler.dirs().next().is_none() && state.mode != Mode::Manage;
        if is_unused && !self.is_displaced {
            self.original.clone_from(&now);
        }
        self.is_displaced = now != self.original;
    }

    pub(crate) fn problem(&self, state: &NodeState) -> Option<String> {
        self.is_displaced.then(|| {
            format!(
                "the root {:?} has been covered or unmounted since the agent started, so its \
                 volumes are out of sight: undo that, or restart the agent if it is meant",
                state.layout.root()
            )
        })
    }
}
