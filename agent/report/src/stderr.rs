//! Writes the log to standard error, and drops it while nobody reads there.

use std::{
    io::{self, Write, stderr},
    os::fd::AsFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use nix::poll::{PollFd, PollFlags, poll};

/// A pipe that polls as writable has room for this much.
const PIPE_BUF: usize = 4096;
/// How long a reader that has kept up so far is waited for, in milliseconds.
const PATIENCE: u8 = 100;

static DROPPED: AtomicU64 = AtomicU64::new(0);
static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// How many lines have been dropped, in whole or in part.
pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

/// Standard error is shared with the agent's parent, so it can't be made non-blocking. A thread of
/// its own would lose the last lines before a crash.
pub(crate) struct LossyStderr;

impl Write for LossyStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut out = stderr().lock();
        for part in line.chunks(PIPE_BUF) {
            let patience = if IS_STALLED.load(Relaxed) { 0 } else { PATIENCE };
            let has_room =
                poll(&mut [PollFd::new(out.as_fd(), PollFlags::POLLOUT)], patience) == Ok(1);
            IS_STALLED.store(!has_room, Relaxed);
            if !has_room || out.write_all(part).is_err() {
                DROPPED.fetch_add(1, Relaxed);
                break;
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
