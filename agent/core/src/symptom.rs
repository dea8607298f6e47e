//! What is amiss at one site, going by the stores at this moment.

use crate::{
    FindingKind, Life, Place, RecordFault, Site,
    node::Node,
    plan::{Unwanted, Wait},
    store::{Entry, Key, Phase, Standing, Want},
};

impl Node {
    /// Whether the stores or an auditor show this fault right now.
    pub(crate) fn has_fault(&self, key: &Key) -> bool {
        self.observed.get(key).is_some()
            || matches!(&key.1, Place::Site(site) if symptoms(self, site).contains(&key.0))
    }
}

/// What is amiss at a site right now, whether or not it is passing.
pub(crate) fn symptoms(node: &Node, site: &Site) -> Vec<FindingKind> {
    use FindingKind::*;
    let entry = node.recorded.get(site);
    let mut kinds = Vec::new();
    match (node.want_at(site), site) {
        (Some(_), Site::Stage(_)) => {
            kinds.extend(entry.is_some_and(is_missing).then_some(MissingStage));
        }
        (Some(_), _) if node.bare_bind(site).is_some() => kinds.push(WrongDevice),
        (None, _) if node.bare_bind(site).is_some() && !node.desired.ever_complete => {
            kinds.push(WrongDevice);
        }
        (Some(want), _) if !node.is_ready(site, want.spec) => {
            let needed = want.pod.running || node.runs(want.pod) || entry.is_some_and(is_missing);
            let missing = needed && !node.shows(site, want.spec);
            kinds.push(if missing { MissingMount } else { StuckVolume });
        }
        (Some(_), _) => {}
        (None, _) => kinds.extend(entry.and_then(|entry| leftover(node, site, entry))),
    }
    // A driver that doesn't stage leaves an empty staging directory with no record.
    let needs_record = match site {
        Site::Target(_) => true,
        Site::Stage(_) => {
            node.mounted.occupies(site)
                || entry.is_some_and(|entry| entry.fault != Some(RecordFault::Missing))
        }
        Site::Pod(_) => false,
    };
    kinds.extend(entry.filter(|entry| needs_record && entry.fault.is_some()).map(|_| BadRecord));
    kinds.extend(node.mounted.layers(site).next().map(|_| StackedMount));
    kinds
}

fn is_missing(entry: &Entry) -> bool {
    entry.standing == Standing::Missing && !matches!(entry.phase, Phase::Up(_))
}

fn leftover(node: &Node, site: &Site, entry: &Entry) -> Option<FindingKind> {
    if !matches!(Unwanted::prove(node, site, entry), Ok(_) | Err(Wait::OtherNode(_))) {
        return None;
    }
    let mounted = node.mounted.occupies(site);
    let Some(uid) = site.pod() else {
        // Beside kubelet, a mere record of a pod that is gone will never lead to an unstage.
        let uses = |target: &Site| {
            node.manages()
                || node.mounted.occupies(target)
                || target.pod().is_some_and(|uid| node.desired.pod(uid).is_some())
        };
        let used = entry
            .volume()
            .is_some_and(|id| node.desired.is_wanted(id) || node.recorded.targets_of(id).any(uses));
        return (!used && (mounted || entry.fault.is_none())).then_some(FindingKind::OrphanStage);
    };
    match (node.desired.pod(uid), site) {
        (Some(pod), Site::Pod(_)) if pod.life != Life::Active => None,
        (Some(_), _) => Some(FindingKind::StuckTeardown),
        // A static pod needs no mirror in the API server.
        (None, Site::Pod(_)) if uid.is_digest() && !node.manages() => None,
        (None, _) if mounted => Some(FindingKind::OrphanMount),
        (None, _) => Some(FindingKind::OrphanRecord),
    }
}

/// The first step of a target's set-up that has left no trace.
pub(crate) fn owed_by_kubelet(node: &Node, site: &Site) -> &'static str {
    let Some(Want { spec, .. }) = node.want_at(site) else { return "it is not set up" };
    let stage = node.stage_of(spec).map(Site::from);
    let begun = stage.iter().chain([site]).any(|site| node.recorded.get(site).is_some());
    let stages = node.drivers.get(&spec.id.driver).map(|driver| driver.can.stage);
    match (stages, stage) {
        (None, _) => "its driver is not registered",
        _ if !begun && spec.policy.attach_required => "kubelet waits for it to be attached",
        (Some(true), Some(stage))
            if !node.mounted.holds_volume(&stage) && node.recorded.get(site).is_none() =>
        {
            "kubelet has not got it past NodeStageVolume"
        }
        _ => "kubelet has not got it past NodePublishVolume",
    }
}
