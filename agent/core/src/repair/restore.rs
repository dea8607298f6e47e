//! `restore` writes a `vol_data.json` again, without which kubelet can't unmount the volume.

use super::*;
use crate::{Position, Record, RecordFault, Site};

pub(super) struct Restore;

impl Repair for Restore {
    fn terms(&self) -> Terms {
        Terms {
            name: "restore",
            deed: "write the record again",
            opt_in: false,
            pacing: Pacing::Batched,
            tears_down: false,
            reads_record: true,
        }
    }

    fn expects(&self, _: &Node, _: &Candidate) -> Expected {
        Expected::Nothing
    }

    fn check(&self, node: &Node, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        record(node, &candidate.site).map(drop)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        if turn.acted {
            return Ok(Next::End);
        }
        Ok(Next::Step(Step::Restore(record(turn.node, &turn.candidate.site)?), Clearance::None))
    }

    fn verdict(&self, node: &Node, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding(node, present.now)
    }
}

/// Whether a bad record is worth restoring. One of a pod that is gone, with no mount, is not.
pub(super) fn is_needed(node: &Node, site: &Site) -> bool {
    let Some(entry) = node.recorded.get(site) else { return false };
    let needed = node.mounted.occupies(site)
        || node.want_at(site).is_some()
        || site.pod().is_some_and(|uid| node.desired.pod(uid).is_some());
    needed && entry.identity().is_some() && !matches!(entry.fault, Some(RecordFault::Unreadable(_)))
}

/// The record that any repair may write in a directory whose volume is known.
pub(super) fn record(node: &Node, site: &Site) -> Result<Record, Hold> {
    let known = node.recorded.get(site).and_then(|entry| entry.identity());
    with_label(node, site, known.ok_or(Wait::Anonymous)?.clone())
}

/// Gives a record the SELinux label that kubelet mounted its volume with.
///
/// A kubelet that restarts unmounts a volume whose recorded label is not the one that it wants.
/// Which volumes get a label depends on kubelet's feature gates, so its own records outrank the
/// pod's spec.
pub(super) fn with_label(node: &Node, site: &Site, mut record: Record) -> Result<Record, Hold> {
    let sound = |site: &Site| node.recorded.get(site).filter(|it| it.fault.is_none())?.identity();
    if let Some(own) = sound(site) {
        return Ok(own.clone());
    }
    // The pods of a volume that is not staged have a mount each, and so can have a label each.
    let id = record.volume.clone();
    let is_staged = node.recorded.stages_of(&id).next().is_some()
        && node.drivers.get(&id.driver).is_none_or(|driver| driver.can.stage);
    let targets = || node.recorded.targets_of(&id).filter(|_| is_staged);
    let kin = || node.recorded.stages_of(&id).chain(targets()).chain([site]);
    let mut labels = kin().filter_map(sound).map(|it| &it.selinux_label);
    let mut mounts = kin().flat_map(|it| node.mounted.at(it, Position::At));
    match labels.next() {
        Some(first) if labels.all(|label| label == first) => record.selinux_label = first.clone(),
        Some(_) => return Err(Hold::UnknownLabel),
        None if record.selinux_label.is_some() => {}
        None if mounts.any(|mount| mount.has_context) => return Err(Hold::UnknownLabel),
        None => {}
    }
    Ok(record)
}
