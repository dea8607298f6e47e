//! Packs a bundle into any stream.

use std::io::{self, Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use tar::{Builder, Header};

use super::format::{
    Bundle, CHECKPOINT, ENTRIES, FORMAT, HISTORY, Head, MANIFEST, MOUNTS, Member, STATUS, VERSION,
};

/// The trace's lines, held compressed: tar needs a member's size before its content.
pub struct History {
    packed: GzEncoder<Vec<u8>>,
    size: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { packed: GzEncoder::new(Vec::new(), Compression::fast()), size: 0 }
    }
}

impl Write for History {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.packed.write(bytes).inspect(|&written| self.size += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Bundle {
    /// Writes the bundle. It fails on a member that [`read`](super::read) would refuse.
    pub fn write(&self, history: History, out: impl Write) -> io::Result<()> {
        let head = Head { format: FORMAT.into(), version: VERSION, rest: &self.manifest };
        let head = serde_json::to_vec_pretty(&head)?;
        let mut members = vec![(MANIFEST, &head), (STATUS, &self.status), (MOUNTS, &self.mounts)];
        if let Some(tape) = &self.tape {
            members.extend([(CHECKPOINT, &tape.checkpoint), (ENTRIES, &tape.entries)]);
        }
        let mut archive = Builder::new(GzEncoder::new(out, Compression::default()));
        for (member, content) in members {
            append(&mut archive, member, content.len() as u64, &content[..])?;
        }
        append(&mut archive, HISTORY, history.size, GzDecoder::new(&history.packed.finish()?[..]))?;
        archive.into_inner()?.finish()?.flush()
    }
}

fn append(
    archive: &mut Builder<impl Write>,
    Member(name, limit): Member,
    size: u64,
    content: impl Read,
) -> io::Result<()> {
    if size > limit {
        return Err(io::Error::other(super::BundleError::Oversized { name: name.into(), limit }));
    }
    let mut header = Header::new_ustar();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    archive.append_data(&mut header, name, content)
}
