//! Findings: the differences between the stores that a person should hear of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    Certainty, Effect, FindingKind, Location, ObjectRef, Observation, PodInfo, PodUid,
    ProposedRepair, Reconciler, Severity, Step, Time, VolumeDir, VolumeId,
    plan::Wait,
    reconciler::Task,
    store::{DesiredVolume, Entry, Key, Readiness},
    symptom::owed_by_kubelet,
};

/// How long a manager lets work be stalled before it says so. It has no rival to wait for.
const MANAGER_PATIENCE: Duration = Duration::from_secs(1);

/// How long a finding waits for a directory to be read or audited.
const INSPECTION: Duration = Duration::from_secs(1);

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What is wrong.
    pub kind: FindingKind,
    /// How much harm it does here, which need not be its kind's usual severity.
    pub severity: Severity,
    /// Where. A missing driver has the first of the directories that wait for it.
    pub location: Location,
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
    pub repair: Option<ProposedRepair>,
}

impl Reconciler {
    /// Every finding. A state that set-up or teardown passes through is none until it has lasted.
    pub fn findings(&self, now: Time) -> Vec<Finding> {
        let mut drivers = BTreeMap::new();
        for (dir, task) in &self.tasks {
            if let (Some(Wait::Driver(name)), Some(&since)) =
                (&task.waiting, task.symptoms.values().min())
                && now.since(since) >= self.patience()
            {
                drivers.entry(name).or_insert((dir, since));
            }
        }
        let missing = drivers.into_values().map(|(dir, since)| Finding {
            uid: None,
            pod: None,
            claim: None,
            ..self.finding(
                now,
                &(FindingKind::DriverMissing, Location::VolumeDir(dir.clone())),
                since,
            )
        });
        self.raised(now).map(|(key, since)| self.finding(now, &key, since)).chain(missing).collect()
    }

    /// What has lasted long enough, and since when.
    fn raised(&self, now: Time) -> impl Iterator<Item = (Key, Time)> {
        let own = self.tasks.iter().flat_map(move |(dir, task)| {
            task.symptoms.iter().filter_map(move |(&kind, &since)| {
                let (kind, after) = self.diagnose(kind, dir, task);
                (now.since(since) >= after)
                    .then(|| ((kind, Location::VolumeDir(dir.clone())), since))
            })
        });
        let lasted =
            self.observations().filter(move |&(_, since, after)| now.since(since) >= after);
        own.chain(lasted.map(|(key, since, _)| (key.clone(), since)))
    }

    /// Every fault, whether or not it has outlasted the grace, and when each began.
    pub(crate) fn faults(&self) -> impl Iterator<Item = (Key, Time)> {
        self.raised(Time(Duration::MAX))
    }

