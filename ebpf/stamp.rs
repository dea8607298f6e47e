//! The stamp that ties the committed object to its sources.
//!
//! `cargo xtask ebpf` writes it, and the build script of `mountwarden-mounts` checks it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// The built programs, in the `ebpf` folder.
pub(crate) const OBJECT: &str = "mountwarden.bpf.o";
/// Their stamp, beside them.
pub(crate) const STAMP: &str = "mountwarden.bpf.stamp";
/// What they are built from: files, and folders of Rust files.
pub(crate) const SOURCES: [&str; 5] = [
    "events/Cargo.toml",
    "events/src",
    "programs/Cargo.lock",
    "programs/Cargo.toml",
    "programs/src",
];

/// The stamp of the sources and the object that are now in the folder `ebpf`.
pub(crate) fn compute(ebpf: &Path) -> io::Result<String> {
    let mut sources = Sha256::new();
    for source in SOURCES {
        for file in files(ebpf, source.into())? {
            // A checkout's line endings are no change.
            let text = fs::read_to_string(ebpf.join(&file))?.replace("\r\n", "\n");
            sources.update(format!("{}\0{text}\0", file.display()));
        }
    }
    let object = Sha256::digest(fs::read(ebpf.join(OBJECT))?);
    Ok(format!("sources {:x}\nobject {object:x}\n", sources.finalize()))
}

fn files(ebpf: &Path, source: PathBuf) -> io::Result<Vec<PathBuf>> {
    if !ebpf.join(&source).is_dir() {
        return Ok(vec![source]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(ebpf.join(&source))? {
        let path = source.join(entry?.file_name());
        if ebpf.join(&path).is_dir() || path.extension().is_some_and(|end| end == "rs") {
            found.extend(files(ebpf, path)?);
        }
    }
    found.sort();
    Ok(found)
}
