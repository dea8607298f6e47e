//! `clear` removes what is left of a pod that is gone, where nothing is mounted.
//!
//! kubelet needs the record for as long as it remembers the volume: without it, its unmount fails
//! for good. So the record goes only when the driver has been seen to unpublish the volume, and
//! kubelet has had a whole grace since then to do the same, and shows no sign of being at it.

use super::*;
use crate::{Call, VolumeDir, store::Phase};

pub(super) struct Clear;

impl Repair for Clear {
    fn terms(&self) -> Terms {
        Terms {
            name: "clear",
            deed: "clear the leftover",
            opt_in: false,
            pacing: Pacing::Batched,
            tears_down: true,
            reads_record: true,
            is_prompt: false,
        }
    }

    fn expects(&self, node: &WorldState, candidate: &Candidate) -> Expected {
        match (
            candidate.uid.clone(),
            candidate.volume.clone().filter(|id| !node.desired.is_wanted(id)),
        ) {
            (Some(uid), Some(volume)) => Expected::Released(uid, volume),
            (Some(uid), None) => Expected::Gone(uid),
            (None, _) => Expected::Nothing,
        }
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold> {
        let dir = &candidate.dir;
        checks::no_stray_data(node, &candidate.key.1)?;
        let unpublished = node.recorded.get(dir).is_some_and(|entry| entry.phase == Phase::Down);
        if unpublished && is_last_record(node, dir) {
            return Err(Hold::LastRecord);
        }
        checks::not_in_use(node, candidate)?;
        checks::plannable(node, dir, now)?;
        // While the driver is away, kubelet can't take its turn.
        candidate.volume.iter().try_for_each(|volume| checks::driver_registered(node, volume))
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        let (node, dir) = (turn.node, &turn.candidate.dir);
        let unpublished = node.recorded.get(dir).is_some_and(|entry| entry.phase == Phase::Down);
        if turn.verified == Verified::Inspected && (unpublished || turn.manual) {
            let pods = Vec::from_iter(turn.candidate.uid.clone());
            return Ok(Next::Step(Step::CheckKubeletDone(pods), Verified::Checked));
        }
        Ok(match turn.planned()? {
            Some((Step::Remove(_), _)) if turn.acted && !turn.manual => Next::End,
            Some((Step::Remove(_), _)) if is_last_record(node, dir) => Next::End,
            Some((Step::Prepare { rescue, .. }, grants)) => Next::Step(
                Step::Prepare { record: restore::record(node, dir)?, rescue, subdir: None },
                grants,
            ),
            Some((
                step @ (Step::CheckCgroupEmpty
                | Step::Unmap
                | Step::Call(Call::Unpublish(_))
                | Step::Remove(_)),
                grants,
            )) => Next::Step(step, grants),
            _ => Next::End,
        })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, _: &Present<'_>) -> Verdict {
        let Candidate { dir, key, .. } = &applied.candidate;
        if node.recorded.get(dir).is_none() {
            Verdict::Cured
        } else if node.lists_all_pods() && !node.has_fault(key) {
            Verdict::Failed("the directory is in use again".into())
        } else {
            Verdict::Unfinished
        }
    }
}

/// Whether this is the only pod record of a volume that is still staged. A kubelet that restarts
/// finds the stage through it, and in no other way.
fn is_last_record(node: &WorldState, dir: &VolumeDir) -> bool {
    let Some(id) = node.volume_at(dir) else { return false };
    let sound = |other: &VolumeDir| node.recorded.get(other).is_some_and(|it| it.fault.is_none());
    node.recorded.stages_of(id).any(|stage| node.mounted.occupies(stage))
        && !node.recorded.targets_of(id).any(|other| other != dir && sound(other))
}
