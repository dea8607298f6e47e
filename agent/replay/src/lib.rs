//! The replay log of the reconciler's inputs and decisions, its bundle, and its rerun.
//!
//! A [`Recorder`] keeps the log beside the main loop. [`bundle`] packs a snapshot of the log with
//! the node's state and history, and [`ReplayLog::rerun`] runs it through this build's reconciler.
//! Flags, messages and the bundle's members call the log the tape.

#![forbid(unsafe_code)]

pub mod bundle;
mod log;
mod recorder;
mod rerun;
mod ring;

pub use log::{Entry, Event, ReplayError, ReplayLog};
pub use recorder::Recorder;
pub use rerun::{Divergence, Rerun};
