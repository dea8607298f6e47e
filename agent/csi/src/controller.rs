//! A driver's Controller service, called as the external provisioner and attacher call it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_core::{
    AccessMode, DriverName, Effect, Failure, PublishContext, Secret, SecretMap, VolumeHandle,
    VolumeMode, VolumeSpec,
};
use mountwarden_proto::csi::{
    self,
    controller_client::ControllerClient,
    controller_service_capability::{self as offer, rpc::Type},
    identity_client::IdentityClient,
    plugin_capability,
    volume_capability::MountVolume,
};
use tonic::Code;

use crate::{
    Exchange,
    exchange::RawExchange,
    request::{self, exposed},
    rpc::{self, RpcError},
    secrecy::Scrubber,
};

/// The time for a call that only describes the driver.
const DESCRIBE_DEADLINE: Duration = Duration::from_secs(10);

/// A Controller service that has answered.
#[derive(Clone, Debug)]
pub struct Controller {
    endpoint: PathBuf,
    capabilities: Vec<Type>,
    has_topology: bool,
}

/// What CreateVolume is asked for.
#[expect(missing_docs, reason = "the names are CSI's")]
pub struct NewVolume<'a> {
    pub name: &'a str,
    pub required_bytes: u64,
    pub limit_bytes: u64,
    pub access: &'a [AccessMode],
    pub mode: VolumeMode,
    pub fs_type: &'a str,
    pub mount_flags: &'a [Secret],
    pub parameters: &'a SecretMap,
    /// The topology of the node that must reach it.
    pub topology: BTreeMap<String, String>,
}

/// What CreateVolume has made.
pub struct CreatedVolume {
    /// The driver's id for it.
    pub handle: VolumeHandle,
    /// Its size, if the driver says.
    pub bytes: Option<u64>,
    /// What later calls are to carry.
    pub attributes: SecretMap,
}

/// Calls one method, and gives its result beside its [`Exchange`].
macro_rules! exchange {
    ($self:ident . $method:ident ($request:expr), $name:literal, $scrubber:expr, $deadline:expr) => {{
        let (mut raw, scrubber) = (RawExchange::default(), $scrubber);
        let request = raw.sending($request);
        let reply = rpc::call!(ControllerClient.$method(request), &$self.endpoint, $deadline).await;
        let reply = reply.map(|reply| raw.received(reply));
        (reply.map_err(|error| error.failure($name, &scrubber)), raw.masked($name, &scrubber))
    }};
}

impl Controller {
    /// Looks for a driver's controller at each of `endpoints`, and then at the driver's socket on
    /// the node. `None` means that the node's socket has no such service.
    pub async fn find(
        driver: &DriverName,
        endpoints: &[PathBuf],
        node_socket: Option<&Path>,
    ) -> Result<Option<Self>, Failure> {
        let mut silent = None;
        for socket in endpoints {
            let request = csi::GetPluginInfoRequest {};
            match rpc::call!(IdentityClient.get_plugin_info(request), socket, DESCRIBE_DEADLINE)
                .await
            {
                Ok(info) if info.name == driver.as_str() => return Self::describe(socket).await,
                Ok(_) => {}
                Err(error) => silent = Some(error.failure("GetPluginInfo", &Scrubber::default())),
            }
        }
        match (silent, node_socket) {
            // It may be this driver's, whose node socket is then not to be used.
            (Some(failure), _) => Err(failure),
            (None, Some(socket)) => Self::describe(socket).await,
            (None, None) => {
                Err(Failure::new(Effect::None, format!("the driver {driver} is not registered")))
            }
        }
    }

