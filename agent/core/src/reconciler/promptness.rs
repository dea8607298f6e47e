//! Which repairs skip the grace.
//!
//! The grace is kubelet's turn. kubelet never mounts a running pod's lost volume again, so a repair
//! that does waits only `--heal-after`, for a driver that recovers by itself. It does not even wait
//! for that if a container is being refused, or if it goes on from the agent's own last repair.

use std::time::Duration;

use super::Reconciler;
use crate::{
    FindingKind::{self, *},
    Life, Mode, Observation, Pod, Remedy, Time, VolumeDir,
    repair::Candidate,
    store::Key,
};

/// How long after a repair the fault that it leaves counts as its sequel.
const SEQUEL: Duration = Duration::from_secs(30);

/// How often `heal` or `republish` fails, at the least, before `evict` has its turn.
const HEAL_ATTEMPTS: u32 = 5;

impl Reconciler {
    /// Whether the agent makes this repair by itself.
    pub fn makes_repair(&self, remedy: Remedy) -> bool {
        let config = &self.node.config;
        (config.mode == Mode::Repair || config.mode == Mode::Manage && remedy == Remedy::Heal)
            && (!remedy.is_opt_in() || config.repairs.allow.contains(&remedy))
    }

    /// The repair that a refused container sets off for a fault of this kind, if any.
    pub fn remedy_at_once(&self, kind: FindingKind, volume: &Observation) -> Option<Remedy> {
        let remedy = match kind {
            MissingMount | WrongDevice => Remedy::Republish,
            DeadMount if volume.server.is_some() => Remedy::Heal,
            _ => return None,
        };
        let (key, pod) = ((kind, volume.location.clone()), self.listed_pod(volume.pod.as_ref()?)?);
        let dir = VolumeDir::Pod(pod.info.uid.clone());
        let (uid, id) = (volume.pod.clone(), volume.volume.clone());
        let candidate = Candidate { key, remedy, dir, uid, volume: id };
        let is_mountable = match &volume.location {
            crate::Location::VolumeDir(_) => true,
            crate::Location::Path(path) => {
                self.node.mountable_plugin(&pod.info.uid, path.file_name()?.to_str()?).is_some()
            }
        };
        let is_free = candidate.check_scope(&self.node).is_ok()
            && self.observed_at(StrayData, &volume.location).is_none();
        (self.makes_repair(remedy) && pod.life == Life::Active && is_mountable && is_free)
            .then_some(remedy)
    }

    /// Gives `evict` its turn at the faults that have outlasted many attempts and the grace.
    pub(super) fn note_unhealed(&mut self, now: Time) {
        let is_old =
            |key| self.fault_since(key).is_some_and(|it| now.since(it) >= self.node.config.grace);
        let failed = self.repairs.prompt_failures().filter(|&(key, count)| {
            count >= HEAL_ATTEMPTS && !matches!(key.0, MissingStage | StrayData) && is_old(key)
        });
        self.node.unhealed = failed.map(|(key, _)| key.clone()).collect();
    }

    fn fault_since(&self, key: &Key) -> Option<Time> {
        self.symptom_since(key).or_else(|| Some(self.node.observed.get(key)?.1))
    }

    /// When a repair may start, if it need not wait for the grace.
    pub(super) fn prompt_start(&self, candidate: &Candidate) -> Option<Time> {
        let (node, key) = (&self.node, &candidate.key);
        let wait = node.config.repairs.heal_after.filter(|_| candidate.remedy.is_prompt())?;
        let since = self.fault_since(key)?;
        // kubelet removes a volume's record right after it has had the volume unmounted.
        let has_record = |dir| node.recorded.get(dir).is_some_and(|entry| entry.fault.is_none());
        if !key.1.dir().is_none_or(has_record) {
            return None;
        }
        let is_refused = node.holds_up_a_start(&key.1);
        // A manifest need have no status.
        let is_in_use = |pod: &Pod| {
            pod.life == Life::Active && (is_refused || node.manages() || node.runs(pod))
        };
        let needed = match (&candidate.uid, &candidate.volume) {
            (Some(uid), _) => node.desired.pod(uid).is_some_and(is_in_use),
            (None, id) => {
                id.iter().flat_map(|id| node.desired.wants_of(id)).any(|it| is_in_use(it.pod))
            }
        };
        let is_sequel = self.repairs.sequels.contains_key(&(candidate.subject(), key.0));
        needed.then(|| if is_refused || is_sequel { since } else { since + wait })
    }

    /// Notes which faults a repair that has just acted leaves for the next one.
    pub(super) fn expect_sequels(&mut self, now: Time, candidate: &Candidate) {
        let (node, sequels) = (&self.node, &mut self.repairs.sequels);
        sequels.remove(&(candidate.subject(), candidate.key.0));
        let kinds: &[_] = match (candidate.remedy, candidate.key.0) {
            (Remedy::Republish, MissingMount) => &[StaleContainer],
            (Remedy::Heal, DeadMount) | (Remedy::Republish, WrongDevice) | (Remedy::Rescue, _) => {
                &[MissingMount, StaleContainer]
            }
            _ => return,
        };
        let shared = candidate.volume.iter().filter(|_| candidate.dir.pod().is_none());
        let sharers = shared.flat_map(|id| node.desired.wants_of(id));
        let subjects = sharers.map(|it| VolumeDir::Pod(it.pod.info.uid.clone()));
        for subject in subjects.chain([candidate.subject()]) {
            sequels.extend(kinds.iter().map(|&kind| ((subject.clone(), kind), now + SEQUEL)));
        }
    }
}
