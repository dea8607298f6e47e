//! Reads the JSON files that carry history, and no decision, to the next run.

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read},
    path::Path,
};

use serde::de::DeserializeOwned;

use crate::deadline::with_deadline;

/// The most that is read: room for some 400,000 findings.
const LIMIT: u64 = 64 << 20;

/// Returns `None` if there is no such file.
pub fn read<T: DeserializeOwned + Send + 'static>(path: &Path) -> io::Result<Option<T>> {
    let path = path.to_owned();
    with_deadline(move || read_now(&path))
}

fn read_now<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a file")),
        Ok(_) => Ok(Some(serde_json::from_reader(BufReader::new(File::open(path)?.take(LIMIT)))?)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The kernel's id for this boot, which kubelet also puts in its Node's status.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}
