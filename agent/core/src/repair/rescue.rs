//! `rescue` moves a bare volume's directory that holds files out of the way of other repairs.
//!
//! The directory is renamed whole. A container that has it bound goes on writing there, so nothing
//! that it has written or writes later is lost.

use super::*;

pub(super) struct Rescue;

impl Repair for Rescue {
    fn terms(&self) -> Terms {
        Terms {
            name: "rescue",
            deed: "move the files to the root's directory `rescued`",
            opt_in: true,
            pacing: Pacing::Batched,
            tears_down: false,
            reads_record: false,
            is_prompt: true,
        }
    }

    fn expects(&self, _: &WorldState, _: &Candidate) -> Expected {
        Expected::Nothing
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        let mount = node.observed.get(&candidate.key).and_then(|(seen, _)| seen.mount);
        mount.map_or(Ok(()), |_| Err(Hold::Covered))
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        let step = Step::Rescue(turn.candidate.key.1.clone());
        Ok(if turn.acted { Next::End } else { Next::Step(step, Verified::None) })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding_for(node, present.now, Duration::ZERO)
    }
}
