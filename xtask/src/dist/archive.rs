//! Tar archives whose bytes depend on nothing but what is put in them.

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// The start of 2000, for every entry. GNU tar warns of an entry from 1970.
const MODIFIED: u64 = 946_684_800;

/// An archive of root's files. Folders are added as they are needed.
pub(crate) struct Archive {
    builder: Builder<Vec<u8>>,
    folders: BTreeSet<PathBuf>,
}

impl Default for Archive {
    fn default() -> Self {
        Self { builder: Builder::new(Vec::new()), folders: BTreeSet::new() }
    }
}

impl Archive {
    pub(crate) fn file(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.regular(path, 0o644, content)
    }

    pub(crate) fn program(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.regular(path, 0o755, content)
    }

    pub(crate) fn link(&mut self, path: &str, target: &str) -> Result<()> {
        self.add_folders(path)?;
        Ok(self.builder.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?)
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        Ok(self.builder.into_inner()?)
    }

    fn regular(&mut self, path: &str, mode: u32, content: &[u8]) -> Result<()> {
        self.add_folders(path)?;
        let mut header = header(EntryType::Regular, mode, content.len());
        Ok(self.builder.append_data(&mut header, path, content)?)
    }

    fn add_folders(&mut self, path: &str) -> Result<()> {
        let mut folder = PathBuf::new();
        for part in Path::new(path).parent().into_iter().flatten() {
            folder.push(part);
            if self.folders.insert(folder.clone()) {
                let mut header = header(EntryType::Directory, 0o755, 0);
                self.builder.append_data(&mut header, &folder, &[][..])?;
            }
        }
        Ok(())
    }
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(MODIFIED);
    header
}

/// Its header has no name and no time.
pub(super) fn gzip(content: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content)?;
    Ok(encoder.finish()?)
}

pub(super) fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}
