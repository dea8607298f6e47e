//! The reconciler: a synchronous state machine with no I/O, clock or lock.
//!
//! [`Input`]s go into a [`Reconciler`], and [`Action`]s come out. Time is an argument and every map
//! is ordered, so the same inputs give the same actions, in the agent and in the simulator alike.

#![forbid(unsafe_code)]

mod config;
mod describe;
mod finding;
mod identity;
mod input;
mod kind;
pub mod mask;
mod observation;
pub mod path_bytes;
mod plan;
mod pod;
mod pod_details;
mod query;
mod reconciler;
mod repair;
mod secret;
mod status;
mod step;
mod store;
mod symptom;
mod text;
mod time;
mod volume_dir;
mod world;

pub use config::{Config, Mode};
pub use describe::*;
pub use finding::Finding;
pub use identity::*;
pub use input::*;
pub use kind::{CauseKind, FindingKind, Severity};
pub use observation::*;
pub use pod::*;
pub use pod_details::*;
pub use reconciler::Reconciler;
pub use repair::*;
pub use secret::{Secret, SecretMap};
pub use status::*;
pub use step::*;
pub use text::steers_terminal;
pub use time::Time;
pub use volume_dir::*;
