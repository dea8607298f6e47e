//! The reconciler's time, from the monotonic clock.

use std::time::SystemTime;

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
