//! Tells the cluster which drivers this node has: in the CSINode, and on the Node itself.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::{core::v1::Node, storage::v1::CSINode};
use mountwarden_core::DriverName;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{backoff::Backoff, client::Client, path::Path};
use crate::{
    Error,
    migration::{self, MIGRATED_PLUGINS},
    problems::Problems,
    task::{Task, lock},
};

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
/// Without it, the attach-detach controller leaves the node alone.
const CONTROLLER_ATTACHES: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// How long a caller waits for a refusal.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);

/// What a driver says of this node.
pub(crate) struct Registration {
    pub(crate) node_id: String,
    pub(crate) max_volumes: Option<i64>,
    pub(crate) topology: BTreeMap<String, String>,
}

pub(crate) struct Registrar {
    writer: Arc<Writer>,
    /// The newest write for each driver, which cancels the one before.
    tasks: Mutex<BTreeMap<DriverName, Task>>,
}

struct Writer {
    client: Client,
    node: String,
    problems: Problems,
    /// All drivers share two objects, so one write at a time avoids conflicts.
    write_lock: tokio::sync::Mutex<()>,
}

impl Registrar {
    pub(super) fn new(client: &Client, node: &str, problems: &Problems) -> Self {
        let (client, node, problems) = (client.clone(), node.to_owned(), problems.clone());
        let writer = Arc::new(Writer { client, node, problems, write_lock: Default::default() });
        Self { writer, tasks: Mutex::default() }
    }

    /// Enters a driver, or with `None` takes it out.
    pub(crate) async fn set(
        &self,
        driver: &DriverName,
        registration: Option<Registration>,
    ) -> Result<(), Error> {
        let (refusals, receiver) = oneshot::channel();
        let work = self.writer.clone().write_until_done(driver.clone(), registration, refusals);
        lock(&self.tasks).insert(driver.clone(), Task::spawn(work));
        match tokio::time::timeout(REFUSAL_TIMEOUT, receiver).await {
            Ok(Ok(refusal)) => Err(refusal),
            Ok(Err(_)) | Err(_) => Ok(()),
        }
    }
}

impl Writer {
    /// Tries until it succeeds. `refusals` gets a refusal, and is dropped on any other outcome.
    async fn write_until_done(
        self: Arc<Self>,
        driver: DriverName,
        registration: Option<Registration>,
        refusals: oneshot::Sender<Error>,
    ) {
        let (mut refusals, mut backoff) = (Some(refusals), Backoff::default());
        let topic = format!("driver {driver}");
        while let Err(error) = self.write(driver.as_str(), registration.as_ref()).await {
            let cause = if let Error::Api(cause) = &error { Some(cause.clone()) } else { None };
            let code = cause.as_ref().and_then(|cause| cause.code);
            let message = format!("the cluster's record of driver {driver} is behind: {error}");
            if code != Some(409) {
                let refused = cause.is_none() || code == Some(422);
                if refusals.take().is_some_and(|caller| refused && caller.send(error).is_ok()) {
                    break;
                }
                self.problems.raise(&topic, message);
            }
            backoff.wait(cause.as_ref()).await;
        }
        self.problems.clear(&topic);
    }

    async fn write(&self, driver: &str, registration: Option<&Registration>) -> Result<(), Error> {
        let _guard = self.write_lock.lock().await;
        let path = Path::global::<Node>(&self.node);
        let node: Node = match self.client.get(&path).await {
            Err(error) if error.code == Some(404) && registration.is_none() => return Ok(()),
            node => node?,
        };
        if let Some(patch) = node_patch(&node, driver, registration)? {
            self.client.patch(&path, &patch).await?;
        }
        self.write_csi_node(
            &node,
            driver,
            registration.map(|registration| entry(driver, registration)),
        )
        .await
    }

