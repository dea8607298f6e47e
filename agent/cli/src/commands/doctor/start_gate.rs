//! The check of the container runtime's NRI socket.

use std::{io::ErrorKind, os::unix::net::UnixStream};

use mountwarden_runtime::GateConfig;

use super::verdict::{Status::Failed, Verdict, ok};

/// It only connects. A plugin that registered would be asked about containers.
pub(super) fn socket(GateConfig { socket, .. }: &GateConfig) -> Verdict {
    let Err(error) = UnixStream::connect(socket) else {
        return ok(format!("the runtime listens for NRI plugins at {socket:?}"));
    };
    let remedy = match error.kind() {
        ErrorKind::NotFound => {
            "turn NRI on in the runtime, where containerd 1.7 has it off, or correct --nri-socket"
        }
        ErrorKind::PermissionDenied => "run it as root, or in a privileged pod",
        _ => "start the container runtime, and check that it accepts NRI plugins",
    };
    Failed.because(format!("containers would start unjudged: {socket:?}: {error}"), remedy)
}
