//! Findings: the differences between the stores that a person should hear of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    DriverName, Life, ObjectRef, PodInfo, Reconciler, RecordFault, Site, Step, Time,
    node::Node,
    plan::{Unwanted, Wait},
    reconciler::Task,
    store::{Entry, Phase, Standing},
};

/// How long a manager lets work be stalled before it says so. It has no rival to wait for.
const MANAGER_PATIENCE: Duration = Duration::from_secs(1);

/// The kinds of finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FindingKind {
    /// A pod's volume is not mounted, so its writes would land on the node's disk.
    MissingMount,
    /// A volume in use has lost its global mount.
    MissingStage,
    /// A pod's mount is a bind of the bare staging directory.
    WrongDevice,
    /// Mounts are piled on one path.
    StackedMount,
    /// A volume is still mounted for a pod that is gone.
    OrphanMount,
    /// A record or directory is left for a pod that is gone.
    OrphanRecord,
    /// A volume is staged, and no pod wants it.
    OrphanStage,
    /// A record is missing, empty or corrupt.
    BadRecord,
    /// A pod has long waited for a volume.
    StuckVolume,
    /// A volume that its pod no longer needs won't go.
    StuckTeardown,
    /// Work waits for a driver that is not registered.
    DriverMissing,
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What is wrong.
    pub kind: FindingKind,
    /// Where. A missing driver has the first of the sites that wait for it.
    pub site: Site,
    /// When this run first saw it.
    pub since: Time,
    /// The pod concerned, where it is known.
    pub pod: Option<Arc<PodInfo>>,
    /// The claim concerned, where it is known.
    pub claim: Option<ObjectRef>,
    /// The driver concerned, where it is known.
    pub driver: Option<DriverName>,
    /// What stands in the way of mending it, where something does.
    pub obstacle: Option<String>,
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
        (Some(want), _) if !node.is_ready(site, want.spec) => {
            let needed = want.pod.running || entry.is_some_and(is_missing);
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
        let used = entry.volume().is_some_and(|id| {
            node.desired.is_wanted(id) || node.recorded.targets_of(id).next().is_some()
        });
        return (!used && (mounted || entry.fault.is_none())).then_some(FindingKind::OrphanStage);
    };
    match (node.desired.pod(uid), site) {
        (Some(pod), Site::Pod(_)) if pod.life != Life::Active => None,
        (Some(_), _) => Some(FindingKind::StuckTeardown),
        (None, _) if mounted => Some(FindingKind::OrphanMount),
        (None, _) => Some(FindingKind::OrphanRecord),
    }
}

impl Reconciler {
    /// Every finding. A state that set-up or teardown passes through is none until it has lasted.
    pub fn findings(&self, now: Time) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut drivers = BTreeMap::new();
        for (site, task) in &self.tasks {
            for (&kind, &since) in &task.symptoms {
                let age = now.since(since);
                if let Some(Wait::Driver(name)) = &task.waiting
                    && age >= self.patience()
                    && self.node.manages()
                {
                    drivers.entry(name).or_insert((site, since));
                }
                if let Some(kind) = self.diagnose(kind, age, task) {
                    findings.push(self.finding(kind, site, since));
                }
            }
        }
        findings.extend(drivers.into_values().map(|(site, since)| Finding {
            pod: None,
            claim: None,
            ..self.finding(FindingKind::DriverMissing, site, since)
        }));
        findings
    }

    fn patience(&self) -> Duration {
        let grace = self.node.config.grace;
        if self.node.manages() { grace.min(MANAGER_PATIENCE) } else { grace }
    }

    /// What a symptom of this age amounts to, if anything.
    fn diagnose(&self, kind: FindingKind, age: Duration, task: &Task) -> Option<FindingKind> {
        use FindingKind::*;
        let failed = task.retry.as_ref().and_then(|retry| retry.failure.as_ref());
        // A pod whose processes live is not gone, whatever the API server says.
        let kind = match (kind, failed) {
            (OrphanMount | OrphanRecord, Some((Step::Census, _))) => StuckTeardown,
            _ => kind,
        };
        let stalled =
            task.retry.is_some() || task.waiting.as_ref().is_some_and(|w| *w != Wait::Busy);
        let after = match kind {
            MissingMount | MissingStage | WrongDevice | StackedMount => Duration::ZERO,
            OrphanMount | OrphanRecord | OrphanStage | BadRecord if stalled => self.patience(),
            _ => self.node.config.grace,
        };
        (age >= after).then_some(kind)
    }

    fn finding(&self, kind: FindingKind, site: &Site, since: Time) -> Finding {
        let node = &self.node;
        let volume = node.volume_at(site);
        let fault = node.recorded.get(site).and_then(|entry| entry.fault.as_ref());
        Finding {
            kind,
            site: site.clone(),
            since,
            pod: site.pod().and_then(|uid| node.desired.known(uid)).map(|pod| pod.info.clone()),
            claim: volume.and_then(|id| node.volumes.get(id)?.claim.clone()),
            driver: volume.map(|id| id.driver.clone()),
            obstacle: match kind {
                FindingKind::BadRecord => fault.map(ToString::to_string),
                _ => self.obstacle(site),
            },
        }
    }
}
