//! The mount table against the real kernel: this machine's, and Debian's in guests.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail as the test would")]

mod causes;
mod cost;
mod fallback;
mod guests;
mod mounting;
mod operations;
mod parser;
mod pods;
mod random;
mod support;
mod table;
mod waking;
