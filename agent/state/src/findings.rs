//! `findings.json`: when each current finding began, and who caused it.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use mountwarden_core::FindingKind;
use serde::{Deserialize, Serialize};

use crate::{
    json::{self, boot_id},
    v1::{KindV1, VERSION},
    write::write_synced,
};

/// The kind and origin of each finding, by its id.
pub type Origins = BTreeMap<String, (FindingKind, Origin)>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    #[serde(default)]
    root: PathBuf,
    /// The kernel's id for the boot, since a process of an earlier one caused nothing in this one.
    #[serde(default)]
    boot: String,
    #[serde(default)]
    findings: BTreeMap<String, (KindV1, Origin)>,
}

/// How a finding began.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// When it was first seen.
    pub since: SystemTime,
    /// The mount event that led to it, if that is known.
    pub cause: Option<Cause>,
}

/// A mount event, and the process that made it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    /// What the process did, as in `unmounted`.
    pub action: String,
    /// When, in RFC 3339.
    pub time: String,
    /// The process's name.
    pub comm: String,
    /// Its id, if it is in the agent's PID namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The pod that it ran in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<CausePod>,
    /// The name or id of its container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
}

/// The pod of a [`Cause`].
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CausePod {
    /// Its UID.
    pub uid: String,
    /// Its namespace, if the agent knew the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Its name, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// Returns what is still true of this root: no start in the future, and no cause from another boot.
pub fn read(path: &Path, root: &Path) -> io::Result<Origins> {
    let Some(stored) = json::read::<Stored>(path)? else { return Ok(Origins::new()) };
    if stored.version != VERSION {
        let why = format!("it has version {}, and this agent reads {VERSION}", stored.version);
        return Err(io::Error::other(why));
    }
    let (same_root, same_boot) = (stored.root == root, stored.boot == boot_id());
    let origins = stored.findings.into_iter().map(|(id, (kind, Origin { since, cause }))| {
        (id, (kind.0, Origin { since, cause: cause.filter(|_| same_boot) }))
    });
    Ok(origins.filter(|(_, (_, origin))| same_root && origin.since <= SystemTime::now()).collect())
}

/// Replaces the file.
pub fn write(path: &Path, root: &Path, origins: Origins) -> io::Result<()> {
    let findings = origins.into_iter().map(|(id, (kind, it))| (id, (KindV1(kind), it))).collect();
    let stored = Stored { version: VERSION, root: root.into(), boot: boot_id(), findings };
    write_synced(path, &serde_json::to_vec(&stored)?)
}
