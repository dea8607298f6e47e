//! The tape of the reconciler's inputs and decisions, the bundle that carries it, and its rerun.
//!
//! A [`Recorder`] keeps the tape beside the main loop. [`bundle`] packs a cut of it with the node's
//! state and history, and [`Tape::rerun`] holds it against the core of whichever build reads it.

#![forbid(unsafe_code)]

pub mod bundle;
mod digest;
mod recorder;
mod reel;
mod rerun;
mod tape;

pub use recorder::Recorder;
pub use rerun::{Divergence, Rerun};
pub use tape::{Entry, Event, Tape, TapeError};
