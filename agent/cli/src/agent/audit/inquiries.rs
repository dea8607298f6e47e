//! What only the API server can add beside kubelet: what the Node lists, and why a pod is stuck.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use mountwarden_core::{
    AuditReport, Certainty, Finding, FindingKind, Input, Mode, Observation, VolumeId,
};
use mountwarden_kube::{Error, Source};
use tokio::select;

use crate::agent::{Scene, chore::Chore};

/// The bounds on the time between two reads of the Node, which is otherwise the grace.
const NODE_READS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));
/// For how many stuck volumes the reason is asked at a time.
const ASKED: usize = 10;
const IN_USE: &str = "the Node's volumesInUse";
const EVENTS: &str = "kubelet's Events";

pub(super) struct Inquiries {
    /// When the last read of the Node began, and when the last one that has ended did.
    node_asked: Option<Instant>,
    node_read: Option<Instant>,
    node: Chore<Result<BTreeSet<VolumeId>, Error>>,
    complaints: Chore<(Vec<Observation>, Option<Error>)>,
    problems: BTreeMap<&'static str, String>,
}

fn can_ask(scene: &Scene) -> bool {
    scene.mode != Mode::Manage && scene.source.has_api()
}

impl Inquiries {
    pub(super) fn new() -> Self {
        Self {
            node_asked: None,
            node_read: None,
            node: Chore::new(),
            complaints: Chore::new(),
            problems: BTreeMap::new(),
        }
    }

    pub(super) fn read_node(&mut self, scene: &Scene) {
        can_ask(scene).then(|| self.node.ask(Duration::ZERO));
    }

    pub(super) fn read_complaints(&mut self, scene: &Scene) {
        can_ask(scene).then(|| self.complaints.ask(Duration::ZERO));
    }

    pub(super) async fn wake(&mut self) {
        select! {
            () = self.node.wake() => {}
            () = self.complaints.wake() => {}
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.node.is_idle() && self.complaints.is_idle()
    }

    pub(super) fn problems(&self) -> Vec<String> {
        self.problems.values().cloned().collect()
    }

    /// `Ok` if the Node has been read since `asked`, or is not this agent's to read.
    pub(super) fn has_read_node(&self, scene: &Scene, asked: Instant) -> Result<(), String> {
        match self.problems.get(IN_USE) {
            _ if !can_ask(scene) => Ok(()),
            Some(problem) => Err(problem.clone()),
            None if self.node_read.is_some_and(|began| began >= asked) => Ok(()),
            None => Err("the Node's volumesInUse is still being read".into()),
        }
    }

    /// Has the Node read again and again, for somebody who waits for its list to change.
    pub(super) fn watch_node(&mut self, scene: &Scene, asked: Instant) {
        if can_ask(scene) {
            let is_first = self.node_asked.is_none_or(|began| began < asked);
            self.node.ask(if is_first { Duration::ZERO } else { NODE_READS.0 });
        }
    }

    pub(super) fn poll(&mut self, scene: &Scene) -> Vec<Input> {
        let mut inputs = Vec::new();
        if let Some(read) = self.node.take() {
            // What the Node lists must be read again before it can outlast the grace.
            let unwanted = read.iter().flatten().any(|it| !scene.reconciler.is_wanted(it));
            let period = scene.grace.clamp(NODE_READS.0, NODE_READS.1);
            if scene.lasting {
                self.node.ask(if unwanted { period / 4 } else { period });
            }
            self.node_read = self.node_asked;
            self.note(IN_USE, read.as_ref().err());
            inputs.extend(read.ok().map(Input::VolumesInUse));
        }
        if let Some((observations, error)) = self.complaints.take() {
            self.note(EVENTS, error.as_ref());
            inputs.push(Input::Observed(AuditReport { scope: EVENTS.into(), observations }));
        }
        if self.node.is_due() {
            let source = scene.source.clone();
            self.node_asked = Some(Instant::now());
            self.node.start(async move {
                Ok(source.read_node().await?.map(|it| it.in_use).unwrap_or_default())
            });
        }
        if self.complaints.is_due() {
            let mut stuck = scene.reconciler.findings(scene.clock.now());
            stuck.retain(|finding| finding.kind == FindingKind::StuckVolume);
            stuck.truncate(ASKED);
            self.complaints.start(reasons(scene.source.clone(), stuck));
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

/// Also why Events could not be read, if so. An attachment's error is told without them.
async fn reasons(source: Source, stuck: Vec<Finding>) -> (Vec<Observation>, Option<Error>) {
    let (mut remarks, mut problem) = (Vec::new(), None);
    for Finding { kind, location: place, pod, volume, .. } in stuck {
        let mut reasons = Vec::new();
        if let Some(volume) = &volume
            && let Err(Error::NotAttached { name, state }) = source.attachment(volume).await
            && state.contains("attachError")
        {
            reasons.push(format!("VolumeAttachment {name} {state}"));
        }
        if let Some(pod) = pod.filter(|_| problem.is_none()) {
            match source.read_volume_warning(&pod).await {
                Ok(said) => reasons.extend(said.map(|it| format!("its Event says: {it}"))),
                Err(error) => problem = Some(error),
            }
        }
        if !reasons.is_empty() {
            remarks.push(Observation::new(kind, place, Certainty::Remark, reasons.join("; ")));
        }
    }
    (remarks, problem)
}
