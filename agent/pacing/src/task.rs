//! Throttled work that runs beside the main loop, one run at a time.

use std::{future::pending, panic, time::Duration};

use nix::time::ClockId;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::throttle::{Pace, Throttle};

const PACE: Pace = Pace::new(10, Duration::ZERO, Duration::from_secs(10));

/// Work that the main loop starts when it is due, and whose result it takes in a later turn.
pub struct BackgroundTask<T> {
    throttle: Throttle,
    running: JoinSet<(T, Duration)>,
    done: Option<T>,
}

impl<T> Default for BackgroundTask<T> {
    fn default() -> Self {
        Self { throttle: Throttle::new(PACE), running: JoinSet::new(), done: None }
    }
}

impl<T: Send + 'static> BackgroundTask<T> {
    /// Requests a run at this time, unless an earlier one is requested.
    pub fn request(&mut self, at: Instant) {
        self.throttle.request(at);
    }

    /// Whether the caller should start a run.
    pub fn is_due(&self, now: Instant) -> bool {
        self.throttle.is_due(now) && self.running.is_empty() && self.done.is_none()
    }

    /// Whether no run is requested, running or waiting to be taken.
    pub fn is_idle(&self) -> bool {
        self.throttle.due().is_none() && self.running.is_empty() && self.done.is_none()
    }

    /// Starts a run as a task.
    pub fn start(&mut self, now: Instant, work: impl Future<Output = T> + Send + 'static) {
        self.throttle.begin();
        self.running.spawn(async move { (work.await, now.elapsed()) });
    }

    /// Starts a run on a thread that may block.
    pub fn start_blocking(&mut self, now: Instant, work: impl FnOnce() -> T + Send + 'static) {
        self.throttle.begin();
        self.running.spawn_blocking(move || (work(), now.elapsed()));
    }

    /// Takes the result of the run that has ended.
    pub fn take(&mut self) -> Option<T> {
        self.done.take()
    }

    /// Resolves when a run has ended or is due. It is cancel safe, and passes on a run's panic.
    pub async fn wake(&mut self) {
        match self.running.join_next().await {
            Some(Ok((result, took))) => {
                self.throttle.charge(Instant::now(), took);
                self.done = Some(result);
            }
            Some(Err(error)) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            Some(Err(_)) => pending().await,
            None => sleep_until_some(self.throttle.due()).await,
        }
    }
}

/// Resolves at the deadline, or never if there is none.
pub async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// Also returns the CPU time that `work` takes on this thread, which a busy machine does not
/// stretch.
pub fn cpu_timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
    let (began, result) = (now(), work());
    (result, now().saturating_sub(began))
}
