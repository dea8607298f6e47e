//! What only the API server can add beside kubelet: what the Node lists, and why a pod is stuck.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use mountwarden_core::{
    Account, Finding, FindingKind, Mode, Observation, Place, Stage, VolumeId, Weight,
};
use mountwarden_kube::{Error, Source};
use mountwarden_trace::mask;
use tokio::select;

use crate::agent::{Scene, chore::Chore};

/// The bounds on the time between two reads of the Node, which is otherwise the grace.
const NODE_READS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));
/// For how many stuck volumes the reason is asked at a time.
const ASKED: usize = 10;

pub(super) struct Inquiries {
    node: Chore<Result<BTreeSet<VolumeId>, Error>>,
    complaints: Chore<(Vec<Observation>, Option<Error>)>,
    problems: BTreeMap<&'static str, String>,
}

fn can_ask(scene: &Scene) -> bool {
    scene.mode != Mode::Manage && scene.source.has_api()
}

impl Inquiries {
    pub(super) fn new() -> Self {
        Self { node: Chore::new(), complaints: Chore::new(), problems: BTreeMap::new() }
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

    pub(super) fn poll(&mut self, scene: &Scene) -> Vec<Account> {
        let mut accounts = Vec::new();
        if let Some(read) = self.node.take() {
            let unused = read.map(|in_use| unused(scene, in_use));
            // What the Node lists must be read again before it can outlast the grace.
            let share = if unused.as_ref().is_ok_and(|all| !all.is_empty()) { 4 } else { 1 };
            scene
                .lasting
                .then(|| self.node.ask(scene.grace.clamp(NODE_READS.0, NODE_READS.1) / share));
            let (unused, error) = unused.map_or_else(|it| (Vec::new(), Some(it)), |it| (it, None));
            accounts.push(self.account("the Node's volumesInUse", unused, error));
        }
        if let Some((remarks, error)) = self.complaints.take() {
            accounts.push(self.account("kubelet's Events", remarks, error));
        }
        if self.node.is_due() {
            let source = scene.source.clone();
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
        accounts
    }

    fn account(
        &mut self,
        field: &'static str,
        seen: Vec<Observation>,
        error: Option<Error>,
    ) -> Account {
        match error {
            None => self.problems.remove(field),
            Some(error) => self.problems.insert(field, format!("{field}: {error}")),
        };
        Account { field: field.into(), observations: seen }
    }
}

fn unused(Scene { reconciler, .. }: &Scene, in_use: BTreeSet<VolumeId>) -> Vec<Observation> {
    let unread = |pod: &mountwarden_core::Pod| pod.volumes.iter().any(|volume| volume.is_unread());
    if !reconciler.knows_all_pods() || reconciler.listed_pods().any(unread) {
        return Vec::new();
    }
    let observe = |volume: VolumeId| {
        let place = Place::Site(Stage::hashed(&volume).into());
        let message = "it is in the Node's volumesInUse, and nothing here uses it".into();
        let seen = Observation::new(FindingKind::StuckInUse, place, Weight::Passing, message);
        Observation { volume: Some(volume), ..seen }
    };
    in_use.into_iter().filter(|volume| !reconciler.has_volume(volume)).map(observe).collect()
}

/// Also why Events could not be read, if so. An attachment's error is told without them.
async fn reasons(source: Source, stuck: Vec<Finding>) -> (Vec<Observation>, Option<Error>) {
    let (mut remarks, mut problem) = (Vec::new(), None);
    for Finding { kind, place, pod, volume, .. } in stuck {
        let mut reasons = Vec::new();
        if let Some(volume) = &volume
            && let Err(Error::NotAttached { name, state }) = source.attachment(volume).await
            && state.contains("attachError")
        {
            reasons.push(format!("VolumeAttachment {name} {state}"));
        }
        if let Some(pod) = pod.filter(|_| problem.is_none()) {
            match source.read_complaint(&pod).await {
                Ok(said) => reasons.extend(said.map(|it| format!("its Event says: {it}"))),
                Err(error) => problem = Some(error),
            }
        }
        if !reasons.is_empty() {
            remarks.push(Observation::new(
                kind,
                place,
                Weight::Remark,
                mask::text(&reasons.join("; ")),
            ));
        }
    }
    (remarks, problem)
}
