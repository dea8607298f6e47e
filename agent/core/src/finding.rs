//! Findings: the differences between the stores that a person should hear of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    FindingKind, Life, ObjectRef, Observation, Place, PodInfo, PodUid, Prospect, Reconciler,
    RecordFault, Site, Step, Time, VolumeId, Weight,
    node::Node,
    plan::{Unwanted, Wait},
    reconciler::Task,
    store::{Entry, Key, Phase, Standing},
};

/// How long a manager lets work be stalled before it says so. It has no rival to wait for.
const MANAGER_PATIENCE: Duration = Duration::from_secs(1);

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What is wrong.
    pub kind: FindingKind,
    /// Where. A missing driver has the first of the sites that wait for it.
    pub place: Place,
    /// When this run first saw it.
    pub since: Time,
    /// Set-up or teardown passes through this state, so only its lasting makes it a finding.
    pub passing: bool,
    /// The UID of the pod concerned.
    pub uid: Option<PodUid>,
    /// That pod, where it is known.
    pub pod: Option<Arc<PodInfo>>,
    /// The claim concerned, where it is known.
    pub claim: Option<ObjectRef>,
    /// The CSI volume concerned, where it is known.
    pub volume: Option<VolumeId>,
    /// What an auditor saw, if the stores don't show it.
    pub observation: Option<Observation>,
    /// What stands in the way of mending it, where something does.
    pub obstacle: Option<String>,
    /// What auditors have to add.
    pub remarks: Vec<String>,
    /// What `repair` does about it, if anything.
    pub repair: Option<Prospect>,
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
                if let Some(Wait::Driver(name)) = &task.waiting
                    && now.since(since) >= self.patience()
                {
                    drivers.entry(name).or_insert((site, since));
                }
                let (kind, after) = self.diagnose(kind, task);
                if now.since(since) >= after {
                    findings.push(self.finding(now, &(kind, Place::Site(site.clone())), since));
                }
            }
        }
        for (key, since, after) in self.observations() {
            if now.since(since) >= after {
                findings.push(self.finding(now, key, since));
            }
        }
        findings.extend(drivers.into_values().map(|(site, since)| Finding {
            uid: None,
            pod: None,
            claim: None,
            ..self.finding(now, &(FindingKind::DriverMissing, Place::Site(site.clone())), since)
        }));
        findings
    }

    /// When the next state that is only being watched becomes a finding, if nothing changes.
    pub fn next_finding(&self, now: Time) -> Option<Time> {
        let own = self.tasks.values().flat_map(|task| {
            task.symptoms.iter().flat_map(|(&kind, &since)| {
                [since + self.diagnose(kind, task).1, since + self.patience()]
            })
        });
        let observed = self.observations().map(|(_, since, after)| since + after);
        own.chain(observed).filter(|&due| due > now).min()
    }

    /// What only an auditor sees, since when, and how long it must last.
    fn observations(&self) -> impl Iterator<Item = (&Key, Time, Duration)> {
        let observed = &self.node.observed;
        observed.keys().filter(|key| self.symptom_since(key).is_none()).filter_map(|key| {
            let (seen, since) = observed.get(key)?;
            let passing = seen.weight == Weight::Passing;
            Some((key, *since, if passing { self.node.config.grace } else { Duration::ZERO }))
        })
    }

    pub(crate) fn symptom_since(&self, (kind, place): &Key) -> Option<Time> {
        let Place::Site(site) = place else { return None };
        self.tasks.get(site)?.symptoms.get(kind).copied()
    }

    fn patience(&self) -> Duration {
        let grace = self.node.config.grace;
        if self.node.manages() { grace.min(MANAGER_PATIENCE) } else { grace }
    }

    /// What a symptom amounts to, and how long it must last for that.
    fn diagnose(&self, kind: FindingKind, task: &Task) -> (FindingKind, Duration) {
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
            _ if !is_passing(kind) => Duration::ZERO,
            OrphanMount | OrphanRecord | OrphanStage | BadRecord if stalled => self.patience(),
            _ => self.node.config.grace,
        };
        (kind, after)
    }

    pub(crate) fn finding(&self, _now: Time, key: &Key, since: Time) -> Finding {
        let (node, (kind, place)) = (&self.node, key.clone());
        let seen = node.observed.get(key).map(|(seen, _)| seen);
        let site = match &key.1 {
            Place::Site(site) => Some(site),
            Place::Path(_) => None,
        };
        let uid = site.and_then(Site::pod).or_else(|| seen?.pod.as_ref());
        let volume = site.and_then(|site| node.volume_at(site)).or_else(|| seen?.volume.as_ref());
        let claim = volume.and_then(|id| self.claim_of(id)).or_else(|| seen?.claim.as_ref());
        let obstacle = site.filter(|_| seen.is_none()).and_then(|site| match kind {
            FindingKind::BadRecord => Some(node.recorded.get(site)?.fault.as_ref()?.to_string()),
            _ => self.obstacle(site),
        });
        Finding {
            kind,
            place,
            since,
            passing: seen.map_or(is_passing(kind), |seen| seen.weight == Weight::Passing),
            uid: uid.cloned(),
            pod: uid.and_then(|uid| node.desired.known(uid)).map(|pod| pod.info.clone()),
            claim: claim.cloned(),
            volume: volume.cloned(),
            observation: seen.cloned(),
            obstacle,
            remarks: node.observed.remarks(key),
            repair: None,
        }
    }
}

/// Whether set-up or teardown passes through a symptom of this kind.
fn is_passing(kind: FindingKind) -> bool {
    use FindingKind::*;
    !matches!(kind, MissingMount | MissingStage | WrongDevice | StackedMount)
}
