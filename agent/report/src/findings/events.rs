//! Puts findings where people look first: in `kubectl describe`.

use std::{collections::BTreeMap, time::Duration};

use mountwarden_core::{FindingKind, Severity};
use mountwarden_kube::Involved;
use mountwarden_node::{Event, NodeState, Subscriber, TrackedFinding};
use tokio::time::Instant;

use super::message;

/// The API server drops an Event an hour after its last write.
const RENEWAL: Duration = Duration::from_secs(20 * 60);

/// Writes one Warning Event for each finding above a notice, and one Normal Event when it clears.
#[derive(Default)]
pub struct FindingEvents {
    /// The Warning of each such finding that stands, by its id.
    standing: BTreeMap<String, Warning>,
    next_renewal: Option<Instant>,
}

struct Warning {
    involved: Involved,
    reason: String,
    text: String,
    facts: [(&'static str, String); 3],
}

impl Warning {
    fn send(&self, state: &NodeState, id: &str) {
        state.source.note_finding(
            self.involved.clone(),
            true,
            &self.reason,
            &self.text,
            id,
            &self.facts,
        );
    }
}

impl Subscriber for FindingEvents {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        match event {
            // The last run has written the Event of a finding that began then. But a container that
            // it refused may have started since, while no gate was there.
            Event::Raised(tracked) => {
                let is_start = tracked.finding.kind == FindingKind::UnsafeStart;
                self.add(state, tracked, tracked.began.is_some() || is_start);
            }
            Event::Worsened(tracked) => self.add(state, tracked, true),
            Event::Cleared(tracked) if self.standing.remove(&tracked.id).is_some() => {
                let (kind, id, path) = (tracked.finding.kind, &tracked.id, tracked.path.display());
                let text = format!("{} {id} at {path} has cleared", kind.name());
                state.source.note_finding(
                    involved(state, tracked),
                    false,
                    &format!("{kind:?}Cleared"),
                    &text,
                    id,
                    &[],
                );
            }
            Event::Polled(..) if self.next_renewal.is_some_and(|due| due <= Instant::now()) => {
                self.standing.iter().for_each(|(id, warning)| warning.send(state, id));
                self.next_renewal = (!self.standing.is_empty()).then(|| Instant::now() + RENEWAL);
            }
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.next_renewal
    }
}

impl FindingEvents {
    fn add(&mut self, state: &NodeState, tracked: &TrackedFinding, sends_now: bool) {
        let kind = tracked.finding.kind;
        if tracked.finding.severity == Severity::Notice {
            return;
        }
        // With the same text, a finding that has worsened keeps its one Event.
        let text = match self.standing.remove(&tracked.id) {
            Some(earlier) => earlier.text,
            None => format!("{}. {}", message(state, tracked), kind.advice()),
        };
        let facts = [
            ("kind", kind.name().into()),
            ("severity", tracked.finding.severity.name().into()),
            ("path", tracked.path.display().to_string()),
        ];
        let warning = Warning {
            involved: involved(state, tracked),
            reason: format!("{kind:?}"),
            text,
            facts,
        };
        if sends_now {
            warning.send(state, &tracked.id);
        }
        self.standing.insert(tracked.id.clone(), warning);
        self.next_renewal.get_or_insert_with(|| Instant::now() + RENEWAL);
    }
}

/// Nobody describes a pod that is gone, so its claim or the Node stands in.
fn involved(state: &NodeState, TrackedFinding { finding, .. }: &TrackedFinding) -> Involved {
    match (finding.uid.as_ref().and_then(|uid| state.reconciler.listed_pod(uid)), &finding.claim) {
        (Some(pod), _) => Some(&*pod.info).into(),
        (None, Some(claim)) => Involved::Claim(claim.clone()),
        (None, None) => Involved::Node,
    }
}
