//! Notes in `<state-dir>/calls` of the CSI calls whose end the agent has not seen.
//!
//! They matter only across a crash of the agent, since no call outlives a reboot. So they are never
//! synced, and a failure to keep one is a warning.

mod format;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, DirEntry},
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use mountwarden_core::{Note, Record, VolumeDir};
use mountwarden_state::with_deadline;
use sha2::{Digest, Sha256};

pub use self::format::{parse_note, render_note};
use crate::{
    RECORD_LIMIT, Result,
    dir::{Dir, SmallFile},
    error::Doing,
};

const PENDING: &str = "pending";
const LATE: &str = "late";
/// How long after its time-out a call is assumed able to take effect.
const LATE_LIFE: Duration = Duration::from_secs(24 * 60 * 60);
const LATE_WRITES_BETWEEN_PRUNINGS: u32 = 64;

/// The notes of one root. They are read whole, and looked up in memory.
#[derive(Debug)]
pub(crate) struct Notes {
    dir: PathBuf,
    root: String,
    known: Mutex<Known>,
    late_writes: AtomicU32,
}

#[derive(Debug, Default)]
struct Known {
    /// By the name of each one's file. `None` is one that was dropped before the files were read.
    notes: BTreeMap<String, Option<(VolumeDir, Note)>>,
    is_read: bool,
    /// This process keeps the notes, so its memory is newer than the files.
    is_writer: bool,
}

impl Notes {
    pub(crate) fn new(state_dir: &Path, root: &Path) -> Self {
        let (dir, root) = (state_dir.join("calls"), root.to_string_lossy().into_owned());
        Self { dir, root, known: Mutex::default(), late_writes: AtomicU32::new(0) }
    }

    /// Reads the notes, and returns the directories that have a call pending. If the state
    /// directory hangs, what was last read stands.
    pub(crate) fn read(&self) -> Result<Vec<VolumeDir>> {
        let (dir, root) = (self.dir.clone(), self.root.clone());
        let read = with_deadline(move || Ok(read_all(&dir, &root))).ok().transpose()?;
        let mut known = self.known();
        if let Some(read) = read.filter(|_| !(known.is_writer && known.is_read)) {
            if !known.is_writer {
                known.notes.clear();
            }
            for (name, note) in read {
                known.notes.entry(name).or_insert(Some(note));
            }
            known.notes.retain(|_, note| note.is_some());
            known.is_read = true;
        }
        let notes = known.notes.values().flatten();
        let pending = notes.filter(|(_, note)| matches!(note, Note::Pending(_)));
        Ok(pending.map(|(volume_dir, _)| volume_dir.clone()).collect())
    }

    /// The note of a directory. A pending call takes precedence over a late one.
    pub(crate) fn of(&self, volume_dir: &VolumeDir) -> Option<Note> {
        let is_read = self.known().is_read;
        if !is_read {
            let _ = self.read();
        }
        let known = Some(self.known()).filter(|known| !known.notes.is_empty())?;
        let get = |kind| known.notes.get(&file_name(volume_dir, kind))?.as_ref();
        get(PENDING).or_else(|| get(LATE)).map(|(_, note)| note.clone())
    }

    pub(crate) fn note_pending(&self, volume_dir: &VolumeDir, record: &Record) {
        warn(self.write(volume_dir, Note::Pending(record.clone())));
    }

    pub(crate) fn note_late(&self, volume_dir: &VolumeDir, record: &Record) {
        warn(self.write(volume_dir, Note::Late(record.clone())));
        let writes = self.late_writes.fetch_add(1, Ordering::Relaxed);
        if writes.is_multiple_of(LATE_WRITES_BETWEEN_PRUNINGS) {
            self.prune();
        }
    }

    pub(crate) fn drop_pending(&self, volume_dir: &VolumeDir) {
        self.remove(&file_name(volume_dir, PENDING));
    }

    /// Drops late notes, and drafts and empty files that a crash left, once they are a day old.
    pub(crate) fn prune(&self) {
        let has_expired = |entry: &DirEntry| {
            let path = entry.path();
            let expires = matches!(path.extension().and_then(OsStr::to_str), Some(LATE | "new"))
                || entry.metadata().is_ok_and(|file| file.len() == 0);
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            expires && age().is_some_and(|age| age > LATE_LIFE)
        };
        let dir = self.dir.clone();
        let expired = with_deadline(move || {
            let entries = fs::read_dir(dir)?.flatten().filter(has_expired);
            Ok(Vec::from_iter(entries.flat_map(|entry| entry.file_name().into_string())))
        });
        expired.iter().flatten().for_each(|name| self.remove(name));
    }

    fn write(&self, volume_dir: &VolumeDir, note: Note) -> Result<()> {
        let name = file_name(volume_dir, kind_of(&note));
        let path = self.dir.join(&name);
        self.change(name, Some((volume_dir.clone(), note.clone())));
        let content =
            render_note(self.root.clone(), volume_dir.clone(), note).doing("write", &path)?;
        mountwarden_state::write(&path, &content).doing("write", &path)
    }

    fn remove(&self, name: &str) {
        self.change(name.into(), None);
        let path = self.dir.join(name);
        warn(mountwarden_state::remove(&path).doing("remove", &path));
    }

    fn change(&self, name: String, note: Option<(VolumeDir, Note)>) {
        let mut known = self.known();
        known.is_writer = true;
        if note.is_none() && known.is_read {
            known.notes.remove(&name);
        } else {
            known.notes.insert(name, note);
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn read_all(dir: &Path, own_root: &str) -> Result<BTreeMap<String, (VolumeDir, Note)>> {
    let Some(dir) = Dir::top(dir)? else { return Ok(BTreeMap::new()) };
    let read = |name: String| {
        let Ok(SmallFile::Content(bytes)) = dir.read(&name, RECORD_LIMIT) else { return None };
        let (root, volume_dir, note) = parse_note(&bytes)?;
        (root == own_root && name == file_name(&volume_dir, kind_of(&note)))
            .then_some((name, (volume_dir, note)))
    };
    Ok(dir.names()?.into_iter().flat_map(OsString::into_string).filter_map(read).collect())
}

fn kind_of(note: &Note) -> &'static str {
    match note {
        Note::Pending(_) => PENDING,
        Note::Late(_) => LATE,
    }
}

/// Each kind of note has its own file, so that settling is one unlink, which works on a full disk.
fn file_name(volume_dir: &VolumeDir, kind: &str) -> String {
    format!("{}.{kind}", hex::encode(Sha256::digest(volume_dir.to_string())))
}

fn warn(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("going on without a note of calls in flight: {error}");
    }
}
