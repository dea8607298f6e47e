//! The whole agent on whatever kernel this runs on, and with each of that kernel's features taken
//! away.
//!
//! `cargo xtask vm` runs it in guests, so it needs nothing but busybox, `unshare` and the two
//! binaries.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail as the test would")]

mod clock;
mod doctor;
mod fallbacks;
