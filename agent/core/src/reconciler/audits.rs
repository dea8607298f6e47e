//! Applies news from those who look beyond the three stores.

use std::collections::BTreeSet;

use super::Reconciler;
use crate::{
    Account, FindingKind, Observation, Place, Pod, PodUid, Site, Stage, Time, VolumeId, Weight,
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

    /// Each volume that no pod here wants and that is not mounted is `stuck-in-use`. A record that
    /// a pod has left is no use of it.
    pub(super) fn volumes_in_use_read(&mut self, now: Time, volumes: BTreeSet<VolumeId>) {
        let node = &self.node;
        let has_unread =
            |pod: &Pod| pod.needs_volumes() && pod.volumes.iter().any(|it| it.is_unread());
        let knows_all = node.lists_all_pods() && !node.desired.all().any(has_unread);
        let is_used = |id: &VolumeId| {
            let mut sites = node.recorded.targets_of(id).chain(node.recorded.stages_of(id));
            node.desired.is_wanted(id) || sites.any(|site| node.mounted.occupies(site))
        };
        let observe = |volume: &VolumeId| {
            let place = Place::Site(Stage::hashed(volume).into());
            let message = "it is in the Node's volumesInUse, and nothing here uses it".into();
            let seen = Observation::new(FindingKind::StuckInUse, place, Weight::Passing, message);
            Observation { volume: Some(volume.clone()), ..seen }
        };
        let observations =
            volumes.iter().filter(|id| knows_all && !is_used(id)).map(observe).collect();
        self.observed(now, Account { field: "the Node's volumesInUse".into(), observations });
        self.node.in_use = volumes;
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
