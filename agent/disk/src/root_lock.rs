//! Locks a root, so that this process is its only volume manager.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path, thread, time::Duration};

use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
};
use serde::Deserialize;

use crate::{
    Error, Result,
    dir::{DIR_MODE, Dir, SmallFile},
    error::Doing,
    kubelet,
    layout::{CSI, LOST_AND_FOUND, PODS, REGISTRY},
    record::BYTE_ORDER_MARK,
};

const MARKER: &str = ".mountwarden";
const MARKER_LIMIT: usize = 4096;
const VERSION: u64 = 1;
/// A manager that was just killed, or a child of it that has yet to exec, holds the lock a moment.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
struct Marker {
    version: u64,
}

/// Creates, locks, checks and marks a root. The lock lasts until the handle is closed.
pub(crate) fn acquire(path: &Path, adopt: bool) -> Result<Dir> {
    let root = open_or_create(path)?;
    lock(&root)?;
    if let Some(kubelet) = kubelet::find(&root) {
        return Err(Error::LiveKubelet { root: path.into(), kubelet });
    }
    let has_pods = has_pods(&root)?;
    root.descend(CSI)?;
    if !is_marked(&root)? {
        if has_pods && !adopt {
            return Err(Error::NotAdopted(path.into()));
        }
        root.replace(MARKER, format!("{{\"version\":{VERSION}}}\n").as_bytes())?;
    }
    for dir in [PODS, REGISTRY, CSI] {
        // The agent can start without these directories, since each step creates what it needs.
        if let Err(error) = root.create(dir, DIR_MODE) {
            tracing::warn!("{error}");
        }
    }
    Ok(root)
}

fn open_or_create(path: &Path) -> Result<Dir> {
    if let Some(root) = Dir::top(path)? {
        return Ok(root);
    }
    let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
    let created = DirBuilder::new().recursive(true).mode(DIR_MODE.as_raw_mode()).create(path);
    created.doing("create the root directory", path)?;
    for parent in path.ancestors().skip(1).take(missing) {
        Dir::top(parent)?.map_or(Ok(()), |parent| parent.sync())?;
    }
    Dir::top(path)?.ok_or_else(|| Error::io("open", path, Errno::NOENT))
}

/// Locks the directory itself, which takes no space and no write, by whichever path it is reached.
fn lock(root: &Dir) -> Result<()> {
    for _ in 0..LOCK_ATTEMPTS {
        match flock(root, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => thread::sleep(LOCK_PAUSE),
            locked => return locked.doing("lock", root.path()),
        }
    }
    Err(Error::Held(root.path().into()))
}

fn has_pods(root: &Dir) -> Result<bool> {
    let Some(pods) = root.child(PODS)? else { return Ok(false) };
    Ok(pods.names()?.iter().any(|name| name != LOST_AND_FOUND))
}

/// The format that a marker names, if it names one.
pub fn parse_marker(bytes: &[u8]) -> Option<u64> {
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    serde_json::from_slice(json).ok().map(|Marker { version }| version)
}

fn is_marked(root: &Dir) -> Result<bool> {
    let path = root.path().join(MARKER);
    match root.read(MARKER, MARKER_LIMIT)? {
        SmallFile::Absent => Ok(false),
        SmallFile::Content(bytes) => match parse_marker(&bytes) {
            Some(version) if version > VERSION => Err(Error::NewerFormat { path, version }),
            _ => Ok(true),
        },
        SmallFile::NotAFile | SmallFile::TooLarge => {
            Err(Error::refused("trust", &path, "it is not a marker; move it out of the way"))
        }
    }
}
