//! What only a manager offers on the control socket: its pods' containers, and deleting volumes.

use std::time::Duration;

use mountwarden_core::ObjectRef;
use mountwarden_proto::control::{
    ContainerDescription, DeleteVolumeRequest, DeleteVolumeResponse, DescribeContainerRequest,
    containers_server::Containers, provisioning_server::Provisioning,
};
use mountwarden_runtime::{Condition, Stopped};
use tonic::{Request, Response, Result, Status};

use crate::service::{Service, unavailable};

/// How long a manifest that was saved just before a request may take to be read.
const NEW_POD: Duration = Duration::from_secs(2);

#[tonic::async_trait]
impl Containers for Service {
    async fn describe(
        &self,
        request: Request<DescribeContainerRequest>,
    ) -> Result<Response<ContainerDescription>> {
        let DescribeContainerRequest { namespace, pod, container, timeout_millis } =
            request.into_inner();
        let (pod, timeout) =
            (ObjectRef { namespace, name: pod }, Duration::from_millis(timeout_millis));
        let wait = async |time| {
            self.0.wait(Condition::PodReady(pod.clone()), time).await.map_err(unavailable)
        };
        self.look(|it| it.check_exec()).await?.map_err(Status::failed_precondition)?;
        if wait(timeout.min(NEW_POD)).await?.is_err() {
            if !self.knows_pod(&pod).await? {
                return Err(Status::not_found(format!(
                    "the agent knows no pod {pod}; see `status`"
                )));
            }
            _ = wait(timeout.saturating_sub(NEW_POD)).await?;
        }
        let described = self.look(move |it| it.describe_container(&pod, &container)).await?;
        described.map(Response::new).map_err(Status::failed_precondition)
    }
}

#[tonic::async_trait]
impl Provisioning for Service {
    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>> {
        let provisioner = self.look(|it| it.state.provisioner.clone()).await?;
        let provisioner = provisioner.ok_or_else(|| {
            Status::failed_precondition("only `manage` with --manifests provisions volumes")
        })?;
        let volume = request.into_inner().volume;
        match provisioner.delete(volume.clone()).await.ok_or(Stopped).map_err(unavailable)? {
            Ok(was_created) => Ok(Response::new(DeleteVolumeResponse { forgotten: !was_created })),
            Err(why) => {
                Err(Status::failed_precondition(format!("{volume:?} is not deleted: {why}")))
            }
        }
    }
}
