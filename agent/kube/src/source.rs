//! The handle through which the agent reads from, and writes to, either origin.

use std::{collections::BTreeMap, fmt, sync::Arc};

use mountwarden_core::{
    DriverName, ListedPod, ObjectRef, PodInfo, PodUid, PublishContext, Secret, SecretMap,
    TokenRequest, Update, VolumeId,
};
use tokio::sync::{mpsc, watch};

use crate::{
    Involved,
    api::{Api, Client, LiveLease, NodeCondition, NodeStatus, Registration},
    call_data,
    claims::{Bindings, Claims, Unattached},
    error::Error,
    manifests::Manifests,
    options::{Options, Origin},
    problems::Problems,
};

/// How many updates may wait for their reader before the populator does.
const BACKLOG: usize = 1024;

/// The agent's view of Kubernetes. Clones share it, and its tasks end with the last of them.
#[derive(Clone)]
pub struct Source(Arc<Shared>);

struct Shared {
    node: String,
    problems: Problems,
    backend: Backend,
}

enum Backend {
    Api(Api),
    Manifests(Manifests),
    Nothing,
}

impl Source {
    /// Starts the populator. It needs a usable configuration, but no API server that answers.
    pub async fn start(options: Options) -> Result<(Self, mpsc::Receiver<Update>), Error> {
        let (updates, receiver) = mpsc::channel(BACKLOG);
        let problems = Problems::default();
        let api = |client| Backend::Api(Api::start(client, &options, &problems, &updates));
        let backend = match &options.origin {
            Origin::Manifests(folder) => {
                Backend::Manifests(Manifests::start(folder, &options, &problems, &updates)?)
            }
            Origin::Kubeconfig(file) => api(Client::new(Some(file)).await?),
            Origin::Infer => api(Client::new(None).await?),
            Origin::ServiceAccount(dir) => api(Client::of_account(dir).await?),
            Origin::Nothing => Backend::Nothing,
        };
        Ok((Self(Arc::new(Shared { node: options.node, problems, backend })), receiver))
    }

    /// The publish context of an attached volume. It first waits a while for the Node's status
    /// to list the volume, as [`set_in_use`](Self::set_in_use) asked, and then looks once.
    pub async fn attachment(&self, volume: &VolumeId) -> Result<PublishContext, Error> {
        let name = volume.attachment_name(&self.0.node);
        let attachment = match &self.0.backend {
            Backend::Api(api) => api.attachment(volume, &name).await?,
            Backend::Manifests(manifests) => manifests.attachment(volume, &name).await,
            Backend::Nothing => None,
        };
        call_data::publish_context(name, attachment)
    }

    /// `None` unless the volume is one of a folder's, and has no VolumeAttachment there.
    pub async fn unattached(&self, volume: &VolumeId) -> Option<Unattached> {
        self.manifests()?.unattached(volume, &volume.attachment_name(&self.0.node)).await
    }

    /// The secrets that a provisioned volume was created with, which its attributes may repeat.
    pub async fn provisioner_secrets(&self, volume: &VolumeId) -> SecretMap {
        match self.manifests().and_then(|it| it.provisioner_secret(volume)) {
            Some(name) => self.secret(&name).await.unwrap_or_default(),
            None => SecretMap::new(),
        }
    }

    /// Follows the claims of a folder. It also reports a change when one of its Secrets changes.
    pub fn claims(&self) -> Option<watch::Receiver<Arc<Claims>>> {
        Some(self.manifests()?.claims.clone())
    }

    /// Replaces the bindings of a folder's claims.
    pub fn bind(&self, bindings: Bindings) {
        if let Some(manifests) = self.manifests() {
            manifests.bind(bindings);
        }
    }

    /// What a folder of manifests holds and the agent passes over.
    pub fn skipped(&self) -> Vec<String> {
        self.manifests().map(Manifests::skipped).unwrap_or_default()
    }

    /// A Secret's data, read afresh.
    pub async fn secret(&self, name: &ObjectRef) -> Result<SecretMap, Error> {
        let secret = match &self.0.backend {
            Backend::Api(api) => api.secret(name).await?,
            Backend::Manifests(manifests) => manifests.secret(name).await,
            Backend::Nothing => None,
        };
        call_data::secret_data(name, secret)
    }

    /// Tokens bound to `pod`, as the JSON that drivers expect. Each is reused for 80% of its life.
    pub async fn tokens(&self, pod: &PodInfo, requests: &[TokenRequest]) -> Result<Secret, Error> {
        Ok(self.api().ok_or(Error::NoTokens)?.tokens.json(pod, requests).await?.into())
    }

    /// Has `volume` listed in the Node's `volumesInUse`, or withdrawn, soon. It never blocks.
    pub fn set_in_use(&self, volume: VolumeId, in_use: bool) {
        if let Some(api) = self.manager() {
            api.in_use.set(&volume, in_use);
        }
    }

    /// Enters a driver in the CSINode, and in the Node's annotation and labels.
    ///
    /// It fails only if what the driver reports is refused. While the API server is away or the
    /// Node is missing it returns within seconds, and the work goes on in the background.
    pub async fn register_driver(
        &self,
        driver: &DriverName,
        node_id: &str,
        max_volumes: Option<i64>,
        topology: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let Some(api) = self.manager() else { return Ok(()) };
        let (node_id, topology) = (node_id.to_owned(), topology.clone());
        api.registrar.set(driver, Some(Registration { node_id, max_volumes, topology })).await
    }

