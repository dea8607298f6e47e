//! Finds namespaces that copied the root without propagation, and so keep what the host unmounts.
//!
//! Such a namespace may have the root at any path, so a mount point is identified by its filesystem
//! and its path in that filesystem.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use mountwarden_core::Content;
use mountwarden_disk::{
    KubeletPath,
    layout::{PLUGINS, PODS},
};
use mountwarden_host::{Namespace, content, content_at};
use mountwarden_mounts::Mount;

use crate::view::AuditView;

/// Where the root's directories lie in their filesystems.
pub(crate) struct RootDirs(Vec<(&'static str, Content)>);

impl RootDirs {
    pub(crate) fn of(view: AuditView<'_>) -> Self {
        let anchor = |name| {
            let path = view.node.layout.in_table(name);
            Some((name, content_at(path.ancestors().find_map(|dir| view.top(dir))?, &path)?))
        };
        Self([PODS, PLUGINS].into_iter().filter_map(anchor).collect())
    }

    /// A namespace's volume mounts whose content is not in `shown`, with their paths under the
    /// root.
    pub(crate) fn pinned<'a>(
        &self,
        namespace: &'a Namespace,
        shown: &HashSet<Content>,
    ) -> Vec<(PathBuf, &'a Mount)> {
        let by_id: BTreeMap<_, _> =
            namespace.mounts().iter().map(|mount| (mount.id, mount)).collect();
        let pin = |mount: &'a Mount| {
            let point = content_at(by_id.get(&mount.parent_id)?, &mount.target)?;
            let mut root_dirs = self.0.iter().filter(|(_, anchor)| anchor.device == point.device);
            let path = root_dirs.find_map(|(name, at)| {
                Some(Path::new(name).join(point.root.strip_prefix(&at.root).ok()?))
            })?;
            let storage = KubeletPath::of(&path)?.plugin()?.is_storage();
            (storage && !shown.contains(&content(mount))).then_some((path, mount))
        };
        namespace.mounts().iter().filter_map(pin).collect()
    }
}
