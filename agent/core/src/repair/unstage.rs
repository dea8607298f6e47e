//! `unstage` has the driver take down a global mount that kubelet has forgotten.

use super::*;
use crate::{Call, VolumeDir};

pub(super) struct Unstage;

impl Repair for Unstage {
    fn terms(&self) -> Terms {
        Terms {
            name: "unstage",
            deed: "have the driver unstage it",
            opt_in: true,
            pacing: Pacing::OneAtATime,
            tears_down: true,
            reads_record: true,
            is_prompt: false,
        }
    }

    fn expects(&self, node: &WorldState, candidate: &Candidate) -> Expected {
        let pods = node.desired.all().map(|pod| pod.info.uid.clone()).collect();
        candidate.volume.clone().map_or(Expected::Nothing, |id| Expected::Unused(id, pods))
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold> {
        let dir = &candidate.dir;
        checks::not_in_use(node, candidate)?;
        checks::no_propagation(node, checks::mounts_of(node, dir))?;
        checks::plannable(node, dir, now)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        // A kubelet that still has one of these pods takes the volume to be staged.
        if turn.verified == Verified::Inspected {
            let targets =
                turn.candidate.volume.iter().flat_map(|id| turn.node.recorded.targets_of(id));
            let pods = targets.filter_map(VolumeDir::pod).cloned().collect();
            return Ok(Next::Step(Step::CheckKubeletDone(pods), Verified::Checked));
        }
        Ok(match turn.planned()? {
            // A pod may have written to the bare staging directory through a bind of it, and the
            // driver may erase that directory.
            Some((Step::Prepare { .. }, grants)) => {
                let record = restore::record(turn.node, &turn.candidate.dir)?;
                Next::Step(Step::Prepare { record, rescue: true, subdir: None }, grants)
            }
            Some((step @ (Step::Call(Call::Unstage(_)) | Step::Remove(_)), grants)) => {
                Next::Step(step, grants)
            }
            _ => Next::End,
        })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding(node, present.now)
    }
}
