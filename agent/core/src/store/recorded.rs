//! What was ever attempted here: read from disk at boot, then kept in step with each step.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::{Found, Note, OwnershipPolicy, PodUid, Record, RecordFault, Time, VolumeDir, VolumeId};

/// What the driver has been told about a directory. It says nothing of what is mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Phase {
    /// This run made the directory, and no call for it has reached the driver.
    Unasked,
    /// It was on disk already, with no call pending.
    Inherited,
    /// A call may or may not have done its work. The way out is to repeat it or undo it.
    Uncertain,
    /// The driver set it up and the kernel agreed.
    Up(Progress),
    /// The driver tore it down and the kernel agreed.
    Down,
}

/// What remains to do, in this order, once the driver has set a directory up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Progress {
    Mapping,
    Growing,
    /// The policy, if given, overrides the pod's.
    Owning(Option<OwnershipPolicy>),
    Settling,
    Settled(Time),
}

/// What the directory is to the pods that use it. A periodic republish changes the phase, but not
/// this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Readiness {
    Unfinished,
    /// Wholly set up, and its mount has been there ever since.
    Serving,
    /// Its mount has gone behind the agent's back, or its driver said OK and none came.
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The volume that the directory is for, where any source tells. Change it through
    /// [`Recorded`].
    identity: Option<Record>,
    /// What is wrong with the record on disk.
    pub(crate) fault: Option<RecordFault>,
    /// The node that the record names.
    pub(crate) node: Option<String>,
    pub(crate) phase: Phase,
    #[serde(rename = "standing")]
    pub(crate) readiness: Readiness,
    /// A call whose end was not seen may yet land, and the disk has no lasting note of that.
    pub(crate) doubt: bool,
    /// The driver has published it as a symlink, and not as a mount.
    #[serde(default)]
    pub(crate) is_symlink: bool,
}

impl Entry {
    pub(crate) fn new(record: Record) -> Self {
        Self {
            identity: Some(record),
            fault: None,
            node: None,
            phase: Phase::Unasked,
            readiness: Readiness::Unfinished,
            doubt: false,
            is_symlink: false,
        }
    }

    pub(crate) fn identity(&self) -> Option<&Record> {
        self.identity.as_ref()
    }

    pub(crate) fn volume(&self) -> Option<&VolumeId> {
        self.identity.as_ref().map(|record| &record.volume)
    }

    /// The identity to keep after the directory is settled or removed.
    pub(crate) fn late(&self) -> Option<Record> {
        self.identity.clone().filter(|_| self.doubt)
    }
}

impl From<Found> for Entry {
    fn from(Found { record, node, note, is_symlink }: Found) -> Self {
        let doubt = matches!(note, Some(Note::Pending(_)));
        let landed_late = note.is_some() && record.is_err();
        let noted = note.map(|(Note::Pending(record) | Note::Late(record))| record);
        Self {
            fault: record.as_ref().err().cloned(),
            identity: record.ok().or(noted),
            node,
            phase: if doubt || landed_late { Phase::Uncertain } else { Phase::Inherited },
            readiness: Readiness::Unfinished,
            doubt,
            is_symlink,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Recorded {
    entries: BTreeMap<VolumeDir, Entry>,
    targets: Index<VolumeId, VolumeDir>,
    stages: Index<VolumeId, VolumeDir>,
    by_pod: Index<PodUid, VolumeDir>,
    anonymous: BTreeSet<VolumeDir>,
}

impl Recorded {
    pub(crate) fn get(&self, dir: &VolumeDir) -> Option<&Entry> {
        self.entries.get(dir)
    }

    pub(crate) fn get_mut(&mut self, dir: &VolumeDir) -> Option<&mut Entry> {
        self.entries.get_mut(dir)
    }

    pub(crate) fn insert(&mut self, dir: &VolumeDir, entry: Entry) {
        self.remove(dir);
        self.index(dir, &entry, true);
        self.entries.insert(dir.clone(), entry);
    }

    pub(crate) fn remove(&mut self, dir: &VolumeDir) -> Option<Entry> {
        let entry = self.entries.remove(dir)?;
        self.index(dir, &entry, false);
        Some(entry)
    }

    pub(crate) fn identify(&mut self, dir: &VolumeDir, record: Record) {
        if let Some(entry) = self.remove(dir) {
            self.insert(dir, Entry { identity: Some(record), ..entry });
        }
    }

    fn index(&mut self, dir: &VolumeDir, entry: &Entry, present: bool) {
        if let Some(pod) = dir.pod() {
            self.by_pod.set(pod.clone(), dir.clone(), present);
        }
        match (entry.volume(), dir) {
            (Some(id), VolumeDir::Stage(_)) => self.stages.set(id.clone(), dir.clone(), present),
            (Some(id), _) => self.targets.set(id.clone(), dir.clone(), present),
            (None, VolumeDir::Pod(_)) => {}
            (None, _) if present => _ = self.anonymous.insert(dir.clone()),
            (None, _) => _ = self.anonymous.remove(dir),
        }
    }

    pub(crate) fn targets_of<'a>(
        &'a self,
        id: &VolumeId,
    ) -> impl Iterator<Item = &'a VolumeDir> + use<'a> {
        self.targets.get(id)
    }

    pub(crate) fn stages_of<'a>(
        &'a self,
        id: &VolumeId,
    ) -> impl Iterator<Item = &'a VolumeDir> + use<'a> {
        self.stages.get(id)
    }

    pub(crate) fn has_volume(&self, id: &VolumeId) -> bool {
        self.targets.contains(id) || self.stages.contains(id)
    }

    pub(crate) fn of_pod<'a>(
        &'a self,
        pod: &PodUid,
    ) -> impl Iterator<Item = &'a VolumeDir> + use<'a> {
        self.by_pod.get(pod)
    }

    pub(crate) fn dirs(&self) -> impl Iterator<Item = &VolumeDir> {
        self.entries.keys()
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &PodUid> {
        self.by_pod.keys()
    }

    /// The targets and stages whose volume no source has told.
    pub(crate) fn anonymous(&self) -> &BTreeSet<VolumeDir> {
        &self.anonymous
    }
}
