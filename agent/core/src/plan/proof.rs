//! The proofs that teardown takes. Their fields are private, so only the checks here make them.

use super::{Clearance, Wait};
use crate::{
    Life, Pod, Site,
    node::Node,
    store::{Entry, Listing},
};

/// The pod list is complete, and no pod on it wants what is at the site, or could.
pub(crate) struct Unwanted(());

/// As [`Unwanted`], and none of the pod's processes lives.
pub(super) struct Released(());

impl Unwanted {
    /// For a site that serves no resolved wish.
    pub(crate) fn prove(node: &Node, site: &Site, entry: &Entry) -> Result<Self, Wait> {
        match &node.desired.listing {
            Listing::Complete => {}
            Listing::Awaited => return Err(Wait::PodList("it has not been read yet".into())),
            Listing::Incomplete(why) => return Err(Wait::PodList(why.clone())),
        }
        match site.pod() {
            Some(uid) => match node.desired.pod(uid) {
                Some(pod) => Self::by_pod(pod, site),
                None if node.desired.known(uid).is_some() => Ok(Self(())),
                None => Self::by_absence(node, entry),
            },
            None => Self::by_claims(node, entry),
        }
    }

    fn by_pod(pod: &Pod, site: &Site) -> Result<Self, Wait> {
        if !pod.needs_volumes() {
            Ok(Self(()))
        } else if pod.running || pod.life == Life::Static || matches!(site, Site::Pod(_)) {
            Err(Wait::Needed)
        } else if pod.volumes.iter().all(|volume| volume.is_resolved()) {
            // Only a manifest can be edited so as to drop a volume.
            Ok(Self(()))
        } else {
            Err(Wait::Unresolved)
        }
    }

    fn by_absence(node: &Node, entry: &Entry) -> Result<Self, Wait> {
        match (&entry.node, &node.config.node) {
            (Some(theirs), Some(ours)) if theirs != ours => Err(Wait::OtherNode(theirs.clone())),
            _ => Ok(Self(())),
        }
    }

    fn by_claims(node: &Node, entry: &Entry) -> Result<Self, Wait> {
        let volume = entry.volume().and_then(|id| node.volumes.get(id));
        match node.desired.unread_claim(volume.and_then(|volume| volume.claim.as_ref())) {
            Some(claim) => Err(Wait::Claim(claim.clone())),
            None if node.desired.has_unread_inline_volume() => Err(Wait::UnreadVolume),
            None => Ok(Self(())),
        }
    }

    /// For a target that holds a bind of a bare staging directory, which is nobody's volume.
    pub(super) fn bare_bind(pod: &Pod) -> Result<Self, Wait> {
        if pod.running { Err(Wait::WrongDevice) } else { Ok(Self(())) }
    }

    /// For a stage that no longer shows its volume to anybody.
    pub(super) fn dead_stage() -> Self {
        Self(())
    }

    /// `None` until a census has just found the pod's cgroup empty.
    pub(super) fn vacated(self, clearance: Clearance) -> Option<Released> {
        use Clearance::{ToTearDown, Unmapped, Vacant};
        matches!(clearance, Vacant | Unmapped | ToTearDown).then_some(Released(()))
    }
}
