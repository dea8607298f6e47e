//! Keeps a finding for each refused or warned container, for as long as its volume's fault stands.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use mountwarden_audit::{Auditor, BindState, RuntimeContainer};
use mountwarden_core::{AuditReport, Observation, Severity};
use mountwarden_node::{NodeState, StartDecision, StartResult};

/// How long a pod that is not in the list of pods keeps a finding after kubelet's last attempt.
const UNLISTED: Duration = Duration::from_secs(60);
const MOST: usize = 1024;

#[derive(Default)]
pub(crate) struct Findings {
    /// The last decision for each source, and when it came.
    decisions: BTreeMap<PathBuf, (StartDecision, Instant)>,
    reported: Vec<Observation>,
}

impl Findings {
    pub(crate) fn note(&mut self, decision: &StartDecision) {
        let has_room = self.decisions.len() < MOST || self.decisions.contains_key(&decision.source);
        if matches!(decision.result, StartResult::Warned | StartResult::Refused) && has_room {
            self.decisions.insert(decision.source.clone(), (decision.clone(), Instant::now()));
        }
    }

    /// These containers exist, so an earlier refusal no longer says that their data is safe.
    pub(crate) fn created(&mut self, containers: &[RuntimeContainer]) {
        for bind in containers.iter().flat_map(|container| &container.binds) {
            if self
                .decisions
                .get(&bind.source)
                .is_some_and(|(it, _)| it.result == StartResult::Refused)
            {
                self.decisions.remove(&bind.source);
            }
        }
    }

    /// Judges each volume again, and returns a report if that differs from the last.
    pub(crate) fn poll(&mut self, state: &NodeState, auditor: &Auditor) -> Option<AuditReport> {
        let mut seen = Vec::new();
        self.decisions.retain(|source, (decision, at)| {
            let is_wanted = match state.reconciler.listed_pod(&decision.pod) {
                Some(pod) => pod.needs_volumes(),
                None => {
                    state.reconciler.known_pod(&decision.pod).is_none() && at.elapsed() < UNLISTED
                }
            };
            let judge = |path: &PathBuf| auditor.judge_bind(state.view(), path, None);
            let BindState::Faulty(fault) = judge(source) else { return false };
            // kubelet's bind of a subPath stays bare until its next attempt, though the volume is back.
            let is_back = matches!(judge(&fault.path), BindState::Sound);
            if !is_wanted || is_back {
                return false;
            }
            // A refusal has kept the data safe. The volume's own finding says how grave the fault is.
            let is_refused = decision.result == StartResult::Refused;
            let severity = Some(if is_refused { Severity::Warning } else { Severity::Critical });
            let message = decision.message.clone();
            seen.push(Observation { message, severity, server: None, ..fault.volume });
            true
        });
        (seen != self.reported).then(|| {
            self.reported.clone_from(&seen);
            AuditReport { scope: "start gate".into(), observations: seen }
        })
    }
}
