//! The Identity, Node and Registration services: each call is put in one form and dispatched.

use mountwarden_proto::{
    csi::{
        self, identity_server::Identity, node_server::Node, node_service_capability as node_offer,
        plugin_capability as plugin_offer, volume_capability::AccessType,
    },
    registration::{self, registration_server::Registration},
};
use mountwarden_test_driver::{Method, Request};
use tonic::{Response, Status, async_trait};

use crate::{
    config::{Capability, Config, Staging},
    dispatch::Driver,
    node,
};

pub(crate) type In<T> = tonic::Request<T>;
pub(crate) type Out<T> = Result<Response<T>, Status>;

/// A request with only the fields of its capability and capacity set.
pub(crate) fn asking_for(
    capability: Option<csi::VolumeCapability>,
    capacity: Option<csi::CapacityRange>,
) -> Request {
    let required_bytes = capacity.and_then(|range| range.required_bytes.try_into().ok());
    let mut request = Request { required_bytes: required_bytes.unwrap_or(0), ..Request::default() };
    if let Some(csi::VolumeCapability { access_mode: Some(access), access_type: Some(kind) }) =
        capability
    {
        request.access_mode = access.mode().as_str_name().into();
        match kind {
            AccessType::Block(_) => request.block = true,
            AccessType::Mount(mount) => {
                request.fs_type = mount.fs_type;
                request.mount_flags = mount.mount_flags;
                request.mount_group = mount.volume_mount_group;
            }
        }
    }
    request
}

fn empty<T: Default>(done: anyhow::Result<()>) -> anyhow::Result<T> {
    done.map(|()| T::default())
}

#[async_trait]
impl Node for Driver {
    async fn node_stage_volume(
        &self,
        request: In<csi::NodeStageVolumeRequest>,
    ) -> Out<csi::NodeStageVolumeResponse> {
        let sent = request.into_inner();
        let request = Request {
            volume: sent.volume_id,
            staging: sent.staging_target_path.into(),
            secrets: sent.secrets,
            volume_context: sent.volume_context,
            publish_context: sent.publish_context,
            ..asking_for(sent.volume_capability, None)
        };
        self.handle(Method::Stage, request, |config, it| empty(node::stage(config, it))).await
    }

    async fn node_unstage_volume(
        &self,
        request: In<csi::NodeUnstageVolumeRequest>,
    ) -> Out<csi::NodeUnstageVolumeResponse> {
        let sent = request.into_inner();
        let (volume, staging) = (sent.volume_id, sent.staging_target_path.into());
        let request = Request { volume, staging, ..Request::default() };
        self.handle(Method::Unstage, request, |config, it| empty(node::unstage(config, it))).await
    }

    async fn node_publish_volume(
        &self,
        request: In<csi::NodePublishVolumeRequest>,
    ) -> Out<csi::NodePublishVolumeResponse> {
        let sent = request.into_inner();
        let request = Request {
            volume: sent.volume_id,
            target: sent.target_path.into(),
            staging: sent.staging_target_path.into(),
            read_only: sent.readonly,
            secrets: sent.secrets,
            volume_context: sent.volume_context,
            publish_context: sent.publish_context,
            ..asking_for(sent.volume_capability, None)
        };
        self.handle(Method::Publish, request, |config, it| empty(node::publish(config, it))).await
    }

    async fn node_unpublish_volume(
        &self,
        request: In<csi::NodeUnpublishVolumeRequest>,
    ) -> Out<csi::NodeUnpublishVolumeResponse> {
        let sent = request.into_inner();
        let (volume, target) = (sent.volume_id, sent.target_path.into());
        let request = Request { volume, target, ..Request::default() };
        self.handle(Method::Unpublish, request, |config, it| empty(node::unpublish(config, it)))
            .await
    }

    async fn node_get_volume_stats(
        &self,
        request: In<csi::NodeGetVolumeStatsRequest>,
    ) -> Out<csi::NodeGetVolumeStatsResponse> {
        let sent = request.into_inner();
        let (target, staging) = (sent.volume_path.into(), sent.staging_target_path.into());
        let request = Request { volume: sent.volume_id, target, staging, ..Request::default() };
        self.handle(Method::Stats, request, node::stats).await
    }

    async fn node_expand_volume(
        &self,
        request: In<csi::NodeExpandVolumeRequest>,
    ) -> Out<csi::NodeExpandVolumeResponse> {
        let sent = request.into_inner();
        let request = Request {
            volume: sent.volume_id,
            target: sent.volume_path.into(),
            staging: sent.staging_target_path.into(),
            secrets: sent.secrets,
            ..asking_for(sent.volume_capability, sent.capacity_range)
        };
        self.handle(Method::Expand, request, node::expand).await
    }

