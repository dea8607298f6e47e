//! `heals.json`: the replacements that are under way, for an agent that starts after a crash.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use crate::container::Replacement;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    version: u32,
    /// No container outlives a reboot, and its process ids mean nothing afterwards.
    boot: String,
    replacements: Vec<Replacement>,
}

pub(crate) struct Journal {
    path: PathBuf,
    open: Mutex<Vec<Replacement>>,
}

impl Journal {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join("heals.json"), open: Mutex::default() }
    }

    /// Takes over what the last run left unfinished. Each stays until it is [removed](Self::remove).
    pub(crate) fn inherit(&self) -> io::Result<Vec<Replacement>> {
        let stored = mountwarden_state::read_json::<Stored>(&self.path)?;
        let stored =
            stored.filter(|it| it.version == VERSION && it.boot == mountwarden_state::boot_id());
        let left = stored.map(|it| it.replacements).unwrap_or_default();
        self.open.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(&left);
        Ok(left)
    }

    pub(crate) fn add(&self, replacement: &Replacement) -> io::Result<()> {
        self.change(|open| open.push(replacement.clone()))
    }

    pub(crate) fn remove(&self, replacement: &Replacement) -> io::Result<()> {
        self.change(|open| open.retain(|other| other != replacement))
    }

    /// The file need not outlast the kernel, so it is not synced.
    fn change(&self, change: impl FnOnce(&mut Vec<Replacement>)) -> io::Result<()> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut open);
        if open.is_empty() {
            return mountwarden_state::remove(&self.path);
        }
        let (boot, replacements) = (mountwarden_state::boot_id(), open.clone());
        let stored = Stored { version: VERSION, boot, replacements };
        mountwarden_state::write(&self.path, &serde_json::to_vec(&stored)?)
    }
}
