//! Small JSON files in the state directory that carry history, and no decision, to the next run.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufReader, ErrorKind, Read, Write},
    os::unix::fs::DirBuilderExt,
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
    let draft = path.with_extension("new");
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let replace = |mut file: File| {
        file.write_all(&serde_json::to_vec(value)?)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    File::create(&draft).and_then(replace).inspect_err(|_| _ = fs::remove_file(&draft))
}
