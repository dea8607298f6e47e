//! `evict` evicts a pod whose volume can't be repaired in place, so that its controller makes a new
//! one. kubelet then tears down every volume of the pod, so all of them are checked.

use super::*;
use crate::{
    AtRisk, FindingKind, Life, Lifecycle, Location, Observation, Owner, Pod, Position, VolumeDir,
    VolumeSpec,
};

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
            is_prompt: false,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Active)
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, _: Time) -> Result<(), Hold> {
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
        if turn.verified != Verified::Checked {
            return Ok(Next::Step(Step::CheckFiles(at_risk(node, pod)), Verified::Checked));
        }
        let mounting = pod.specs().filter(|spec| !node.mounts_nothing(&spec.id));
        let targets = mounting.map(|spec| spec.target(&pod.info.uid)).collect();
        Ok(Next::Step(Step::Evict(pod.info.clone(), targets), Verified::None))
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        use FindingKind::*;
        let is_replacement = |pod: &&Pod| {
            !applied.before.pods.contains(&pod.info.uid)
                && Workload::of_pod(pod).iter().any(|it| applied.before.workloads.contains(it))
        };
        let mut is_starting = false;
        for (key, since) in present.faults {
            let pod = node.subjects(key).0.and_then(|uid| node.desired.pod(uid));
            let Some(pod) = pod.filter(|pod| pod.life == Life::Active).filter(is_replacement)
            else {
                continue;
            };
            let relapsed = match key.0 {
                MissingMount | WrongDevice | DeadMount | HungMount | StaleContainer => true,
                StuckVolume => present.now.since(*since) >= node.config.grace,
                _ => continue,
            };
            if relapsed {
                return Verdict::Failed(format!(
                    "the new pod {} has {} too",
                    pod.info.name,
                    key.0.name()
                ));
            }
            is_starting = true;
        }
        // A pod that is deleted by force leaves the API server while its containers still run.
        let has_remains = applied.candidate.uid.iter().any(|uid| {
            node.mounted.of_pod(uid).next().is_some() || node.recorded.of_pod(uid).next().is_some()
        });
        match applied.pod_left.map(|left| left + node.config.grace * WATCHED_GRACES) {
            Some(deadline) if deadline > present.now => Verdict::Pending(Some(deadline)),
            Some(_) if is_starting => Verdict::Pending(Some(present.now + node.config.grace)),
            Some(_) if node.lists_all_pods() && !has_remains => Verdict::Cured,
            _ => Verdict::Pending(None),
        }
    }
}

/// The observations about a pod's volumes.
fn observed<'a>(node: &'a WorldState, uid: &'a PodUid) -> impl Iterator<Item = &'a Observation> {
    let keys = node.observed.keys().filter(move |key| node.subjects(key).0 == Some(uid));
    keys.filter_map(|key| node.observed.get(key)).map(|(seen, _)| seen)
}

/// A pod that has a bind of a bare global directory has written there. Its replacement's stage
/// would cover those files, and the unstage before that may erase them.
fn at_risk(node: &WorldState, pod: &Pod) -> AtRisk {
    let uid = &pod.info.uid;
    let stages = pod.specs().filter_map(|spec| {
        // A stage that mounts nothing holds only its driver's files.
        let mounts = node.volumes.get(&spec.id).is_some_and(|volume| volume.stage_mounts);
        node.bare_bind(&spec.target(uid).into())
            .cloned()
            .or_else(|| node.stage_of(spec).filter(|_| mounts))
    });
    let bare_binds = observed(node, uid).filter_map(|seen| match (seen.kind, &seen.location) {
        (FindingKind::WrongDevice, Location::Path(path)) => Some(path.clone()),
        _ => None,
    });
    AtRisk {
        empty_dirs: !pod.details.safe_to_evict,
        stages: stages.collect(),
        bare_binds: bare_binds.collect(),
    }
}

fn pod_of<'a>(node: &'a WorldState, candidate: &Candidate) -> Result<&'a Pod, Hold> {
    let pod = candidate.uid.as_ref().and_then(|uid| node.desired.pod(uid));
    let pod = pod.filter(|pod| pod.details.replaceable).ok_or(Hold::Irreplaceable)?;
    let of_job = pod.details.controller.as_ref().is_some_and(|owner| owner.kind == "Job");
    if of_job && !pod.details.safe_to_evict { Err(Hold::Job) } else { Ok(pod) }
}

