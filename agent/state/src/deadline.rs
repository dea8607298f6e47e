//! Gives each use of the state directory a deadline, so that a disk that hangs costs only history.
//!
//! A process has one state directory, so what is known of its health is the process's too.

use std::{
    io::{self, ErrorKind},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    thread,
    time::Duration,
};

const DEADLINE: Duration = Duration::from_secs(5);

/// One entry for each call that has missed its deadline. It is alive until that call returns.
static OVERDUE: Mutex<Vec<Weak<()>>> = Mutex::new(Vec::new());

/// Runs `work` on a thread of its own, and fails with [`ErrorKind::TimedOut`] if it takes too long.
///
/// Until such work has returned, all other work fails at once. So threads do not pile up on the
/// disk, and a write that was given up can't land after a newer one.
pub fn with_deadline<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let hung = || io::Error::new(ErrorKind::TimedOut, "the state directory does not answer");
    if is_hung() {
        return Err(hung());
    }
    let ((reply, result), running) = (mpsc::channel(), Arc::new(()));
    let call = Arc::downgrade(&running);
    thread::Builder::new().name("state".into()).spawn(move || {
        let _running = running;
        let _ = reply.send(work());
    })?;
    result.recv_timeout(DEADLINE).unwrap_or_else(|_| {
        overdue().push(call);
        Err(hung())
    })
}

/// Whether a call has missed its deadline, and has still not returned.
pub fn is_hung() -> bool {
    !overdue().is_empty()
}

fn overdue() -> MutexGuard<'static, Vec<Weak<()>>> {
    let mut calls = OVERDUE.lock().unwrap_or_else(PoisonError::into_inner);
    calls.retain(|call| call.strong_count() > 0);
    calls
}
