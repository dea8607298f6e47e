//! Which stages were seen to hold a mount, kept in `<state-dir>/stages.json`.
//!
//! Not every driver's staging mounts anything, so only this tells a lost global mount from none
//! after a restart. Nothing is changed on its word, so a file that can't be read is passed over.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use mountwarden_core::Stage;
use serde::{Deserialize, Serialize};

use crate::agent::keepsake;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    root: PathBuf,
    stages: BTreeSet<Stage>,
}

pub(super) struct StageMemory {
    /// `None` if nothing may be written.
    path: Option<PathBuf>,
    stored: Mutex<Stored>,
}

impl StageMemory {
    pub(super) fn open(state_dir: &Path, root: &Path, writes: bool) -> Self {
        let path = state_dir.join("stages.json");
        let found = keepsake::read::<Stored>(&path).ok().flatten();
        let found = found.filter(|found| found.version == VERSION && found.root == root);
        let blank = || Stored { version: VERSION, root: root.into(), stages: BTreeSet::new() };
        Self { path: writes.then_some(path), stored: Mutex::new(found.unwrap_or_else(blank)) }
    }

    pub(super) fn stages(&self) -> BTreeSet<Stage> {
        self.lock().stages.clone()
    }

    /// Adds those that are mounted now, and forgets those that have left the disk. It blocks.
    pub(super) fn update(&self, mut stages: BTreeSet<Stage>, on_disk: impl Fn(&Stage) -> bool) {
        let mut stored = self.lock();
        stages.extend(stored.stages.iter().filter(|stage| on_disk(stage)).cloned());
        if let Some(path) = self.path.as_ref().filter(|_| stages != stored.stages) {
            stored.stages = stages;
            if let Err(error) = keepsake::write(path, &*stored) {
                tracing::debug!(
                    "a restart will forget which stages were mounted: {path:?}: {error}"
                );
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Stored> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
