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

use std::{env, fs::File, io::Write};

pub use mountinfo::{is_mounted, mounts};
pub use namespace::{Scratch, isolate};
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use tools::binary;
pub use tripwire::Tripwire;
pub use wait::{PATIENCE, eventually, until};

/// The variable that names a file to which each skipped test adds a line.
pub const SKIPS_VARIABLE: &str = "MOUNTWARDEN_TEST_SKIPS";

/// Says that the running test lacks `what`, and so can't do its job. Under CI that is a failure.
#[track_caller]
pub fn lacks(what: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(env::var_os("CI").is_none(), "{test} needs {what}, and CI may skip no test");
    let line = format!("SKIPPED {test}: it needs {what}\n");
    // nextest hides all that a passing test prints. libtest hides `eprintln!`, but not a direct
    // write.
    let said = match env::var_os(SKIPS_VARIABLE) {
        Some(file) => {
            File::options().append(true).open(file).and_then(|mut it| it.write_all(line.as_bytes()))
        }
        None => std::io::stderr().write_all(line.as_bytes()),
    };
    said.expect("a skip can be reported");
}
