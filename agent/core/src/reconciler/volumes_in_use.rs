//! Keeps the Node's `volumesInUse` around a volume's whole stay, so that it is never detached while
//! mounted: listed before its first step, and withdrawn after its last.

use super::Reconciler;
use crate::{Action, VolumeId, store::Listing, world::Attachment};

impl Reconciler {
    /// Lists or withdraws a volume, and forgets one of which nothing is left.
    pub(super) fn update_in_use(&mut self, id: &VolumeId) {
        let node = &self.node;
        let Some(volume) = node.volumes.get(id) else { return };
        let present =
            node.desired.is_wanted(id) || node.recorded.has_volume(id) || self.busy.contains(id);
        let listed = matches!(volume.attachment, Attachment::Listed(_));
        let attachable = volume.attachment == Attachment::Unlisted;
        match (present, listed) {
            (true, false) if attachable => self.list(id, true),
            (true, _) => {}
            (false, true) if self.may_be_here(id) => {
                _ = self.awaiting_withdrawal.insert(id.clone())
            }
            (false, _) => {
                if listed {
                    self.list(id, false);
                }
                if let Some(volume) = self.node.volumes.remove(id) {
                    self.node.hashed_stages.remove(&volume.hashed_stage);
                }
            }
        }
    }

    /// Whether a volume that nothing names could still be wanted or mounted under another name.
    fn may_be_here(&self, id: &VolumeId) -> bool {
        let node = &self.node;
        let claim = node.volumes.get(id).and_then(|volume| volume.claim.as_ref());
        let unnamed_mount = || node.mounted.dirs().any(|dir| node.volume_at(dir).is_none());
        node.desired.listing != Listing::Complete
            || node.desired.unread_claim(claim).is_some()
            || claim.is_none() && unnamed_mount()
    }

    pub(super) fn list(&mut self, id: &VolumeId, listed: bool) {
        if let Some(volume) = self.node.volumes.get_mut(id) {
            volume.attachment =
                if listed { Attachment::Listed(None) } else { Attachment::Unlisted };
        }
        if self.node.manages() {
            self.actions.push(Action::InUse(id.clone(), listed));
        }
    }
}
