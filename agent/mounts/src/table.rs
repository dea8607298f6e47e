//! The cached table, and the changes that lead from one state of it to the next.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use crate::{Cause, Mount};

/// One step from an older table to a newer one. Applied in order to a map keyed by
/// [`Mount::id`], the steps keep it equal to the table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "changes are few and short-lived")]
pub enum Change {
    /// A mount appeared, with an id that is not in use.
    Added(Mount),
    /// A mount went. This is its last known state.
    Removed(Mount),
    /// A mount was moved, remounted or given another parent or propagation.
    Changed {
        /// The mount's state before.
        old: Mount,
        /// The mount's state now, with the same id.
        new: Mount,
    },
}

impl Change {
    /// The mount concerned, in its latest known state.
    #[must_use]
    pub fn mount(&self) -> &Mount {
        match self {
            Self::Added(mount) | Self::Removed(mount) | Self::Changed { new: mount, .. } => mount,
        }
    }
}

/// A change, and who made it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Update {
    /// What changed.
    pub change: Change,
    /// Who changed it, if eBPF saw that.
    pub cause: Option<Cause>,
}

/// The mounts of a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// The mounts are boxed, since ascending ids leave half of each of the map's nodes empty.
    mounts: BTreeMap<u64, Box<Mount>>,
}

impl Table {
    /// Every mount, by ascending id. That is not the order in which they were mounted.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Mount> {
        self.mounts.values().map(AsRef::as_ref)
    }

    /// The mount with this id.
    #[must_use]
    pub fn get(&self, id: u64) -> Option<&Mount> {
        self.mounts.get(&id).map(AsRef::as_ref)
    }

    /// How many mounts there are.
    #[must_use]
    pub fn len(&self) -> usize {
        self.mounts.len()
    }

    /// Whether there are none.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty()
    }

    /// Stores a mount. A stored mount with the same id counts as its earlier state.
    pub(crate) fn put(&mut self, new: Mount) -> Option<Change> {
        if self.get(new.id) == Some(&new) {
            return None;
        }
        Some(match self.mounts.insert(new.id, new.clone().into()) {
            Some(old) => Change::Changed { old: *old, new },
            None => Change::Added(new),
        })
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<Change> {
        self.mounts.remove(&id).map(|old| Change::Removed(*old))
    }

    /// Becomes `newer`, and returns the differences, removals first.
    pub(crate) fn replace(&mut self, newer: Self) -> Vec<Change> {
        let gone = self.missing_from(&newer).collect::<Vec<_>>();
        let mut changes: Vec<_> = gone.into_iter().filter_map(|id| self.remove(id)).collect();
        changes.extend(newer.mounts.into_values().filter_map(|mount| self.put(*mount)));
        changes
    }

    /// The ids of the mounts that `newer` lacks, or has given to another mount.
    pub(crate) fn missing_from(&self, newer: &Self) -> impl Iterator<Item = u64> {
        self.iter()
            .filter(|old| !newer.get(old.id).is_some_and(|new| is_same_mount(old, new)))
            .map(|old| old.id)
    }

    /// Adds all mounts of `newer`, and keeps the mounts whose ids it lacks.
    pub(crate) fn merge(&mut self, newer: Self) {
        self.mounts.extend(newer.mounts);
    }
}

/// Of two mounts with one id, the later is kept.
impl FromIterator<Mount> for Table {
    fn from_iter<I: IntoIterator<Item = Mount>>(mounts: I) -> Self {
        let mut table = Self::default();
        table.mounts.extend(mounts.into_iter().map(|mount| (mount.id, mount.into())));
        table
    }
}

/// Whether two lines of mountinfo with one id show one mount. They can't tell a move from a reused
/// id, which is far more common, so another target means another mount.
fn is_same_mount(old: &Mount, new: &Mount) -> bool {
    fn root(mount: &Mount) -> &[u8] {
        let root = mount.root.as_os_str().as_bytes();
        root.strip_suffix(b"//deleted").unwrap_or(root)
    }
    (old.device, &old.target, &old.fstype, &old.source, root(old))
        == (new.device, &new.target, &new.fstype, &new.source, root(new))
}
