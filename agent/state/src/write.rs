//! Writes the files of the state directory.
//!
//! They name pods, volumes and processes, so only their owner may read them. Each is written as a
//! draft and then renamed, so a reader finds the old content or the new, and never a part.

use std::{
    fs::{self, DirBuilder, DirEntry, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use tempfile::NamedTempFile;

use crate::deadline::with_deadline;

const FILE_MODE: u32 = 0o600;
const DIR_MODE: u32 = 0o700;
/// How the name of a draft begins.
const DRAFT: &str = ".mountwarden-draft-";
/// The entries that release 0.1.0 could leave readable by others. The state directory may hold
/// other programs' files too, so no other entry's mode is changed.
const ONCE_READABLE: [&str; 7] = [
    "calls",
    "confided-v1",
    "findings.json",
    "findings.new",
    "manifests.json",
    "stages.json",
    "stages.new",
];

/// Replaces a file whole, or leaves it as it is, and makes its directory if that is missing.
///
/// The content outlasts a crash of the agent. After a power cut, the file may be empty.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let (path, content) = (path.to_owned(), content.to_vec());
    with_deadline(move || Ok(draft(&path, &content)?.into_temp_path().persist(path)?))
}

/// As [`write`], but after a power cut too the file has its old content or its new.
pub fn write_synced(path: &Path, content: &[u8]) -> io::Result<()> {
    let (path, content) = (path.to_owned(), content.to_vec());
    with_deadline(move || {
        let draft = draft(&path, &content)?;
        draft.as_file().sync_all()?;
        Ok(draft.into_temp_path().persist(path)?)
    })
}

/// Removes a file, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    let path = path.to_owned();
    with_deadline(move || match fs::remove_file(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        removed => removed,
    })
}

fn draft(path: &Path, content: &[u8]) -> io::Result<NamedTempFile> {
    let dir = path.parent().ok_or(ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(DIR_MODE).create(dir)?;
    // tempfile's own ways to create and to write drop the error's number, which callers explain.
    let create =
        |path: &Path| File::options().write(true).create_new(true).mode(FILE_MODE).open(path);
    let draft = tempfile::Builder::new().prefix(DRAFT).make_in(dir, create)?;
    draft.as_file().write_all(content)?;
    Ok(draft)
}

/// Removes the drafts that a crash left, and makes private what an earlier release left readable.
///
/// Call it at the start, before anything is written. It follows no symlink below `state_dir`. It
/// goes on after an error, and returns the first.
pub fn tidy(state_dir: &Path) -> io::Result<()> {
    let state_dir = state_dir.to_owned();
    with_deadline(move || tidy_now(&state_dir))
}

fn tidy_now(state_dir: &Path) -> io::Result<()> {
    for_each_entry(state_dir, |entry| {
        let is_ours = ONCE_READABLE.iter().any(|name| entry.file_name() == *name);
        if is_draft(entry) {
            fs::remove_file(entry.path())
        } else if is_ours && entry.file_type()?.is_dir() {
            let inside = for_each_entry(&entry.path(), |file| {
                if is_draft(file) { fs::remove_file(file.path()) } else { make_private(file) }
            });
            make_private(entry).and(inside)
        } else if is_ours {
            make_private(entry)
        } else {
            Ok(())
        }
    })
}

fn for_each_entry(dir: &Path, visit: impl Fn(&DirEntry) -> io::Result<()>) -> io::Result<()> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        entries => entries?.map(|entry| visit(&entry?)).fold(Ok(()), Result::and),
    }
}

fn is_draft(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(DRAFT.as_bytes())
}

fn make_private(entry: &DirEntry) -> io::Result<()> {
    let found = entry.metadata()?;
    let mode = if found.is_dir() { DIR_MODE } else { FILE_MODE };
    if found.is_symlink() || found.permissions().mode() & 0o7777 == mode {
        return Ok(());
    }
    fs::set_permissions(entry.path(), Permissions::from_mode(mode))
}
