//! Brings named mounts, and those that change with them, up to date.
//!
//! An event only says where to look. Every fact is asked of the kernel, so an event that is late,
//! repeated or already in the table changes nothing.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::cache::Cache;
use crate::describe::{Describe, Stat, UniqueId};
use crate::follow::index::Index;
use crate::{Cause, Change, Error, Update};

/// A new mount that was read by its address.
pub(super) struct Added {
    /// Its place among the cache's updates.
    pub(super) update: usize,
    pub(super) id: UniqueId,
    pub(super) address: u64,
}

/// One pass over a batch of events. They all precede it, so one look at each mount is enough.
pub(super) struct Sweep<'a> {
    kernel: &'a mut dyn Describe,
    index: &'a mut Index,
    cache: &'a mut Cache,
    seen: HashSet<UniqueId>,
    /// The cause of each removal. The first event that names a mount may be another thread's.
    removers: HashMap<UniqueId, Cause>,
    /// The mounts that are known to be detached, and so need no look.
    gone: HashSet<UniqueId>,
    thread_checked: bool,
    pub(super) added: Vec<Added>,
}

impl<'a> Sweep<'a> {
    pub(super) fn new(
        kernel: &'a mut dyn Describe,
        index: &'a mut Index,
        cache: &'a mut Cache,
        removers: HashMap<UniqueId, Cause>,
    ) -> Self {
        let (seen, gone, added) = Default::default();
        Self { kernel, index, cache, seen, removers, gone, thread_checked: false, added }
    }

    pub(super) fn index(&self) -> &Index {
        self.index
    }

    /// The updates that the watcher's owner has not taken yet.
    pub(super) fn updates(&self) -> &[Update] {
        &self.cache.updates
    }

    /// Marks mounts that the kernel has reported as detached. A detached mount never comes back.
    pub(super) fn take_as_gone(&mut self, mounts: impl Iterator<Item = UniqueId>) {
        self.gone.extend(mounts);
    }

    /// Whether any mount was looked at.
    pub(super) fn looked(&self) -> bool {
        !self.seen.is_empty()
    }

    /// Looks at every mount, known or new.
    pub(super) fn visit_all(&mut self) -> Result<(), Error> {
        let listed = self.kernel.list()?;
        let present: HashSet<_> = listed.iter().collect();
        let mut absent: Vec<_> = self.index.all().filter(|id| !present.contains(id)).collect();
        absent.sort_unstable();
        self.seen.clear();
        self.visit([absent, listed].concat(), None)
    }

    pub(super) fn visit(
        &mut self,
        mounts: Vec<UniqueId>,
        cause: Option<&Cause>,
    ) -> Result<(), Error> {
        let mut queue = VecDeque::from(mounts);
        while let Some(unique) = queue.pop_front() {
            if self.seen.insert(unique) {
                match self.stat(unique)? {
                    Some(stat) => self.store(unique, stat, cause, &mut queue),
                    None => self.forget(unique, &mut queue),
                }
            }
        }
        Ok(())
    }

    fn stat(&mut self, unique: UniqueId) -> Result<Option<Stat>, Error> {
        if self.gone.contains(&unique) {
            return Ok(None);
        }
        let stat = self.kernel.stat(unique)?;
        if stat.is_none() && !std::mem::replace(&mut self.thread_checked, true) {
            self.kernel.check_thread()?;
        }
        Ok(stat)
    }

    fn store(
        &mut self,
        unique: UniqueId,
        stat: Stat,
        cause: Option<&Cause>,
        queue: &mut VecDeque<UniqueId>,
    ) {
        let Stat { mount, parent, .. } = stat;
        if self.index.parent_of(unique) == Some(parent)
            && self.cache.table.get(mount.id) == Some(&mount)
        {
            return;
        }
        let before = self.index.remove(unique);
        // The kernel gave the id to this mount, so its earlier holder is gone.
        if let Some(earlier) = self.index.holder_of(mount.id) {
            self.forget(earlier, queue);
        }
        let was =
            before.filter(|it| it.parent == parent).and_then(|it| self.cache.table.get(it.id));
        if was.is_none_or(|was| was.target != mount.target) {
            queue.extend(self.index.children(unique));
        }
        // Another mount that was in this place is now on top of this one.
        queue.extend(self.index.at(parent, &mount.target));
        self.index.insert(unique, parent, &mount);
        let change = self.cache.table.put(mount);
        if let (Some(Change::Added(_)), Some(address)) = (&change, self.kernel.address_of(unique)) {
            self.added.push(Added { update: self.cache.updates.len(), id: unique, address });
        }
        self.report(change, cause.cloned());
    }

    /// Removes a mount, and queues its children, which went with it or have another parent.
    fn forget(&mut self, unique: UniqueId, queue: &mut VecDeque<UniqueId>) {
        let remover = self.removers.get(&unique).cloned();
        for child in self.index.children(unique) {
            queue.push_back(child);
            if let Some(remover) = &remover {
                self.removers.entry(child).or_insert_with(|| remover.clone());
            }
        }
        let change = self.index.remove(unique).and_then(|known| self.cache.table.remove(known.id));
        self.report(change, remover);
    }

    fn report(&mut self, change: Option<Change>, cause: Option<Cause>) {
        self.cache.updates.extend(change.map(|change| Update { change, cause }));
    }
}
