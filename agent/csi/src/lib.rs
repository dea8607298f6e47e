//! Finds CSI drivers and calls them, as kubelet does.
//!
//! A [`Registry`] follows the registration sockets and announces each [`Driver`]. A driver turns
//! the reconciler's calls into requests, and their errors into failures that are safe to show.

#![forbid(unsafe_code)]

mod driver;
mod registry;
mod request;
mod rpc;
mod secrecy;
mod usage;

pub use driver::{Driver, NodeInfo};
pub use registry::{DriverEvent, Options, Registry, StartError};
pub use request::{Credentials, Paths};
pub use rpc::REPLY_LIMIT;
#[doc(hidden)]
pub use secrecy::scrub_message;
pub use usage::{Amounts, Usage};

/// Locks data that is valid at every step, so that a panic elsewhere can't have spoiled it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
