//! The recorder's files: JSON Lines, each named after the `seq` of its first event. Readers seek by
//! that name, so a general log rotator would not do.

use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::Deserialize;

use crate::{Event, reader::LONGEST_LINE};

/// How many files share the limit, so that rotation gives up an eighth of the history.
const SHARES: u64 = 8;
const SUFFIX: &str = ".jsonl";

/// The trace's directory, locked for writing. After an error it must be opened again.
pub(super) struct Archive {
    dir: PathBuf,
    lock: File,
    limit: u64,
    /// Each file with its size, oldest first.
    files: VecDeque<(PathBuf, u64)>,
    /// The newest file, until it is synced. One that stayed open would keep its disk writable.
    current: Option<File>,
    unsynced_since: Option<Instant>,
    lines: Vec<u8>,
}

impl Archive {
    pub(super) fn open(dir: &Path, limit: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let lock = File::open(dir)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another agent records there"),
            TryLockError::Error(error) => error,
        })?;
        let sized = |(_, path): (u64, PathBuf)| Ok((path.clone(), fs::metadata(path)?.len()));
        let files: VecDeque<_> = list(dir)?.into_iter().map(sized).collect::<io::Result<_>>()?;
        Ok(Self {
            dir: dir.into(),
            lock,
            limit,
            files,
            current: None,
            unsynced_since: None,
            lines: vec![],
        })
    }

    /// Writes the first of these events that fit one file, or nothing, and returns how many. The
    /// oldest files go first, so the limit always holds.
    pub(super) fn append(&mut self, events: &[Event]) -> io::Result<usize> {
        let (share, mut count) = (self.limit / SHARES, 0);
        let left = self.files.back().map_or(0, |(_, size)| share.saturating_sub(*size));
        self.lines.clear();
        for event in events {
            let before = self.lines.len();
            event.write_json(&mut self.lines)?;
            if count > 0 && self.lines.len() as u64 > left {
                self.lines.truncate(before);
                break;
            }
            count += 1;
        }
        let (Some(event), length) = (events.first(), self.lines.len() as u64) else { return Ok(0) };
        let fits = length <= left;
        let mut file = match self.current.take().or_else(|| self.reopen()) {
            // Somebody may have deleted it, to make room.
            Some(file) if fits && self.files.back().is_some_and(|(path, _)| path.exists()) => file,
            full => self.rotate(full, event.seq)?,
        };
        while self.files.len() > 1 && self.size() + length > self.limit {
            self.files.pop_front().map_or(Ok(()), |(oldest, _)| remove(&oldest))?;
        }
        if let Some((path, size)) = self.files.back_mut() {
            if let Err(error) = file.write_all(&self.lines) {
                let _ = if *size == 0 { remove(path) } else { file.set_len(*size) };
                return Err(error);
            }
            *size += length;
        }
        self.current = Some(file);
        self.unsynced_since.get_or_insert_with(Instant::now);
        Ok(count)
    }

    /// How long until the oldest unsynced write is `period` old.
    pub(super) fn sync_due(&self, period: Duration) -> Option<Duration> {
        self.unsynced_since.map(|since| period.saturating_sub(since.elapsed()))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        self.unsynced_since = None;
        self.current.take().as_ref().map_or(Ok(()), File::sync_data)
    }

    /// The newest file, if it ends with a whole line.
    fn reopen(&self) -> Option<File> {
        let ((path, size), mut end) = (self.files.back()?, [0]);
        let file = OpenOptions::new().read(true).append(true).open(path).ok()?;
        file.read_exact_at(&mut end, size.checked_sub(1)?).ok()?;
        (end == *b"\n").then_some(file)
    }

    fn size(&self) -> u64 {
        self.files.iter().map(|(_, size)| size).sum()
    }

    fn rotate(&mut self, full: Option<File>, seq: u64) -> io::Result<File> {
        full.as_ref().map_or(Ok(()), File::sync_data)?;
        let path = self.dir.join(format!("{seq:020}{SUFFIX}"));
        // A file of this name can only be one in which no event was ever completed.
        remove(&path)?;
        let file = OpenOptions::new().append(true).create_new(true).mode(0o600).open(&path)?;
        self.lock.sync_all()?;
        self.files.retain(|(other, _)| *other != path);
        self.files.push_back((path, 0));
        Ok(file)
    }
}

/// The files in `dir`, each with its first `seq`, oldest first.
pub(super) fn list(dir: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let segment = |entry: fs::DirEntry| {
        let first = entry.file_name().to_str()?.strip_suffix(SUFFIX)?.parse::<i64>().ok()?;
        entry.file_type().ok()?.is_file().then_some((first.try_into().ok()?, entry.path()))
    };
    let mut files: Vec<_> = entries.flatten().filter_map(segment).collect();
    files.sort_unstable();
    Ok(files)
}

/// The `seq` of the last whole event in `dir`, of whatever version, or 0.
pub(super) fn last_seq(dir: &Path) -> io::Result<u64> {
    #[derive(Deserialize)]
    struct Numbered {
        seq: i64,
    }
    let Some((first, path)) = list(dir)?.pop() else { return Ok(0) };
    let mut file = BufReader::new(File::open(path)?);
    // Two lines are enough, since a crash damages only the end.
    let (mut before, mut last) = (Vec::new(), Vec::new());
    let mut count = 0;
    while !file.fill_buf()?.is_empty() {
        std::mem::swap(&mut before, &mut last);
        last.clear();
        file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut last)?;
        count += 1;
    }
    let seq = |line: &[u8]| serde_json::from_slice::<Numbered>(line).ok()?.seq.try_into().ok();
    let counted = (first + count).saturating_sub(2).max(first.saturating_sub(1));
    Ok(seq(&last).or_else(|| seq(&before)).unwrap_or(counted))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
