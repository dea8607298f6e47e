//! Reads what is recorded: from the files, and then from memory.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufReader},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use super::{
    archive,
    queue::{DISK_PATIENCE, Queue},
};
use crate::{Event, Kind, Reader, Timestamp};

/// A handle for reading a recorder's events. It is cheap to clone, and outlives the recorder.
#[derive(Clone, Debug)]
pub struct History {
    pub(super) dir: PathBuf,
    pub(super) queue: Arc<Queue>,
}

impl History {
    /// Why events don't reach the disk, if they don't.
    pub fn problem(&self) -> Option<String> {
        self.queue.problem()
    }

    /// Fails if the disk hangs, which keeps a reader away from the files.
    fn files(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let dir = self.dir.clone();
        mountwarden_state::with_deadline(move || archive::list(&dir))
    }

    /// Every event that is still kept, oldest first, those of earlier runs included.
    ///
    /// This and the cursor wait for the disk, so use them on a thread that may block.
    pub fn read(&self) -> Cursor {
        let end = self.queue.settle(DISK_PATIENCE);
        Cursor { history: self.clone(), seen: 0, end, file: None, opened: None, ready: [].into() }
    }

    /// As [`Self::read`], but it passes over the files that were complete before `time`.
    pub fn read_since(&self, time: Timestamp) -> Cursor {
        let mut cursor = self.read();
        let files = self.files().unwrap_or_default();
        let modified = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
        // A file's time comes from a coarser clock than an event's.
        let limit = time.before(Duration::from_secs(2)).into();
        let old = files.iter().take_while(|(_, path)| modified(path).is_some_and(|at| at < limit));
        cursor.opened = old.take(files.len().saturating_sub(1)).last().map(|&(first, _)| first);
        cursor
    }
}

/// A position in the history. As an iterator it ends at the moment of its creation, and
/// [`Self::follow`] continues from there. Events that are no longer kept appear as a gap.
#[derive(Debug)]
pub struct Cursor {
    history: History,
    /// The `seq` of the last event given, or 0.
    seen: u64,
    end: u64,
    file: Option<Reader<BufReader<File>>>,
    /// The newest file that was read since the cursor last fell back to the disk.
    opened: Option<u64>,
    ready: VecDeque<Event>,
}

impl Cursor {
    /// The next event, if there is one within `patience`.
    pub fn follow(&mut self, patience: Duration) -> Option<Event> {
        if self.ready.is_empty() {
            self.fetch(patience);
        }
        let event = self.ready.pop_front()?;
        self.seen = event.seq;
        Some(event)
    }

    fn fetch(&mut self, patience: Duration) {
        if self.history.queue.has_passed(self.seen) && self.fetch_from_disk() {
            return;
        }
        (self.file, self.opened) = (None, None);
        let queued = self.history.queue.after(self.seen, Some(patience)).unwrap_or_default();
        // What has left the queue meanwhile has most likely gone to disk.
        if !(self.history.queue.has_passed(self.seen) && self.fetch_from_disk()) {
            self.ready.extend(queued);
        }
    }

    /// Returns whether the disk had an event.
    fn fetch_from_disk(&mut self) -> bool {
        let Some(event) = self.next_on_disk() else { return false };
        // A recorded gap has the `seq` of the last event that it stands for.
        let own = if event.kind == Kind::Gap { event.lost.unwrap_or(1) } else { 1 };
        let missed = (event.seq - self.seen).saturating_sub(own);
        if self.seen > 0 && missed > 0 {
            let gap = Event::gap(Some(missed), "the events are no longer on disk, or are damaged");
            self.ready.push_back(Event { seq: self.seen + missed, time: event.time, ..gap });
        }
        self.ready.push_back(event);
        true
    }

    fn next_on_disk(&mut self) -> Option<Event> {
        loop {
            let mut events = self.file.iter_mut().flatten().map_while(Result::ok);
            if let Some(event) = events.find(|event| event.seq > self.seen) {
                return Some(event);
            }
            let files = self.history.files().ok()?;
            let holder = files.iter().rposition(|&(first, _)| first <= self.seen + 1).unwrap_or(0);
            let (first, path) = files[holder..].iter().find(|file| Some(file.0) > self.opened)?;
            self.opened = Some(*first);
            self.file = File::open(path).ok().map(BufReader::new).map(Reader::new);
        }
    }
}

impl Iterator for Cursor {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        if self.seen < self.end { self.follow(Duration::ZERO) } else { None }
    }
}