    async fn describe(socket: &Path) -> Result<Option<Self>, Failure> {
        let request = csi::ControllerGetCapabilitiesRequest {};
        let offers = match rpc::call!(
            ControllerClient.controller_get_capabilities(request),
            socket,
            DESCRIBE_DEADLINE
        )
        .await
        {
            Err(RpcError::Answered(Code::Unimplemented, _)) => return Ok(None),
            reply => {
                reply.map_err(|it| it.failure("ControllerGetCapabilities", &Scrubber::default()))?
            }
        };
        let request = csi::GetPluginCapabilitiesRequest {};
        let plugin = match rpc::call!(
            IdentityClient.get_plugin_capabilities(request),
            socket,
            DESCRIBE_DEADLINE
        )
        .await
        {
            Err(RpcError::Answered(Code::Unimplemented, _)) => Default::default(),
            reply => {
                reply.map_err(|it| it.failure("GetPluginCapabilities", &Scrubber::default()))?
            }
        };
        let is_topology = |it: csi::PluginCapability| {
            matches!(it.r#type, Some(plugin_capability::Type::Service(service))
                if service.r#type() == plugin_capability::service::Type::VolumeAccessibilityConstraints)
        };
        let offers = offers.capabilities.into_iter().filter_map(|it| it.r#type);
        Ok(Some(Self {
            endpoint: socket.into(),
            capabilities: offers.map(|offer::Type::Rpc(rpc)| rpc.r#type()).collect(),
            has_topology: plugin.capabilities.into_iter().any(is_topology),
        }))
    }

    /// Its socket.
    pub fn endpoint(&self) -> &Path {
        &self.endpoint
    }

    /// Its capabilities, as CSI spells them.
    pub fn capability_names(&self) -> Vec<&'static str> {
        self.capabilities.iter().map(Type::as_str_name).collect()
    }

    /// Whether it creates and deletes volumes.
    pub fn creates(&self) -> bool {
        self.capabilities.contains(&Type::CreateDeleteVolume)
    }

    /// Whether it attaches volumes to nodes.
    pub fn attaches(&self) -> bool {
        self.capabilities.contains(&Type::PublishUnpublishVolume)
    }

    /// Whether its volumes may be out of some nodes' reach.
    pub fn has_topology(&self) -> bool {
        self.has_topology
    }

    /// Calls CreateVolume, which gives the same volume again for the same name.
    pub async fn create(
        &self,
        new: NewVolume<'_>,
        secrets: &SecretMap,
        deadline: Duration,
    ) -> (Result<CreatedVolume, Failure>, Exchange) {
        let capability = |&access| {
            self.capability(access, new.mode, request::mount_of(new.fs_type, new.mount_flags))
        };
        let here = Vec::from([csi::Topology { segments: new.topology.clone() }]);
        let here = csi::TopologyRequirement { requisite: here.clone(), preferred: here };
        let [required_bytes, limit_bytes] =
            [new.required_bytes, new.limit_bytes].map(|it| it.try_into().unwrap_or(i64::MAX));
        let request = csi::CreateVolumeRequest {
            name: new.name.into(),
            capacity_range: Some(csi::CapacityRange { required_bytes, limit_bytes }),
            volume_capabilities: new.access.iter().map(capability).collect(),
            parameters: exposed(new.parameters),
            secrets: exposed(secrets),
            accessibility_requirements: (self.has_topology && !new.topology.is_empty())
                .then_some(here),
        };
        let scrubber = Scrubber::of(secrets, new.parameters, new.mount_flags);
        let (reply, exchange) =
            exchange!(self.create_volume(request), "CreateVolume", scrubber, deadline);
        let read = |reply: csi::CreateVolumeResponse| {
            let volume = reply.volume.unwrap_or_default();
            let unusable =
                |_| Failure::new(Effect::Ended, "CreateVolume: the reply has no valid volume id");
            Ok(CreatedVolume {
                handle: VolumeHandle::new(&volume.volume_id).map_err(unusable)?,
                bytes: volume.capacity_bytes.try_into().ok().filter(|&bytes| bytes > 0),
                attributes: Secret::map(volume.volume_context),
            })
        };
        (reply.and_then(read), exchange)
    }

    /// Calls DeleteVolume. A volume that is not found counts as deleted.
    pub async fn delete(
        &self,
        volume: &VolumeHandle,
        secrets: &SecretMap,
        deadline: Duration,
    ) -> (Result<(), Failure>, Exchange) {
        let request =
            csi::DeleteVolumeRequest { volume_id: volume.to_string(), secrets: exposed(secrets) };
        let scrubber = Scrubber::of(secrets, [], &[]);
        let (reply, exchange) =
            exchange!(self.delete_volume(request), "DeleteVolume", scrubber, deadline);
        (unless_gone(reply.map(drop)), exchange)
    }

    /// Calls ControllerPublishVolume.
    pub async fn attach(
        &self,
        spec: &VolumeSpec,
        node_id: &str,
        secrets: &SecretMap,
        deadline: Duration,
    ) -> (Result<PublishContext, Failure>, Exchange) {
        let mount = request::mount_of(&spec.fs_type, &spec.mount_options);
        let request = csi::ControllerPublishVolumeRequest {
            volume_id: spec.id.handle.to_string(),
            node_id: node_id.into(),
            volume_capability: Some(self.capability(spec.access, spec.mode, mount)),
            readonly: spec.declared_read_only && self.capabilities.contains(&Type::PublishReadonly),
            secrets: exposed(secrets),
            volume_context: exposed(&spec.attributes),
        };
        let scrubber = Scrubber::of(secrets, &spec.attributes, &spec.mount_options);
        let (reply, exchange) = exchange!(
            self.controller_publish_volume(request),
            "ControllerPublishVolume",
            scrubber,
            deadline
        );
        (reply.map(|reply| Secret::map(reply.publish_context)), exchange)
    }

    /// Calls ControllerUnpublishVolume. A volume that is not found counts as detached.
    pub async fn detach(
        &self,
        volume: &VolumeHandle,
        node_id: &str,
        secrets: &SecretMap,
        deadline: Duration,
    ) -> (Result<(), Failure>, Exchange) {
        let request = csi::ControllerUnpublishVolumeRequest {
            volume_id: volume.to_string(),
            node_id: node_id.into(),
            secrets: exposed(secrets),
        };
        let scrubber = Scrubber::of(secrets, [], &[]);
        let (reply, exchange) = exchange!(
            self.controller_unpublish_volume(request),
            "ControllerUnpublishVolume",
            scrubber,
            deadline
        );
        (unless_gone(reply.map(drop)), exchange)
    }

    fn capability(
        &self,
        access: AccessMode,
        mode: VolumeMode,
        mount: MountVolume,
    ) -> csi::VolumeCapability {
        let multi_writer = self.capabilities.contains(&Type::SingleNodeMultiWriter);
        request::capability_of(access, mode, multi_writer, mount)
    }
}

fn unless_gone(result: Result<(), Failure>) -> Result<(), Failure> {
    result.or_else(|it| if it.code == Some(Code::NotFound.into()) { Ok(()) } else { Err(it) })
}
