//! Applies news from the populator, the kernel and the drivers, and marks what it bears on.

use std::{collections::BTreeSet, mem, time::Duration};

use super::Reconciler;
use crate::{
    AccessMode, Capabilities, DriverName, Mount, PodUid, Position, Site, Stage, Time, Update,
    VolumeId,
    node::{Attachment, Driver, Volume},
    plan::Wait,
    store::{Desired, Entry, Listing, Phase, Standing, Want},
};

/// How long held sites wait for their next look, for each hundred of them.
const HELD_PAUSE: Duration = Duration::from_millis(100);

impl Reconciler {
    pub(super) fn desire(&mut self, now: Time, update: Update) {
        match update {
            Update::Pod(pod) => {
                let (uid, opts_out) = (pod.info.uid.clone(), pod.details.opts_out);
                self.change_pod(now, &uid, |desired| desired.put(pod));
                self.set_opt_out(&uid, opts_out);
            }
            Update::PodGone(uid) => {
                self.node.processes.remove(&uid);
                self.change_pod(now, &uid, |desired| desired.depart(&uid));
            }
            Update::Complete => self.change_listing(Listing::Complete),
            Update::Incomplete(why) => self.change_listing(Listing::Incomplete(why)),
            Update::Node { in_use, attached } => self.read_node(&in_use, &attached),
            Update::Supplies => self.hasten_where(|reconciler, site| {
                let failed = reconciler.tasks.get(site).and_then(|task| task.retry.as_ref());
                failed.is_some() && reconciler.node.want_at(site).is_some()
            }),
        }
    }

    pub(super) fn set_opt_out(&mut self, uid: &PodUid, opts_out: bool) {
        let before = self.node.opt_outs.pods.get(uid).map(BTreeSet::len);
        if opts_out && !self.node.manages() {
            self.node.opt_out(uid);
        } else {
            self.node.opt_outs.pods.remove(uid);
        }
        let after = self.node.opt_outs.pods.get(uid).map(BTreeSet::len);
        self.repairs.revision += u64::from(before != after);
    }

    fn change_listing(&mut self, listing: Listing) {
        if self.node.desired.listing != listing {
            self.node.desired.ever_complete |= listing == Listing::Complete;
            self.node.desired.listing = listing;
            self.changed.sites.extend(self.tasks.keys().cloned());
            // A site that rereads its record while it waits for the list has been backing off.
            self.hasten_where(|reconciler, site| {
                matches!(reconciler.tasks[site].waiting, Some(Wait::PodList(_)))
            });
        }
    }

    fn change_pod(&mut self, now: Time, uid: &PodUid, change: impl FnOnce(&mut Desired)) {
        let before = self.node.desired.pod(uid).cloned();
        change(&mut self.node.desired);
        let after = self.node.desired.pod(uid).cloned();
        if before == after {
            return;
        }
        let mut sites: BTreeSet<Site> = self.node.recorded.of_pod(uid).cloned().collect();
        for pod in before.iter().chain(&after) {
            for (volume, spec) in pod.volumes.iter().filter_map(|v| Some((v, v.spec()?))) {
                let known = self.volume_mut(&spec.id);
                known.claim = pod.claim_of(volume);
                if spec.policy.attach_required && known.attachment == Attachment::Unneeded {
                    known.attachment = Attachment::Unlisted;
                }
                sites.insert(spec.target(uid).into());
                sites.extend(self.node.stage_of(spec).map(Site::from));
                self.suspect(Stage::Legacy(spec.dir.clone()).into());
            }
        }
        for site in &sites {
            self.hasten(site);
            if let Some(task) = self.tasks.get_mut(site) {
                task.revoke_clearance();
            }
        }
        self.recall_held(now);
        self.forget_pod_if_gone(uid);
    }

    /// Any pod's news may free the sites that wait for a claim. After a restart that is every stage,
    /// while the claims come in one by one, so many sites share one look among much news.
    fn recall_held(&mut self, now: Time) {
        let held = mem::take(&mut self.held);
        match u32::try_from(held.len() / 100).unwrap_or(u32::MAX) {
            0 => self.changed.sites.extend(held),
            hundreds => {
                let due = now + HELD_PAUSE.saturating_mul(hundreds);
                self.timers.extend(held.into_iter().map(|site| (due, site)));
            }
        }
    }

    pub(super) fn forget_pod_if_gone(&mut self, uid: &PodUid) {
        if self.node.recorded.of_pod(uid).next().is_none() {
            self.node.desired.forget(uid);
        }
    }

    fn read_node(&mut self, in_use: &BTreeSet<VolumeId>, attached: &BTreeSet<VolumeId>) {
        for id in attached.union(in_use) {
            match &mut self.volume_mut(id).attachment {
                Attachment::Listed(_) => {}
                _ if in_use.contains(id) => self.list(id, true),
                attachment => *attachment = Attachment::Unlisted,
            }
        }
    }

