//! Checks that several repairs make.

use super::{Candidate, Hold};
use crate::{
    FindingKind, Location, Position, Time, VolumeDir, VolumeId,
    plan::{Verified, Wait, plan},
    world::WorldState,
};

/// Files in the volume's place would be covered by a mount, or erased by the driver.
pub(super) fn no_stray_data(node: &WorldState, location: &Location) -> Result<(), Hold> {
    let strays = node.observed.get(&(FindingKind::StrayData, location.clone()));
    strays.map_or(Ok(()), |_| Err(Hold::StrayData))
}

/// A process that holds the mount makes kubelet's unmount fail too, and puts kubelet in backoff.
pub(super) fn no_holder(node: &WorldState, candidate: &Candidate) -> Result<(), Hold> {
    if node.observed.has_holder(&candidate.key) { Err(Hold::Held) } else { Ok(()) }
}

/// Unmounting any of these mounts must take no other volume's mount along.
pub(super) fn no_propagation(
    node: &WorldState,
    mut ids: impl Iterator<Item = u64>,
) -> Result<(), Hold> {
    let peer = ids.find_map(|id| node.mounted.unmount_propagates_to(id));
    peer.map_or(Ok(()), |path| Err(Hold::Propagates(path.into())))
}

/// The ids of all mounts in a volume's directory, and of its subPath binds.
pub(super) fn mounts_of<'a>(node: &'a WorldState, dir: &'a VolumeDir) -> impl Iterator<Item = u64> {
    use Position::*;
    let all = [At, Below, SubPath, DeviceMap, Hidden].into_iter();
    all.flat_map(|position| node.mounted.at(dir, position)).map(|mount| mount.id)
}

pub(super) fn driver_registered(node: &WorldState, volume: &VolumeId) -> Result<(), Hold> {
    let registered = node.drivers.get(&volume.driver).is_some_and(|driver| driver.present);
    if registered { Ok(()) } else { Err(Wait::Driver(volume.driver.clone()).into()) }
}

/// Whatever would make `manage` wait in this directory holds a repair too.
pub(super) fn plannable(node: &WorldState, dir: &VolumeDir, now: Time) -> Result<(), Hold> {
    Ok(plan(node, dir, Verified::CgroupEmpty, now).map(drop)?)
}

/// A volume in `volumesInUse` is one that kubelet has not finished with, unless it is listed for
/// another pod's sake.
pub(super) fn not_in_use(node: &WorldState, candidate: &Candidate) -> Result<(), Hold> {
    let unwanted = candidate.volume.as_ref().filter(|id| !node.desired.is_wanted(id));
    let listed = unwanted.is_some_and(|id| node.in_use.contains(id));
    if listed { Err(Hold::InUse) } else { Ok(()) }
}
