//! Gives each use of the state directory a deadline, so that a disk that hangs costs only history.
//!
//! A process has one state directory, so what is known of its health is the process's too.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    thread,
    time::Duration,
};

const DEADLINE: Duration = Duration::from_secs(5);

/// One entry for each call that has missed its deadline. It is alive until that call returns.
static OVERDUE: Mutex<Vec<Weak<()>>> = Mutex::new(Vec::new());

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// Each calling thread keeps its worker until that misses a deadline, or the caller ends. Every
    /// CSI call has a note written and removed, and a new thread would cost more than the file.
    static WORKER: Cell<Option<mpsc::Sender<Job>>> = const { Cell::new(None) };
}

/// Runs `work` on another thread, and fails with [`ErrorKind::TimedOut`] if it takes too long.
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
    let worker = WORKER.take().map_or_else(start_worker, Ok)?;
    // If the worker has gone, so has `reply`.
    _ = worker.send(Box::new(move || {
        let _running = running;
        let _ = reply.send(work());
    }));
    let Ok(done) = result.recv_timeout(DEADLINE) else {
        overdue().push(call);
        return Err(hung());
    };
    WORKER.set(Some(worker));
    done
}

fn start_worker() -> io::Result<mpsc::Sender<Job>> {
    let (worker, jobs) = mpsc::channel::<Job>();
    thread::Builder::new().name("state".into()).spawn(|| jobs.into_iter().for_each(|job| job()))?;
    Ok(worker)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_keeps_its_worker_and_shares_it_with_no_other() {
        let worker = || with_deadline(|| Ok(thread::current().id())).unwrap();
        let first = worker();
        assert_ne!(first, thread::current().id());
        assert_eq!(worker(), first);
        assert_ne!(thread::spawn(worker).join().unwrap(), first);
    }
}