/// The pod's directory is looked at too, in the steps.
fn check_nothing_is_erased(node: &WorldState, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    if observed(node, uid).any(|seen| seen.kind == FindingKind::StrayData) {
        return Err(Hold::StrayData);
    }
    // Its containers may be all that still has the tmpfs, and nobody can look into that.
    let lost_scratch =
        |seen: &Observation| seen.plugin.as_deref() == Some("kubernetes.io/empty-dir");
    if !pod.details.safe_to_evict && observed(node, uid).any(lost_scratch) {
        return Err(Hold::Ephemeral(pod.details.memory_volumes.join(", ")));
    }
    // A dead inline volume is a daemon's view of storage that lies elsewhere.
    let is_scratch = |spec: &VolumeSpec| {
        let dead = (FindingKind::DeadMount, Location::VolumeDir(spec.target(uid).into()));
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

fn check_mounts_come_off(node: &WorldState, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    checks::no_propagation(node, node.mounted.of_pod(uid))?;
    if node.mounted.has_nested_in(uid) {
        return Err(Hold::Stacked);
    }
    let is_torn = |dir: &VolumeDir| {
        matches!(dir, VolumeDir::Target(_))
            && node.recorded.get(dir).is_some_and(|it| it.fault.is_some())
    };
    if node.recorded.of_pod(uid).any(is_torn) { Err(Hold::BadRecord) } else { Ok(()) }
}

/// kubelet stages a volume anew only after its last pod has gone. Until then a new pod gets a bind
/// of whatever the stage has become.
fn check_replacement_can_start(node: &WorldState, pod: &Pod) -> Result<(), Hold> {
    let uid = &pod.info.uid;
    if let Some(volume) = pod.volumes.iter().find(|volume| !volume.is_resolved()) {
        return Err(Hold::Unresolved(volume.name.clone()));
    }
    for spec in pod.specs() {
        checks::driver_registered(node, &spec.id)?;
        let mounted = node.recorded.targets_of(&spec.id).filter(|dir| node.mounted.occupies(dir));
        let wanting = node.desired.wants_of(&spec.id).map(|want| &want.pod.info.uid);
        let other = wanting.chain(mounted.filter_map(VolumeDir::pod)).find(|other| *other != uid);
        if let Some(other) = other.filter(|_| has_broken_stage(node, spec, uid)) {
            return Err(shared_with(node, other));
        }
    }
    match sharer_of_broken_global_mount(node, uid) {
        Some(other) => Err(shared_with(node, other)),
        None => Ok(()),
    }
}

fn shared_with(node: &WorldState, other: &PodUid) -> Hold {
    let name = node.desired.known(other).map(|pod| pod.info.name.to_string());
    Hold::SharedStage(name.unwrap_or_else(|| other.to_string()))
}

fn has_broken_stage(node: &WorldState, spec: &VolumeSpec, uid: &PodUid) -> bool {
    let Some(stage) = node.stage_of(spec).map(VolumeDir::from) else { return false };
    let target = VolumeDir::from(spec.target(uid));
    if !node.mounted.holds_volume(&stage) {
        return node.bare_bind(&target).is_some()
            || node.volumes.get(&spec.id).is_some_and(|volume| volume.stage_mounts);
    }
    let devices = |dir| {
        let mounts = [Position::At, Position::Below].map(|it| node.mounted.at(dir, it));
        mounts.into_iter().flatten().map(|mount| mount.content.device)
    };
    node.is_dead(&stage)
        || node.is_dead(&target) && devices(&target).any(|own| devices(&stage).any(|it| it == own))
}

/// For the plugins that are not CSI: another pod that binds the same dead or bare global directory.
fn sharer_of_broken_global_mount<'a>(node: &'a WorldState, uid: &'a PodUid) -> Option<&'a PodUid> {
    let mut broken = observed(node, uid).filter_map(|seen| {
        let content = &node.mounted.other(seen.mount?)?.content;
        let is_dead =
            seen.kind == FindingKind::DeadMount && node.mounted.global_showing(content).is_some();
        (is_dead || seen.kind == FindingKind::WrongDevice).then_some(content)
    });
    broken.find_map(|content| {
        node.mounted.others_showing(content).find_map(|mount| match &mount.owner {
            Owner::Pod(other) if other != uid => Some(other),
            _ => None,
        })
    })
}
