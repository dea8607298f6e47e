//! The JSON of a note's file.
//!
//! Each name in the file is spelled out here. If one changes in the core, this module stops
//! compiling, and `#[serde(rename)]` then keeps the file as it is.

use mountwarden_core::{
    DirName, DriverName, Lifecycle, Note, PodUid, Record, Stage, Target, VolumeDir, VolumeHandle,
    VolumeId, VolumeMode,
};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// Parses a note's file into its root, directory and note. A later version gives `None`.
pub fn parse_note(bytes: &[u8]) -> Option<(String, VolumeDir, Note)> {
    let NoteFile { version, root, volume_dir, note } = serde_json::from_slice(bytes).ok()?;
    (version == VERSION).then_some((root, volume_dir, note))
}

/// The content of a note's file.
pub fn render_note(root: String, volume_dir: VolumeDir, note: Note) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&NoteFile { version: VERSION, root, volume_dir, note })
}

#[derive(Serialize, Deserialize)]
struct NoteFile {
    version: u32,
    /// Agents of different roots may be given one state directory.
    root: String,
    #[serde(with = "StoredVolumeDir")]
    #[serde(rename = "site")]
    volume_dir: VolumeDir,
    #[serde(with = "StoredNote")]
    note: Note,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "VolumeDir")]
enum StoredVolumeDir {
    Target(#[serde(with = "StoredTarget")] Target),
    Stage(#[serde(with = "StoredStage")] Stage),
    Pod(PodUid),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Target")]
struct StoredTarget {
    pod: PodUid,
    dir: DirName,
    #[serde(with = "StoredMode")]
    mode: VolumeMode,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "VolumeMode")]
enum StoredMode {
    Filesystem,
    Block,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Stage")]
enum StoredStage {
    Hashed(DriverName, DirName),
    Legacy(DirName),
    Block(DirName),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Note")]
enum StoredNote {
    Pending(#[serde(with = "StoredRecord")] Record),
    Late(#[serde(with = "StoredRecord")] Record),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record")]
struct StoredRecord {
    #[serde(with = "StoredVolume")]
    volume: VolumeId,
    #[serde(with = "StoredLifecycle")]
    lifecycle: Lifecycle,
    selinux_label: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "VolumeId")]
struct StoredVolume {
    driver: DriverName,
    handle: VolumeHandle,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Lifecycle")]
enum StoredLifecycle {
    Persistent,
    Ephemeral,
}
