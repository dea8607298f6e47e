//! What the gRPC services share.

use mountwarden_runtime::{Handle, Stopped};
use tonic::Status;

/// Implements every service of the control socket.
#[derive(Clone)]
pub(crate) struct Service(pub(crate) Handle);

pub(crate) fn unavailable(stopped: Stopped) -> Status {
    Status::unavailable(stopped.to_string())
}
