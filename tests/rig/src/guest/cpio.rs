//! Writes the `newc` cpio archives that the kernel unpacks at boot.

use std::{
    collections::BTreeSet,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// An archive whose files all belong to root, and are executable.
#[derive(Default)]
pub(super) struct Archive {
    bytes: Vec<u8>,
    paths: BTreeSet<PathBuf>,
}

impl Archive {
    /// Adds a file and its folders, unless the path is taken.
    pub(super) fn add(&mut self, path: &Path, content: &[u8]) {
        let mut so_far = PathBuf::new();
        for part in path.strip_prefix("/").unwrap_or(path) {
            if !so_far.as_os_str().is_empty() && self.paths.insert(so_far.clone()) {
                self.entry(&so_far, 0o040_755, &[]);
            }
            so_far.push(part);
        }
        if self.paths.insert(so_far.clone()) {
            self.entry(&so_far, 0o100_755, content);
        }
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.entry(Path::new("TRAILER!!!"), 0, &[]);
        self.bytes
    }

    fn entry(&mut self, path: &Path, mode: usize, content: &[u8]) {
        let name = [path.as_os_str().as_bytes(), b"\0"].concat();
        let (inode, links) = (self.paths.len(), 1);
        self.bytes.extend(b"070701");
        for field in [inode, mode, 0, 0, links, 0, content.len(), 0, 0, 0, 0, name.len(), 0] {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        for part in [&name, content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
