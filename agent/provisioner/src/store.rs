//! `<root>/controller`: one file for each claim's record, and one for each attachment.
//!
//! They lie under the root, and not in the state directory, since they are more than history.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use mountwarden_core::{ObjectRef, VolumeId};
use mountwarden_kube::claims::Bindings;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::{
    format::{Entry, EntryV1, Stored, VERSION},
    record::{Attachment, Record},
};

/// More than a manifest and a driver's reply can give together.
const MAX_BYTES: u64 = 64 << 20;

/// What a record, and a task, is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Claim(ObjectRef),
    Attachment(VolumeId),
}

pub(crate) struct Store(PathBuf);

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
        Self(root.join("controller"))
    }

    pub(crate) fn load(&self) -> Records {
        let mut records = Records::default();
        let listed = fs::read_dir(&self.0).and_then(|all| all.map(|it| Ok(it?.path())).collect());
        let paths: Vec<_> = match listed {
            Ok(paths) => paths,
            Err(error) if error.kind() == ErrorKind::NotFound => return records,
            Err(error) => {
                records.unreadable.push(format!("{:?} can't be read: {error}", self.0));
                return records;
            }
        };
        for path in paths.iter().filter(|it| it.extension().is_some_and(|it| it == "json")) {
            match read(path) {
                Ok(Entry::Claim(claim, record)) => _ = records.claims.insert(claim, record),
                Ok(Entry::Attachment(it)) => _ = records.attachments.insert(it.volume.clone(), it),
                Err(error) => records.unreadable.push(format!("{path:?} can't be read: {error}")),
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
        let path = self.0.join(format!("{kind}-{}.json", hex::encode(Sha256::digest(name))));
        let (dir, file) = (self.0.clone(), path.clone());
        let written = spawn_blocking(move || write(&dir, &file, entry)).await;
        written
            .unwrap_or_else(|it| Err(it.into()))
            .map_err(|error| format!("can't write {path:?}: {error}"))
    }
}

fn read(path: &Path) -> io::Result<Entry> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut text = String::new();
    File::open(path)?.take(MAX_BYTES).read_to_string(&mut text)?;
    let text = text.trim_start_matches('\u{feff}');
    match serde_json::from_str::<Header>(text)?.version {
        VERSION => Ok(serde_json::from_str::<Stored>(text)?.entry.into()),
        other => {
            Err(io::Error::other(format!("it has version {other}, which needs a later agent")))
        }
    }
}

fn write(dir: &Path, path: &Path, entry: Option<EntryV1>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    match entry {
        Some(entry) => {
            let draft = path.with_extension("new");
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(&Stored { version: VERSION, entry })?)?;
            file.sync_all()?;
            fs::rename(draft, path)?;
        }
        None if path.try_exists()? => fs::remove_file(path)?,
        None => {}
    }
    dir.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
}
