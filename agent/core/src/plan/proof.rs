//! The proofs that teardown takes. Their fields are private, so only the checks here make them.

use super::{Verified, Wait};
use crate::{
    Life, Pod, VolumeDir,
    store::{Entry, Listing},
    world::WorldState,
};

/// The pod list is complete, and no pod on it wants what is at the directory, or could.
pub(crate) struct Unwanted(());

/// The directory is [`Unwanted`], and its pod has no processes.
pub(super) struct Released(());

impl Unwanted {
    /// Call this only when no pod's volume maps to the directory.
    pub(crate) fn prove(node: &WorldState, dir: &VolumeDir, entry: &Entry) -> Result<Self, Wait> {
        match &node.desired.listing {
            Listing::Complete => {}
            Listing::Awaited => return Err(Wait::PodList("it has not been read yet".into())),
            Listing::Incomplete(why) => return Err(Wait::PodList(why.clone())),
        }
        match dir.pod() {
            Some(uid) => match node.desired.pod(uid) {
                Some(pod) => Self::by_pod(pod, dir),
                None if node.desired.known(uid).is_some() => Ok(Self(())),
                None => Self::by_absence(node, entry),
            },
            None => Self::by_claims(node, entry),
        }
    }

    fn by_pod(pod: &Pod, dir: &VolumeDir) -> Result<Self, Wait> {
        if !pod.needs_volumes() {
            Ok(Self(()))
        } else if pod.running || pod.life == Life::Static || matches!(dir, VolumeDir::Pod(_)) {
            Err(Wait::Needed)
        } else if pod.volumes.iter().all(|volume| volume.is_resolved()) {
            // Only a manifest can be edited so as to drop a volume.
            Ok(Self(()))
        } else {
            Err(Wait::Unresolved)
        }
    }

    fn by_absence(node: &WorldState, entry: &Entry) -> Result<Self, Wait> {
        match (&entry.node, &node.config.node) {
            (Some(theirs), Some(ours)) if theirs != ours => Err(Wait::OtherNode(theirs.clone())),
            _ => Ok(Self(())),
        }
    }

    fn by_claims(node: &WorldState, entry: &Entry) -> Result<Self, Wait> {
        let volume = entry.volume().and_then(|id| node.volumes.get(id));
        match node.desired.unread_claim(volume.and_then(|volume| volume.claim.as_ref())) {
            Some(claim) => Err(Wait::Claim(claim.clone())),
            None if node.desired.has_unread_inline_volume() => Err(Wait::UnreadVolume),
            None => Ok(Self(())),
        }
    }

    /// A bind of a bare staging directory is no volume, so it may go once its pod has stopped.
    pub(super) fn bare_bind(pod: &Pod) -> Result<Self, Wait> {
        if pod.running { Err(Wait::WrongDevice) } else { Ok(Self(())) }
    }

    /// A stage whose filesystem is dead serves no pod, so it may go.
    pub(super) fn dead_stage() -> Self {
        Self(())
    }

    /// A target with no mount and a dead stage serves no pod, so it may go while its pod is stopped.
    pub(super) fn on_dead_stage(pod: &Pod) -> Result<Self, Wait> {
        if pod.running { Err(Wait::DeadStage) } else { Ok(Self(())) }
    }

    /// Returns `None` unless the step just before found the pod's cgroup empty.
    pub(super) fn release(self, verified: Verified) -> Option<Released> {
        use Verified::{CgroupEmpty, ToTearDown, Unmapped};
        matches!(verified, CgroupEmpty | Unmapped | ToTearDown).then_some(Released(()))
    }
}