    /// What is known of a volume, which is marked as changed.
    pub(super) fn volume_mut(&mut self, id: &VolumeId) -> &mut Volume {
        self.changed.volumes.insert(id.clone());
        self.node.volumes.entry(id.clone()).or_insert_with(|| {
            let home = Stage::hashed(id);
            self.node.homes.insert(home.clone(), id.clone());
            self.changed.sites.insert(home.clone().into());
            Volume {
                home,
                claim: None,
                attachment: Attachment::Unneeded,
                stage_mounts: false,
                grown_to: 0,
                measured: None,
            }
        })
    }

    /// Files what is known of a site, in place of whatever was.
    pub(super) fn record(&mut self, site: &Site, entry: Entry) {
        self.touch(site);
        self.node.recorded.insert(site, entry);
        self.touch(site);
    }

    /// Marks a site as changed, with whatever depends on it. A target's news leaves its volume's
    /// other targets alone, so that many pods can share one at no cost to each other.
    pub(super) fn touch(&mut self, site: &Site) {
        let node = &self.node;
        let dependent =
            |other: &&Site| other.pod().is_none() || node.recorded.anonymous().contains(other);
        self.changed.sites.insert(site.clone());
        self.changed.sites.extend(node.mounted.sharing(site).filter(dependent).cloned());
        let Some(id) = node.volume_at(site).cloned() else { return };
        let rival = |want: Want<'_>| {
            want.spec.access == AccessMode::ReadWriteOncePod || Some(want.spec.mode) != site.mode()
        };
        if site.pod().is_none() || node.desired.wants_of(&id).any(rival) {
            self.changed.throughout.insert(id.clone());
        }
        self.volume_mut(&id);
    }

    pub(super) fn mounted(&mut self, mount: Mount) {
        let site = mount.site.clone();
        let old = self.node.mounted.get(mount.id);
        let same = |old: &Mount| {
            (&old.path, old.position, &old.content) == (&mount.path, mount.position, &mount.content)
        };
        if !old.is_some_and(same) {
            self.unmounted(mount.id);
        }
        self.node.mounted.insert(mount);
        self.touch(&site);
        self.hasten(&site);
    }

    pub(super) fn unmounted(&mut self, id: u64) {
        if let Some(other) = self.node.mounted.remove_other(id) {
            self.changed.sites.extend(self.node.mounted.showing(&other.content).cloned());
        }
        let Some(site) = self.node.mounted.get(id).map(|mount| mount.site.clone()) else { return };
        self.touch(&site);
        self.hasten(&site);
        if let Some(running) = self.tasks.get_mut(&site).and_then(|task| task.running.as_mut()) {
            running.saw_unmount = true;
        }
        let had_volume = self.node.mounted.holds_volume(&site);
        let Some(mount) = self.node.mounted.remove(id) else { return };
        if mount.bare_stage.is_some() {
            self.changed.throughout.extend(self.node.volume_at(&site).cloned());
        }
        let lost = match mount.position {
            Position::DeviceMap => !self.node.mounted.has(&site, Position::DeviceMap),
            _ => had_volume && !self.node.mounted.holds_volume(&site),
        };
        if lost {
            self.lose(&site);
        }
    }

    /// A site that was set up is so no longer, whatever may be mounted there next.
    pub(super) fn lose(&mut self, site: &Site) {
        let Some(entry) = self.node.recorded.get_mut(site) else { return };
        if entry.standing == Standing::Serving {
            entry.standing = Standing::Missing;
        }
        if matches!(entry.phase, Phase::Up(_) | Phase::Inherited) {
            entry.phase = Phase::Uncertain;
        }
    }

    pub(super) fn driver_up(&mut self, now: Time, name: &DriverName, can: Capabilities) {
        self.node.drivers.insert(name.clone(), Driver { can, present: true });
        self.missed.remove(name);
        self.restart_graces_of(now, name);
        self.hasten_where(|reconciler, site| reconciler.is_served_by(site, name));
        self.touch_driver(name);
    }

    pub(super) fn driver_down(&mut self, name: &DriverName) {
        if let Some(driver) = self.node.drivers.get_mut(name) {
            driver.present = false;
            self.touch_driver(name);
        }
    }

    fn is_served_by(&self, site: &Site, driver: &DriverName) -> bool {
        self.node.volume_at(site).is_some_and(|volume| volume.driver == *driver)
    }

    fn touch_driver(&mut self, name: &DriverName) {
        let volumes = self.node.volumes.keys().filter(|volume| volume.driver == *name);
        self.changed.throughout.extend(volumes.cloned());
    }

    /// Cuts a site's backoff short, since there is news of it.
    pub(super) fn hasten(&mut self, site: &Site) {
        self.changed.sites.insert(site.clone());
        if let Some(retry) = self.tasks.get_mut(site).and_then(|task| task.retry.as_mut()) {
            retry.at = None;
        }
    }

    fn hasten_where(&mut self, concerned: impl Fn(&Self, &Site) -> bool) {
        let sites: Vec<_> = self.tasks.keys().filter(|s| concerned(self, s)).cloned().collect();
        for site in &sites {
            self.hasten(site);
        }
    }
}
