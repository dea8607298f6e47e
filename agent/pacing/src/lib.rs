//! Decides when repeated work runs next.
//!
//! All such work has a [`Throttle`]: callers request a run, and each run is followed by a rest in
//! proportion to its cost. A [`Backoff`] gives the times to request when the work is a retry, and a
//! [`BackgroundTask`] runs throttled work beside the main loop. Work that may never end runs
//! [`on_own_thread`].

#![forbid(unsafe_code)]

mod backoff;
mod task;
mod thread;
mod throttle;

pub use backoff::Backoff;
pub use task::{BackgroundTask, cpu_timed, sleep_until_some};
pub use thread::on_own_thread;
pub use throttle::{Pace, Throttle};
