//! Reports failed operations and repairs, each in the log and as a Kubernetes Event.

use mountwarden_core::{Action, OperationFailed, Remedy, RepairEvent, RepairState};
use mountwarden_node::{Event, Label, NodeState, Subscriber};
use mountwarden_trace::Escaped;
use tracing::{debug, info, warn};

use crate::findings::path_of;

/// Writes the Events `FailedMount`, `FailedUnmount`, `Evicted`, `Repaired` and `FailedRepair`.
pub struct EventRecorder;

impl Subscriber for EventRecorder {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        let Event::Polled(_, actions) = event else { return };
        for action in actions {
            match action {
                Action::OperationFailed(failure) => report_failure(state, failure),
                Action::Repair(repair) => report_repair(state, repair),
                _ => {}
            }
        }
    }
}

fn report_failure(state: &NodeState, failure: &OperationFailed) {
    let (label, message) = (Label::of(&failure.dir, &state.reconciler), &failure.message);
    if failure.new {
        warn!("{label}: {}", Escaped(message));
    } else {
        debug!("{label}: {}", Escaped(message));
    }
    let reason = if failure.wanted { "FailedMount" } else { "FailedUnmount" };
    let volume = failure.volume.as_ref().map(|volume| format!("volume {volume}: "));
    let message = volume.unwrap_or_default() + message;
    for pod in &failure.pods {
        state.source.event(pod, reason, &message);
    }
}

fn report_repair(state: &NodeState, repair: &RepairEvent) {
    let path = path_of(&state.layout, repair.kind, &repair.location);
    let (what, deed) =
        (format!("{} at {}", repair.kind.name(), path.display()), repair.remedy.deed());
    let (failed, reason, message) = match &repair.state {
        RepairState::Started => return debug!("{}: about to {deed}", Escaped(what)),
        // The others are judged in a moment, or have changed nothing that a person would see.
        RepairState::Applied if repair.remedy != Remedy::Evict => return,
        RepairState::Applied => (false, "Evicted", format!("evicted the pod for {what}")),
        RepairState::Done => {
            let note = repair.note.iter().map(|note| format!("; {note}")).collect::<String>();
            let name = repair.remedy.name();
            (
                false,
                "Repaired",
                format!("repaired {what}: {name} ran to {deed}, and the fault has gone{note}"),
            )
        }
        RepairState::Failed(why) => (
            true,
            "FailedRepair",
            format!("{what} is not repaired by the attempt to {deed}: {why}"),
        ),
    };
    if failed {
        warn!("{}", Escaped(&message));
    } else {
        info!("{}", Escaped(&message));
    }
    state.source.note(repair.pod.as_deref(), failed, reason, &message);
}
