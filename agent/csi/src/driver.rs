//! A registered driver, and the calls that can be made to it.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{Call, Capabilities, DriverName, Effect, Failure, VolumeId};
use mountwarden_proto::csi::{
    self,
    node_client::NodeClient,
    node_service_capability::{self, rpc::Type},
};
use tokio::{sync::Notify, task::spawn_blocking};
use tonic::Code;

use crate::{
    Credentials, Exchange, Paths, Usage,
    exchange::RawExchange,
    request::{self, RequestError},
    rpc::{self, RpcError},
    secrecy::{Scrubber, SentSecrets},
};

/// The time that kubelet gives a driver to describe itself.
pub(crate) const DESCRIBE_DEADLINE: Duration = Duration::from_secs(120);

/// A driver's node service. It is cheap to clone, and any number of calls may run at once.
#[derive(Clone)]
pub struct Driver(Arc<Inner>);

struct Inner {
    name: DriverName,
    endpoint: PathBuf,
    offers: Vec<Type>,
    node_info: NodeInfo,
    sent_secrets: Arc<SentSecrets>,
    unreachable: Notify,
}

/// What a driver says of this node, for the CSINode object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    /// The driver's name for the node. Never empty.
    pub node_id: String,
    /// How many of its volumes the node can have, if that is limited.
    pub max_volumes: Option<i64>,
    /// The labels that say which volumes the node can reach.
    pub topology: BTreeMap<String, String>,
}

impl Driver {
    /// The name that the driver registered under.
    pub fn name(&self) -> &DriverName {
        &self.0.name
    }

    /// The driver's socket.
    pub fn endpoint(&self) -> &Path {
        &self.0.endpoint
    }

    /// The driver's capabilities at registration. A driver that restarts becomes a new `Driver`.
    pub fn capabilities(&self) -> Capabilities {
        let has = |wanted| self.0.offers.contains(&wanted);
        Capabilities {
            stage: has(Type::StageUnstageVolume),
            stats: has(Type::GetVolumeStats),
            expand: has(Type::ExpandVolume),
            single_node_multi_writer: has(Type::SingleNodeMultiWriter),
            mount_group: has(Type::VolumeMountGroup),
        }
    }

