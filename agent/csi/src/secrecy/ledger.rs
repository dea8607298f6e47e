//! Notes on disk *that* a volume's calls carried secrets, and nothing of what they were.
//!
//! A driver outlives the agent, and may quote a secret that only an earlier run knew. No search can
//! find that secret, so the driver's messages about such a volume are withheld.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use mountwarden_core::VolumeId;
use mountwarden_state::with_deadline;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedMutexGuard;

use crate::lock::lock;

/// The directory's empty files are named `<volume digest>.<method>.<path digest>`.
const DIRECTORY: &str = "confided-v1";
const METHODS: [&str; 3] = ["NodeStageVolume", "NodePublishVolume", "NodeExpandVolume"];

pub(crate) struct Ledger {
    dir: Option<PathBuf>,
    /// The files that belong on disk. Most volumes have no secrets, and so cost the disk nothing.
    files: Mutex<BTreeSet<String>>,
    /// The files that have yet to be written or removed. Each later call tries a write again.
    unsaved: Mutex<BTreeSet<String>>,
    saving: Arc<tokio::sync::Mutex<()>>,
    /// The files of earlier runs, whose calls this one has not repeated.
    unknown: Mutex<BTreeSet<String>>,
    /// The directory did not answer at the start, so any volume may have had secrets.
    is_unread: bool,
}

impl Ledger {
    pub(crate) fn open(state_dir: Option<&Path>) -> Self {
        let dir = state_dir.map(|dir| dir.join(DIRECTORY));
        let listed = dir.clone().map(|dir| {
            with_deadline(move || {
                let entries = fs::read_dir(dir).into_iter().flatten().flatten();
                Ok(BTreeSet::from_iter(entries.flat_map(|entry| entry.file_name().into_string())))
            })
        });
        let is_unread = matches!(listed, Some(Err(_)));
        let files = listed.and_then(Result::ok).unwrap_or_default();
        Self {
            dir,
            unknown: files.clone().into(),
            files: files.into(),
            unsaved: Mutex::default(),
            saving: Arc::default(),
            is_unread,
        }
    }

    /// A call is about to set a volume up. If it carries secrets, `secret_at` is the path whose
    /// teardown ends the driver's need of them.
    pub(crate) fn set_up(&self, volume: &VolumeId, method: &str, secret_at: Option<&Path>) {
        if self.dir.is_none() {
            return;
        }
        let (of_volume, of_call) = (digest(volume), call(volume, method));
        // A released file counts until now, since the driver's OK may have been a lie.
        lock(&self.unknown).retain(|name| {
            let repeated = secret_at.is_some() && name.starts_with(&of_call);
            !name.starts_with(&of_volume) || !repeated && lock(&self.files).contains(name)
        });
        let name = secret_at.map(|path| file_name(volume, method, path));
        lock(&self.unsaved).extend(name.filter(|name| lock(&self.files).insert(name.clone())));
    }

    /// Forgets the calls for `path`, once the driver has torn it down.
    pub(crate) fn release(&self, volume: &VolumeId, path: &Path) {
        let names = METHODS.into_iter().map(|method| file_name(volume, method, path));
        lock(&self.unsaved).extend(names.filter(|name| lock(&self.files).remove(name)));
    }

    /// Waits until no other call is saving. It returns `None` at once if all is saved.
    pub(crate) async fn turn_to_save(&self) -> Option<OwnedMutexGuard<()>> {
        if lock(&self.unsaved).is_empty() {
            return None;
        }
        Some(self.saving.clone().lock_owned().await)
    }

    /// Brings the directory up to date. It blocks.
    pub(crate) fn save(&self, _turn: OwnedMutexGuard<()>) {
        let Some(dir) = &self.dir else { return };
        let (names, mut has_failed) = (lock(&self.unsaved).clone(), false);
        for name in names {
            let (file, is_wanted) = (dir.join(&name), lock(&self.files).contains(&name));
            if !is_wanted {
                // A file that stays only withholds a driver's messages.
                let _ = mountwarden_state::remove(&file);
            } else if has_failed {
                continue;
            } else if let Err(error) = mountwarden_state::write(&file, b"") {
                tracing::debug!("can't write {file:?}: {error}");
                has_failed = true;
                continue;
            }
            let mut unsaved = lock(&self.unsaved);
            if lock(&self.files).contains(&name) == is_wanted {
                unsaved.remove(&name);
            }
        }
    }

    /// Whether an earlier run sent secrets for this volume that this run has not seen.
    pub(super) fn has_unknown(&self, volume: &VolumeId) -> bool {
        let of_volume = digest(volume);
        self.is_unread || lock(&self.unknown).iter().any(|name| name.starts_with(&of_volume))
    }
}

fn digest(VolumeId { driver, handle }: &VolumeId) -> String {
    hex::encode(Sha256::digest(format!("{driver}^{handle}")))
}

fn call(volume: &VolumeId, method: &str) -> String {
    format!("{}.{method}", digest(volume))
}

fn file_name(volume: &VolumeId, method: &str, path: &Path) -> String {
    let path = Sha256::digest(path.as_os_str().as_encoded_bytes());
    format!("{}.{}", call(volume, method), hex::encode(path))
}
