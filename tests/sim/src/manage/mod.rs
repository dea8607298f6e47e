//! `manage` as the only volume manager of a node.
//!
//! A [`World`] holds a cluster, a kernel, a disk, a driver and the agent. Each [`Event`] is one
//! thing that can happen in it, and the invariants are checked as it does. The simulator picks
//! events from a seed; the model check tries them all.

mod agent;
mod cast;
mod disk;
mod driver;
mod event;
mod invariants;
mod kernel;
mod random;
mod world;

use crate::{Violation, require};
pub use cast::Cast;
pub use event::{Event, Fault};
pub use random::{Failure, Tally, simulate};
pub use world::World;
