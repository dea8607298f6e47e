//! inotify on all that decides what a path leads to: each directory and symlink on the way.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

/// The kernel's own limit on the symlinks in one path.
const MAX_LINKS: u32 = 40;
const ENTRIES: WatchMask =
    WatchMask::CREATE.union(WatchMask::DELETE).union(WatchMask::MOVE).union(WatchMask::ATTRIB);
const CONTENT: WatchMask = WatchMask::MODIFY.union(WatchMask::CLOSE_WRITE).union(WatchMask::ATTRIB);

/// What happened to one of the folder's files.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileEvent {
    /// The file was written to, and has not been closed since.
    Writing,
    Changed,
}

/// What a batch of events amounts to.
#[derive(Default)]
pub(super) struct Activity {
    /// Something happened that calls for another scan.
    pub(super) any: bool,
    /// Events were lost, so any file may have changed.
    pub(super) overflow: bool,
    pub(super) files: BTreeMap<OsString, FileEvent>,
}

/// Why one inode is watched.
#[derive(Default)]
struct WatchTarget {
    /// The watch is on the folder.
    manifests: bool,
    /// The watch is on a directory, and a path goes through these entries.
    steps: BTreeSet<OsString>,
    /// The watch is on the content of these files of the folder.
    files: BTreeSet<OsString>,
}

pub(super) struct Watcher {
    inotify: Inotify,
    targets: BTreeMap<WatchDescriptor, WatchTarget>,
    /// The last round's watches, which go unless this round renews them.
    earlier: Vec<WatchDescriptor>,
    /// Why this round could not watch something.
    pub(super) failure: Option<String>,
}

/// Hidden files are editors' locks and the workings of a ConfigMap volume.
pub(super) fn is_manifest(name: &OsStr) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    !name.as_encoded_bytes().starts_with(b".")
        && ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        Ok(Self { inotify, targets: BTreeMap::new(), earlier: Vec::new(), failure: None })
    }

    /// A descriptor that is readable while events wait.
    pub(super) fn signal(&self) -> io::Result<OwnedFd> {
        self.inotify.as_fd().try_clone_to_owned()
    }

    /// Begins a round, by watching the absolute path `folder`. Returns where that leads.
    pub(super) fn begin(&mut self, folder: &Path) -> PathBuf {
        self.earlier.extend(std::mem::take(&mut self.targets).into_keys());
        self.failure = None;
        let real = self.watch_path(PathBuf::from("/"), folder, &mut 0);
        if let Some(watched) = self.watch(&real, ENTRIES | CONTENT) {
            watched.manifests = true;
        }
        real
    }

    /// Watches a file by its inode too, since a write through another link or a bind mount of it
    /// is not reported to this folder.
    pub(super) fn add_file(&mut self, folder: &Path, name: &OsStr) {
        let real = self.watch_path(folder.to_owned(), Path::new(name), &mut 0);
        if real.is_file()
            && let Some(watched) = self.watch(&real, CONTENT)
        {
            watched.files.insert(name.to_owned());
        }
    }

    pub(super) fn end(&mut self) {
        for watch in self.earlier.drain(..).filter(|watch| !self.targets.contains_key(watch)) {
            // The kernel has already removed the watch of a deleted file.
            let _ = self.inotify.watches().remove(watch);
        }
    }

    /// Takes all waiting events, without blocking.
    pub(super) fn drain(&mut self) -> Activity {
        let (mut activity, mut buffer) = (Activity::default(), [0; 4096]);
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                activity.overflow |= event.mask.contains(EventMask::Q_OVERFLOW);
                if let Some(watched) = self.targets.get(&event.wd) {
                    activity.note(watched, event.mask, event.name);
                }
            }
        }
        activity.any |= activity.overflow;
        activity
    }

    /// Follows `path` from `at` as the kernel would, watching each step before it takes it.
    fn watch_path(&mut self, mut at: PathBuf, path: &Path, links: &mut u32) -> PathBuf {
        for component in path.components() {
            match component {
                Component::RootDir => at = PathBuf::from("/"),
                Component::ParentDir => drop(at.pop()),
                Component::Normal(name) => {
                    if let Some(watched) = self.watch(&at, ENTRIES) {
                        watched.steps.insert(name.to_owned());
                    }
                    match fs::read_link(at.join(name)) {
                        Ok(target) if *links < MAX_LINKS => {
                            *links += 1;
                            at = self.watch_path(at, &target, links);
                        }
                        _ => at.push(name),
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        at
    }

    fn watch(&mut self, path: &Path, mask: WatchMask) -> Option<&mut WatchTarget> {
        match self.inotify.watches().add(path, mask | WatchMask::MASK_ADD) {
            Ok(watch) => return Some(self.targets.entry(watch).or_default()),
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                self.failure = Some("fs.inotify.max_user_watches is too low".to_owned());
            }
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                self.failure = Some(error.to_string());
            }
            // The watch on its parent tells when it appears, or becomes readable.
            Err(_) => {}
        }
        None
    }
}

impl Activity {
    fn note(&mut self, watched: &WatchTarget, mask: EventMask, name: Option<&OsStr>) {
        let manifest = name.filter(|name| watched.manifests && is_manifest(name));
        self.any |= manifest.is_some() || name.is_none_or(|name| watched.steps.contains(name));
        for file in watched.files.iter().map(OsString::as_os_str).chain(manifest) {
            if mask.contains(EventMask::MODIFY) {
                self.files.insert(file.to_owned(), FileEvent::Writing);
            } else if !mask.contains(EventMask::ATTRIB) {
                self.files.insert(file.to_owned(), FileEvent::Changed);
            }
        }
    }
}
