//! Reads what only the API server knows beside kubelet: the Node's `volumesInUse`, and why a pod is
//! stuck.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use mountwarden_core::{
    AuditReport, CauseKind, Certainty, Finding, Input, Mode, Observation, VolumeId,
};
use mountwarden_host::BlockDevice;
use mountwarden_kube::{Error, Source};
use mountwarden_node::NodeState;
use mountwarden_pacing::BackgroundTask;
use tokio::{select, task::spawn_blocking, time::Instant};

/// The bounds on the time between two reads of the Node, which is otherwise the grace.
const NODE_READS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));
/// For how many stuck volumes the reason is asked at a time.
const ASKED: usize = 10;
const IN_USE: &str = "the Node's volumesInUse";
const EVENTS: &str = "kubelet's Events";

#[derive(Default)]
pub(crate) struct ApiReads {
    /// When the last read of the Node began, and when the last one that has ended did.
    node_asked: Option<Instant>,
    node_read: Option<Instant>,
    node: BackgroundTask<Result<BTreeSet<VolumeId>, Error>>,
    events: BackgroundTask<(Vec<Observation>, Option<Error>)>,
    problems: BTreeMap<&'static str, String>,
}

fn can_ask(state: &NodeState) -> bool {
    state.mode != Mode::Manage && state.source.has_api()
}

impl ApiReads {
    pub(crate) fn read_node(&mut self, state: &NodeState, now: Instant) {
        if can_ask(state) {
            self.node.request(now);
        }
    }

    pub(crate) fn read_events(&mut self, state: &NodeState, now: Instant) {
        if can_ask(state) {
            self.events.request(now);
        }
    }

    pub(crate) async fn wake(&mut self) {
        select! {
            () = self.node.wake() => {}
            () = self.events.wake() => {}
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.node.is_idle() && self.events.is_idle()
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        self.problems.values().cloned().collect()
    }

    /// Returns `Ok` if the Node has been read since `asked`, or is not this agent's to read.
    pub(crate) fn has_read_node(&self, state: &NodeState, asked: Instant) -> Result<(), String> {
        match self.problems.get(IN_USE) {
            _ if !can_ask(state) => Ok(()),
            Some(problem) => Err(problem.clone()),
            None if self.node_read.is_some_and(|began| began >= asked) => Ok(()),
            None => Err("the Node's volumesInUse is still being read".into()),
        }
    }

    /// Keeps reading the Node while a caller waits for its list to change.
    pub(crate) fn watch_node(&mut self, state: &NodeState, asked: Instant, now: Instant) {
        if can_ask(state) {
            let is_first = self.node_asked.is_none_or(|began| began < asked);
            self.node.request(if is_first { now } else { now + NODE_READS.0 });
        }
    }

    pub(crate) fn poll(&mut self, state: &NodeState, now: Instant) -> Vec<Input> {
        let mut inputs = Vec::new();
        if let Some(read) = self.node.take() {
            // What the Node lists must be read again before it can outlast the grace.
            let unwanted = read.iter().flatten().any(|it| !state.reconciler.is_wanted(it));
            let period = state.grace.clamp(NODE_READS.0, NODE_READS.1);
            if state.is_daemon {
                self.node.request(now + if unwanted { period / 4 } else { period });
            }
            self.node_read = self.node_asked;
            self.note(IN_USE, read.as_ref().err());
            inputs.extend(read.ok().map(Input::VolumesInUse));
        }
        if let Some((observations, error)) = self.events.take() {
            self.note(EVENTS, error.as_ref());
            inputs.push(Input::Observed(AuditReport { scope: EVENTS.into(), observations }));
        }
        if self.node.is_due(now) {
            let source = state.source.clone();
            self.node_asked = Some(now);
            self.node.start(now, async move {
                Ok(source.read_node().await?.map(|it| it.in_use).unwrap_or_default())
            });
        }
        if self.events.is_due(now) {
            let mut stuck = state.reconciler.findings(state.clock.now());
            stuck.retain(|finding| finding.kind.cause() == CauseKind::InKubeletEvents);
            stuck.truncate(ASKED);
            self.events.start(now, reasons(state.source.clone(), stuck));
        }
        inputs
    }

    fn note(&mut self, subject: &'static str, error: Option<&Error>) {
        match error {
            None => self.problems.remove(subject),
            Some(error) => self.problems.insert(subject, format!("{subject}: {error}")),
        };
    }
}

/// Names what is built on a device that a driver's error mentions, as when multipath has claimed
/// it.
fn device_holders(error: &str) -> Option<String> {
    let words = error.split(|c: char| c.is_whitespace() || "\"'`,;()[]\\=".contains(c));
    let paths = words.map(|word| word.trim_end_matches([':', '.']));
    // Pods can write Events, so nothing outside `/dev` is looked up, and nothing is opened.
    let mut paths = paths
        .filter(|it| it.starts_with("/dev/") && !it.contains("..") && !it.starts_with("/dev/fd/"));
    paths.find_map(|path| {
        let device = BlockDevice::at(path.as_ref())?;
        let holders = Some(device.stacked().join(", ")).filter(|names| !names.is_empty())?;
        Some(format!("{} is held by {holders}, which is built on it", device.name()))
    })
}

/// Also returns the error if Events can't be read. An attachment's error is reported even then.
async fn reasons(source: Source, stuck: Vec<Finding>) -> (Vec<Observation>, Option<Error>) {
    let (mut remarks, mut problem) = (Vec::new(), None);
    for Finding { kind, location, pod, volume, .. } in stuck {
        let mut reasons = Vec::new();
        if let Some(volume) = &volume
            && let Err(Error::NotAttached { name, state }) = source.attachment(volume).await
            && state.contains("attachError")
        {
            reasons.push(format!("VolumeAttachment {name} {state}"));
        }
        if let Some(pod) = pod.filter(|_| problem.is_none()) {
            match source.read_volume_warning(&pod).await {
                Ok(None) => {}
                Ok(Some(said)) => {
                    reasons.push(format!("its Event says: {said}"));
                    reasons
                        .extend(spawn_blocking(move || device_holders(&said)).await.ok().flatten());
                }
                Err(error) => problem = Some(error),
            }
        }
        if !reasons.is_empty() {
            remarks.push(Observation::new(kind, location, Certainty::Remark, reasons.join("; ")));
        }
    }
    (remarks, problem)
}