    /// The same, as CSI spells them.
    pub fn capability_names(&self) -> Vec<&'static str> {
        self.0.offers.iter().map(Type::as_str_name).collect()
    }

    /// The driver's answer to NodeGetInfo at registration.
    pub fn node_info(&self) -> &NodeInfo {
        &self.0.node_info
    }

    /// Makes one call, once. Dropping the future does not stop the driver's work.
    ///
    /// `NOT_FOUND` for a teardown counts as OK. No OK proves what the kernel has mounted.
    pub async fn call(
        &self,
        call: &Call,
        paths: &Paths,
        credentials: &Credentials,
        deadline: Duration,
    ) -> Result<(), Failure> {
        self.call_showing(call, paths, credentials, deadline, None).await
    }

    /// As [`Self::call`], and puts the request and the reply in `shown`.
    pub async fn call_showing(
        &self,
        call: &Call,
        paths: &Paths,
        credentials: &Credentials,
        deadline: Duration,
        shown: Option<&mut Exchange>,
    ) -> Result<(), Failure> {
        // A driver that stages may hold what any call told it until it unstages.
        let staging = paths.staging.as_deref().filter(|_| self.capabilities().stage);
        let path = staging.or(paths.target.as_deref());
        let carried = match call {
            Call::Stage(setup) | Call::Publish(setup, _) | Call::Expand(setup, _) => {
                let carried = self.0.sent_secrets.note(call.method(), setup, credentials, path);
                self.save_ledger().await;
                carried
            }
            // A teardown waits for nothing here, since the checks that allow it would go stale.
            Call::Unpublish(_) | Call::Unstage(_) => Scrubber::default(),
        };
        let mut raw = RawExchange::default();
        let mut sent = self.send(call, paths, credentials, deadline, &mut raw).await;
        if let Some(shown) = shown {
            // The note above has put this call's secrets among those that are recalled.
            *shown = raw.masked(
                call.method(),
                &self.0.sent_secrets.recall(call.volume(), Scrubber::default()),
            );
        }
        // A driver that has no such volume has nothing to undo, and would say so for ever.
        if let Err(RpcError::Answered(Code::NotFound, _)) = sent
            && let Call::Unpublish(volume) | Call::Unstage(volume) = call
        {
            let volume = volume.to_string();
            tracing::info!("{}: NotFound for {volume:?}, which counts as OK", call.method());
            sent = Ok(());
        }
        match (&sent, call, paths) {
            (Ok(()), Call::Unpublish(volume), Paths { target: Some(path), .. })
            | (Ok(()), Call::Unstage(volume), Paths { staging: Some(path), .. }) => {
                self.0.sent_secrets.ledger.release(volume, path);
                self.save_ledger().await;
            }
            _ => {}
        }
        sent.map_err(|error| self.failure(call.method(), error, call.volume(), carried))
    }

    /// Asks for the usage of the volume that is published at `path`.
    pub async fn stats(
        &self,
        volume: &VolumeId,
        path: &Path,
        deadline: Duration,
    ) -> Result<Usage, Failure> {
        let ask = async {
            self.check_owns(volume)?;
            let (request, socket) = (request::stats(volume, path)?, self.endpoint());
            rpc::call!(NodeClient.node_get_volume_stats(request), socket, deadline).await
        };
        let failure =
            |error| self.failure("NodeGetVolumeStats", error, volume, Scrubber::default());
        ask.await.map(Usage::read).map_err(failure)
    }

    /// Waits for the state directory on a thread of the pool, and for one call at a time.
    async fn save_ledger(&self) {
        if let Some(turn) = self.0.sent_secrets.ledger.turn_to_save().await {
            let sent_secrets = self.0.sent_secrets.clone();
            let _ = spawn_blocking(move || sent_secrets.ledger.save(turn)).await;
        }
    }

    async fn send(
        &self,
        call: &Call,
        paths: &Paths,
        credentials: &Credentials,
        deadline: Duration,
        raw: &mut RawExchange,
    ) -> Result<(), RpcError> {
        self.check_owns(call.volume())?;
        let (socket, can) = (self.endpoint(), self.capabilities());
        match call {
            Call::Stage(setup) => {
                let request = raw.sending(request::stage(setup, can, paths, credentials)?);
                raw.received(
                    rpc::call!(NodeClient.node_stage_volume(request), socket, deadline).await?,
                );
            }
            Call::Publish(setup, _) => {
                let request = raw.sending(request::publish(setup, can, paths, credentials)?);
                raw.received(
                    rpc::call!(NodeClient.node_publish_volume(request), socket, deadline).await?,
                );
            }
            Call::Expand(setup, _) => {
                let request = raw.sending(request::expand(setup, can, paths, credentials)?);
                raw.received(
                    rpc::call!(NodeClient.node_expand_volume(request), socket, deadline).await?,
                );
            }
            Call::Unpublish(volume) => {
                let request = raw.sending(request::unpublish(volume, paths)?);
                raw.received(
                    rpc::call!(NodeClient.node_unpublish_volume(request), socket, deadline).await?,
                );
            }
            Call::Unstage(volume) => {
                let request = raw.sending(request::unstage(volume, paths)?);
                raw.received(
                    rpc::call!(NodeClient.node_unstage_volume(request), socket, deadline).await?,
                );
            }
        }
        Ok(())
    }

    fn check_owns(&self, volume: &VolumeId) -> Result<(), RequestError> {
        if volume.driver == self.0.name { Ok(()) } else { Err(RequestError::Foreign) }
    }

    fn failure(&self, method: &str, error: RpcError, id: &VolumeId, carried: Scrubber) -> Failure {
        if matches!(error, RpcError::Unreachable(..)) {
            self.0.unreachable.notify_one();
        }
        error.failure(method, &self.0.sent_secrets.recall(id, carried))
    }

    /// Resolves when a call has been unable to connect.
    pub(crate) async fn connect_failed(&self) {
        self.0.unreachable.notified().await;
    }

    /// Asks the driver at `endpoint` about itself. These calls change nothing.
    pub(crate) async fn describe(
        name: DriverName,
        endpoint: &Path,
        sent_secrets: Arc<SentSecrets>,
    ) -> Result<Self, Failure> {
        Ok(Self(Arc::new(Inner {
            node_info: node_info(endpoint).await?,
            offers: capabilities(endpoint).await?,
            endpoint: endpoint.into(),
            unreachable: Notify::new(),
            name,
            sent_secrets,
        })))
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Driver").field(&self.0.name).field(&self.0.endpoint).finish()
    }
}

async fn node_info(socket: &Path) -> Result<NodeInfo, Failure> {
    let request = csi::NodeGetInfoRequest {};
    let info = rpc::call!(NodeClient.node_get_info(request), socket, DESCRIBE_DEADLINE)
        .await
        .map_err(|error| error.failure("NodeGetInfo", &Scrubber::default()))?;
    if info.node_id.is_empty() {
        let message = "NodeGetInfo: the node id is empty";
        return Err(Failure::new(Effect::Ended, message));
    }
    Ok(NodeInfo {
        node_id: info.node_id,
        max_volumes: Some(info.max_volumes_per_node).filter(|&limit| limit > 0),
        topology: info.accessible_topology.unwrap_or_default().segments,
    })
}

async fn capabilities(socket: &Path) -> Result<Vec<Type>, Failure> {
    let request = csi::NodeGetCapabilitiesRequest {};
    let reply = rpc::call!(NodeClient.node_get_capabilities(request), socket, DESCRIBE_DEADLINE)
        .await
        .map_err(|error| error.failure("NodeGetCapabilities", &Scrubber::default()))?;
    let offers = reply.capabilities.into_iter().filter_map(|capability| capability.r#type);
    Ok(offers.map(|node_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect())
}
