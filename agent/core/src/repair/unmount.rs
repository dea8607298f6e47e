//! `unmount` takes down an orphan's mount of a plugin that has no driver to ask, such as NFS.

use super::*;
use crate::{Location, Owner};

pub(super) struct Unmount;

impl Repair for Unmount {
    fn terms(&self) -> Terms {
        Terms {
            name: "unmount",
            deed: "unmount it",
            opt_in: false,
            pacing: Pacing::OneAtATime,
            tears_down: true,
            reads_record: false,
            is_prompt: false,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Gone)
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        let seen = node.observed.get(&candidate.key).and_then(|(seen, _)| seen.mount);
        // The auditor's view can be behind the table, so another mount may be on top by now.
        let id = seen.filter(|&id| node.mounted.is_on_top(id)).ok_or(Hold::Changing)?;
        checks::no_stray_data(node, &candidate.key.1)?;
        checks::no_propagation(node, [id].into_iter())?;
        check_not_last_bind(node, id)?;
        checks::no_holder(node, candidate)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        Ok(match &turn.candidate.key.1 {
            Location::Path(_) if !turn.acted && turn.verified != Verified::CgroupEmpty => {
                Next::Step(Step::CheckCgroupEmpty, Verified::CgroupEmpty)
            }
            Location::Path(path) if !turn.acted => {
                Next::Step(Step::Unmount(path.clone()), Verified::None)
            }
            _ => Next::End,
        })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding(node, present.now)
    }
}

/// FC, iSCSI and local volumes have no record. A kubelet that restarts finds their global mount
/// through a pod's bind of it, so one bind stays.
fn check_not_last_bind(node: &WorldState, id: u64) -> Result<(), Hold> {
    let Some(own) = node.mounted.other(id) else { return Ok(()) };
    let Owner::Pod(own_pod) = &own.owner else { return Ok(()) };
    let same = || node.mounted.others_showing(&own.content);
    // Of several orphans the first keeps its bind, so two repairs never count on each other's.
    let stays = |owner: &Owner| match owner {
        Owner::Pod(uid) => uid < own_pod || node.desired.pod(uid).is_some(),
        Owner::Global | Owner::Host => false,
    };
    match node.mounted.global_showing(&own.content) {
        Some(global) if !same().any(|mount| stays(&mount.owner)) => {
            Err(Hold::LastBind(global.path.clone()))
        }
        _ => Ok(()),
    }
}
