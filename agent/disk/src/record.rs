//! `vol_data.json`, as kubelet writes and reads it.

use std::collections::BTreeMap;

use mountwarden_core::{
    DriverName, Lifecycle, Record, RecordFault, Stage, Target, VolumeDir, VolumeHandle, VolumeId,
    VolumeMode,
};
use serde::Deserialize;

use crate::{
    Result,
    dir::{Dir, SmallFile},
    layout::RECORD,
};

/// The size in bytes past which a file is no record, and is not read.
pub const RECORD_LIMIT: usize = 64 * 1024;
pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A record and the node that it names, or why there is none.
pub(crate) type RecordResult = Result<(Record, Option<String>), RecordFault>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Keys {
    driver_name: DriverName,
    volume_handle: VolumeHandle,
    node_name: Option<String>,
    volume_lifecycle_mode: Option<String>,
    se_linux_mount_context: Option<String>,
}

/// Reads the record of `volume_dir` from its directory.
pub(crate) fn read(dir: &Dir, volume_dir: &VolumeDir) -> RecordResult {
    match dir.read(RECORD, RECORD_LIMIT) {
        Ok(SmallFile::Content(bytes)) => parse_record(volume_dir, &bytes),
        Ok(SmallFile::Absent) => Err(RecordFault::Missing),
        Ok(SmallFile::NotAFile) => Err(corrupt("it is not a regular file")),
        Ok(SmallFile::TooLarge) => Err(too_large()),
        Err(error) => Err(RecordFault::Unreadable(error.to_string())),
    }
}

/// Parses the record of `volume_dir`, giving also the node that it names.
pub fn parse_record(
    volume_dir: &VolumeDir,
    bytes: &[u8],
) -> Result<(Record, Option<String>), RecordFault> {
    if bytes.len() > RECORD_LIMIT {
        return Err(too_large());
    }
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes).trim_ascii();
    let keys: Keys = match json.first() {
        None => return Err(corrupt("it is empty")),
        Some(b'{') => serde_json::from_slice(json).map_err(|error| match error.is_eof() {
            true => corrupt("it is cut short"),
            false => corrupt(&format!("it is not a valid record: {error}")),
        })?,
        Some(_) => return Err(corrupt("it is not a JSON object")),
    };
    let lifecycle = match keys.volume_lifecycle_mode.as_deref() {
        None | Some("" | "Persistent") => Lifecycle::Persistent,
        Some("Ephemeral") => Lifecycle::Ephemeral,
        Some(_) => return Err(corrupt("its volumeLifecycleMode is not Persistent or Ephemeral")),
    };
    let volume = VolumeId { driver: keys.driver_name, handle: keys.volume_handle };
    if !belongs(volume_dir, &volume) {
        return Err(corrupt("it names another volume than its directory does"));
    }
    let selinux_label = keys.se_linux_mount_context.filter(|label| !label.is_empty());
    Ok((
        Record { volume, lifecycle, selinux_label },
        keys.node_name.filter(|node| !node.is_empty()),
    ))
}

/// The file that kubelet would write for `volume_dir` on `node`.
pub fn render_record(volume_dir: &VolumeDir, record: &Record, node: &str) -> Vec<u8> {
    let Record { volume, lifecycle, selinux_label } = record;
    let attachment = volume.attachment_name(node);
    let name;
    let mut keys = BTreeMap::from([
        ("driverName", volume.driver.as_str()),
        ("volumeHandle", volume.handle.as_str()),
    ]);
    if let VolumeDir::Target(Target { dir, .. }) | VolumeDir::Stage(Stage::Block(dir)) = volume_dir
    {
        // A migrated inline volume's name may hold slashes, which its directory has as tildes.
        name = match lifecycle {
            Lifecycle::Persistent => dir.as_str().replace('~', "/"),
            Lifecycle::Ephemeral => dir.to_string(),
        };
        keys.extend([
            ("specVolID", name.as_str()),
            ("nodeName", node),
            ("attachmentID", &attachment),
        ]);
    }
    if let VolumeDir::Target(Target { mode: VolumeMode::Filesystem, .. }) = volume_dir {
        let mode = match lifecycle {
            Lifecycle::Persistent => "Persistent",
            Lifecycle::Ephemeral => "Ephemeral",
        };
        keys.insert("volumeLifecycleMode", mode);
    }
    if let (Some(label), None) = (selinux_label, crate::layout::block_volume(volume_dir)) {
        keys.insert("seLinuxMountContext", label);
    }
    format!("{}\n", serde_json::json!(keys)).into_bytes()
}

/// Whether `volume` can be at `volume_dir`. Only a hashed stage's name says anything about that.
fn belongs(volume_dir: &VolumeDir, volume: &VolumeId) -> bool {
    match volume_dir {
        VolumeDir::Stage(stage @ Stage::Hashed(..)) => *stage == Stage::hashed(volume),
        _ => true,
    }
}

fn corrupt(why: &str) -> RecordFault {
    RecordFault::Corrupt(why.to_owned())
}

fn too_large() -> RecordFault {
    corrupt(&format!("it is larger than {} KiB", RECORD_LIMIT / 1024))
}
