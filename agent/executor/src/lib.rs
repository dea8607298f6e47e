//! Runs the reconciler's steps on the disk, the API server and the drivers.

#![forbid(unsafe_code)]

mod error;
mod executor;
mod repair_history;
mod steps;
mod verifier;

pub use executor::{Executor, FinishedStep};
pub use repair_history::RepairHistoryFile;
