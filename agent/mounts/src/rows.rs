//! Describes mounts with eBPF programs, for kernels whose statmount is absent or incomplete.
//!
//! The programs read the kernel's structs without its lock, and by addresses that it reuses. Two
//! things make that sound. Each mount gets a number in a map, and a hook takes that out before the
//! mount is freed, so a reading counts only if the number is still there afterwards. And a reading
//! that shows a change half done is repeated once the kernel has released its lock.

mod remembered;
mod text;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use mountwarden_ebpf_events::rows::Row;
use mountwarden_ebpf_events::{Mark, kind};

use self::remembered::Remembered;
use crate::bpf::{MountReader, Record, device};
use crate::describe::{Describe, Stat, UniqueId};
use crate::{Counters, Error, procfs};

/// How often a reading is tried while the kernel is changing what it reads.
const ATTEMPTS: usize = 8;

pub(crate) struct Rows {
    reader: MountReader,
    remembered: Remembered,
    namespace: u64,
    /// The mount of our root directory.
    root: Row,
    known: HashMap<UniqueId, Known>,
    last_number: u64,
    /// The target and the root dentry of the parents that were met since the last batch of events.
    parents: HashMap<UniqueId, (PathBuf, u64)>,
}

struct Known {
    address: u64,
    /// What never changes in a mount, once it was read: its id, device number and root dentry. It
    /// tells that the address was reused, should the hook on removals have been silent.
    identity: Option<(u32, u32, u64)>,
}

impl Rows {
    /// Starts to describe the calling thread's namespace, if the programs describe its mounts as
    /// mountinfo does. A tenth may differ, since mounts may be changing meanwhile.
    pub(crate) fn agreeing_with_mountinfo(reader: MountReader) -> Result<Option<Self>, Error> {
        let Some(root) = reader.row(0)? else { return Ok(None) };
        let (remembered, namespace) = (Remembered::open()?, procfs::namespace()?);
        let (known, parents) = Default::default();
        let mut this = Self { reader, remembered, namespace, root, known, last_number: 0, parents };
        for _ in 0..ATTEMPTS {
            let (table, mut agreeing) = (this.remembered.read()?.clone(), 0);
            for id in this.subtree(root.address, &HashSet::new())? {
                let stat = this.stat(id)?;
                agreeing +=
                    usize::from(stat.is_some_and(|it| table.get(it.mount.id) == Some(&it.mount)));
            }
            if agreeing >= table.len() - table.len() / 10 {
                return Ok(Some(this));
            }
            this.parents.clear();
        }
        Ok(None)
    }

    /// The id of the mount that is at this address now. From here on, its removal is reported.
    fn id_at(&mut self, address: u64) -> Result<UniqueId, Error> {
        if let Some(number) = self.reader.number(address)? {
            return Ok(UniqueId(number));
        }
        self.last_number += 1;
        self.reader.set_number(address, self.last_number)?;
        self.known.insert(UniqueId(self.last_number), Known { address, identity: None });
        Ok(UniqueId(self.last_number))
    }

    /// Whether a mount has not been unmounted. If it has, all that is kept of it is dropped.
    fn lives(&mut self, id: UniqueId) -> Result<bool, Error> {
        let number = self.known.get(&id).map(|it| self.reader.number(it.address)).transpose()?;
        let lives = number.flatten() == Some(id.0);
        if !lives {
            self.known.remove(&id);
            self.remembered.forget(id);
        }
        Ok(lives)
    }

    /// A mount's row, unless it has left the namespace.
    fn row(&mut self, id: UniqueId) -> Result<Option<Row>, Error> {
        let Some(&Known { address, identity }) = self.known.get(&id) else { return Ok(None) };
        let identity_of = |row: &Row| Some((row.id, row.device, row.root));
        let is_same = |row: &Row| identity.is_none() || identity == identity_of(row);
        let mut row = self.reader.row(address)?.filter(is_same);
        if row.is_none() && self.lives(id)? {
            // Either the hook is about to clear the number, or it was given after the hook had run.
            self.remembered.mountinfo().await_lock()?;
            row = self.reader.row(address)?.filter(is_same);
            if row.is_none() && self.lives(id)? {
                self.reader.clear_number(address);
            }
        }
        if !self.lives(id)? {
            return Ok(None);
        }
        self.known.insert(id, Known { address, identity: row.as_ref().and_then(identity_of) });
        Ok(row)
    }

