//! Explains a pod, claim, volume or path from the state, the trace and `/proc`.

mod claim;
mod history;
mod processes;
mod state;
mod subject;

use mountwarden_mounts::Table;
use mountwarden_proto::control::Explanation;
use mountwarden_trace::History;

use self::state::Draft;
use crate::snapshot::Snapshot;

/// Lists up to `length` events. Returns `None` if neither the node nor its trace has the subject.
///
/// It reads files, so call it on a thread that may block.
pub fn explain(
    snapshot: &Snapshot,
    table: &Table,
    trace: &History,
    subject: &[u8],
    length: usize,
) -> Option<Explanation> {
    let mut draft = Draft::new(snapshot, table, subject);
    let unmounted = draft.explanation.volumes.is_empty() && !draft.subject.known;
    let claim =
        unmounted.then(|| claim::find(snapshot, &String::from_utf8_lossy(subject))).flatten();
    history::add(&mut draft, trace, length);
    processes::add(&mut draft);
    let known = !draft.explanation.volumes.is_empty() || draft.subject.known;
    match claim {
        Some(claim) => Some(claim.explain(draft.explanation)),
        None => known.then(|| history::sum_up(draft)),
    }
}
