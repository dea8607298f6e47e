//! Delays that double.

use std::time::Duration;

/// Yields delays that double from the first, and ends before one that is over the longest.
pub struct Backoff {
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a state that is expected to pass. It ends when a delay nears a usual health round.
    pub const RECHECK: Self = Self::new(Duration::from_millis(200), Duration::from_secs(30));

    /// Starts at `first`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, next: first, longest }
    }

    /// Starts again at the first delay.
    pub fn restart(&mut self) {
        self.next = self.first;
    }
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let delay = Some(self.next).filter(|delay| *delay <= self.longest)?;
        self.next = delay * 2;
        Some(delay)
    }
}
