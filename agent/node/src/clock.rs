//! The reconciler's time, from the monotonic clock.

use std::time::SystemTime;

use mountwarden_core::Time;
use tokio::time::Instant;

/// Counts from the start of the agent.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    started: SystemTime,
}

impl Clock {
    /// Starts at zero.
    pub fn start() -> Self {
        Self { start: Instant::now(), started: SystemTime::now() }
    }

    /// The time since the start.
    pub fn now(&self) -> Time {
        Time(self.start.elapsed())
    }

    /// Converts to the wall clock.
    pub fn date(&self, time: Time) -> SystemTime {
        self.started + time.0
    }

    /// Converts to the monotonic clock.
    pub fn instant(&self, time: Time) -> Instant {
        self.start + time.0
    }
}
