//! Puts findings where people look first: in `kubectl describe`.

use mountwarden_core::Severity;
use mountwarden_kube::Involved;
use mountwarden_node::{Event, NodeState, Subscriber, TrackedFinding};

use super::message;

/// Writes one Warning Event for each finding above a notice, and one Normal Event when it clears.
pub struct FindingEvents;

impl Subscriber for FindingEvents {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        let (tracked, is_raised) = match event {
            // The last run has written the Event of a finding that began then.
            Event::Raised(tracked) if tracked.began.is_some() => (tracked, true),
            Event::Cleared(tracked) => (tracked, false),
            _ => return,
        };
        if tracked.finding.severity == Severity::Notice {
            return;
        }
        let (kind, id) = (tracked.finding.kind, &tracked.id);
        let (reason, text) = match is_raised {
            true => {
                (format!("{kind:?}"), format!("{}. {}", message(state, tracked), kind.advice()))
            }
            false => {
                let path = tracked.path.display();
                (format!("{kind:?}Cleared"), format!("{} {id} at {path} has cleared", kind.name()))
            }
        };
        state.source.note(involved(state, tracked), is_raised, &reason, &text);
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
