//! Serializes any path, for `#[serde(with)]`. serde's own impl fails on one that is not UTF-8.

use std::{
    borrow::Cow,
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored<'a> {
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
}

/// A name from a node. The kubectl plugin also reads these on Windows, whose names are not bytes.
pub fn os_string(bytes: Vec<u8>) -> OsString {
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes);
    #[cfg(not(unix))]
    return String::from_utf8_lossy(&bytes).into_owned().into();
}

/// Writes a path as text if it is UTF-8, and else as bytes.
pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    let bytes = || Stored::Bytes(path.as_os_str().as_encoded_bytes().into());
    path.to_str().map_or_else(bytes, |text| Stored::Text(text.into())).serialize(serializer)
}

/// Reads a path in either form.
pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Ok(match Stored::deserialize(from)? {
        Stored::Text(text) => text.into_owned().into(),
        Stored::Bytes(bytes) => os_string(bytes).into(),
    })
}