    /// The object is kept as JSON, so that fields newer than this code survive.
    async fn write_csi_node(
        &self,
        node: &Node,
        driver: &str,
        entry: Option<Value>,
    ) -> Result<(), Error> {
        let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": node.metadata.uid}]);
        let path = Path::global::<CSINode>(&self.node);
        let Some(mut object @ Value::Object(_)) = self.client.find(&path).await? else {
            if let Some(entry) = entry {
                let annotations = json!({MIGRATED_PLUGINS: migration::all_plugins()});
                let metadata = json!({"name": self.node, "ownerReferences": owners, "annotations": annotations});
                let object = json!({"metadata": metadata, "spec": {"drivers": [entry]}});
                self.client.create::<Value>(&Path::collection::<CSINode>(None), &object).await?;
            }
            return Ok(());
        };
        let drivers = object["spec"]["drivers"].as_array().cloned().unwrap_or_default();
        let (old, mut drivers): (Vec<_>, _) =
            drivers.into_iter().partition(|d| d["name"] == driver);
        // The attach-detach controller uses CSI only for the in-tree plugins that are listed here.
        let listed = object["metadata"]["annotations"][MIGRATED_PLUGINS].is_string();
        let current =
            object["metadata"]["ownerReferences"] == owners && (listed || entry.is_none());
        if old.first() == entry.as_ref() && current {
            return Ok(());
        }
        if !listed {
            object["metadata"]["annotations"][MIGRATED_PLUGINS] = json!(migration::all_plugins());
        }
        object["metadata"]["ownerReferences"] = owners;
        // An entry can't be changed, only removed and added.
        if !old.is_empty() {
            object["spec"]["drivers"] = json!(drivers);
            object = self.client.replace(&path, &object).await?;
        }
        if let Some(entry) = entry {
            drivers.push(entry);
            object["spec"]["drivers"] = json!(drivers);
            self.client.replace(&path, &object).await?;
        }
        Ok(())
    }
}

/// A driver's entry in the CSINode, spelled as the server returns it.
fn entry(driver: &str, registration: &Registration) -> Value {
    let keys = Some(Vec::from_iter(registration.topology.keys())).filter(|keys| !keys.is_empty());
    let mut entry = json!({"name": driver, "nodeID": registration.node_id, "topologyKeys": keys});
    if let Some(count) = registration.max_volumes.filter(|count| *count > 0) {
        entry["allocatable"] = json!({"count": count.min(i32::MAX.into())});
    }
    entry
}

/// `None` if the Node is already as it should be.
fn node_patch(
    node: &Node,
    driver: &str,
    registration: Option<&Registration>,
) -> Result<Option<Value>, Error> {
    let annotations = node.metadata.annotations.clone().unwrap_or_default();
    let labels = node.metadata.labels.clone().unwrap_or_default();
    let old: BTreeMap<String, String> = annotations
        .get(NODE_IDS)
        .and_then(|ids| serde_json::from_str(ids).ok())
        .unwrap_or_default();
    let (mut ids, mut new_labels) = (old.clone(), BTreeMap::new());
    ids.remove(driver);
    ids.extend(registration.map(|registration| (driver.to_owned(), registration.node_id.clone())));
    for (key, wanted) in
        registration.into_iter().flat_map(|registration| registration.topology.clone())
    {
        match labels.get(&key).cloned() {
            Some(found) if found != wanted => {
                return Err(Error::TopologyConflict { key, wanted, found });
            }
            Some(_) => {}
            None => drop(new_labels.insert(key, wanted)),
        }
    }
    let unmarked = registration.is_some() && !annotations.contains_key(CONTROLLER_ATTACHES);
    if ids == old && new_labels.is_empty() && !unmarked {
        return Ok(None);
    }
    let mut annotations = json!({NODE_IDS: (!ids.is_empty()).then(|| json!(ids).to_string())});
    if unmarked {
        annotations[CONTROLLER_ATTACHES] = json!("true");
    }
    let version = &node.metadata.resource_version;
    Ok(Some(json!({
        "metadata": {"resourceVersion": version, "annotations": annotations, "labels": new_labels},
    })))
}
