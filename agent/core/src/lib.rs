//! The reconciler: a synchronous state machine with no I/O, clock or lock.
//!
//! [`Input`]s go into a [`Reconciler`], and [`Action`]s come out. Time is an argument and every map
//! is ordered, so the same inputs give the same actions, in the agent and in the simulator alike.

#![forbid(unsafe_code)]

mod config;
mod finding;
mod identity;
mod input;
mod node;
mod plan;
mod pod;
mod reconciler;
mod report;
mod site;
mod step;
mod store;
mod time;

pub use config::{Config, Mode};
pub use finding::{Finding, FindingKind};
pub use identity::*;
pub use input::*;
pub use pod::*;
pub use reconciler::Reconciler;
pub use report::{PodReport, VolumeReport, VolumeState};
pub use site::*;
pub use step::*;
pub use time::Time;
