//! The reconciler under the simulator's seeds, and under a check of every state.

#![allow(clippy::unwrap_used, reason = "a test may panic")]

mod model;
mod seeds;
