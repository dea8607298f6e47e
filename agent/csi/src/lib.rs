//! Finds CSI drivers and calls them, as kubelet does.
//!
//! A [`Registry`] follows the registration sockets and announces each [`Driver`]. A driver turns
//! the reconciler's calls into requests, and their errors into failures that are safe to show.
//! A [`Controller`] makes the calls that a cluster's sidecars would make.

#![forbid(unsafe_code)]

mod controller;
mod driver;
mod exchange;
mod lock;
mod registry;
mod request;
mod rpc;
mod secrecy;
mod usage;

pub use controller::{Controller, CreatedVolume, NewVolume};
pub use driver::{Driver, NodeInfo};
pub use exchange::{Exchange, is_plain};
pub use registry::{DriverEvent, Options, RegistrationFailures, Registry, StartError};
pub use request::{Credentials, Paths};
pub use rpc::REPLY_LIMIT;
#[doc(hidden)]
pub use secrecy::scrub_message;
pub use usage::{Amounts, Usage};
