//! Repairs that a person asks for, on the control socket.

use tonic::service::Routes;

use super::Asker;

pub(super) fn add(routes: Routes, _asker: Asker) -> Routes {
    routes
}
