//! `heal` gives a running pod a dead FUSE or network volume back.
//!
//! It is three repairs, each for the finding that the one before leaves. For `dead-mount` it takes
//! the dead mounts off the host. `republish` then mends the `missing-mount`. For `stale-container`
//! it puts the fresh mount into the containers. So an agent that starts in between needs no memory
//! to go on. The driver is never asked to unpublish or unstage, since some then delete the target.

use std::{path::PathBuf, time::Duration};

use super::*;
use crate::{
    FindingKind::{DeadMount, HungMount, MissingMount, StaleContainer, WrongDevice},
    Life, Location, PluginSource, PodDetails, Position, VolumeDir,
};

/// How long the new mount must stay free of faults. A probe and a scan follow it at once.
const SETTLING: Duration = Duration::from_secs(1);
/// How long the containers' scan gets to show that they are healed.
const RESCAN: Duration = Duration::from_secs(5);

pub(super) struct Heal;

impl Repair for Heal {
    fn terms(&self) -> Terms {
        Terms {
            name: "heal",
            deed: "replace the mount",
            opt_in: true,
            pacing: Pacing::Batched,
            tears_down: false,
            reads_record: false,
            is_prompt: true,
        }
    }

    fn expects(&self, _: &WorldState, candidate: &Candidate) -> Expected {
        candidate.uid.clone().map_or(Expected::Nothing, Expected::Active)
    }

    fn check(&self, node: &WorldState, candidate: &Candidate, _: Time) -> Result<(), Hold> {
        let key = &candidate.key;
        check_healable(node, key)?;
        checks::no_stray_data(node, &key.1)?;
        if key.0 == StaleContainer {
            let has = |kind| node.has_fault(&(kind, key.1.clone()));
            let mut mounts =
                key.1.dir().into_iter().flat_map(|it| node.mounted.at(it, Position::At));
            return match (
                has(DeadMount),
                has(WrongDevice) || mounts.any(|it| it.bare_stage.is_some()),
            ) {
                (true, _) => Err(Hold::Changing),
                (_, true) => Err(Hold::BareBind),
                _ => Ok(()),
            };
        }
        // A dead mount keeps a container from starting, which a bare directory does not. So nothing
        // may be known to hold up the republish of any of the volume's pods.
        if key.1.dir().is_some_and(|dir| node.want_at(dir).is_none()) {
            return Err(Hold::UnknownVolume);
        }
        candidate.volume.iter().try_for_each(|id| checks::driver_registered(node, id))?;
        Candidate { key: (MissingMount, key.1.clone()), ..candidate.clone() }.check_scope(node)?;
        for dir in targets(node, candidate) {
            let location = Location::VolumeDir(dir.clone());
            checks::no_stray_data(node, &location)?;
            republish::check_label(node, dir)?;
            check_healable(node, &(StaleContainer, location))?;
            if node.mounted.has(dir, Position::Below) {
                return Err(Hold::Stacked);
            }
        }
        Ok(())
    }

    fn next(&self, turn: &Turn<'_>) -> Result<Next, Hold> {
        let (node, candidate) = (turn.node, turn.candidate);
        let step = match node.pod_and_volume_name(&candidate.key) {
            _ if turn.acted => return Ok(Next::End),
            None => return Ok(Next::End),
            Some((pod, name)) if candidate.key.0 == StaleContainer => {
                Step::HealContainers(Box::new(pod.clone()), name.into())
            }
            Some(_) => Step::UnmountDead(suspects(node, candidate)),
        };
        Ok(Next::Step(step, Verified::None))
    }

    fn verdict(&self, node: &WorldState, applied: &Applied, present: &Present<'_>) -> Verdict {
        let (key, now) = (&applied.candidate.key, present.now);
        let stands = |kind| node.has_fault(&(kind, key.1.clone()));
        let is_dead_again = node.observed.get(key).is_some_and(|(_, since)| *since > applied.at);
        let deadline =
            applied.at + if stands(key.0) { RESCAN } else { node.config.grace.max(RESCAN) };
        match [key.0, MissingMount, StaleContainer].into_iter().find(|&kind| stands(kind)) {
            _ if key.0 == DeadMount && is_dead_again => {
                Verdict::Failed("the new mount is dead too".into())
            }
            Some(_) if now < deadline => Verdict::Pending(Some(deadline)),
            Some(kind) => Verdict::Failed(format!("the volume still has {}", kind.name())),
            None if key.0 == DeadMount && now < applied.at + SETTLING => {
                Verdict::Pending(Some(applied.at + SETTLING))
            }
            None => Verdict::Cured,
        }
    }
}

