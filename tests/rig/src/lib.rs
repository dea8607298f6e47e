//! What every test of real parts needs: namespaces, processes, tools and guests.
//!
//! These functions panic where others would return an error, because their callers are tests.

pub mod guest;
mod mountinfo;
mod namespace;
mod process;
pub mod seccomp;
pub mod tools;
mod tripwire;
mod wait;

use std::io::Write;

pub use mountinfo::{is_mounted, mounts};
pub use namespace::{Scratch, isolate};
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use tools::binary;
pub use tripwire::Tripwire;
pub use wait::{PATIENCE, eventually, until};

/// Says that the running test lacks `what`, and so can't do its job. Under CI that is a failure.
#[track_caller]
pub fn lacks(what: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("CI").is_none(), "{test} needs {what}, and CI may skip no test");
    // The harness captures `eprintln!` and hides it when a test passes, but not a direct write.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: it needs {what}");
}
