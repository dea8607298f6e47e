//! Waiting on a condition instead of a clock.

use std::time::{Duration, Instant};

/// How long a test waits for anything. Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);
/// Many looks start a process, so a test that looked more often would keep a core busy.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Polls until `look` gives a value. After [`PATIENCE`] it panics, naming `what` it waited for.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(value) = look() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain for: {what}");
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 3);
    }
}

/// Polls until `holds` is true, as [`eventually`] does.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}
