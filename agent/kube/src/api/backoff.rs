//! Waits between attempts, spread at random so that a cluster's nodes never act in step.

use std::time::Duration;

use crate::ApiError;

const FIRST: Duration = Duration::from_millis(100);
const EARLY_CAP: Duration = Duration::from_secs(3);
const LATE_CAP: Duration = Duration::from_secs(30);

/// Doubles up to a few seconds, and from then on is a tenth of the time waited so far. So a change
/// is never seen late by much more than a tenth of the wait for it, and a long wait is cheap.
#[derive(Default)]
pub(super) struct Backoff {
    waited: Duration,
}

impl Backoff {
    /// Sleeps, for no less than `error` asks.
    pub(super) async fn wait(&mut self, error: Option<&ApiError>) {
        tokio::time::sleep(self.next(error.and_then(|error| error.retry_after))).await;
    }

    fn next(&mut self, at_least: Option<Duration>) -> Duration {
        let cap = (self.waited / 10).clamp(EARLY_CAP, LATE_CAP);
        let delay = self.waited.clamp(FIRST, cap);
        self.waited += delay;
        at_least.unwrap_or_default() + jittered(delay)
    }
}

/// Between half of `period` and one and a half times it.
pub(super) fn jittered(period: Duration) -> Duration {
    period.mul_f64(0.5 + fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_waiting_starts_fast_and_ends_at_the_cap() {
        let (mut backoff, mut delays) = (Backoff::default(), Vec::new());
        while backoff.waited < Duration::from_secs(3600) {
            delays.push(backoff.next(None));
        }
        assert!(delays[0] <= FIRST.mul_f64(1.5));
        assert!(delays[..12].iter().all(|delay| *delay <= EARLY_CAP.mul_f64(1.5)));
        assert!(delays.iter().all(|delay| *delay <= LATE_CAP.mul_f64(1.5)));
        assert!(delays.len() < 160, "{} attempts", delays.len());
    }

    #[test]
    fn retry_after_is_a_floor() {
        let asked = Duration::from_secs(7);
        assert!(Backoff::default().next(Some(asked)) > asked);
    }
}
