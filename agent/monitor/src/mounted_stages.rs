//! Which stages were seen to hold a mount, kept in `<state-dir>/stages.json`.
//!
//! Not every driver's staging mounts anything, so only this tells a lost global mount from none
//! after a restart. Nothing is changed on its word, so a file that can't be read is passed over.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use mountwarden_core::Stage;
use mountwarden_state::stages;

pub(crate) struct MountedStages {
    /// This is `None` if nothing may be written.
    path: Option<PathBuf>,
    root: PathBuf,
    stored: Mutex<BTreeSet<Stage>>,
    is_unsaved: AtomicBool,
}

impl MountedStages {
    pub(crate) fn open(state_dir: &Path, root: &Path, writes: bool) -> Self {
        let path = state_dir.join("stages.json");
        let stored = Mutex::new(stages::read(&path, root));
        Self { path: writes.then_some(path), root: root.into(), stored, is_unsaved: false.into() }
    }

    /// Adds the stages that are mounted now, and forgets those that have left the disk. It blocks.
    pub(crate) fn update(&self, mut mounted: BTreeSet<Stage>, on_disk: impl Fn(&Stage) -> bool) {
        let mut stored = self.lock();
        mounted.extend(stored.iter().filter(|stage| on_disk(stage)).cloned());
        if let Some(path) = &self.path
            && (self.is_unsaved.swap(false, Relaxed) || mounted != *stored)
        {
            *stored = mounted;
            if let Err(error) = stages::write(path, &self.root, &stored) {
                self.is_unsaved.store(true, Relaxed);
                tracing::debug!(
                    "a restart will forget which stages were mounted: {path:?}: {error}"
                );
            }
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, BTreeSet<Stage>> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
