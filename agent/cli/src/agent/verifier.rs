//! A repair's last check with the API server. Repairs that start together share one reading.

use std::{collections::BTreeMap, fs, sync::Arc, time::Instant};

use anyhow::{Context, Result, anyhow, ensure};
use mountwarden_core::{ListedPod, Outcome, PodUid, Precondition};
use mountwarden_kube::{NodeStatus, Source};
use tokio::sync::Mutex;

type Reading = Result<(Option<NodeStatus>, BTreeMap<PodUid, ListedPod>), String>;

pub(super) struct Verifier {
    source: Source,
    node: String,
    boot_id: String,
    last: Mutex<Option<(Instant, Arc<Reading>)>>,
}

/// The kernel's id for this boot, which kubelet puts in its Node's status.
pub(super) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl Verifier {
    pub(super) fn new(source: Source, node: &str) -> Self {
        Self { source, node: node.into(), boot_id: boot_id(), last: Mutex::default() }
    }

    /// Goes by a reading that began after `asked`. Manifests are watched, and have no more to say.
    pub(super) async fn verify(
        &self,
        precondition: &Precondition,
        asked: Instant,
    ) -> Result<Outcome> {
        let node = &self.node;
        let other =
            || format!("records on disk name another node than {node:?}; check --node-name");
        if !self.source.has_api() {
            ensure!(precondition.vouched, other());
            return Ok(Outcome::Done);
        }
        let reading = self.read(asked).await;
        let (facts, pods) = reading.as_ref().as_ref().map_err(|why| anyhow!("{why}"))?;
        let facts = facts
            .as_ref()
            .with_context(|| format!("there is no Node {node:?}; check --node-name"))?;
        match &facts.boot_id {
            Some(id) => ensure!(
                *id == self.boot_id,
                "Node {node:?} has another boot id than this machine; check --node-name, and that \
                 kubelet has run since the last boot"
            ),
            None => ensure!(precondition.vouched, other()),
        }
        Ok(precondition.verify(pods, &facts.in_use))
    }

    async fn read(&self, asked: Instant) -> Arc<Reading> {
        let mut last = self.last.lock().await;
        if let Some((_, reading)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return reading.clone();
        }
        let began = Instant::now();
        let reading = tokio::try_join!(self.source.read_node(), self.source.read_pods());
        last.insert((began, Arc::new(reading.map_err(|error| error.to_string())))).1.clone()
    }
}
