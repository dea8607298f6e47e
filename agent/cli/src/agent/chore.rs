//! Work beside the main loop that is asked for often, and done one run at a time.

use std::{panic, time::Duration};

use nix::time::ClockId;
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep_until},
};

/// After a run, the next waits so many times as long as it took, but no longer than this.
const REST: (u32, Duration) = (10, Duration::from_secs(10));

pub(super) struct Chore<T> {
    due: Option<Instant>,
    rested: Instant,
    running: JoinSet<(T, Duration)>,
    done: Option<T>,
}

impl<T: Send + 'static> Chore<T> {
    pub(super) fn new() -> Self {
        Self { due: None, rested: Instant::now(), running: JoinSet::new(), done: None }
    }

    /// Asks for a run that starts after `delay`, unless an earlier one is asked for.
    pub(super) fn ask(&mut self, delay: Duration) {
        self.due = self.due.into_iter().chain([Instant::now() + delay]).min();
    }

    pub(super) fn is_due(&self) -> bool {
        let ripe = self.due.is_some_and(|due| due.max(self.rested) <= Instant::now());
        ripe && self.running.is_empty() && self.done.is_none()
    }

    /// Whether nothing is asked for, running or waiting to be taken.
    pub(super) fn is_idle(&self) -> bool {
        self.due.is_none() && self.running.is_empty() && self.done.is_none()
    }

    pub(super) fn start(&mut self, work: impl Future<Output = T> + Send + 'static) {
        let began = Instant::now();
        self.due = None;
        self.running.spawn(async move { (work.await, began.elapsed()) });
    }

    pub(super) fn start_blocking(&mut self, work: impl FnOnce() -> T + Send + 'static) {
        self.start(async {
            match spawn_blocking(work).await {
                Ok(result) => result,
                Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
                Err(_) => std::future::pending().await,
            }
        });
    }

    pub(super) fn take(&mut self) -> Option<T> {
        self.done.take()
    }

    /// Resolves when a run has ended or is due. It may be cancelled at any point.
    pub(super) async fn wake(&mut self) {
        match (self.running.join_next().await, self.due) {
            (Some(Ok((result, took))), _) => {
                self.rested = Instant::now() + (took * REST.0).min(REST.1);
                self.done = Some(result);
            }
            (Some(Err(error)), _) => panic::resume_unwind(error.into_panic()),
            (None, Some(due)) => sleep_until(due.max(self.rested)).await,
            (None, None) => std::future::pending().await,
        }
    }
}

/// Holds work that news can ask for without end to a hundredth of the time, and lets a burst
/// through.
pub(super) struct Allowance {
    /// When all that has been spent will have been earned.
    even: Instant,
}

impl Allowance {
    const SHARE: u32 = 100;
    const BURST: Duration = Duration::from_secs(30);
    const LONGEST_WAIT: Duration = Duration::from_secs(15);

    pub(super) fn new() -> Self {
        Self { even: Instant::now() }
    }

    pub(super) fn spend(&mut self, took: Duration) {
        let now = Instant::now();
        self.even =
            (self.even.max(now) + took * Self::SHARE).min(now + Self::BURST + Self::LONGEST_WAIT);
    }

    /// How long the next run must wait.
    pub(super) fn delay(&self) -> Duration {
        self.even.saturating_duration_since(Instant::now() + Self::BURST)
    }
}

/// The CPU time that `work` takes on this thread, which a busy machine does not stretch.
pub(super) fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
    let (began, result) = (now(), work());
    (result, now().saturating_sub(began))
}

/// The delays between looks at something that is expected to pass. They double.
#[derive(Default)]
pub(super) struct FollowUp(u32);

impl FollowUp {
    pub(super) fn restart(&mut self) {
        self.0 = 0;
    }
}

impl Iterator for FollowUp {
    type Item = Duration;

    /// `None` once the delay would be as long as a usual round.
    fn next(&mut self) -> Option<Duration> {
        self.0 = self.0.saturating_add(1);
        (self.0 <= 8).then(|| Duration::from_millis(100 << self.0))
    }
}
