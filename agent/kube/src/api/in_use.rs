//! Keeps the Node's `volumesInUse`, which is all that stops a mounted volume from being detached.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::Node;
use mountwarden_core::{DriverName, Update, VolumeHandle, VolumeId};
use serde_json::json;
use tokio::sync::{mpsc, watch};

use super::{backoff::Backoff, client::Client, path::Path};
use crate::{Error, problems::Problems, task::Task};

const PREFIX: &str = "kubernetes.io/csi/";
const TOPIC: &str = "volumesInUse";
/// How long changes gather after a write. The first after a quiet time goes at once.
const BATCH: Duration = Duration::from_millis(20);
/// How long a step waits for its volume to be listed.
const LISTED_WITHIN: Duration = Duration::from_secs(10);

pub(crate) struct InUse(Arc<watch::Sender<State>>);

#[derive(Default)]
struct State {
    /// What the writer has not yet taken up.
    changes: BTreeMap<String, bool>,
    /// The names that are in the Node's status, whatever becomes of a write in flight.
    listed: BTreeSet<String>,
    /// Why the last attempt failed.
    error: Option<String>,
}

impl InUse {
    pub(super) fn start(
        client: &Client,
        node: &str,
        problems: &Problems,
        updates: &mpsc::Sender<Update>,
    ) -> (Self, Task) {
        let state = Arc::new(watch::Sender::default());
        let (client, path) = (client.clone(), Path::global::<Node>(node));
        let writer = Writer { client, path, state: state.clone(), problems: problems.clone() };
        (Self(state), Task::spawn(writer.run(updates.clone())))
    }

    pub(crate) fn set(&self, volume: &VolumeId, in_use: bool) {
        self.0.send_modify(|state| {
            state.changes.insert(unique_name(volume), in_use);
        });
    }

    pub(super) async fn listed(&self, volume: &VolumeId) -> Result<(), Error> {
        let (name, mut states) = (unique_name(volume), self.0.subscribe());
        let listed = states.wait_for(|state| {
            state.listed.contains(&name) && state.changes.get(&name) != Some(&false)
        });
        if tokio::time::timeout(LISTED_WITHIN, listed).await.is_ok() {
            return Ok(());
        }
        let error = self.0.borrow().error.clone();
        Err(Error::NotInUse(error.unwrap_or_else(|| "it has not been written".to_owned())))
    }
}

struct Writer {
    client: Client,
    path: Path,
    state: Arc<watch::Sender<State>>,
    problems: Problems,
}

impl Writer {
    async fn run(self, updates: mpsc::Sender<Update>) {
        let mut wanted = self.read(&updates).await;
        // `None` after a failed write, which may or may not have landed.
        let mut written = Some(wanted.clone());
        let mut backoff = Backoff::default();
        let status = self.path.clone().subresource("status");
        loop {
            if written.is_some() {
                self.succeeded(&wanted);
                backoff = Backoff::default();
                tokio::time::sleep(BATCH).await;
                self.await_changes().await;
            }
            self.take_changes(&mut wanted);
            if written.as_ref() == Some(&wanted) {
                continue;
            }
            match self.client.patch(&status, &json!({"status": {"volumesInUse": wanted}})).await {
                Ok(_) => written = Some(wanted.clone()),
                Err(error) => {
                    written = None;
                    self.failed(error.to_string());
                    backoff.wait(Some(&error)).await;
                }
            }
        }
    }

    /// Reads the Node's lists, and tells the core. A missing Node has nothing in them, and is
    /// looked for again only while there is something to list.
    async fn read(&self, updates: &mpsc::Sender<Update>) -> BTreeSet<String> {
        let (mut backoff, mut sent) = (Backoff::default(), false);
        loop {
            let node = match self.client.find::<Node>(&self.path).await {
                Ok(node) => node,
                Err(error) => {
                    self.failed(error.to_string());
                    backoff.wait(Some(&error)).await;
                    continue;
                }
            };
            let exists = node.is_some();
            let status = node.and_then(|node| node.status).unwrap_or_default();
            let names = BTreeSet::from_iter(status.volumes_in_use.unwrap_or_default());
            let in_use: BTreeSet<_> = names.iter().filter_map(|name| volume_id(name)).collect();
            let attached = status.volumes_attached.iter().flatten();
            let attached: BTreeSet<_> = attached.filter_map(|one| volume_id(&one.name)).collect();
            if !std::mem::replace(&mut sent, true) || !in_use.is_empty() || !attached.is_empty() {
                // It fails only once nobody reads the updates.
                let _ = updates.send(Update::Node { in_use, attached }).await;
            }
            if exists {
                return names;
            }
            let any_in_use = |state: &State| state.changes.values().any(|in_use| *in_use);
            if !any_in_use(&self.state.borrow()) {
                self.problems.clear(TOPIC);
                let _ = self.state.subscribe().wait_for(any_in_use).await;
                continue;
            }
            self.failed(format!("{} does not exist", self.path.what));
            backoff.wait(None).await;
        }
    }

    async fn await_changes(&self) {
        let _ = self.state.subscribe().wait_for(|state| !state.changes.is_empty()).await;
    }

    fn take_changes(&self, wanted: &mut BTreeSet<String>) {
        self.state.send_modify(|state| {
            for (name, in_use) in std::mem::take(&mut state.changes) {
                if in_use {
                    wanted.insert(name);
                } else {
                    state.listed.remove(&name);
                    wanted.remove(&name);
                }
            }
        });
    }

    fn succeeded(&self, listed: &BTreeSet<String>) {
        self.problems.clear(TOPIC);
        self.state.send_modify(|state| (state.listed, state.error) = (listed.clone(), None));
    }

    fn failed(&self, why: String) {
        self.problems.raise(TOPIC, &why);
        self.state.send_modify(|state| state.error = Some(why));
    }
}

fn unique_name(volume: &VolumeId) -> String {
    format!("{PREFIX}{volume}")
}

pub(super) fn volume_id(unique_name: &str) -> Option<VolumeId> {
    let (driver, handle) = unique_name.strip_prefix(PREFIX)?.split_once('^')?;
    Some(VolumeId {
        driver: DriverName::new(driver).ok()?,
        handle: VolumeHandle::new(handle).ok()?,
    })
}
