//! The folder's files, each with the last good content that it had. All of this blocks.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tokio::io::unix::AsyncFd;

use super::{
    debounce::DELAY,
    error::ParseError,
    mount_check::MountCheck,
    parse::{Parsed, parse},
    watcher::{FileEvent, Watcher, is_manifest},
    yaml::{MAX_BYTES, too_large},
};
use crate::text::one_line;

/// How long a file that is still open may lie unwritten before it is read as it is.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// When to try again after an error whose end no event will announce.
const RETRY: Duration = Duration::from_secs(5);

pub(super) struct Folder {
    path: PathBuf,
    watcher: Watcher,
    mount_check: MountCheck,
    files: BTreeMap<OsString, Manifest>,
    /// Why the folder can't be listed.
    error: Option<io::Error>,
    /// Events have come that no scan has followed.
    stale: bool,
    retry: Option<Instant>,
}

#[derive(Default)]
struct Manifest {
    good: Option<Parsed>,
    /// Why `good` is not what the file holds now.
    error: Option<ParseError>,
    /// The entry is a directory, a FIFO or the like, and so hides no pods.
    special: bool,
    /// What the file was when it was last read. `None` to read it again.
    version: Option<FileVersion>,
    /// When it was last written to, while its writer has it open.
    writing: Option<Instant>,
    /// An editor that saves by rename brings it back, perhaps broken.
    missing_since: Option<Instant>,
}

#[derive(PartialEq)]
struct FileVersion([u64; 3], [i64; 2]);

impl FileVersion {
    fn of(file: &Metadata) -> Self {
        Self([file.dev(), file.ino(), file.size()], [file.ctime(), file.ctime_nsec()])
    }
}

/// What the folder holds.
#[derive(Default)]
pub(super) struct View<'a> {
    /// The content in force, by path.
    pub(super) files: Vec<(String, &'a Parsed)>,
    pub(super) problems: Vec<String>,
    /// Why pods may be missing from `files`.
    pub(super) incomplete: Option<String>,
    /// Some of `files` is not what its file holds now.
    pub(super) is_stale: bool,
}

impl Folder {
    pub(super) fn open(path: &Path, state_dir: Option<&Path>) -> io::Result<Self> {
        fs::read_dir(path)?;
        let (path, watcher) = (std::path::absolute(path)?, Watcher::new()?);
        let (mount_check, files) = (MountCheck::new(state_dir), BTreeMap::new());
        Ok(Self { path, watcher, mount_check, files, error: None, stale: true, retry: None })
    }

    #[allow(deprecated, reason = "it is sound for a descriptor that it owns, as here")]
    pub(super) fn signal(&self) -> io::Result<AsyncFd<OwnedFd>> {
        AsyncFd::new(self.watcher.signal()?)
    }

    /// How long ago an entry last came or went.
    pub(super) fn unmodified_for(&self) -> Option<Duration> {
        fs::metadata(&self.path).ok()?.modified().ok()?.elapsed().ok()
    }

    /// Takes in the waiting events, and says whether a scan is due. This alone does not block.
    pub(super) fn drain_events(&mut self) -> bool {
        let activity = self.watcher.drain();
        if activity.overflow {
            self.files.values_mut().for_each(|file| (file.version, file.writing) = (None, None));
        }
        for (name, event) in activity.files {
            let file = self.files.entry(name).or_default();
            (file.version, file.writing) = (None, (event == FileEvent::Writing).then(Instant::now));
        }
        self.stale |= activity.any;
        self.stale || self.deadline().is_some_and(|due| due <= Instant::now())
    }