    /// The mount at `top` and all below it, parents first, without the subtrees at `spared`.
    fn subtree(&mut self, top: u64, spared: &HashSet<u64>) -> Result<Vec<UniqueId>, Error> {
        let (mut ids, mut parents) = (vec![self.id_at(top)?], vec![top]);
        let mut seen = HashSet::from([top]);
        while let Some(parent) = parents.pop() {
            for child in self.children(parent)? {
                if !spared.contains(&child.address) && seen.insert(child.address) {
                    ids.push(self.id_at(child.address)?);
                    parents.extend((child.first_child != 0).then_some(child.address));
                }
            }
        }
        Ok(ids)
    }

    /// The mounts that are attached to one. Where a link has just been changed, the walk goes back
    /// to the last child that is still there, so it misses none that stays.
    fn children(&self, parent: u64) -> Result<Vec<Row>, Error> {
        let mut children = Vec::<Row>::new();
        let mut next = self.reader.row(parent)?.map_or(0, |row| row.first_child);
        let mut setbacks = 0;
        while next != 0 {
            let last = children.last().map_or(0, |row| row.address);
            let follows = |row: &Row| row.parent == parent && row.previous_sibling == last;
            if let Some(row) = self.reader.row(next)?.filter(follows) {
                next = row.next_sibling;
                children.push(row);
                continue;
            }
            setbacks += 1;
            if setbacks > ATTEMPTS * (ATTEMPTS + children.len()) {
                break;
            }
            self.remembered.mountinfo().await_lock()?;
            next = match children.pop() {
                Some(last) => last.address,
                None => self.reader.row(parent)?.map_or(0, |row| row.first_child),
            };
        }
        Ok(children)
    }

    /// A mount's target, unless its parents do not lead to our root.
    fn target(&mut self, row: &Row) -> Result<Option<PathBuf>, Error> {
        if row.address == self.root.address {
            return Ok(Some("/".into()));
        }
        // The parents whose targets are not known yet, from the mount upward.
        let (mut unknown, mut seen) = (Vec::<(UniqueId, Row)>::new(), HashSet::from([row.address]));
        let mut above = loop {
            let parent = unknown.last().map_or(row, |(_, row)| row).parent;
            if parent == self.root.address {
                break ("/".into(), self.root.root);
            }
            let id = self.id_at(parent)?;
            if let Some(known) = self.parents.get(&id) {
                break known.clone();
            }
            match self.row(id)? {
                Some(row) if seen.insert(parent) => unknown.push((id, row)),
                _ => return Ok(None),
            }
        };
        for (id, parent) in unknown.into_iter().rev() {
            let Some(target) = self.target_below(above, &parent)? else { return Ok(None) };
            above = (target, parent.root);
            self.parents.insert(id, above.clone());
        }
        self.target_below(above, row)
    }

    fn target_below(&self, parent: (PathBuf, u64), row: &Row) -> Result<Option<PathBuf>, Error> {
        let (mut target, root) = parent;
        let Some(path) = self.reader.path(row.mountpoint, Some(root))? else { return Ok(None) };
        target.extend(&path);
        Ok(Some(target))
    }

    fn describe(&mut self, id: UniqueId, row: &Row) -> Result<Option<Stat>, Error> {
        let Some(target) = self.target(row)? else { return Ok(None) };
        let root = if row.shows_top == 0 { self.reader.path(row.root, None)? } else { None };
        let is_idmapped = row.idmap != self.root.idmap;
        let mut mount = text::mount(row, &root.unwrap_or_default(), target, is_idmapped);
        let parent = self.id_at(row.parent)?;
        // What was read of its dentries counts only if the mount has held them throughout.
        let place = |row: &Row| (row.parent, row.mountpoint);
        if self.row(id)?.is_none_or(|again| place(&again) != place(row)) {
            return Ok(None);
        }
        // The kernel reuses a device number, so the options are those of a mount that still lives.
        loop {
            let other = self.remembered.others_on(mount.device, id).next();
            if other.map_or(Ok(true), |other| self.lives(other))? {
                break;
            }
        }
        self.remembered.complete(id, &mut mount, text::is_incomplete(row))?;
        Ok(Some(Stat { mount, parent }))
    }

