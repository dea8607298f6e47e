//! `<root>/controller`: one file for each claim's record, and one for each attachment.
//!
//! They lie under the root, and not in the state directory, since they are more than history.

use std::{collections::BTreeMap, io, path::Path};

use mountwarden_core::{ObjectRef, VolumeId};
use mountwarden_disk::ControllerDir;
use mountwarden_kube::claims::Bindings;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::{
    format::{Entry, EntryV1, Stored, VERSION},
    record::{Attachment, Record},
};

/// What a record, and a task, is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Claim(ObjectRef),
    Attachment(VolumeId),
}

pub(crate) struct Store(ControllerDir);

/// All that the directory holds.
#[derive(Default)]
pub(crate) struct Records {
    pub(crate) claims: BTreeMap<ObjectRef, Record>,
    pub(crate) attachments: BTreeMap<VolumeId, Attachment>,
    /// A sentence for each file that can't be read.
    pub(crate) unreadable: Vec<String>,
}

/// What earlier runs have bound claims to. It only reads.
pub fn stored_bindings(root: &Path) -> Bindings {
    let claims = Store::new(root).load().claims;
    claims.into_iter().map(|(claim, record)| (claim, record.binding())).collect()
}

impl Store {
    pub(crate) fn new(root: &Path) -> Self {
        Self(ControllerDir::new(root))
    }

    pub(crate) fn load(&self) -> Records {
        let mut records = Records::default();
        for file in self.0.read_all().unwrap_or_else(|error| vec![Err(error)]) {
            let entry = file.map_err(|error| error.to_string()).and_then(|(path, content)| {
                parse(&content).map_err(|error| format!("{path:?} can't be read: {error}"))
            });
            match entry {
                Ok(Entry::Claim(claim, record)) => _ = records.claims.insert(claim, record),
                Ok(Entry::Attachment(it)) => _ = records.attachments.insert(it.volume.clone(), it),
                Err(problem) => records.unreadable.push(problem),
            }
        }
        records
    }

    /// Replaces a record, or with `None` removes it. Once it returns, that outlasts a power cut.
    pub(crate) async fn put(&self, key: &Key, entry: Option<EntryV1>) -> Result<(), String> {
        let (kind, name) = match key {
            Key::Claim(claim) => ("claim", claim.to_string()),
            Key::Attachment(volume) => ("attachment", volume.to_string()),
        };
        let (dir, name) =
            (self.0.clone(), format!("{kind}-{}.json", hex::encode(Sha256::digest(name))));
        let stored =
            entry.map(|entry| serde_json::to_vec_pretty(&Stored { version: VERSION, entry }));
        let content = stored.transpose().map_err(|error| error.to_string())?;
        let written = spawn_blocking(move || dir.put(&name, content.as_deref())).await;
        written.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }
}

fn parse(content: &[u8]) -> io::Result<Entry> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let json = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    match serde_json::from_slice::<Header>(json)?.version {
        VERSION => Ok(serde_json::from_slice::<Stored>(json)?.entry.into()),
        other => {
            Err(io::Error::other(format!("it has version {other}, which needs a later agent")))
        }
    }
}
