//! Notes on disk *that* a volume's calls carried secrets, and nothing of what they were.
//!
//! A driver outlives the agent, and may quote a secret that only an earlier run knew. No search
//! can find that one, so the driver's words about such a volume are not shown at all.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Mutex,
};

use mountwarden_core::VolumeId;
use sha2::{Digest, Sha256};

use crate::lock;

/// Its empty files are named `<volume digest>.<method>.<path digest>`.
const DIRECTORY: &str = "confided-v1";
const METHODS: [&str; 3] = ["NodeStageVolume", "NodePublishVolume", "NodeExpandVolume"];

#[derive(Default)]
pub(crate) struct Ledger {
    dir: Option<PathBuf>,
    /// The `<volume digest>.<method>` of each call that an earlier run made, and this one has not.
    unknown: Mutex<BTreeSet<String>>,
}

impl Ledger {
    pub(crate) fn open(state_dir: Option<&Path>) -> Self {
        let dir = state_dir.map(|dir| dir.join(DIRECTORY));
        let entries = dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let unknown = entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.rsplit_once('.')?.0.to_owned()));
        Self { unknown: Mutex::new(unknown.collect()), dir }
    }

    /// A call is about to carry secrets. That counts until `path` is torn down.
    pub(crate) fn confide(&self, volume: &VolumeId, method: &str, path: &Path) {
        lock(&self.unknown).remove(&call(volume, method));
        let Some(dir) = &self.dir else { return };
        let file = dir.join(file_name(volume, method, path));
        if let Err(error) = fs::create_dir_all(dir).and_then(|()| File::create(&file)) {
            tracing::debug!("can't write {file:?}: {error}");
        }
    }

    /// The driver has let go of `path`.
    pub(crate) fn release(&self, volume: &VolumeId, path: &Path) {
        let Some(dir) = &self.dir else { return };
        for method in METHODS {
            // Most volumes have no secrets, and so no files.
            let _ = fs::remove_file(dir.join(file_name(volume, method, path)));
        }
    }

    /// Whether the driver was told something of this volume that this run has not seen.
    pub(super) fn has_unknown(&self, volume: &VolumeId) -> bool {
        let unknown = lock(&self.unknown);
        METHODS.iter().any(|method| unknown.contains(&call(volume, method)))
    }
}

fn call(volume: &VolumeId, method: &str) -> String {
    format!("{}.{method}", hex::encode(Sha256::digest(volume.to_string())))
}

fn file_name(volume: &VolumeId, method: &str, path: &Path) -> String {
    let path = Sha256::digest(path.as_os_str().as_encoded_bytes());
    format!("{}.{}", call(volume, method), hex::encode(path))
}
