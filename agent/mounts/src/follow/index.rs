//! Finds the mounts that a change touches, without a search of the table.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::Mount;
use crate::describe::UniqueId;

const FIRST: UniqueId = UniqueId(0);
const LAST: UniqueId = UniqueId(u64::MAX);

/// The table's mounts, by their 64-bit ids and by what they have in common.
#[derive(Debug, Default)]
pub(super) struct Index {
    known: HashMap<UniqueId, Known>,
    by_id: HashMap<u64, UniqueId>,
    /// Each entry is a mount's parent, the [`digest`] of its target, and the mount.
    by_place: BTreeSet<(UniqueId, u64, UniqueId)>,
    by_device: BTreeSet<((u32, u32), UniqueId)>,
    by_master: BTreeSet<(u64, UniqueId)>,
}

/// The keys that a mount is filed under.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Known {
    pub(super) id: u64,
    pub(super) parent: UniqueId,
    place: u64,
    device: (u32, u32),
    master: Option<u64>,
}

impl Index {
    /// Files a mount that is not in the index.
    pub(super) fn insert(&mut self, unique: UniqueId, parent: UniqueId, mount: &Mount) {
        let (id, device, master) = (mount.id, mount.device, mount.propagation.master);
        let place = digest(&mount.target);
        self.by_id.insert(id, unique);
        self.by_place.insert((parent, place, unique));
        self.by_device.insert((device, unique));
        self.by_master.extend(master.map(|group| (group, unique)));
        self.known.insert(unique, Known { id, parent, place, device, master });
    }

    pub(super) fn remove(&mut self, unique: UniqueId) -> Option<Known> {
        let known = self.known.remove(&unique)?;
        self.by_id.remove(&known.id);
        self.by_place.remove(&(known.parent, known.place, unique));
        self.by_device.remove(&(known.device, unique));
        if let Some(group) = known.master {
            self.by_master.remove(&(group, unique));
        }
        Some(known)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = UniqueId> {
        self.known.keys().copied()
    }

    pub(super) fn parent_of(&self, unique: UniqueId) -> Option<UniqueId> {
        self.known.get(&unique).map(|known| known.parent)
    }

    /// The mount that has this id of mountinfo's.
    pub(super) fn holder_of(&self, id: u64) -> Option<UniqueId> {
        self.by_id.get(&id).copied()
    }

    pub(super) fn children(&self, parent: UniqueId) -> impl Iterator<Item = UniqueId> {
        let from_first = self.by_place.range((parent, 0, FIRST)..);
        // A namespace's root is its own parent.
        let children = from_first.take_while(move |place| place.0 == parent);
        children.map(|place| place.2).filter(move |&child| child != parent)
    }

    /// A mount and all that is below it, parents first. Entries of different ages can form a loop.
    pub(super) fn subtree(&self, top: UniqueId) -> Vec<UniqueId> {
        let mut found = vec![top];
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            found.extend(self.children(parent).filter(|&child| child != top));
            next += 1;
        }
        found
    }

    /// The mounts in this place, and by a rare chance a sibling of theirs.
    pub(super) fn at(&self, parent: UniqueId, target: &Path) -> impl Iterator<Item = UniqueId> {
        let place = digest(target);
        self.by_place.range((parent, place, FIRST)..=(parent, place, LAST)).map(|place| place.2)
    }

    pub(super) fn on_device(&self, device: (u32, u32)) -> impl Iterator<Item = UniqueId> {
        self.by_device.range((device, FIRST)..=(device, LAST)).map(|entry| entry.1)
    }

    /// The oldest mount of each filesystem.
    pub(super) fn one_per_device(&self) -> impl Iterator<Item = UniqueId> {
        let mut last = None;
        self.by_device.iter().filter(move |it| last.replace(it.0) != Some(it.0)).map(|it| it.1)
    }

    pub(super) fn slaves_of(&self, group: u64) -> impl Iterator<Item = UniqueId> {
        self.by_master.range((group, FIRST)..=(group, LAST)).map(|entry| entry.1)
    }
}

/// Stands for a target, which only the table keeps. Two targets with one digest cost one more look.
fn digest(target: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    target.as_os_str().hash(&mut hasher);
    hasher.finish()
}
