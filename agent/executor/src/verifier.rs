//! A repair's last check with the API server. Repairs that start together share one reading.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use mountwarden_core::{ListedPod, Outcome, PodUid, Precondition};
use mountwarden_kube::{NodeStatus, Source};
use mountwarden_state::boot_id;
use tokio::sync::Mutex;

use crate::error::StepError;

type Reading = Result<(Option<NodeStatus>, BTreeMap<PodUid, ListedPod>), String>;

pub(crate) struct Verifier {
    source: Source,
    node: String,
    boot_id: String,
    last: Mutex<Option<(Instant, Arc<Reading>)>>,
}

impl Verifier {
    pub(crate) fn new(source: Source, node: &str) -> Self {
        Self { source, node: node.into(), boot_id: boot_id(), last: Mutex::default() }
    }

    /// Uses a reading that began after `asked`. Manifests are watched, so they are not read again.
    pub(crate) async fn verify(
        &self,
        precondition: &Precondition,
        asked: Instant,
    ) -> Result<Outcome, StepError> {
        let node = || self.node.clone();
        if !self.source.has_api() {
            return if precondition.vouched {
                Ok(Outcome::Done)
            } else {
                Err(StepError::OtherNode(node()))
            };
        }
        let reading = self.read(asked).await;
        let (status, pods) =
            (*reading).as_ref().map_err(|why| StepError::Unverified(why.clone()))?;
        let status = status.as_ref().ok_or_else(|| StepError::NoNode(node()))?;
        match &status.boot_id {
            Some(id) if *id != self.boot_id => Err(StepError::OtherBoot(node())),
            None if !precondition.vouched => Err(StepError::OtherNode(node())),
            _ => Ok(precondition.verify(pods, &status.in_use)),
        }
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
