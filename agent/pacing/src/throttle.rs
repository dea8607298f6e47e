//! The rule for all repeated work. It reads no clock: the time is an argument.

use std::time::Duration;

use tokio::time::Instant;

/// How long work rests after a run.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    factor: u32,
    min: Duration,
    max: Duration,
    burst: Duration,
}

impl Pace {
    /// For a scan of the whole node that events can request without end. It gets 1% of a core,
    /// after a burst of 300 ms of CPU time.
    pub const SCAN: Self =
        Self::new(100, Duration::ZERO, Duration::from_secs(15)).with_burst(Duration::from_secs(30));

    /// Rests `factor` times as long as the run cost, within these bounds.
    pub const fn new(factor: u32, min: Duration, max: Duration) -> Self {
        Self { factor, min, max, burst: Duration::ZERO }
    }

    /// Lets work run without a rest until it owes this much of one.
    pub const fn with_burst(self, burst: Duration) -> Self {
        Self { burst, ..self }
    }
}

/// Merges requests for one kind of work, and says when it may run.
#[derive(Debug)]
pub struct Throttle {
    pace: Pace,
    requested: Option<Instant>,
    /// When the budget is full again. Work may run up to `pace.burst` before that.
    refilled: Option<Instant>,
}

impl Throttle {
    /// Starts with a full budget and no request.
    pub const fn new(pace: Pace) -> Self {
        Self { pace, requested: None, refilled: None }
    }

    /// Requests a run at this time, unless an earlier one is requested.
    pub fn request(&mut self, at: Instant) {
        self.requested = Some(self.requested.map_or(at, |earlier| earlier.min(at)));
    }

    /// When the requested run may start, or `None` if there is no request.
    pub fn due(&self) -> Option<Instant> {
        self.requested.map(|at| self.ready_at(at))
    }

    /// Whether a requested run may start.
    pub fn is_due(&self, now: Instant) -> bool {
        self.due().is_some_and(|due| due <= now)
    }

    /// The first time, from `now` on, at which the rest is over.
    pub fn ready_at(&self, now: Instant) -> Instant {
        let rested = self.refilled.and_then(|refilled| refilled.checked_sub(self.pace.burst));
        rested.map_or(now, |rested| rested.max(now))
    }

    /// Notes that a run starts, which serves every request so far.
    pub fn begin(&mut self) {
        self.requested = None;
    }

    /// Notes that a run has ended, and starts the rest that its cost calls for.
    pub fn charge(&mut self, now: Instant, cost: Duration) {
        let Pace { factor, min, max, burst } = self.pace;
        let from = self.refilled.unwrap_or(now).clamp(now, now + burst);
        let rest = cost.saturating_mul(factor).clamp(min, burst + max);
        self.refilled = Some((from + rest).min(now + burst + max));
    }
}
