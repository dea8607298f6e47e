//! The root and the state directory, and the steps that work on them.

use std::collections::BTreeMap;

use mountwarden_core::{Found, Note, Record, RecordFault, Removal, Site};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Disk {
    pub(crate) dirs: BTreeMap<Site, Dir>,
    /// Directories whose removal is not synced, and which a loss of power brings back.
    removed: BTreeMap<Site, Dir>,
    pending: BTreeMap<Site, Record>,
    late: BTreeMap<Site, Record>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dir {
    pub(crate) record: Result<Record, RecordFault>,
    pub(crate) synced: bool,
    /// Somebody's files lie in the directory itself, outside any volume.
    pub(crate) stray: bool,
}

impl Dir {
    pub(crate) fn is_torn(&self) -> bool {
        matches!(self.record, Err(RecordFault::Corrupt(_)))
    }

    pub(crate) fn tear(&mut self) {
        self.record = Err(RecordFault::Corrupt("it is empty".into()));
    }
}

impl Disk {
    pub(crate) fn mkdir(&mut self, site: &Site) -> &mut Dir {
        self.removed.remove(site);
        let empty = Dir { record: Err(RecordFault::Missing), synced: true, stray: false };
        self.dirs.entry(site.clone()).or_insert(empty)
    }

    pub(crate) fn inspect(&self, site: &Site) -> Option<Found> {
        let pending = self.pending.get(site).cloned().map(Note::Pending);
        let note = pending.or_else(|| self.late.get(site).cloned().map(Note::Late));
        let record = self.dirs.get(site).map(|dir| dir.record.clone());
        let record = record.or_else(|| note.as_ref().map(|_| Err(RecordFault::Missing)))?;
        Some(Found { record, node: None, note })
    }

    pub(crate) fn scan(&self) -> impl Iterator<Item = (Site, Found)> {
        let noted = self.pending.keys().filter(|site| !self.dirs.contains_key(site));
        self.dirs.keys().chain(noted).filter_map(|site| Some((site.clone(), self.inspect(site)?)))
    }

    pub(crate) fn restore(&mut self, site: &Site, record: &Record) {
        let dir = self.mkdir(site);
        (dir.record, dir.synced) = (Ok(record.clone()), true);
    }

    pub(crate) fn prepare(&mut self, site: &Site, record: &Record, rescue: bool) {
        self.restore(site, record);
        self.mkdir(site).stray &= !rescue;
        self.pending.insert(site.clone(), record.clone());
    }

    pub(crate) fn settle(&mut self, site: &Site, late: Option<&Record>) {
        self.late.extend(late.map(|record| (site.clone(), record.clone())));
        self.pending.remove(site);
    }

    /// A removal that is cut short takes the record, and leaves the directory.
    pub(crate) fn remove(
        &mut self,
        site: &Site,
        removal: &Removal,
        whole: bool,
    ) -> Result<(), &'static str> {
        let dir = self.dirs.get(site).cloned();
        match removal {
            Removal::Everything { late } => {
                self.late.extend(late.clone().map(|record| (site.clone(), record)));
            }
            Removal::EmptyDirectories => {
                if dir
                    .as_ref()
                    .is_some_and(|dir| dir.stray || dir.record != Err(RecordFault::Missing))
                {
                    return Err("the directory is not empty");
                }
            }
        }
        self.dirs.remove(site);
        if !whole {
            self.mkdir(site);
            return Err("cut short");
        }
        self.pending.remove(site);
        self.removed.extend(dir.map(|dir| (site.clone(), Dir { stray: false, ..dir })));
        Ok(())
    }

    pub(crate) fn lose_power(&mut self) {
        self.dirs.append(&mut self.removed);
        self.dirs.values_mut().filter(|dir| !dir.synced).for_each(Dir::tear);
        self.pending.clear();
        self.late.clear();
    }
}
