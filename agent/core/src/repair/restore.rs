//! `restore` writes a `vol_data.json` again, without which kubelet can't unmount the volume.

use super::*;
use crate::{Position, Record, RecordFault, VolumeDir};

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
            is_prompt: false,
        }
    }

    fn expects(&self, _: &WorldState, _: &Candidate) -> Expected {
        Expected::Nothing
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        record(node, &candidate.dir).map(drop)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        if turn.acted {
            return Ok(Next::End);
        }
        Ok(Next::Step(Step::Restore(record(turn.node, &turn.candidate.dir)?), Verified::None))
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding(node, present.now)
    }
}

/// Whether a bad record is worth restoring. One of a pod that is gone, with no mount, is not.
pub(super) fn is_needed(node: &WorldState, dir: &VolumeDir) -> bool {
    let Some(entry) = node.recorded.get(dir) else { return false };
    let needed = node.mounted.occupies(dir)
        || node.want_at(dir).is_some()
        || dir.pod().is_some_and(|uid| node.desired.pod(uid).is_some());
    needed && entry.identity().is_some() && !matches!(entry.fault, Some(RecordFault::Unreadable(_)))
}

/// The record that any repair may write in a directory whose volume is known.
pub(super) fn record(node: &WorldState, dir: &VolumeDir) -> Result<Record, Hold> {
    let known = node.recorded.get(dir).and_then(|entry| entry.identity());
    with_label(node, dir, known.ok_or(Wait::Anonymous)?.clone())
}

/// Gives a record the SELinux label that kubelet mounted its volume with.
///
/// A kubelet that restarts unmounts a volume whose recorded label is not the one that it wants.
/// Which volumes get a label depends on kubelet's feature gates, so its own records outrank the
/// pod's spec.
pub(super) fn with_label(
    node: &WorldState,
    dir: &VolumeDir,
    mut record: Record,
) -> Result<Record, Hold> {
    let sound =
        |dir: &VolumeDir| node.recorded.get(dir).filter(|it| it.fault.is_none())?.identity();
    if let Some(own) = sound(dir) {
        return Ok(own.clone());
    }
    // The pods of a volume that is not staged have a mount each, and so can have a label each.
    let id = record.volume.clone();
    let is_staged = node.recorded.stages_of(&id).next().is_some()
        && node.drivers.get(&id.driver).is_none_or(|driver| driver.can.stage);
    let targets = || node.recorded.targets_of(&id).filter(|_| is_staged);
    let kin = || node.recorded.stages_of(&id).chain(targets()).chain([dir]);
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
