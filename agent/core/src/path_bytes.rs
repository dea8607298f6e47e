//! Serializes any path, for `#[serde(with)]`. serde's own impl fails on one that is not UTF-8.

use std::{
    borrow::Cow,
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored<'a> {
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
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
        Stored::Bytes(bytes) => OsString::from_vec(bytes).into(),
    })
}
