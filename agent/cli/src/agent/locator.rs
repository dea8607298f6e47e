//! Says what each mount of the table is to the reconciler: one at a site, or somebody else's.

use std::{
    collections::BTreeMap,
    iter,
    path::{Path, PathBuf},
};

use mountwarden_core::{Content, Input, OtherMount, Position};
use mountwarden_disk::Layout;
use mountwarden_mounts::{Change, Mount, Table, Update};

use super::{Scene, journal};

pub(super) struct Locator {
    layout: Layout,
    /// The mounts on directories above sites, by id, each with its parent's id and its path.
    covers: BTreeMap<u64, (u64, PathBuf)>,
}

impl Locator {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout, covers: BTreeMap::new() }
    }

    /// Takes a new look at the whole table, and returns an input for each mount.
    pub(super) fn survey(&mut self, table: &Table) -> Vec<Input> {
        let covers = table.iter().filter(|mount| self.may_cover(mount));
        self.covers = covers.map(|m| (m.id, (m.parent_id, m.target.clone()))).collect();
        table.iter().map(|mount| self.input(table, mount)).collect()
    }

    /// What some changes to the table mean to the reconciler.
    pub(super) fn translate(&mut self, scene: &Scene, updates: &[Update]) -> Vec<Input> {
        let table = scene.kernel.watcher().table();
        let (mut inputs, mut covers_changed) = (Vec::new(), false);
        for Update { change, cause, .. } in updates {
            let (verb, old, new) = match change {
                Change::Added(new) => ("mounted", None, Some(new)),
                Change::Removed(old) => ("unmounted", Some(old), None),
                Change::Changed { old, new } => ("changed", Some(old), Some(new)),
            };
            if let Some(located) = new.into_iter().chain(old).find_map(|m| self.locate(m)) {
                journal::mount(verb, &located, cause.as_ref(), &scene.reconciler);
            }
            covers_changed |= old.into_iter().chain(new).any(|mount| self.may_cover(mount));
            let gone = Input::Unmounted(change.mount().id);
            inputs.push(new.map_or(gone, |new| self.input(table, new)));
        }
        if covers_changed {
            inputs.extend(self.survey(table));
        }
        inputs
    }

    /// Whether a mount could hide sites, so that its coming or going takes a survey.
    fn may_cover(&self, mount: &Mount) -> bool {
        let (root, path) = (self.layout.resolved_root(), &mount.target);
        let other_plugin = |name: &std::ffi::OsStr| {
            name.as_encoded_bytes().starts_with(b"kubernetes.io~") && name != "kubernetes.io~csi"
        };
        match path.strip_prefix(root) {
            // A lookup starts at the process's own root, whatever is mounted on that.
            _ if path == Path::new("/") => false,
            Ok(inside) => self.layout.locate(path).is_none() && !inside.iter().any(other_plugin),
            Err(_) => root.starts_with(path),
        }
    }

    /// What to tell the reconciler of a mount that is new or has changed.
    fn input(&self, table: &Table, mount: &Mount) -> Input {
        match self.locate(mount) {
            Some(mut located) => {
                if located.position != Position::SubPath && self.is_hidden(table, mount) {
                    located.position = Position::Hidden;
                }
                Input::Mounted(located)
            }
            // Where the root is a bind of another directory, propagation mirrors each stage there.
            None if is_in_staging_tree(&mount.target) => Input::Unmounted(mount.id),
            None => Input::MountedElsewhere(OtherMount {
                id: mount.id,
                path: mount.target.clone(),
                content: content(mount),
            }),
        }
    }

    /// A mount's site and position, going by its path alone.
    fn locate(&self, mount: &Mount) -> Option<mountwarden_core::Mount> {
        let (site, position) = self.layout.locate(&mount.target)?;
        Some(mountwarden_core::Mount {
            id: mount.id,
            parent: mount.parent_id,
            site,
            position,
            path: mount.target.clone(),
            content: content(mount),
            bare_stage: self.layout.bare_stage(&mount.root),
        })
    }

    /// A mount is hidden if it, or one that it hangs from, has a sibling on a directory above it.
    fn is_hidden(&self, table: &Table, mount: &Mount) -> bool {
        let parent = |child: &&Mount| table.get(child.parent_id).filter(|up| up.id != child.id);
        iter::successors(Some(mount), parent).take(table.len()).any(|link| {
            self.covers.values().any(|(parent, path)| {
                *parent == link.parent_id && *path != link.target && link.target.starts_with(path)
            })
        })
    }
}

fn content(mount: &Mount) -> Content {
    Content { device: mount.device, root: mount.root.clone() }
}

fn is_in_staging_tree(path: &Path) -> bool {
    path.ancestors().any(|dir| dir.ends_with("kubernetes.io/csi"))
}