    /// Undoes [`register_driver`](Self::register_driver), with the same retries. The labels stay.
    pub async fn unregister_driver(&self, driver: &DriverName) -> Result<(), Error> {
        let Some(api) = self.manager() else { return Ok(()) };
        api.registrar.set(driver, None).await
    }

    /// Records that a claim's volume has been expanded on this node, which clears `grow_to`.
    pub async fn resized(&self, claim: &ObjectRef, bytes: u64) -> Result<(), Error> {
        match &self.0.backend {
            Backend::Api(api) => api.resized(claim, bytes).await?,
            Backend::Manifests(manifests) => manifests.resized(claim, bytes),
            Backend::Nothing => {}
        }
        Ok(())
    }

    /// Puts a Warning Event on `pod`, unless it repeats one or there are too many. It never blocks.
    pub fn event(&self, pod: &PodInfo, reason: &'static str, message: &str) {
        if let Some(api) = self.api() {
            api.events.record(Some(pod).into(), true, reason, message);
        }
    }

    /// Puts a Normal or Warning Event on an object. It tells of something that happens once, so it
    /// waits its turn where another would be dropped.
    pub fn note(&self, involved: impl Into<Involved>, warning: bool, reason: &str, message: &str) {
        if let Some(api) = self.api() {
            api.events.record_once(
                involved.into(),
                warning,
                reason,
                message,
                serde_json::json!({}),
            );
        }
    }

    /// The same for a finding. The label `mountwarden/finding` has its id, and the annotations
    /// `mountwarden/<name>` have `facts`, so that the kubectl plugin can do without the agent.
    pub fn note_finding(
        &self,
        involved: Involved,
        warning: bool,
        reason: &str,
        message: &str,
        id: &str,
        facts: &[(&str, String)],
    ) {
        let time = [("time", format!("{:.6}", k8s_openapi::jiff::Timestamp::now()))];
        let facts = facts.iter().chain(&time).map(|(name, it)| (format!("mountwarden/{name}"), it));
        let facts = BTreeMap::from_iter(facts);
        let metadata =
            serde_json::json!({"labels": {"mountwarden/finding": id}, "annotations": facts});
        if let Some(api) = self.api() {
            api.events.record_once(involved, warning, reason, message, metadata);
        }
    }

    /// The Node's Lease, if something still renews it.
    ///
    /// A Lease that was just written, yet looks expired, may come from a machine whose clock is
    /// wrong. Telling takes one renewal interval: 12 seconds with kubelet's defaults.
    pub async fn kubelet_lease(&self) -> Result<Option<LiveLease>, Error> {
        let Some(api) = self.api() else { return Ok(None) };
        Ok(api.live_lease(&self.0.node).await?)
    }

    /// `None` without an API server. It writes nothing until it is [set](NodeCondition::set).
    pub fn node_condition(&self) -> Option<NodeCondition> {
        Some(self.api()?.node_condition(&self.0.node, &self.0.problems))
    }

    /// What is wrong at the moment: bad manifests, or requests that keep failing.
    pub fn problems(&self) -> Vec<String> {
        self.0.problems.list()
    }

    /// Whether pods come from an API server.
    pub fn has_api(&self) -> bool {
        self.api().is_some()
    }

    /// Reads the Node's status, if the Node exists.
    pub async fn read_node(&self) -> Result<Option<NodeStatus>, Error> {
        Ok(self.client()?.read_node(&self.0.node).await?)
    }

    /// Lists the node's pods with a consistent read, which bypasses the watch.
    pub async fn read_pods(&self) -> Result<BTreeMap<PodUid, ListedPod>, Error> {
        Ok(self.client()?.read_pods(&self.0.node).await?)
    }

    /// The message of the newest Warning Event about a pod's volumes that another component wrote.
    pub async fn read_volume_warning(&self, pod: &PodInfo) -> Result<Option<String>, Error> {
        Ok(self.client()?.read_volume_warning(pod).await?)
    }

    /// Evicts the pod with this UID, and no other of its name. A PodDisruptionBudget can refuse.
    pub async fn evict(&self, pod: &PodInfo) -> Result<(), Error> {
        Ok(self.client()?.evict(pod).await?)
    }

    fn client(&self) -> Result<&Client, Error> {
        Ok(&self.api().ok_or(Error::NoServer)?.client)
    }

    fn api(&self) -> Option<&Api> {
        match &self.0.backend {
            Backend::Api(api) => Some(api),
            Backend::Manifests(_) | Backend::Nothing => None,
        }
    }

    fn manifests(&self) -> Option<&Manifests> {
        match &self.0.backend {
            Backend::Manifests(manifests) => Some(manifests),
            Backend::Api(_) | Backend::Nothing => None,
        }
    }

    fn manager(&self) -> Option<&Api> {
        self.api().filter(|api| api.write_status)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("node", &self.0.node).finish_non_exhaustive()
    }
}
