//! `unpublish` has the driver unmount a volume of a pod that is gone or has ended.
//!
//! It leaves the record, which kubelet may still need. If kubelet has forgotten the volume, the
//! record becomes an `orphan-record` after another grace.

use super::*;
use crate::{Call, FindingKind};

pub(super) struct Unpublish;

impl Repair for Unpublish {
    fn terms(&self) -> Terms {
        Terms {
            name: "unpublish",
            deed: "have the driver unpublish it",
            opt_in: false,
            pacing: Pacing::OneAtATime,
            tears_down: true,
            reads_record: true,
            is_prompt: false,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        match (candidate.key.0, candidate.uid.clone()) {
            (FindingKind::StuckTeardown, Some(uid)) => Expected::Ended(uid),
            (_, Some(uid)) => Expected::Gone(uid),
            (_, None) => Expected::Nothing,
        }
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold> {
        let dir = &candidate.dir;
        checks::no_stray_data(node, &candidate.key.1)?;
        if node.mounted.layers(dir).next().is_some() {
            return Err(Hold::Stacked);
        }
        checks::no_propagation(node, checks::mounts_of(node, dir))?;
        checks::plannable(node, dir, now)?;
        checks::no_holder(node, candidate)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        Ok(match turn.planned()? {
            Some((Step::Prepare { rescue, .. }, grants)) => {
                let record = restore::record(turn.node, &turn.candidate.dir)?;
                Next::Step(Step::Prepare { record, rescue, subdir: None }, grants)
            }
            Some((
                step @ (Step::CheckCgroupEmpty
                | Step::Unmount(_)
                | Step::Unmap
                | Step::Call(Call::Unpublish(_))),
                grants,
            )) => Next::Step(step, grants),
            _ => Next::End,
        })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, _: &Present<'_>) -> Verdict {
        match checks::mounts_of(node, &applied.candidate.dir).next() {
            None => Verdict::Cured,
            Some(_) => Verdict::Failed("the kernel still shows a mount there".into()),
        }
    }
}
