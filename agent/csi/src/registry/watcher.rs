//! Learns from inotify when sockets come and go.
//!
//! An event only says "look again". Each look sets its watches before it reads, so no change can
//! fall between the two, and an overflowing queue loses nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, Metadata},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use inotify::{EventMask, EventOwned, Inotify, WatchMask, Watches};
use tokio::{sync::watch, time::timeout};

use crate::lock::lock;

/// The kernel's own limit on symlinks in one path.
const LINKS_MAX: usize = 40;
/// How often to look once inotify has failed.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Tells a socket from an earlier one at its path. Inode numbers alone are reused at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SocketId(u64, u64, i64, i64);

impl SocketId {
    fn of(file: &Metadata) -> Option<Self> {
        let id = Self(file.dev(), file.ino(), file.mtime(), file.mtime_nsec());
        file.file_type().is_socket().then_some(id)
    }
}

#[derive(Clone)]
pub(super) struct Watcher(Arc<Inner>);

struct Inner {
    watches: Watches,
    interests: Mutex<BTreeMap<i32, Interest>>,
    changed: watch::Sender<()>,
    polling: AtomicBool,
}

/// Which entries of a directory matter.
#[derive(Default)]
struct Interest {
    all: bool,
    names: BTreeSet<OsString>,
}

pub(super) struct Changes(Watcher, watch::Receiver<()>);

impl Changes {
    /// Resolves if something may have changed since it last did.
    pub(super) async fn next(&mut self) {
        if self.0.0.polling.load(Ordering::Relaxed) {
            let _ = timeout(POLL_INTERVAL, self.1.changed()).await;
        } else {
            let _ = self.1.changed().await;
        }
    }
}

impl Watcher {
    /// The future reads the events, and has to be spawned.
    pub(super) fn new() -> io::Result<(Self, impl Future<Output = ()>)> {
        let mut events = Inotify::init()?.into_event_stream([0; 4096])?;
        let watcher = Self(Arc::new(Inner {
            watches: events.watches(),
            interests: Mutex::default(),
            changed: watch::Sender::new(()),
            polling: AtomicBool::new(false),
        }));
        Ok((watcher.clone(), async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) if watcher.matters(&event) => watcher.0.changed.send_replace(()),
                    Ok(_) => {}
                    Err(error) => return watcher.start_polling(Path::new("inotify"), &error),
                }
            }
        }))
    }

    pub(super) fn changes(&self) -> Changes {
        Changes(self.clone(), self.0.changed.subscribe())
    }

    /// The socket at `path`, which is watched from now on.
    pub(super) fn socket_at(&self, path: &Path) -> Option<SocketId> {
        self.watch_way_to(path, &mut { LINKS_MAX });
        SocketId::of(&fs::metadata(path).ok()?)
    }

    /// The sockets at any depth under `top`, which is watched from now on. Dot names are skipped.
    pub(super) fn sockets_under(&self, top: &Path) -> BTreeMap<PathBuf, SocketId> {
        self.watch_way_to(top, &mut { LINKS_MAX });
        let (mut sockets, mut dirs) = (BTreeMap::new(), vec![top.to_owned()]);
        while let Some(dir) = dirs.pop() {
            self.watch(&dir, |interest| interest.all = true);
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            for entry in entries.filter(|entry| !entry.file_name().as_bytes().starts_with(b".")) {
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                if kind.is_dir() {
                    dirs.push(path);
                } else if kind.is_socket() || kind.is_symlink() {
                    sockets.extend(self.socket_at(&path).map(|id| (path, id)));
                }
            }
        }
        sockets
    }

    /// Watches each entry that resolving `path` goes through, as far as they exist.
    fn watch_way_to(&self, path: &Path, links: &mut usize) {
        let mut way = PathBuf::new();
        for name in path {
            let dir = way.clone();
            way.push(name);
            if dir.as_os_str().is_empty() {
                continue;
            }
            self.watch(&dir, |interest| interest.names.extend([name.into()]));
            if *links > 0
                && let Ok(link) = fs::read_link(&way)
            {
                *links -= 1;
                self.watch_way_to(&dir.join(link), links);
            }
        }
    }

    fn watch(&self, dir: &Path, widen: impl FnOnce(&mut Interest)) {
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::ONLYDIR;
        // Held across the call, so that no event is judged before its interest is known.
        let mut interests = lock(&self.0.interests);
        match self.0.watches.clone().add(dir, mask) {
            Ok(watch) => widen(interests.entry(watch.get_watch_descriptor_id()).or_default()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
            Err(error) => self.start_polling(dir, &error),
        }
    }

    fn matters(&self, event: &EventOwned) -> bool {
        let (mut interests, id) = (lock(&self.0.interests), event.wd.get_watch_descriptor_id());
        if event.mask.contains(EventMask::IGNORED) {
            interests.remove(&id);
        }
        match (interests.get(&id), &event.name) {
            (Some(interest), Some(name)) => interest.all || interest.names.contains(name),
            _ => true,
        }
    }

    fn start_polling(&self, path: &Path, error: &io::Error) {
        if !self.0.polling.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                ?path, %error,
                "can't watch for CSI drivers (is fs.inotify.max_user_watches used up?); \
                 looking every {POLL_INTERVAL:?} instead"
            );
            self.0.changed.send_replace(());
        }
    }
}
