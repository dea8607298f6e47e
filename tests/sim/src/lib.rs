//! Deterministic worlds around the real reconciler. A seed replays any failure.

#![forbid(unsafe_code)]

pub mod manage;
pub mod repair;

/// A broken invariant.
pub type Violation = &'static str;

fn require(holds: bool, violation: Violation) -> Result<(), Violation> {
    holds.then_some(()).ok_or(violation)
}
