//! What the gRPC services share.

use mountwarden_core::ObjectRef;
use mountwarden_report::Snapshot;
use mountwarden_runtime::{Handle, Stopped};
use tonic::Status;

/// Implements every service of the control socket.
#[derive(Clone)]
pub(crate) struct Service(pub(crate) Handle);

impl Service {
    /// Looks at the state through [`Handle::read`], and fails as gRPC does.
    pub(crate) async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Snapshot) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.0.read(look).await.map_err(unavailable)
    }

    pub(crate) async fn knows_pod(&self, pod: &ObjectRef) -> Result<bool, Status> {
        let pod = pod.clone();
        self.look(move |it| it.state.reconciler.knows_name(&pod)).await
    }
}

pub(crate) fn unavailable(stopped: Stopped) -> Status {
    Status::unavailable(stopped.to_string())
}