/// Whether `heal` stands a chance. If not, `evict` has its turn where it is allowed.
pub(super) fn can_help(node: &WorldState, key: &Key) -> bool {
    check_healable(node, key).is_ok()
}

/// A volume's pods are healed together, so the repair of a dead mount runs at the stage. The
/// containers of one pod are entered one after another.
pub(super) fn dir_of(node: &WorldState, key: &Key) -> Option<VolumeDir> {
    let (pod, _) = node.pod_and_volume_name(key).filter(|(pod, _)| pod.life == Life::Active)?;
    let mut stages = node.subjects(key).1.into_iter().flat_map(|id| node.recorded.stages_of(id));
    let dir = stages.find(|stage| node.mounted.holds_volume(stage)).or(key.1.dir());
    let own = VolumeDir::Pod(pod.info.uid.clone());
    Some(dir.filter(|_| key.0 == DeadMount).cloned().unwrap_or(own))
}

fn check_healable(node: &WorldState, key: &Key) -> Result<(), Hold> {
    let (pod, name) = node.pod_and_volume_name(key).ok_or(Hold::Changing)?;
    let seen = node.observed.get(key).map(|(seen, _)| seen);
    // A local volume is a bind of one of the node's own mounts, which is not the agent's to mend.
    let is_remountable = |(_, spec): (_, &crate::PluginSpec)| {
        matches!(spec.source, Some(PluginSource::Nfs { .. } | PluginSource::Flex { .. }))
    };
    match seen {
        _ if key.0 == HungMount => Err(Hold::Hung),
        Some(seen) if key.0 == DeadMount && seen.server.is_none() => Err(Hold::BlockFilesystem),
        Some(seen)
            if key.0 == DeadMount
                && seen.plugin.is_some()
                && !node.mountable_plugin(&pod.info.uid, name).is_some_and(is_remountable) =>
        {
            Err(Hold::OtherPlugin)
        }
        _ if pod.details.runtime_class.as_deref().is_some_and(PodDetails::names_a_sandbox) => {
            Err(Hold::Sandboxed)
        }
        _ => match pod.uses_of(name).find(|(_, mount)| mount.is_bidirectional) {
            Some((container, _)) => Err(Hold::Bidirectional(container.name.clone())),
            None => Ok(()),
        },
    }
}

/// The CSI targets that are healed together. Those of pods that are ending are kubelet's to unmount.
fn targets<'a>(node: &'a WorldState, candidate: &'a Candidate) -> Vec<&'a VolumeDir> {
    let is_active =
        |dir: &&VolumeDir| node.want_at(dir).is_some_and(|it| it.pod.life == Life::Active);
    match (&candidate.dir, &candidate.volume) {
        (VolumeDir::Stage(_), Some(id)) => node.recorded.targets_of(id).filter(is_active).collect(),
        _ => Vec::from_iter(candidate.key.1.dir()),
    }
}

/// The paths whose mounts may be dead with this one: subPath binds first, and the global mount last.
fn suspects(node: &WorldState, candidate: &Candidate) -> Vec<PathBuf> {
    let mounted = &node.mounted;
    let at = |dir, position| mounted.at(dir, position).map(|mount| mount.path.clone());
    let id = node.observed.get(&candidate.key).and_then(|(seen, _)| seen.mount);
    let mut paths = Vec::new();
    if let Some(own) = id.and_then(|id| mounted.other(id)) {
        let of_pod = candidate.uid.iter().flat_map(|uid| mounted.of_pod(uid));
        let subpaths = of_pod.filter_map(|id| mounted.get(id)).filter(|it| {
            it.position == Position::SubPath && it.content.device == own.content.device
        });
        paths.extend(subpaths.map(|it| it.path.clone()).chain([own.path.clone()]));
        paths.extend(mounted.global_showing(&own.content).map(|it| it.path.clone()));
    } else if candidate.key.1.dir().is_none() {
        paths.extend(id.and_then(|id| mounted.get(id)).map(|subpath| subpath.path.clone()));
    }
    for dir in targets(node, candidate) {
        paths.extend(at(dir, Position::SubPath).chain(at(dir, Position::At)));
    }
    if let stage @ VolumeDir::Stage(_) = &candidate.dir {
        paths.extend(at(stage, Position::Below).chain(at(stage, Position::At)));
    }
    paths.dedup();
    paths
}
