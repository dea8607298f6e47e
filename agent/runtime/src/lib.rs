//! The agent as a library.
//!
//! [`Daemon::prepare`] takes a [`Config`] and gives a [`Handle`], and [`Daemon::run`] is the main
//! loop. [`check`] looks at the node once instead.

mod agent;
mod boot;
mod check;
mod config;
mod daemon;
mod drain;
mod error;
mod exclusion;
mod handle;
mod heap;
mod locator;
mod responder;
mod root_mount;
mod rounds;
mod subscribers;
mod threads;

pub use check::check;
pub use config::{Config, DaemonConfig};
pub use daemon::Daemon;
pub use error::Error;
pub use handle::{Condition, Handle, RepairAnswer, RepairDecision, RepairRequest, Stopped};
pub use heap::configure_allocator;
pub use mountwarden_gate::GateConfig;
pub use mountwarden_node::GateMode;
pub use threads::tokio_runtime;
