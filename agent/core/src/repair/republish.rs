//! `republish` has the driver stage and publish a volume that a running pod has lost.

use super::*;
use crate::{Call, DirName, Record};

pub(super) struct Republish;

impl Repair for Republish {
    fn terms(&self) -> Terms {
        Terms {
            name: "republish",
            deed: "have the driver mount it again",
            opt_in: true,
            pacing: Pacing::Batched,
            tears_down: false,
            reads_record: true,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Active)
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold> {
        let dir = &candidate.dir;
        checks::no_stray_data(node, &candidate.key.1)?;
        if let Some(want) = node.want_at(dir) {
            // The call would mount it with the spec's label, and kubelet has used another.
            let asked = Record::from(&**want.spec);
            if restore::with_label(node, dir, asked.clone())?.selinux_label != asked.selinux_label {
                return Err(Hold::OtherLabel);
            }
        }
        checks::plannable(node, dir, now)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        Ok(match turn.planned()? {
            // Staging would cover what lies in its directory, as publishing would.
            Some((Step::Prepare { record, .. }, grants @ Verified::ToSetUp)) => {
                let rescue = !turn.node.mounts_nothing(&record.volume);
                let volume = turn.node.volumes.get(&record.volume);
                // After a restart that is not known. Ceph and Longhorn name it after the handle.
                let by_handle = DirName::new(&record.volume.handle.to_string()).ok();
                let subdir = (volume.and_then(|volume| volume.stage_subdir.clone()))
                    .or_else(|| Some(by_handle?.to_string()))
                    .filter(|_| rescue && turn.candidate.dir.pod().is_none());
                Next::Step(Step::Prepare { record, rescue, subdir }, grants)
            }
            Some((
                step @ (Step::Attach(_)
                | Step::Call(Call::Stage(_) | Call::Publish(..))
                | Step::Map),
                grants,
            )) => Next::Step(step, grants),
            _ => Next::End,
        })
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        applied.awaits_finding(node, present.now)
    }
}