    async fn node_get_capabilities(
        &self,
        _: In<csi::NodeGetCapabilitiesRequest>,
    ) -> Out<csi::NodeGetCapabilitiesResponse> {
        self.handle(Method::Capabilities, Request::default(), |config, _| {
            Ok(csi::NodeGetCapabilitiesResponse { capabilities: node_capabilities(config) })
        })
        .await
    }

    async fn node_get_info(&self, _: In<csi::NodeGetInfoRequest>) -> Out<csi::NodeGetInfoResponse> {
        self.handle(Method::NodeInfo, Request::default(), |config, _| {
            let topology = csi::Topology { segments: config.topology.iter().cloned().collect() };
            Ok(csi::NodeGetInfoResponse {
                node_id: config.node_id.clone(),
                max_volumes_per_node: config.max_volumes.into(),
                accessible_topology: (!config.topology.is_empty()).then_some(topology),
            })
        })
        .await
    }
}

fn node_capabilities(config: &Config) -> Vec<csi::NodeServiceCapability> {
    use node_offer::rpc::Type;
    let all = [
        (Type::StageUnstageVolume, config.staging != Staging::Off),
        (Type::GetVolumeStats, config.offers(Capability::Stats)),
        (Type::ExpandVolume, config.offers(Capability::Expand)),
        (Type::VolumeCondition, config.offers(Capability::Condition)),
        (Type::SingleNodeMultiWriter, config.offers(Capability::MultiWriter)),
        (Type::VolumeMountGroup, config.offers(Capability::MountGroup)),
    ];
    let offer = |kind: Type| csi::NodeServiceCapability {
        r#type: Some(node_offer::Type::Rpc(node_offer::Rpc { r#type: kind.into() })),
    };
    all.into_iter().filter(|(_, offered)| *offered).map(|(kind, _)| offer(kind)).collect()
}

fn plugin_capabilities(config: &Config) -> Vec<csi::PluginCapability> {
    use plugin_offer::{Service, Type, VolumeExpansion, service, volume_expansion};
    let service = |kind: service::Type| Type::Service(Service { r#type: kind.into() });
    let online = VolumeExpansion { r#type: volume_expansion::Type::Online.into() };
    let all = [
        (service(service::Type::ControllerService), true),
        (service(service::Type::VolumeAccessibilityConstraints), !config.topology.is_empty()),
        (Type::VolumeExpansion(online), config.offers(Capability::Expand)),
    ];
    let offered = all.into_iter().filter(|(_, offered)| *offered);
    offered.map(|(kind, _)| csi::PluginCapability { r#type: Some(kind) }).collect()
}

#[async_trait]
impl Identity for Driver {
    async fn get_plugin_info(
        &self,
        _: In<csi::GetPluginInfoRequest>,
    ) -> Out<csi::GetPluginInfoResponse> {
        self.handle(Method::PluginInfo, Request::default(), |config, _| {
            let vendor_version = env!("CARGO_PKG_VERSION").into();
            Ok(csi::GetPluginInfoResponse { name: config.name.clone(), vendor_version })
        })
        .await
    }

    async fn get_plugin_capabilities(
        &self,
        _: In<csi::GetPluginCapabilitiesRequest>,
    ) -> Out<csi::GetPluginCapabilitiesResponse> {
        self.handle(Method::PluginCapabilities, Request::default(), |config, _| {
            Ok(csi::GetPluginCapabilitiesResponse { capabilities: plugin_capabilities(config) })
        })
        .await
    }

    async fn probe(&self, _: In<csi::ProbeRequest>) -> Out<csi::ProbeResponse> {
        let ready = |_: &Config, _: &Request| Ok(csi::ProbeResponse { ready: Some(true) });
        self.handle(Method::Probe, Request::default(), ready).await
    }
}

#[async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: In<registration::InfoRequest>) -> Out<registration::PluginInfo> {
        self.handle(Method::RegistrationInfo, Request::default(), |config, _| {
            Ok(registration::PluginInfo {
                r#type: "CSIPlugin".into(),
                name: config.name.clone(),
                endpoint: config.endpoint().to_string_lossy().into(),
                supported_versions: vec!["1.0.0".into()],
            })
        })
        .await
    }

    async fn notify_registration_status(
        &self,
        request: In<registration::RegistrationStatus>,
    ) -> Out<registration::RegistrationStatusResponse> {
        let status = request.into_inner();
        let refusal = (!status.plugin_registered).then_some(status.error);
        let request = Request { refusal, ..Request::default() };
        self.handle(Method::RegistrationStatus, request, |_, _| empty(Ok(()))).await
    }
}
