//! The reconciler's time and the health rounds, from the monotonic clock.

use std::time::{Duration, SystemTime};

use mountwarden_core::Time;
use tokio::time::{Instant, sleep_until};

pub(crate) struct Clock {
    start: Instant,
    started: SystemTime,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self { start: Instant::now(), started: SystemTime::now() }
    }

    pub(crate) fn now(&self) -> Time {
        Time(self.start.elapsed())
    }

    pub(crate) fn date(&self, time: Time) -> SystemTime {
        self.started + time.0
    }

    /// Resolves at `time`, or never.
    pub(super) async fn reach(&self, time: Option<Time>) {
        match time {
            Some(time) => sleep_until(self.start + time.0).await,
            None => std::future::pending().await,
        }
    }
}

/// When to look for what no event tells of. Boot's own look stands for the first round.
pub(super) struct Rounds {
    period: Duration,
    last: Instant,
}

impl Rounds {
    /// Zero means never.
    pub(super) fn every(period: Duration) -> Self {
        Self { period, last: Instant::now() }
    }

    pub(super) async fn next(&mut self) {
        if self.period.is_zero() {
            return std::future::pending().await;
        }
        sleep_until(self.last + self.period).await;
        self.last = Instant::now();
    }
}
