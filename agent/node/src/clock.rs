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

    /// Converts to the wall clock, as that is set now. The same time gives the same date until the
    /// wall clock has been stepped, or has drifted by a second.
    pub fn date(&self, time: Time) -> SystemTime {
        let started = SystemTime::now() - self.start.elapsed();
        let drift = started.duration_since(self.started).unwrap_or_else(|error| error.duration());
        (if drift.as_secs() == 0 { self.started } else { started }) + time.0
    }

    /// Converts to the monotonic clock.
    pub fn instant(&self, time: Time) -> Instant {
        self.start + time.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn dates_follow_a_step_of_the_wall_clock() {
        let (clock, day) = (Clock::start(), Duration::from_secs(86_400));
        for started in [clock.started - day, clock.started + day] {
            let date = Clock { started, ..clock }.date(Time::default());
            let error = date.duration_since(clock.started).unwrap_or_else(|it| it.duration());
            assert!(error < day / 24, "{error:?}");
        }
    }
}
