//! Applies news from those who look beyond the three stores.

use super::Reconciler;
use crate::{
    Account, FindingKind, Place, PodUid, Site, Stage, Time,
    store::{Entry, Phase, Standing},
};

impl Reconciler {
    pub(super) fn observed(&mut self, now: Time, account: Account) {
        for key in self.node.observed.put(now, account) {
            if let (FindingKind::DeadMount, Place::Site(stage @ Site::Stage(_))) = key {
                self.touch(&stage);
            }
        }
    }

    pub(super) fn processes(&mut self, uid: PodUid, live: bool) {
        self.changed.sites.extend(self.sites_of_pod(&uid));
        self.node.processes.insert(uid, live);
    }

    /// A manager is the only writer of its root, and needs no second look.
    pub(super) fn reread(&mut self, site: Site) {
        if !self.node.manages() {
            self.hasten(&site);
            self.tasks.entry(site).or_default().suspect = true;
        }
    }

    pub(super) fn stage_mounted(&mut self, stage: Stage) {
        let site = Site::from(stage);
        let Some(id) = self.node.recorded.get(&site).and_then(Entry::volume).cloned() else {
            return;
        };
        self.volume_mut(&id).stage_mounts = true;
        if !self.node.mounted.holds_volume(&site)
            && let Some(entry) = self.node.recorded.get_mut(&site)
        {
            (entry.phase, entry.standing) = (Phase::Uncertain, Standing::Missing);
            self.touch(&site);
        }
    }
}
