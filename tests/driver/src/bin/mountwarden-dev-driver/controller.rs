//! The Controller service: creating, deleting and attaching volumes.

use anyhow::{Result, bail};
use mountwarden_proto::csi::{
    self as proto, controller_server::Controller, controller_service_capability as offer,
};
use mountwarden_test_driver::{Method, Request};
use tonic::{Response, Status, async_trait};

use crate::{
    config::{Capability, Config},
    dispatch::Driver,
    node::{require_capability, require_volume},
    services::{In, Out, asking_for},
    volume::Volume,
};

#[async_trait]
impl Controller for Driver {
    async fn create_volume(
        &self,
        request: In<proto::CreateVolumeRequest>,
    ) -> Out<proto::CreateVolumeResponse> {
        let sent = request.into_inner();
        let request = Request {
            volume: sent.name,
            volume_context: sent.parameters,
            secrets: sent.secrets,
            ..asking_for(sent.volume_capabilities.into_iter().next(), sent.capacity_range)
        };
        self.handle(Method::Create, request, create).await
    }

    async fn delete_volume(
        &self,
        request: In<proto::DeleteVolumeRequest>,
    ) -> Out<proto::DeleteVolumeResponse> {
        let sent = request.into_inner();
        let request =
            Request { volume: sent.volume_id, secrets: sent.secrets, ..Request::default() };
        self.handle(Method::Delete, request, delete).await
    }

    async fn controller_publish_volume(
        &self,
        request: In<proto::ControllerPublishVolumeRequest>,
    ) -> Out<proto::ControllerPublishVolumeResponse> {
        let sent = request.into_inner();
        self.check_node(&sent.node_id)?;
        let request = Request {
            volume: sent.volume_id,
            read_only: sent.readonly,
            secrets: sent.secrets,
            volume_context: sent.volume_context,
            ..asking_for(sent.volume_capability, None)
        };
        self.handle(Method::Attach, request, attach).await
    }

    async fn controller_unpublish_volume(
        &self,
        request: In<proto::ControllerUnpublishVolumeRequest>,
    ) -> Out<proto::ControllerUnpublishVolumeResponse> {
        let sent = request.into_inner();
        self.check_node(&sent.node_id)?;
        let request =
            Request { volume: sent.volume_id, secrets: sent.secrets, ..Request::default() };
        self.handle(Method::Detach, request, |_, it| {
            require_volume(it).map(|()| Default::default()).map_err(Into::into)
        })
        .await
    }

    async fn controller_get_capabilities(
        &self,
        _: In<proto::ControllerGetCapabilitiesRequest>,
    ) -> Out<proto::ControllerGetCapabilitiesResponse> {
        use offer::rpc::Type::{CreateDeleteVolume, PublishUnpublishVolume};
        let attach = self.config().offers(Capability::Attach).then_some(PublishUnpublishVolume);
        let offer = |kind: offer::rpc::Type| proto::ControllerServiceCapability {
            r#type: Some(offer::Type::Rpc(offer::Rpc { r#type: kind.into() })),
        };
        let capabilities = [CreateDeleteVolume].into_iter().chain(attach).map(offer).collect();
        Ok(Response::new(proto::ControllerGetCapabilitiesResponse { capabilities }))
    }
}

impl Driver {
    fn check_node(&self, id: &str) -> Result<(), Status> {
        let is_known = id == self.config().node_id;
        is_known.then_some(()).ok_or_else(|| Status::not_found("there is no such node"))
    }
}

/// Every volume is within the node's reach already, so this only gives a publish context.
fn attach(config: &Config, request: &Request) -> Result<proto::ControllerPublishVolumeResponse> {
    require_volume(request)?;
    require_capability(request)?;
    let publish_context = [("attachedTo".into(), config.node_id.clone())].into();
    Ok(proto::ControllerPublishVolumeResponse { publish_context })
}

fn create(config: &Config, request: &Request) -> Result<proto::CreateVolumeResponse> {
    require_volume(request)?;
    require_capability(request)?;
    let volume = Volume::obtain(&config.data_dir, request, false)?;
    if volume.size < request.required_bytes {
        bail!(Status::already_exists("a smaller volume has that name"));
    }
    let volume = proto::Volume {
        capacity_bytes: volume.size.cast_signed(),
        volume_id: request.volume.clone(),
        volume_context: request.volume_context.clone(),
        accessible_topology: Vec::new(),
    };
    Ok(proto::CreateVolumeResponse { volume: Some(volume) })
}

fn delete(config: &Config, request: &Request) -> Result<proto::DeleteVolumeResponse> {
    require_volume(request)?;
    if let Some(volume) = Volume::find(&config.data_dir, &request.volume)? {
        volume.erase(&config.data_dir)?;
    }
    Ok(proto::DeleteVolumeResponse {})
}
