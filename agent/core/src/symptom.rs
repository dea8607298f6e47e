//! Detects what is wrong at one directory, from the stores as they are now.

use crate::{
    FindingKind, Life, Location, RecordFault, VolumeDir,
    plan::{Unwanted, Wait},
    store::{DesiredVolume, Entry, Key, Phase, Readiness},
    world::WorldState,
};

impl WorldState {
    /// Whether the stores or an auditor show this fault right now.
    pub(crate) fn has_fault(&self, key: &Key) -> bool {
        self.observed.get(key).is_some()
            || matches!(&key.1, Location::VolumeDir(dir) if symptoms(self, dir).contains(&key.0))
    }
}

/// The faults that a directory has now, including those that may pass within the grace.
pub(crate) fn symptoms(node: &WorldState, dir: &VolumeDir) -> Vec<FindingKind> {
    use FindingKind::*;
    let entry = node.recorded.get(dir);
    let mut kinds = Vec::new();
    match (node.want_at(dir), dir) {
        (Some(_), VolumeDir::Stage(_)) => {
            kinds.extend(entry.is_some_and(is_missing).then_some(MissingStage));
        }
        (Some(_), _) if node.bare_bind(dir).is_some() => kinds.push(WrongDevice),
        (None, _) if node.bare_bind(dir).is_some() && !node.desired.ever_complete => {
            kinds.push(WrongDevice);
        }
        // A lost stage has a finding of its own, and takes nothing from a pod that has its mount.
        (Some(want), _) if !node.manages() && node.shows(dir, want.spec) => {}
        (Some(want), VolumeDir::Target(target))
            if node.serving_target(want.pod, want.spec) != *target => {}
        (Some(want), _) if !node.is_ready(dir, want.spec) => {
            let needed = want.pod.running
                || node.runs(want.pod)
                || entry.is_some_and(is_missing)
                || node.holds_up_a_start(&Location::VolumeDir(dir.clone()));
            let missing = needed && !node.shows(dir, want.spec);
            kinds.push(if missing { MissingMount } else { StuckVolume });
        }
        (Some(_), _) => {}
        (None, _) => kinds.extend(entry.and_then(|entry| leftover(node, dir, entry))),
    }
    // A driver that doesn't stage leaves an empty staging directory with no record.
    let needs_record = match dir {
        VolumeDir::Target(_) => true,
        VolumeDir::Stage(_) => {
            node.mounted.occupies(dir)
                || entry.is_some_and(|entry| entry.fault != Some(RecordFault::Missing))
        }
        VolumeDir::Pod(_) => false,
    };
    kinds.extend(entry.filter(|entry| needs_record && entry.fault.is_some()).map(|_| BadRecord));
    kinds.extend(node.mounted.layers(dir).next().map(|_| StackedMount));
    kinds
}

fn is_missing(entry: &Entry) -> bool {
    entry.readiness == Readiness::Missing && !matches!(entry.phase, Phase::Up(_))
}

fn leftover(node: &WorldState, dir: &VolumeDir, entry: &Entry) -> Option<FindingKind> {
    if !matches!(Unwanted::prove(node, dir, entry), Ok(_) | Err(Wait::OtherNode(_))) {
        return None;
    }
    let mounted = node.mounted.occupies(dir);
    let Some(uid) = dir.pod() else {
        // Beside kubelet, a mere record of a pod that is gone will never lead to an unstage.
        let uses = |target: &VolumeDir| {
            node.manages()
                || node.mounted.occupies(target)
                || target.pod().is_some_and(|uid| node.desired.pod(uid).is_some())
        };
        let used = entry
            .volume()
            .is_some_and(|id| node.desired.is_wanted(id) || node.recorded.targets_of(id).any(uses));
        return (!used && (mounted || entry.fault.is_none())).then_some(FindingKind::OrphanStage);
    };
    match (node.desired.pod(uid), dir) {
        (Some(pod), VolumeDir::Pod(_)) if pod.life != Life::Active => None,
        (Some(_), _) => Some(FindingKind::StuckTeardown),
        // A static pod needs no mirror in the API server.
        (None, VolumeDir::Pod(_)) if uid.is_digest() && !node.manages() => None,
        // Each of its volumes has a finding of its own, and the directory can't go before them.
        (None, VolumeDir::Pod(_)) if node.recorded.of_pod(uid).any(|other| other != dir) => None,
        (None, _) if mounted => Some(FindingKind::OrphanMount),
        (None, _) => Some(FindingKind::OrphanRecord),
    }
}

/// The first step of a target's set-up that has left no trace.
pub(crate) fn owed_by_kubelet(node: &WorldState, dir: &VolumeDir) -> &'static str {
    let Some(DesiredVolume { spec, .. }) = node.want_at(dir) else { return "it is not set up" };
    let stage = node.stage_of(spec).map(VolumeDir::from);
    let begun = stage.iter().chain([dir]).any(|dir| node.recorded.get(dir).is_some());
    let stages = node.drivers.get(&spec.id.driver).map(|driver| driver.can.stage);
    match (stages, stage) {
        (None, _) => "its driver is not registered",
        _ if !begun && spec.policy.attach_required => "kubelet waits for it to be attached",
        (Some(true), Some(stage))
            if !node.mounted.holds_volume(&stage) && node.recorded.get(dir).is_none() =>
        {
            "kubelet has not got it past NodeStageVolume"
        }
        _ => "kubelet has not got it past NodePublishVolume",
    }
}
