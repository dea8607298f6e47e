//! Notes in `<state-dir>/calls` of the CSI calls whose end the agent has not seen.
//!
//! They matter only across a crash of the agent, since no call outlives a reboot. So they are never
//! synced, and a failure to keep one is a warning.

mod format;

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use mountwarden_core::{Note, Record, VolumeDir};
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

/// The notes of one root.
#[derive(Debug)]
pub(crate) struct Notes {
    dir: PathBuf,
    root: String,
    late_writes: AtomicU32,
}

impl Notes {
    pub(crate) fn new(state_dir: &Path, root: &Path) -> Self {
        let root = root.to_string_lossy().into_owned();
        Self { dir: state_dir.join("calls"), root, late_writes: AtomicU32::new(0) }
    }

    /// Opens the notes' directory, if it exists.
    pub(crate) fn open(&self) -> Option<Dir> {
        Dir::top(&self.dir).ok()?
    }

    /// The note of a directory. A pending call takes precedence over a late one.
    pub(crate) fn of(&self, dir: &Dir, volume_dir: &VolumeDir) -> Option<Note> {
        let read = |kind| self.read(dir, &file_name(volume_dir, kind));
        read(PENDING).or_else(|| read(LATE)).map(|(_, note)| note)
    }

    /// The directories that have a call pending.
    pub(crate) fn pending(&self) -> Result<Vec<VolumeDir>> {
        let Some(dir) = Dir::top(&self.dir)? else { return Ok(Vec::new()) };
        let names = dir.names()?;
        let notes = names.iter().filter_map(|name| self.read(&dir, name.to_str()?));
        Ok(notes
            .filter_map(|(volume_dir, note)| matches!(note, Note::Pending(_)).then_some(volume_dir))
            .collect())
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
        let unlink = |dir: Dir| dir.unlink(file_name(volume_dir, PENDING));
        warn(Dir::top(&self.dir).and_then(|dir| dir.map_or(Ok(()), unlink)));
    }

    /// Drops late notes, and drafts and empty files that a crash left, once they are a day old.
    pub(crate) fn prune(&self) {
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let path = entry.path();
            let expires = matches!(path.extension().and_then(OsStr::to_str), Some(LATE | "new"))
                || entry.metadata().is_ok_and(|file| file.len() == 0);
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if expires && age().is_some_and(|age| age > LATE_LIFE) {
                warn(fs::remove_file(&path).doing("remove", &path));
            }
        }
    }

    fn read(&self, dir: &Dir, name: &str) -> Option<(VolumeDir, Note)> {
        let Ok(SmallFile::Content(bytes)) = dir.read(name, RECORD_LIMIT) else { return None };
        let (root, volume_dir, note) = parse_note(&bytes)?;
        (root == self.root && name == file_name(&volume_dir, kind_of(&note)))
            .then_some((volume_dir, note))
    }

    fn write(&self, volume_dir: &VolumeDir, note: Note) -> Result<()> {
        let path = self.dir.join(file_name(volume_dir, kind_of(&note)));
        let content =
            render_note(self.root.clone(), volume_dir.clone(), note).doing("write", &path)?;
        mountwarden_state::write(&path, &content).doing("write", &path)
    }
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
