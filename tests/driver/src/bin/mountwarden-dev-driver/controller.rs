//! Creating and deleting volumes, for tools that test a node through the Controller service.

use anyhow::{Result, bail};
use mountwarden_test_driver::{Method, Request};
use tonic::{Response, Status, async_trait};

pub(crate) use self::proto::controller_server::ControllerServer;
use self::proto::{controller_server::Controller, controller_service_capability as offer};
use crate::{
    config::Config,
    dispatch::Driver,
    node::{require_capability, require_volume},
    services::{In, Out, asking_for},
    volume::Volume,
};

#[allow(unreachable_pub, clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("csi.v1");
}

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
            ..asking_for(sent.volume_capabilities.into_iter().next(), sent.capacity_range)
        };
        self.handle(Method::Create, request, create).await
    }

    async fn delete_volume(
        &self,
        request: In<proto::DeleteVolumeRequest>,
    ) -> Out<proto::DeleteVolumeResponse> {
        let request = Request { volume: request.into_inner().volume_id, ..Request::default() };
        self.handle(Method::Delete, request, delete).await
    }

    async fn controller_get_capabilities(
        &self,
        _: In<proto::ControllerGetCapabilitiesRequest>,
    ) -> Out<proto::ControllerGetCapabilitiesResponse> {
        let rpc = Some(offer::Rpc { r#type: offer::rpc::Type::CreateDeleteVolume.into() });
        let capabilities = vec![proto::ControllerServiceCapability { rpc }];
        Ok(Response::new(proto::ControllerGetCapabilitiesResponse { capabilities }))
    }
}

fn create(config: &Config, request: &Request) -> Result<proto::CreateVolumeResponse> {
    require_volume(request)?;
    require_capability(request)?;
    let volume = Volume::obtain(&config.data_dir, request, false)?;
    if volume.size < request.required_bytes {
        bail!(Status::already_exists("a smaller volume has that name"));
    }
    let volume = proto::create_volume_response::Volume {
        capacity_bytes: volume.size.cast_signed(),
        volume_id: request.volume.clone(),
        volume_context: request.volume_context.clone(),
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
