//! The root and the state directory, and the steps that work on them.

use std::collections::BTreeMap;

use mountwarden_core::{Found, Note, Record, RecordFault, Removal, VolumeDir};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Disk {
    pub(crate) dirs: BTreeMap<VolumeDir, Dir>,
    /// Directories whose removal is not synced, and which a loss of power brings back.
    removed: BTreeMap<VolumeDir, Dir>,
    pending: BTreeMap<VolumeDir, Record>,
    late: BTreeMap<VolumeDir, Record>,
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
    pub(crate) fn mkdir(&mut self, volume_dir: &VolumeDir) -> &mut Dir {
        self.removed.remove(volume_dir);
        let empty = Dir { record: Err(RecordFault::Missing), synced: true, stray: false };
        self.dirs.entry(volume_dir.clone()).or_insert(empty)
    }

    pub(crate) fn inspect(&self, volume_dir: &VolumeDir) -> Option<Found> {
        let pending = self.pending.get(volume_dir).cloned().map(Note::Pending);
        let note = pending.or_else(|| self.late.get(volume_dir).cloned().map(Note::Late));
        let record = self.dirs.get(volume_dir).map(|dir| dir.record.clone());
        let record = record.or_else(|| note.as_ref().map(|_| Err(RecordFault::Missing)))?;
        Some(Found { record, node: None, note, is_symlink: false })
    }

    pub(crate) fn scan(&self) -> impl Iterator<Item = (VolumeDir, Found)> {
        let noted = self.pending.keys().filter(|volume_dir| !self.dirs.contains_key(volume_dir));
        self.dirs
            .keys()
            .chain(noted)
            .filter_map(|volume_dir| Some((volume_dir.clone(), self.inspect(volume_dir)?)))
    }

    pub(crate) fn restore(&mut self, volume_dir: &VolumeDir, record: &Record) {
        let dir = self.mkdir(volume_dir);
        (dir.record, dir.synced) = (Ok(record.clone()), true);
    }

    pub(crate) fn prepare(&mut self, volume_dir: &VolumeDir, record: &Record, rescue: bool) {
        self.restore(volume_dir, record);
        self.mkdir(volume_dir).stray &= !rescue;
        self.pending.insert(volume_dir.clone(), record.clone());
    }

    pub(crate) fn settle(&mut self, volume_dir: &VolumeDir, late: Option<&Record>) {
        self.late.extend(late.map(|record| (volume_dir.clone(), record.clone())));
        self.pending.remove(volume_dir);
    }

    /// A removal that is cut short takes the record, and leaves the directory.
    pub(crate) fn remove(
        &mut self,
        volume_dir: &VolumeDir,
        removal: &Removal,
        whole: bool,
    ) -> Result<(), &'static str> {
        let dir = self.dirs.get(volume_dir).cloned();
        match removal {
            Removal::Everything { late } => {
                self.late.extend(late.clone().map(|record| (volume_dir.clone(), record)));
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
        self.dirs.remove(volume_dir);
        if !whole {
            self.mkdir(volume_dir);
            return Err("cut short");
        }
        self.pending.remove(volume_dir);
        self.removed.extend(dir.map(|dir| (volume_dir.clone(), Dir { stray: false, ..dir })));
        Ok(())
    }

    pub(crate) fn lose_power(&mut self) {
        self.dirs.append(&mut self.removed);
        self.dirs.values_mut().filter(|dir| !dir.synced).for_each(Dir::tear);
        self.pending.clear();
        self.late.clear();
    }
}
