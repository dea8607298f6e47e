//! `stages.json`: the stages that were seen to hold a mount.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use mountwarden_core::Stage;
use serde::{Deserialize, Serialize};

use crate::{
    json,
    v1::{StageV1, VERSION},
    write::write_synced,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    root: PathBuf,
    stages: Vec<StageV1>,
}

/// Returns no stages if the file can't be read, or is of another version or root.
pub fn read(path: &Path, root: &Path) -> BTreeSet<Stage> {
    let stored = json::read::<Stored>(path).ok().flatten();
    let stored = stored.filter(|stored| stored.version == VERSION && stored.root == root);
    stored.into_iter().flat_map(|stored| stored.stages).map(Into::into).collect()
}

/// Replaces the file.
pub fn write(path: &Path, root: &Path, stages: &BTreeSet<Stage>) -> io::Result<()> {
    let stages = stages.iter().cloned().map(Into::into).collect();
    write_synced(
        path,
        &serde_json::to_vec(&Stored { version: VERSION, root: root.into(), stages })?,
    )
}
