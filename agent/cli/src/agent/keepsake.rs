//! Small JSON files in the state directory that carry history, and no decision, to the next run.

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read},
    path::Path,
};

use serde::{Serialize, de::DeserializeOwned};

/// The most that is read: room for some 400,000 findings.
const LIMIT: u64 = 64 << 20;

/// `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a file")),
        Ok(_) => Ok(Some(serde_json::from_reader(BufReader::new(File::open(path)?.take(LIMIT)))?)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Replaces the file whole, or leaves it as it is.
pub(super) fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    mountwarden_state::write_synced(path, &serde_json::to_vec(value)?)
}
