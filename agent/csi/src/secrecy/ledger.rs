//! Notes on disk *that* a volume's calls carried secrets, and nothing of what they were.
//!
//! A driver outlives the agent, and may quote a secret that only an earlier run knew. No search can
//! find that secret, so the driver's messages about such a volume are withheld.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use mountwarden_core::VolumeId;
use sha2::{Digest, Sha256};

use crate::lock::lock;

/// The directory's empty files are named `<volume digest>.<method>.<path digest>`.
const DIRECTORY: &str = "confided-v1";
const METHODS: [&str; 3] = ["NodeStageVolume", "NodePublishVolume", "NodeExpandVolume"];

pub(crate) struct Ledger {
    dir: Option<PathBuf>,
    /// The files of earlier runs, whose calls this one has not repeated.
    unknown: Mutex<BTreeSet<String>>,
}

impl Ledger {
    pub(crate) fn open(state_dir: Option<&Path>) -> Self {
        let dir = state_dir.map(|dir| dir.join(DIRECTORY));
        let entries = dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let unknown = entries.flat_map(|entry| entry.file_name().into_string());
        Self { unknown: Mutex::new(unknown.collect()), dir }
    }

    /// A call is about to set a volume up. If it carries secrets, `secret_at` is the path whose
    /// teardown ends the driver's need of them.
    pub(crate) fn set_up(&self, volume: &VolumeId, method: &str, secret_at: Option<&Path>) {
        let Some(dir) = &self.dir else { return };
        let (of_volume, of_call) = (digest(volume), call(volume, method));
        // A released file counts until now, since the driver's OK may have been a lie.
        lock(&self.unknown).retain(|name| {
            let repeated = secret_at.is_some() && name.starts_with(&of_call);
            !name.starts_with(&of_volume) || !repeated && dir.join(name).exists()
        });
        let Some(path) = secret_at else { return };
        let file = dir.join(file_name(volume, method, path));
        if let Err(error) = mountwarden_state::write(&file, b"") {
            tracing::debug!("can't write {file:?}: {error}");
        }
    }

    /// Forgets the calls for `path`, once the driver has torn it down.
    pub(crate) fn release(&self, volume: &VolumeId, path: &Path) {
        let Some(dir) = &self.dir else { return };
        for method in METHODS {
            // Most volumes have no secrets, and so no files.
            let _ = fs::remove_file(dir.join(file_name(volume, method, path)));
        }
    }

    /// Whether an earlier run sent secrets for this volume that this run has not seen.
    pub(super) fn has_unknown(&self, volume: &VolumeId) -> bool {
        let of_volume = digest(volume);
        lock(&self.unknown).iter().any(|name| name.starts_with(&of_volume))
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
