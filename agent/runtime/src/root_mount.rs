//! Notices when the root is covered by another mount, or is unmounted.

use std::path::PathBuf;

use mountwarden_core::{Content, Mode};
use mountwarden_disk::layout::{PLUGINS, PODS};
use mountwarden_host::{content_at, mount_for};
use mountwarden_mounts::{Table, Update};
use mountwarden_node::NodeState;

/// The directories that the root's paths led to at boot. The mount table alone tells, so a mount
/// that hangs there holds nothing up.
pub(crate) struct RootMount {
    /// The root, and the two directories in it that have all volumes.
    paths: [PathBuf; 3],
    original: [Option<Content>; 3],
    is_displaced: bool,
}

/// kubelet binds its root onto itself, which leaves this the same.
fn directories_at(table: &Table, paths: &[PathBuf; 3]) -> [Option<Content>; 3] {
    paths.each_ref().map(|path| content_at(mount_for(table.iter(), path)?, path))
}

impl RootMount {
    pub(crate) fn new(state: &NodeState) -> Self {
        let paths = ["", PODS, PLUGINS].map(|name| state.layout.in_table(name));
        let original = directories_at(state.mounts.watcher().table(), &paths);
        Self { paths, original, is_displaced: false }
    }

    /// Call it before the reconciler has the updates.
    pub(crate) fn mounts_changed(&mut self, state: &NodeState, updates: &[Update]) {
        let is_above = |update: &Update| {
            self.paths.iter().any(|path| path.starts_with(&update.change.mount().target))
        };
        if !updates.iter().any(is_above) {
            return;
        }
        let now = directories_at(state.mounts.watcher().table(), &self.paths);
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
                "the root {:?}, or `pods` or `plugins` in it, has been covered or unmounted since \
                 the agent started, so its volumes are out of sight: undo that, or restart the \
                 agent if it is meant",
                state.layout.root()
            )
        })
    }
}