    /// When the next state that is only being watched becomes a finding, if nothing changes.
    pub fn next_finding(&self, now: Time) -> Option<Time> {
        let own = self.tasks.iter().flat_map(|(dir, task)| {
            task.symptoms.iter().flat_map(move |(&kind, &since)| {
                [since + self.diagnose(kind, dir, task).1, since + self.patience()]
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
            let passing = seen.certainty == Certainty::Passing;
            let after = if passing { self.node.config.grace } else { Duration::ZERO };
            Some((key, *since, after.saturating_sub(self.repairs.head_start(|| key.clone()))))
        })
    }

    pub(crate) fn symptom_since(&self, (kind, location): &Key) -> Option<Time> {
        let Location::VolumeDir(dir) = location else { return None };
        self.tasks.get(dir)?.symptoms.get(kind).copied()
    }

    fn patience(&self) -> Duration {
        let grace = self.node.config.grace;
        if self.node.manages() { grace.min(MANAGER_PATIENCE) } else { grace }
    }

    /// What a symptom amounts to, and how long it must last for that.
    fn diagnose(&self, kind: FindingKind, dir: &VolumeDir, task: &Task) -> (FindingKind, Duration) {
        use FindingKind::*;
        // A pod whose processes live is not gone, whatever the API server says.
        let lives = task.failure().is_some_and(|(step, failure)| {
            *step == Step::CheckCgroupEmpty
                && (failure.effect != Effect::None || self.node.manages())
        });
        let kind =
            if lives && matches!(kind, OrphanMount | OrphanRecord) { StuckTeardown } else { kind };
        let stalled =
            task.retry.is_some() || task.waiting.as_ref().is_some_and(|w| *w != Wait::Busy);
        let was_mounted = |entry: &Entry| entry.readiness == Readiness::Missing;
        let after = match kind {
            // The disk may be about to show that the driver has published a symlink.
            MissingMount
                if task.step() == Some(&Step::Inspect)
                    && !self.is_passing(kind, dir)
                    && !self.node.recorded.get(dir).is_some_and(was_mounted) =>
            {
                INSPECTION
            }
            // An auditor is about to say whether the stack does any harm.
            StackedMount
                if !self.node.observed.mentions(&(kind, Location::VolumeDir(dir.clone()))) =>
            {
                INSPECTION.min(self.node.config.grace)
            }
            _ if !self.is_passing(kind, dir) => Duration::ZERO,
            OrphanMount | OrphanRecord | OrphanStage | BadRecord if stalled => self.patience(),
            _ => self.node.config.grace,
        };
        (
            kind,
            after.saturating_sub(
                self.repairs.head_start(|| (kind, Location::VolumeDir(dir.clone()))),
            ),
        )
    }

    /// Whether set-up or teardown passes through a symptom.
    fn is_passing(&self, kind: FindingKind, dir: &VolumeDir) -> bool {
        let node = &self.node;
        let ending = |want: DesiredVolume<'_>| node.may_be_ending(want.pod);
        match kind {
            FindingKind::MissingMount => !node.manages() && node.want_at(dir).is_some_and(ending),
            FindingKind::MissingStage => {
                let in_use =
                    |want: DesiredVolume<'_>| node.runs(want.pod) && !want.pod.may_end_unseen();
                let unused = |id| !node.desired.wants_of(id).any(in_use);
                !node.manages() && node.volume_at(dir).is_some_and(unused)
            }
            kind => !matches!(kind, FindingKind::WrongDevice | FindingKind::StackedMount),
        }
    }

    fn finding(&self, now: Time, key: &Key, since: Time) -> Finding {
        let (node, (kind, location)) = (&self.node, key.clone());
        let seen = node.observed.get(key).map(|(seen, _)| seen);
        let (dir, (uid, volume)) = (key.1.dir(), node.subjects(key));
        let claim = volume.and_then(|id| self.claim_of(id)).or_else(|| seen?.claim.as_ref());
        let obstacle = dir.filter(|_| seen.is_none()).and_then(|dir| match kind {
            FindingKind::BadRecord => Some(node.recorded.get(dir)?.fault.as_ref()?.to_string()),
            FindingKind::StuckVolume if !node.manages() => Some(owed_by_kubelet(node, dir).into()),
            // An observer's own next step holds nothing up.
            _ if !node.manages() => self.tasks.get(dir)?.impediment(),
            _ => self.obstacle(dir),
        });
        let own = || dir.is_some_and(|dir| self.is_passing(kind, dir));
        Finding {
            kind,
            severity: node.observed.severity(key).unwrap_or(kind.severity()),
            location,
            since,
            passing: seen.map_or_else(own, |seen| seen.certainty == Certainty::Passing),
            uid: uid.cloned(),
            pod: uid.and_then(|uid| node.desired.known(uid)).map(|pod| pod.info.clone()),
            claim: claim.cloned(),
            volume: volume.cloned(),
            observation: seen.cloned(),
            obstacle,
            remarks: node.observed.remarks(key),
            repair: self.propose(now, key, since),
        }
    }
}

impl Task {
    /// What keeps a directory as it is, apart from the agent's being an observer.
    fn impediment(&self) -> Option<String> {
        match (self.failure(), &self.waiting) {
            (Some((Step::CheckCgroupEmpty, failure)), _) => Some(failure.to_string()),
            (_, None | Some(Wait::Busy | Wait::Observing | Wait::Stage(_))) => None,
            (_, Some(wait)) => Some(wait.to_string()),
        }
    }
}
