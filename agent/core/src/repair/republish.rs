//! `republish` mounts a volume that a running pod has lost. A CSI volume's driver stages and
//! publishes it, and the agent mounts the other plugins' volumes as kubelet would.

use super::*;
use crate::{
    AtRisk, Call, DirName, FindingKind, Location, PluginMount, Position, Record, VolumeDir,
};

pub(super) struct Republish;

impl Repair for Republish {
    fn terms(&self) -> Terms {
        Terms {
            name: "republish",
            deed: "mount it again",
            opt_in: true,
            pacing: Pacing::Batched,
            tears_down: false,
            reads_record: true,
            is_prompt: true,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Active)
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, now: Time) -> Result<(), Hold> {
        let dir = &candidate.dir;
        checks::no_stray_data(node, &candidate.key.1)?;
        if candidate.key.0 == FindingKind::WrongDevice {
            candidate.volume.iter().try_for_each(|id| checks::driver_registered(node, id))?;
            let bind = bare_bind(node, &candidate.key).map(|(id, _)| id);
            return checks::no_propagation(node, bind.into_iter());
        }
        if candidate.key.1.dir().is_none() {
            return Ok(());
        }
        check_label(node, dir)?;
        checks::plannable(node, dir, now)
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        let (node, key) = (turn.node, &turn.candidate.key);
        if key.0 == FindingKind::WrongDevice {
            return Ok(take_bare_bind(turn));
        }
        if key.1.dir().is_none() {
            let step = plugin_mount(node, key).filter(|_| !turn.acted).map(Step::MountPlugin);
            return Ok(step.map_or(Next::End, |step| Next::Step(step, Verified::None)));
        }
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
        // The volume came back, and has been lost once more.
        let is_new =
            |(key, since): &(Key, Time)| *key == applied.candidate.key && *since > applied.at;
        if present.faults.iter().any(is_new) {
            return Verdict::Cured;
        }
        // The mount shows at once if it does at all, and the next attempt must not wait a grace.
        applied.awaits_finding_for(node, present.now, Duration::ZERO)
    }
}

/// The call would mount it with the spec's label, and kubelet may have used another.
pub(super) fn check_label(node: &WorldState, dir: &VolumeDir) -> Result<(), Hold> {
    let Some(want) = node.want_at(dir) else { return Ok(()) };
    let asked = Record::from(&**want.spec);
    let used = restore::with_label(node, dir, asked.clone())?.selinux_label;
    if used == asked.selinux_label { Ok(()) } else { Err(Hold::OtherLabel) }
}

/// The step that mounts what an in-tree or FlexVolume volume has lost, if the agent can do that.
pub(super) fn plugin_mount(node: &WorldState, key: &Key) -> Option<Box<PluginMount>> {
    let (Location::Path(path), lost) = (&key.1, node.observed.get(key)?.0.lost.as_ref()?) else {
        return None;
    };
    let (pod, spec) = node.mountable_plugin(&lost.pod, &lost.dir)?;
    Some(Box::new(PluginMount::new(pod, spec, Some(path.clone()), lost.had.clone())))
}

/// A bind of the bare staging directory is no volume, and may go if the start gate has kept every
/// container off it. One that ran there could write just before the stage covers its files.
pub(super) fn may_take_bare_bind(node: &WorldState, key: &Key) -> bool {
    let pod = node.subjects(key).0.and_then(|uid| node.desired.pod(uid));
    let is_kept_out = node.holds_up_a_start(&key.1) && pod.is_some_and(|pod| !pod.running);
    is_kept_out
        && node.config.repairs.allow.contains(&Remedy::Republish)
        && node.can_mount_again(key)
}

fn bare_bind<'a>(node: &'a WorldState, key: &'a Key) -> Option<(u64, &'a std::path::Path)> {
    match &key.1 {
        Location::VolumeDir(dir) => {
            let mut mounts = node.mounted.at(dir, Position::At);
            mounts.find(|it| it.bare_stage.is_some()).map(|it| (it.id, &*it.path))
        }
        Location::Path(path) => Some((node.observed.get(key)?.0.mount?, path.as_path())),
    }
    .filter(|(id, _)| node.mounted.is_on_top(*id))
}

/// What is left is a missing mount, which gets a repair of its own at once.
fn take_bare_bind(turn: &Turn<'_>) -> Next {
    match bare_bind(turn.node, &turn.candidate.key).filter(|_| !turn.acted) {
        None => Next::End,
        Some((_, path)) if turn.verified == Verified::Checked => {
            Next::Step(Step::Unmount(path.into()), Verified::None)
        }
        Some((_, path)) => {
            let files =
                AtRisk { empty_dirs: false, stages: Vec::new(), bare_binds: vec![path.into()] };
            Next::Step(Step::CheckFiles(files), Verified::Checked)
        }
    }
}
