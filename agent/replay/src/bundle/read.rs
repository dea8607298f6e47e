//! Reads a bundle in one pass. Nothing is unpacked to disk, and each size is checked before its
//! member is read.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;
use tar::Archive;

use super::format::{
    Bundle, CHECKPOINT, ENTRIES, FORMAT, HISTORY, Head, MANIFEST, MIB, MOUNTS, Manifest, Member,
    STATUS, VERSION,
};
use crate::ReplayLog;

const KNOWN: [Member; 6] = [MANIFEST, STATUS, MOUNTS, CHECKPOINT, ENTRIES, HISTORY];
/// The room for members that later releases add: how many, and their bytes together.
const OTHERS: (usize, u64) = (64, 256 * MIB);
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// Why a file is refused. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BundleError {
    /// The file is not a bundle.
    #[error("it is not a bundle; `mountwarden bundle FILE` makes one")]
    Foreign,
    /// The bundle is of a later format.
    #[error(
        "it is in bundle format {0}, and this release reads up to format {VERSION}: use a newer \
         mountwarden"
    )]
    Newer(u32),
    /// One member is too large.
    #[error("{name:?} in it is over the limit of {} MiB", limit / MIB)]
    Oversized {
        /// The member.
        name: String,
        /// The most bytes that it may have.
        limit: u64,
    },
    /// The bundle is cut short, or has been changed.
    #[error("it is damaged or cut short: {0}")]
    Damaged(String),
    /// The file's first bytes could not be read.
    #[error("{0}")]
    Unreadable(io::Error),
}

/// Whether a file begins as a bundle does. It consumes nothing.
pub fn is_gzip(file: &mut impl BufRead) -> io::Result<bool> {
    Ok(file.fill_buf()?.starts_with(&GZIP))
}

fn damaged(cause: impl ToString) -> BundleError {
    BundleError::Damaged(cause.to_string())
}

/// Reads a whole bundle, and streams its trace to `history`. The checksum comes last, so the
/// trace can be trusted only if this returns `Ok`.
pub fn read(
    file: impl Read,
    mut history: impl FnMut(&mut dyn BufRead) -> io::Result<()>,
) -> Result<Bundle, BundleError> {
    let mut file = BufReader::new(file);
    if !is_gzip(&mut file).map_err(BundleError::Unreadable)? {
        return Err(BundleError::Foreign);
    }
    let mut archive = Archive::new(GzDecoder::new(file));
    // Raw, since tar's own reading of long names has no limit.
    let mut entries = archive.entries().map_err(damaged)?.raw(true);
    let first = entries.next().and_then(Result::ok).ok_or(BundleError::Foreign)?;
    if *first.path_bytes() != *MANIFEST.0.as_bytes() || first.size() > MANIFEST.1 {
        return Err(BundleError::Foreign);
    }
    let mut bundle = Bundle { manifest: manifest(&content(first)?)?, ..Bundle::default() };
    let (mut missing, mut room, mut tape) = (KNOWN[1..].to_vec(), OTHERS.1, ReplayLog::default());
    for entry in entries.take(KNOWN.len() + OTHERS.0) {
        let entry = entry.map_err(damaged)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let member = missing.extract_if(.., |member| member.0 == name).next();
        if entry.size() > member.map_or(room, |member| member.1) {
            return Err(BundleError::Oversized { name, limit: member.map_or(OTHERS.1, |m| m.1) });
        }
        match member {
            Some(STATUS) => bundle.status = content(entry)?,
            Some(MOUNTS) => bundle.mounts = content(entry)?,
            Some(CHECKPOINT) => tape.checkpoint = content(entry)?,
            Some(ENTRIES) => tape.entries = content(entry)?,
            Some(_) => history(&mut BufReader::new(entry)).map_err(damaged)?,
            None => room -= entry.size(),
        }
    }
    // Only tar's padding is left, and then gzip's checksum.
    if io::copy(&mut archive.into_inner().take(MIB), &mut io::sink()).map_err(damaged)? == MIB {
        return Err(damaged("it goes on past its end"));
    }
    match missing[..] {
        [] => Ok(Bundle { tape: Some(tape), ..bundle }),
        [CHECKPOINT, ENTRIES] => Ok(bundle),
        [Member(name, _), ..] => Err(damaged(format_args!("it has no {name}"))),
    }
}

fn content(mut entry: impl Read) -> Result<Vec<u8>, BundleError> {
    let mut bytes = Vec::new();
    entry.read_to_end(&mut bytes).map_err(damaged)?;
    Ok(bytes)
}

/// The version is judged first, since a later one may have changed the other fields.
fn manifest(json: &[u8]) -> Result<Manifest, BundleError> {
    match serde_json::from_slice::<Head<serde_json::Map<_, _>>>(json) {
        Ok(head) if head.format != FORMAT => Err(BundleError::Foreign),
        Ok(head) if head.version > VERSION => Err(BundleError::Newer(head.version)),
        Ok(head) => serde_json::from_value(head.rest.into()).map_err(damaged),
        Err(_) => Err(BundleError::Foreign),
    }
}