    /// When a scan is due, if no event comes first.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let writers = self.files.values().filter_map(|file| Some(file.writing? + WRITE_TIMEOUT));
        writers.chain(self.retry).chain(self.stale.then(Instant::now)).min()
    }

    /// Renews the watches, and reads the files that have changed.
    pub(super) fn scan(&mut self) {
        let now = Instant::now();
        (self.stale, self.retry) = (false, None);
        for file in self.files.values_mut() {
            file.writing.take_if(|last| *last + WRITE_TIMEOUT <= now);
        }
        let real = self.watcher.begin(&self.path);
        let names = list(&real)
            .and_then(|names| self.mount_check.check(&real, names.is_empty()).map(|()| names));
        self.error = names.map(|names| self.read_all(&real, names, now)).err();
        self.watcher.end();
        if self.watcher.failure.is_some()
            || self.error.as_ref().is_some_and(is_transient)
            || self.mount_check.is_unsaved()
        {
            self.retry = Some(now + RETRY);
        }
    }

    fn read_all(&mut self, real: &Path, names: Vec<OsString>, now: Instant) {
        self.files.retain(|_, file| file.missing_since.is_none_or(|since| now < since + DELAY));
        for file in self.files.values_mut() {
            file.missing_since.get_or_insert(now);
        }
        let mut readings = Vec::new();
        for name in names {
            self.watcher.add_file(real, &name);
            let file = self.files.entry(name.clone()).or_default();
            file.missing_since = None;
            if file.writing.is_none() {
                let reading = read(&real.join(&name), file);
                readings.push((name, reading));
            }
        }
        // A file that was written to meanwhile may have been read in part.
        self.drain_events();
        for (name, reading) in readings {
            let shown = self.shown(&name);
            let Some(file) = self.files.get_mut(&name) else { continue };
            match reading {
                Ok(Some(content)) if file.version.is_some() => file.accept(content, &shown),
                Ok(_) => {}
                Err(error) => {
                    self.retry = self.retry.or(is_transient(&error).then_some(now + RETRY));
                    file.accept(
                        Err(ParseError::of_file(format!("it can't be read: {error}"))),
                        &shown,
                    );
                    file.version = None;
                }
            }
        }
    }

    pub(super) fn view(&self) -> View<'_> {
        let mut view = View::default();
        let folder = one_line(&self.path.to_string_lossy(), 4096);
        if let Some(why) = &self.watcher.failure {
            view.problems.push(format!("{folder} can't be watched, so changes come late: {why}"));
        }
        if let Some(error) = &self.error {
            view.mark_incomplete(format!("{folder} can't be read: {error}"));
            return view;
        }
        for (name, file) in self.files.iter().filter(|(_, file)| file.missing_since.is_none()) {
            let path = self.shown(name);
            view.is_stale |= file.writing.is_some() || file.error.is_some() && !file.special;
            match (&file.error, &file.good) {
                (None, Some(_)) => {}
                (None, None) => {
                    view.incomplete = view.incomplete.or(Some(format!("{path} is being written")))
                }
                (Some(error), Some(_)) => {
                    view.problems.push(format!("{path}: {error} (its last good content is kept)"));
                }
                (Some(error), None) if file.special => {
                    view.problems.push(format!("{path}: {error}"))
                }
                (Some(error), None) => view.mark_incomplete(format!("{path}: {error}")),
            }
            view.files.extend(file.good.as_ref().map(|good| (path, good)));
        }
        view
    }

    fn shown(&self, name: &OsString) -> String {
        one_line(&self.path.join(name).to_string_lossy(), 4096)
    }
}

impl View<'_> {
    pub(super) fn mark_incomplete(&mut self, why: String) {
        self.problems.push(format!("{why} (nothing is torn down until this is fixed)"));
        self.incomplete.get_or_insert(why);
    }
}

impl Manifest {
    fn accept(&mut self, content: Result<Parsed, ParseError>, path: &str) {
        // What would be skipped in a new file is a slip where it takes the place of pods.
        let content = content.and_then(|parsed| match (&self.good, &parsed.malformed) {
            (Some(good), _) if parsed.is_foreign && !good.is_foreign => Err(ParseError::of_file(
                "it has no Kubernetes object any more; to remove them, delete the file",
            )),
            (Some(good), Some(error)) if good.malformed.is_none() && !good.generated.is_empty() => {
                Err(error.clone())
            }
            _ => Ok(parsed),
        });
        self.error = content.as_ref().err().cloned();
        let Ok(parsed) = content else { return };
        let known = self.good.as_ref().map_or(&[][..], |good| &good.notices);
        for notice in parsed.notices.iter().filter(|notice| !known.contains(notice)) {
            tracing::info!("{path}: {notice}");
        }
        self.good = Some(parsed);
    }
}

fn list(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    names.filter(|name| name.as_deref().map_or(true, is_manifest)).collect()
}

/// `None` if the file is as it was when it was last read.
fn read(path: &Path, manifest: &mut Manifest) -> io::Result<Option<Result<Parsed, ParseError>>> {
    manifest.special = false;
    let metadata = fs::metadata(path)?;
    manifest.special = !metadata.is_file();
    let version = Some(FileVersion::of(&metadata));
    if manifest.version == version {
        return Ok(None);
    }
    manifest.version = version;
    Ok(Some(if manifest.special {
        Err(ParseError::of_file("it is not a regular file, and is skipped"))
    } else if metadata.len() > MAX_BYTES as u64 {
        Err(too_large())
    } else {
        // It may have become a FIFO since, or have grown.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let mut content = Vec::new();
        file.take(MAX_BYTES as u64 + 1).read_to_end(&mut content)?;
        parse(&content)?
    }))
}

/// Whether an error, such as running out of descriptors, can end with no change to any file.
fn is_transient(error: &io::Error) -> bool {
    !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::EACCES | libc::ELOOP))
}
