//! Namespaces that took a copy of the root with no propagation, and so keep what the host unmounts.
//!
//! They may have the root at any path, so a mount point is told by its filesystem and its place there.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use mountwarden_core::Content;
use mountwarden_disk::{
    KubeletPath,
    layout::{PLUGINS, PODS},
};
use mountwarden_host::{Namespace, content};
use mountwarden_mounts::Mount;

use crate::view::View;

/// Where the root's directories lie in their filesystems.
pub(crate) struct Anchors(Vec<(&'static str, Content)>);

fn position(under: &Mount, path: &Path) -> Option<Content> {
    let root = under.root.join(path.strip_prefix(&under.target).ok()?);
    Some(Content { device: under.device, root })
}

impl Anchors {
    pub(crate) fn of(view: View<'_>) -> Self {
        let anchor = |name| {
            let path = view.root().join(name);
            Some((name, position(path.ancestors().find_map(|dir| view.top(dir))?, &path)?))
        };
        Self([PODS, PLUGINS].into_iter().filter_map(anchor).collect())
    }

    /// A namespace's mounts on the root's volumes that show none of `shown`. Each comes with its
    /// path relative to the root.
    pub(crate) fn pinned<'a>(
        &self,
        namespace: &'a Namespace,
        shown: &BTreeSet<Content>,
    ) -> Vec<(PathBuf, &'a Mount)> {
        let by_id: BTreeMap<_, _> =
            namespace.mounts().iter().map(|mount| (mount.id, mount)).collect();
        let pin = |mount: &'a Mount| {
            let point = position(by_id.get(&mount.parent_id)?, &mount.target)?;
            let mut anchors = self.0.iter().filter(|(_, anchor)| anchor.device == point.device);
            let path = anchors.find_map(|(name, at)| {
                Some(Path::new(name).join(point.root.strip_prefix(&at.root).ok()?))
            })?;
            let storage = KubeletPath::of(&path)?.plugin()?.is_storage();
            (storage && !shown.contains(&content(mount))).then_some((path, mount))
        };
        namespace.mounts().iter().filter_map(pin).collect()
    }
}
