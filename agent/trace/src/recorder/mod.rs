//! The flight recorder.
//!
//! Recording only puts an event in a bounded queue. One thread copies the queue to disk, and each
//! reader has its own [`Cursor`], so none of them can block the recorder's owner. A reader that
//! falls too far behind gets a gap.

mod archive;
mod cursor;
mod queue;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

pub use self::cursor::{Cursor, History};
use self::{
    archive::Archive,
    queue::{DISK_PATIENCE, Queue},
};
use crate::Event;

/// How often a disk that failed is tried again, and the longest that a write stays unsynced.
const PERIOD: Duration = Duration::from_secs(1);

/// The pause after a write, so that the events of a burst share the next write.
const GATHER: Duration = Duration::from_millis(20);

/// Keeps events in a directory, and in memory while that can't be written.
#[derive(Debug)]
pub struct Recorder(History);

impl Recorder {
    /// Continues the trace in `dir`, and keeps it within `limit` bytes. It does not wait for the
    /// disk, whose failures show as a [`History::problem`].
    pub fn start(dir: PathBuf, limit: u64) -> Self {
        let history = History { dir: dir.clone(), queue: Arc::default() };
        let queue = history.queue.clone();
        let writer = thread::Builder::new().name("recorder".into());
        if let Err(error) = writer.spawn(move || keep(&queue, &dir, limit)) {
            history.queue.fail(format!("the flight recorder can't start: {error}"));
        }
        Self(history)
    }

    /// Adds an event, as the next in `seq`. It never waits.
    pub fn record(&self, event: Event) {
        self.0.queue.push(event);
    }

    /// A handle with which any thread can read what is recorded.
    pub fn history(&self) -> History {
        self.0.clone()
    }
}

/// Gives the disk a moment to take the last events.
impl Drop for Recorder {
    fn drop(&mut self) {
        self.0.queue.settle(DISK_PATIENCE);
        self.0.queue.close();
    }
}

/// The files of a recorder's folder, oldest first.
pub fn recorded_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(archive::list(dir)?.into_iter().map(|(_, path)| path).collect())
}

/// Copies the queue to disk until it is closed.
fn keep(queue: &Queue, dir: &Path, limit: u64) {
    while let Err(error) = copy(queue, dir, limit) {
        queue.fail(format!(
            "the flight recorder can't write to {dir:?}, and keeps only the latest events, in \
             memory: {error}"
        ));
        if queue.is_closed_after(PERIOD) {
            return;
        }
    }
}

fn copy(queue: &Queue, dir: &Path, limit: u64) -> io::Result<()> {
    queue.follow_on(archive::last_seq(dir)?);
    let mut archive = Archive::open(dir, limit)?;
    let mut saved = queue.follow_on(archive::last_seq(dir)?);
    while let Some(events) = queue.after(saved, archive.sync_due(PERIOD)) {
        let mut rest = &events[..];
        while !rest.is_empty() {
            let written;
            (written, rest) = rest.split_at(archive.append(rest)?);
            saved = written.last().map_or(saved, |event| event.seq);
            queue.saved(saved);
        }
        if (1..queue::BATCH).contains(&events.len()) {
            thread::sleep(GATHER);
        }
        if archive.sync_due(PERIOD) == Some(Duration::ZERO) {
            archive.sync()?;
        }
    }
    archive.sync()
}