    /// The id of the known mount at this address, or else one that no mount has.
    fn known_at(&self, address: u64) -> Result<u64, Error> {
        Ok(if address == 0 { 0 } else { self.reader.number(address)?.unwrap_or(0) })
    }
}

impl Describe for Rows {
    fn list(&mut self) -> Result<Vec<UniqueId>, Error> {
        self.check_thread()?;
        self.root = self.reader.row(0)?.unwrap_or(self.root);
        self.parents.clear();
        self.remembered.read()?;
        // Their removals may have been among dropped events, or never have been reported.
        for id in Vec::from_iter(self.known.keys().copied()) {
            self.row(id)?;
        }
        self.subtree(self.root.address, &HashSet::new())
    }

    fn stat(&mut self, id: UniqueId) -> Result<Option<Stat>, Error> {
        for _ in 0..ATTEMPTS {
            let Some(row) = self.row(id)? else { break };
            if let Some(stat) = self.describe(id, &row)? {
                return Ok(Some(stat));
            }
            // A mount that is being moved has no parent for a moment.
            self.remembered.mountinfo().await_lock()?;
            self.parents.clear();
        }
        Ok(None)
    }

    fn check_thread(&self) -> Result<(), Error> {
        procfs::check_namespace(self.namespace)
    }

    fn count(&self, counters: &mut Counters) {
        counters.mountinfo_reads += self.remembered.mountinfo().reads();
    }

    fn await_late_hooks(&self) -> Result<(), Error> {
        // The hooks that name mounts by address run after the wake-up, but still under the lock.
        self.remembered.mountinfo().await_lock()
    }

    fn address_of(&self, id: UniqueId) -> Option<u64> {
        self.known.get(&id).map(|known| known.address)
    }

    fn identify(&mut self, records: Vec<Record>) -> Result<Vec<Record>, Error> {
        self.remembered.drop_reading();
        self.parents = HashMap::new();
        let marks = records.iter().enumerate().filter_map(|(at, record)| match record {
            Record::Hook(mark) => Some((at, mark)),
            Record::Call(_) => None,
        });
        if marks.clone().next().is_some() {
            // Most hooks run before their change is complete.
            self.remembered.mountinfo().await_lock()?;
        }
        // An address may have been reused, so only its last addition is the mount that is there.
        let additions = marks.filter(|(_, mark)| mark.kind == kind::ADDED);
        let last_additions: HashMap<_, _> = additions.map(|(at, it)| (it.subject, at)).collect();
        let added = last_additions.keys().copied().collect();
        let mut identified = Vec::with_capacity(records.len());
        for (at, record) in records.into_iter().enumerate() {
            let mark = match record {
                Record::Hook(mark) => mark,
                Record::Call(mut call) => {
                    call.wire.flight.subject = self.known_at(call.wire.flight.subject)?;
                    identified.push(Record::Call(call));
                    continue;
                }
            };
            let subjects = match mark.kind {
                kind::ADDED if last_additions[&mark.subject] != at => Vec::new(),
                kind::ADDED | kind::ATTACHED => self.subtree(mark.subject, &added)?,
                kind::PROPAGATION | kind::CHANGING => vec![UniqueId(self.known_at(mark.subject)?)],
                _ => vec![UniqueId(mark.subject)],
            };
            if mark.kind == kind::FILESYSTEM {
                self.remembered.note_remount(device(mark.subject));
            }
            // The table knows what lies below a moved mount, so one such mark is enough.
            let kinds = [mark.kind].into_iter().chain(std::iter::repeat(kind::ADDED));
            let named = |(id, kind): (UniqueId, u32)| Mark { kind, subject: id.0, ..mark };
            identified.extend(subjects.into_iter().zip(kinds).map(named).map(Record::Hook));
        }
        Ok(identified)
    }
}
