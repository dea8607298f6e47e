//! `evict` evicts a pod whose volume can't be repaired in place, so that its controller makes a new
//! one. kubelet then tears down every volume of the pod, so all of them are checked.

use super::*;
use crate::{FindingKind, Lifecycle, Owner, Place, Pod, Position, Site, VolumeSpec};

/// For how many graces after the pod has left a replacement is watched for the same fault.
const WATCHED_GRACES: u32 = 3;

pub(super) struct Evict;

impl Repair for Evict {
    fn terms(&self) -> Terms {
        Terms {
            name: "evict",
            deed: "evict the pod",
            opt_in: true,
            pacing: Pacing::OneAtATime,
            tears_down: false,
            reads_record: false,
        }
    }

    fn expects(&self, _: &Node, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Active)
    }

    fn check(&self, node: &Node, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        let pod = pod_of(node, candidate)?;
        check_nothing_is_erased(node, pod)?;
        check_mounts_come_off(node, pod)?;
        check_replacement_can_start(node, pod)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        if turn.acted {
            return Ok(Next::End);
        }
        let (node, pod) = (turn.node, pod_of(turn.node, turn.candidate)?);
        if !pod.details.safe_to_evict && turn.clearance == Clearance::None {
            return Ok(Next::Step(Step::CheckEmptyDirs, Clearance::Inspected));
        }
        let mounting = pod.specs().filter(|spec| !node.mounts_nothing(&spec.id));
        let targets = mounting.map(|spec| spec.target(&pod.info.uid)).collect();
        Ok(Next::Step(Step::Evict(pod.info.clone(), targets), Clearance::None))
    }

    fn verdict(&self, node: &Node, applied: &Applied, present: &Present<'_>) -> Verdict {
        let is_new = |pod: &&Pod| !applied.before.pods.contains(&pod.info.uid);
        let relapsed = present.candidates.iter().find_map(|(candidate, _)| {
            let pod = node.desired.pod(candidate.uid.as_ref()?).filter(is_new)?;
            let lost = matches!(candidate.remedy, Remedy::Evict | Remedy::Republish);
            let workloads = Workload::of(node, candidate);
            (lost && workloads.iter().any(|it| applied.before.workloads.contains(it)))
                .then_some((pod, candidate.key.0.name()))
        });
        if let Some((pod, kind)) = relapsed {
            return Verdict::Failed(format!("the new pod {} has {kind} too", pod.info.name));
        }
        match applied.pod_left.map(|left| left + node.config.grace * WATCHED_GRACES) {
            Some(deadline) if deadline > present.now => Verdict::Pending(Some(deadline)),
            Some(_) if node.lists_all_pods() => Verdict::Cured,
            _ => Verdict::Pending(None),
        }
    }
}

fn pod_of<'a>(node: &'a Node, candidate: &Candidate) -> Result<&'a Pod, Hold> {
    let pod = candidate.uid.as_ref().and_then(|uid| node.desired.pod(uid));
    let pod = pod.filter(|pod| pod.details.replaceable).ok_or(Hold::Irreplaceable)?;
    let of_job = pod.details.controller.as_ref().is_some_and(|owner| owner.kind == "Job");
    if of_job && !pod.details.safe_to_evict { Err(Hold::Job) } else { Ok(pod) }
}

/// The pod's directory is looked at too, in the steps.
fn check_nothing_is_erased(node: &Node, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    let mut strays = node.observed.keys().filter(|(kind, _)| *kind == FindingKind::StrayData);
    if strays.any(|key| node.subjects(key).0 == Some(uid)) {
        return Err(Hold::StrayData);
    }
    // A dead inline volume is a daemon's view of storage that lies elsewhere.
    let is_scratch = |spec: &VolumeSpec| {
        let dead = (FindingKind::DeadMount, Place::Site(spec.target(uid).into()));
        spec.lifecycle == Lifecycle::Ephemeral && !spec.read_only && !node.observed.mentions(&dead)
    };
    let ephemeral = pod.volumes.iter().find(|volume| {
        pod.details.ephemeral_volumes.contains(&volume.name)
            || volume.spec().is_some_and(|spec| is_scratch(spec))
    });
    match ephemeral {
        Some(volume) if !pod.details.safe_to_evict => Err(Hold::Ephemeral(volume.name.clone())),
        _ => Ok(()),
    }
}

fn check_mounts_come_off(node: &Node, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    let stacked = |site: &Site| {
        node.mounted.layers(site).next().is_some() || node.mounted.has(site, Position::Below)
    };
    if node.recorded.of_pod(uid).any(stacked) {
        return Err(Hold::Stacked);
    }
    checks::no_propagation(node, node.mounted.of_pod(uid))
}

/// kubelet stages a volume anew only after its last pod has gone. Until then a new pod gets a bind
/// of whatever the stage has become.
fn check_replacement_can_start(node: &Node, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    if let Some(volume) = pod.volumes.iter().find(|volume| !volume.is_resolved()) {
        return Err(Hold::Unresolved(volume.name.clone()));
    }
    for spec in pod.specs() {
        checks::driver_registered(node, &spec.id)?;
        let mut others = node.desired.wants_of(&spec.id).filter(|it| it.pod.info.uid != *uid);
        if let Some(other) = others.next().filter(|_| has_broken_stage(node, spec, uid)) {
            return Err(Hold::SharedStage(other.pod.info.name.clone()));
        }
    }
    match sharer_of_broken_global_mount(node, uid) {
        Some(other) => Err(Hold::SharedStage(other.info.name.clone())),
        None => Ok(()),
    }
}

fn has_broken_stage(node: &Node, spec: &VolumeSpec, uid: &PodUid) -> bool {
    let Some(stage) = node.stage_of(spec).map(Site::from) else { return false };
    let target = Site::from(spec.target(uid));
    if !node.mounted.holds_volume(&stage) {
        return node.bare_bind(&target).is_some()
            || node.volumes.get(&spec.id).is_some_and(|volume| volume.stage_mounts);
    }
    let devices = |site| {
        let mounts = [Position::At, Position::Below].map(|it| node.mounted.at(site, it));
        mounts.into_iter().flatten().map(|mount| mount.content.device)
    };
    node.is_dead(&stage)
        || node.is_dead(&target) && devices(&target).any(|own| devices(&stage).any(|it| it == own))
}

/// For the plugins that are not CSI: another pod that binds the same dead or bare global directory.
fn sharer_of_broken_global_mount<'a>(node: &'a Node, uid: &PodUid) -> Option<&'a Pod> {
    let broken = node.observed.keys().filter(|key| node.subjects(key).0 == Some(uid));
    let mut broken = broken.filter_map(|key| {
        let mount = node.mounted.other(node.observed.get(key)?.0.mount?)?;
        let has_global =
            || node.mounted.others_showing(&mount.content).any(|it| it.owner == Owner::Global);
        let shared =
            key.0 == FindingKind::WrongDevice || key.0 == FindingKind::DeadMount && has_global();
        shared.then_some(&mount.content)
    });
    broken.find_map(|content| {
        node.mounted.others_showing(content).find_map(|mount| match &mount.owner {
            Owner::Pod(other) if other != uid => {
                node.desired.pod(other).filter(|pod| pod.needs_volumes())
            }
            _ => None,
        })
    })
}
