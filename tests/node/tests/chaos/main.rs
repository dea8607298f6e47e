//! Pods come and go while the agent is killed, or its machine loses power.
//!
//! A seed fixes the pods and the choice of moments. It can't fix the machine's timing, so it makes
//! a failure likely to return, not certain to.

#![expect(clippy::unwrap_used, reason = "in a test's helpers too, a panic is the verdict")]

mod churn;
mod data;
mod drafts;
mod kernel;
mod kills;
mod power;

use std::{env, io::Write};

/// A number from the environment.
fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    env::var(name).map_or(default, parse)
}

fn seed() -> u64 {
    setting("MOUNTWARDEN_CHAOS_SEED", 1)
}

/// Prints a line that the test harness does not hide.
fn tell(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}
