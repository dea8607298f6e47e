//! Turns the mount table into the reconciler's inputs, and works out which mounts are hidden.

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    path::{Path, PathBuf},
};

use mountwarden_core::{Content, Input, OtherMount, Owner, Position, Propagation};
use mountwarden_disk::{KubeletPath, Layout, layout::is_in_csi_dir};
use mountwarden_mounts::{Change, Mount, Table, Update};

/// Whether each mount is hidden, for one state of the table. With it, stacked mounts are walked
/// once.
type Hidden = HashMap<u64, bool>;

pub(crate) struct Locator {
    layout: Layout,
    /// The mounts above volumes' directories, by id, each with its parent's id and its path.
    covers: BTreeMap<u64, (u64, PathBuf)>,
}

impl Locator {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, covers: BTreeMap::new() }
    }

    /// Returns an input for each mount of the table.
    pub(crate) fn read_table(&mut self, table: &Table) -> Vec<Input> {
        self.read_below(table, &["".as_ref()])
    }

    /// Finds the covering mounts anew, and returns an input for each mount at or below these paths.
    fn read_below(&mut self, table: &Table, paths: &[&Path]) -> Vec<Input> {
        let covers = table.iter().filter(|mount| self.layout.may_hide_dirs(&mount.target));
        self.covers = covers.map(|m| (m.id, (m.parent_id, m.target.clone()))).collect();
        let below = table.iter().filter(|it| paths.iter().any(|path| it.target.starts_with(path)));
        let mut known = Hidden::new();
        below.map(|mount| self.input(table, mount, &mut known)).collect()
    }

    /// Returns the inputs for these changes to the table.
    pub(crate) fn translate(&mut self, table: &Table, updates: &[Update]) -> Vec<Input> {
        let (mut inputs, mut covered, mut known) = (Vec::new(), Vec::new(), Hidden::new());
        for Update { change, .. } in updates {
            let (old, new) = match change {
                Change::Added(new) => (None, Some(new)),
                Change::Removed(old) => (Some(old), None),
                Change::Changed { old, new } => (Some(old), Some(new)),
            };
            let targets = old.into_iter().chain(new).map(|mount| &*mount.target);
            covered.extend(targets.filter(|path| self.layout.may_hide_dirs(path)));
            let gone = Input::Unmounted(change.mount().id);
            inputs.push(new.map_or(gone, |new| self.input(table, new, &mut known)));
        }
        if !covered.is_empty() {
            inputs.extend(self.read_below(table, &covered));
        }
        inputs
    }

    /// Returns the input for a mount that is new or has changed.
    fn input(&self, table: &Table, mount: &Mount, known: &mut Hidden) -> Input {
        match self.locate(mount) {
            Some(mut located) => {
                if located.position != Position::SubPath && self.is_hidden(table, mount, known) {
                    located.position = Position::Hidden;
                }
                Input::Mounted(located)
            }
            // Where the root is a bind of another directory, propagation mirrors each stage there.
            None if is_in_csi_dir(&mount.target) => Input::Unmounted(mount.id),
            None => Input::MountedElsewhere(OtherMount {
                id: mount.id,
                path: mount.target.clone(),
                content: content(mount),
                parent: mount.parent_id,
                propagation: propagation(mount),
                owner: self.owner(mount),
                volume: match self.layout.in_root(&mount.target).and_then(|it| KubeletPath::of(&it))
                {
                    Some(KubeletPath::Volume(_, _, name)) => Some(name),
                    _ => None,
                },
            }),
        }
    }

    fn owner(&self, mount: &Mount) -> Owner {
        let inside = self.layout.in_root(&mount.target).unwrap_or_default();
        // A mount inside a pod's volume is that pod's too.
        match KubeletPath::of(&inside).or_else(|| {
            inside.ancestors().filter_map(KubeletPath::of).find(|it| it.pod().is_some())
        }) {
            Some(KubeletPath::Volume(uid, ..) | KubeletPath::SubPath(uid, _)) => Owner::Pod(uid),
            Some(KubeletPath::Global(_)) => Owner::Global,
            None => Owner::Host,
        }
    }

    /// A mount's directory and position, going by its path alone.
    fn locate(&self, mount: &Mount) -> Option<mountwarden_core::Mount> {
        let (dir, position) = self.layout.locate(&mount.target)?;
        Some(mountwarden_core::Mount {
            id: mount.id,
            parent: mount.parent_id,
            dir,
            position,
            path: mount.target.clone(),
            content: content(mount),
            bare_stage: self.layout.bare_stage(&mount.root),
            propagation: propagation(mount),
            is_aborted: mountwarden_audit::is_aborted(mount),
            has_context: (mount.super_options.as_encoded_bytes().split(|&byte| byte == b','))
                .any(|option| option.starts_with(b"context=")),
        })
    }

    /// A mount is hidden if it, or one that it hangs from, has a sibling on a directory above it.
    fn is_hidden(&self, table: &Table, mount: &Mount, known: &mut Hidden) -> bool {
        let parent = |child: &&Mount| table.get(child.parent_id).filter(|up| up.id != child.id);
        let links = iter::successors(Some(mount), parent).take(table.len());
        let chain = Vec::from_iter(links.take_while(|link| !known.contains_key(&link.id)));
        let beyond = chain.last().map_or(mount.id, |link| link.parent_id);
        let mut hidden = known.get(&beyond) == Some(&true);
        for link in chain.into_iter().rev() {
            hidden |= self.covers.values().any(|(parent, path)| {
                *parent == link.parent_id && *path != link.target && link.target.starts_with(path)
            });
            known.insert(link.id, hidden);
        }
        hidden
    }
}

fn content(mount: &Mount) -> Content {
    Content { device: mount.device, root: mount.root.clone() }
}

fn propagation(mount: &Mount) -> Propagation {
    Propagation { shared: mount.propagation.shared, master: mount.propagation.master }
}
