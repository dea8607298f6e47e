//! Applies events from the populator, the kernel and the drivers, and marks the directories that
//! they affect as dirty.

use std::{collections::BTreeSet, mem, time::Duration};

use super::{Reconciler, identity::TRIDENT_RESIZE};
use crate::{
    AccessMode, Capabilities, DriverName, Mount, OtherMount, Owner, PodUid, Position, Stage, Step,
    Time, Update, VolumeDir, VolumeId,
    plan::Wait,
    store::{Desired, DesiredVolume, Entry, Listing, Phase, Readiness},
    world::{Attachment, Driver, Volume},
};

/// How long held directories wait to be planned again, for each hundred of them.
const HELD_PAUSE: Duration = Duration::from_millis(100);

impl Reconciler {
    pub(super) fn apply_update(&mut self, now: Time, update: Update) {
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
            Update::DependencyChanged => self.skip_backoff_where(|reconciler, dir| {
                let failed = reconciler.tasks.get(dir).and_then(|task| task.retry.as_ref());
                failed.is_some_and(|retry| {
                    matches!(retry.failure, Some((Step::MountPlugin(_), _)))
                        && reconciler.node.manages()
                        || reconciler.node.want_at(dir).is_some()
                })
            }),
        }
    }

    pub(super) fn set_opt_out(&mut self, uid: &PodUid, opts_out: bool) {
        let before = self.node.opt_outs.pods.get(uid).map(BTreeSet::len);
        if opts_out && (!self.node.manages() || self.makes_repair(crate::Remedy::Heal)) {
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
            self.dirty.dirs.extend(self.tasks.keys().cloned());
            // A directory that rereads its record while it waits for the list has been backing off.
            self.skip_backoff_where(|reconciler, dir| {
                matches!(reconciler.tasks[dir].waiting, Some(Wait::PodList(_)))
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
        let mut dirs: BTreeSet<VolumeDir> = self.node.recorded.of_pod(uid).cloned().collect();
        for pod in before.iter().chain(&after) {
            dirs.extend(self.node.managed_plugins(pod).next().map(|_| VolumeDir::Pod(uid.clone())));
            for (volume, spec) in pod.volumes.iter().filter_map(|v| Some((v, v.spec()?))) {
                let known = self.volume_mut(&spec.id);
                known.claim = pod.claim_of(volume);
                if spec.policy.attach_required && known.attachment == Attachment::Unneeded {
                    known.attachment = Attachment::Unlisted;
                }
                dirs.insert(spec.target(uid).into());
                dirs.extend(self.node.stage_of(spec).map(VolumeDir::from));
                self.suspect(Stage::Legacy(spec.dir.clone()).into());
            }
        }
        for dir in &dirs {
            self.skip_backoff(dir);
            if let Some(task) = self.tasks.get_mut(dir) {
                task.forget_verified();
            }
        }
        self.recheck_held(now);
        self.forget_pod_if_gone(uid);
    }

    /// A change to any pod may free the directories that wait for a claim. After a restart that is
    /// every stage, while the claims come in one by one, so many directories are planned again once
    /// for many changes.
    fn recheck_held(&mut self, now: Time) {
        let held = mem::take(&mut self.held);
        match u32::try_from(held.len() / 100).unwrap_or(u32::MAX) {
            0 => self.dirty.dirs.extend(held),
            hundreds => {
                let due = now + HELD_PAUSE.saturating_mul(hundreds);
                self.timers.extend(held.into_iter().map(|dir| (due, dir)));
            }
        }
    }

    pub(super) fn forget_pod_if_gone(&mut self, uid: &PodUid) {
        if self.node.recorded.of_pod(uid).next().is_none() {
            self.node.desired.forget(uid);
            self.node.lost_mounts.remove(uid);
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

    /// Returns what is known of a volume, and marks the volume as dirty.
    pub(super) fn volume_mut(&mut self, id: &VolumeId) -> &mut Volume {
        self.dirty.volumes.insert(id.clone());
        self.node.volumes.entry(id.clone()).or_insert_with(|| {
            let hashed_stage = Stage::hashed(id);
            self.node.hashed_stages.insert(hashed_stage.clone(), id.clone());
            self.dirty.dirs.insert(hashed_stage.clone().into());
            Volume {
                hashed_stage,
                claim: None,
                attachment: Attachment::Unneeded,
                stage_mounts: false,
                stage_subdir: None,
                published_unstaged: false,
                grown_to: 0,
                measured: None,
            }
        })
    }

    /// Replaces what is recorded of a directory.
    pub(super) fn record(&mut self, dir: &VolumeDir, entry: Entry) {
        self.mark_dirty(dir);
        self.node.recorded.insert(dir, entry);
        self.mark_dirty(dir);
    }

    /// Marks a directory as dirty, with whatever depends on it. A change to a target leaves its
    /// volume's other targets alone, so that many pods can share one at no cost to each other.
    pub(super) fn mark_dirty(&mut self, dir: &VolumeDir) {
        let node = &self.node;
        let dependent =
            |other: &&VolumeDir| other.pod().is_none() || node.recorded.anonymous().contains(other);
        self.dirty.dirs.insert(dir.clone());
        self.dirty.dirs.extend(node.mounted.sharing(dir).filter(dependent).cloned());
        let Some(id) = node.volume_at(dir).cloned() else { return };
        let rival = |want: DesiredVolume<'_>| {
            want.spec.access == AccessMode::ReadWriteOncePod || Some(want.spec.mode) != dir.mode()
        };
        if dir.pod().is_none() || node.desired.wants_of(&id).any(rival) {
            self.dirty.throughout.insert(id.clone());
        }
        self.volume_mut(&id);
    }

    pub(super) fn mounted(&mut self, mount: Mount) {
        let dir = mount.dir.clone();
        let old = self.node.mounted.get(mount.id);
        let same = |old: &Mount| {
            (&old.path, old.position, &old.content) == (&mount.path, mount.position, &mount.content)
        };
        if !old.is_some_and(same) {
            self.unmounted(mount.id);
        }
        self.node.mounted.insert(mount);
        self.mark_dirty(&dir);
        self.skip_backoff(&dir);
    }

    pub(super) fn unmounted(&mut self, id: u64) {
        if let Some(other) = self.node.mounted.remove_other(id) {
            self.dirty.dirs.extend(self.node.mounted.showing(&other.content).cloned());
            self.plugin_unmounted(other);
        }
        let Some(dir) = self.node.mounted.get(id).map(|mount| mount.dir.clone()) else { return };
        self.mark_dirty(&dir);
        self.skip_backoff(&dir);
        if let Some(running) = self.tasks.get_mut(&dir).and_then(|task| task.running.as_mut()) {
            running.saw_unmount = true;
        }
        let had_volume = self.node.mounted.holds_volume(&dir);
        let Some(mount) = self.node.mounted.remove(id) else { return };
        if mount.bare_stage.is_some() {
            self.dirty.throughout.extend(self.node.volume_at(&dir).cloned());
        }
        let lost = match mount.position {
            Position::DeviceMap => !self.node.mounted.has(&dir, Position::DeviceMap),
            Position::Below
                if mount.path.ends_with(TRIDENT_RESIZE) || !self.is_stage_expected(&dir) =>
            {
                false
            }
            _ => had_volume && !self.node.mounted.holds_volume(&dir),
        };
        if lost {
            self.mark_lost(&dir);
        }
    }

    fn plugin_unmounted(&mut self, OtherMount { owner, volume, content, .. }: OtherMount) {
        let (Owner::Pod(uid), Some(name)) = (owner, volume) else { return };
        let dir = VolumeDir::Pod(uid.clone());
        if self.node.manages() && self.node.recorded.get(&dir).is_some() {
            self.node.lost_mounts.entry(uid).or_default().insert(name, content);
            self.dirty.dirs.insert(dir);
        }
    }

    /// Whether a mount below a staging directory counts as the stage. In doubt, it does.
    fn is_stage_expected(&self, dir: &VolumeDir) -> bool {
        self.node.manages() || self.node.volume_at(dir).is_none_or(|id| self.stage_mounts(id))
    }

    /// Notes that a directory has lost its mount. A later mount there does not undo this.
    pub(super) fn mark_lost(&mut self, dir: &VolumeDir) {
        let Some(entry) = self.node.recorded.get_mut(dir) else { return };
        if entry.readiness == Readiness::Serving {
            entry.readiness = Readiness::Missing;
        }
        if matches!(entry.phase, Phase::Up(_) | Phase::Inherited) {
            entry.phase = Phase::Uncertain;
        }
    }

    pub(super) fn driver_up(&mut self, now: Time, name: &DriverName, can: Capabilities) {
        self.node.drivers.insert(name.clone(), Driver { can, present: true });
        self.missed.remove(name);
        self.restart_graces_of(now, name);
        self.skip_backoff_where(|reconciler, dir| reconciler.is_served_by(dir, name));
        self.mark_driver_dirty(name);
    }

    pub(super) fn driver_down(&mut self, name: &DriverName) {
        if let Some(driver) = self.node.drivers.get_mut(name) {
            driver.present = false;
            self.mark_driver_dirty(name);
        }
    }

    fn is_served_by(&self, dir: &VolumeDir, driver: &DriverName) -> bool {
        self.node.volume_at(dir).is_some_and(|volume| volume.driver == *driver)
    }

    fn mark_driver_dirty(&mut self, name: &DriverName) {
        let volumes = self.node.volumes.keys().filter(|volume| volume.driver == *name);
        self.dirty.throughout.extend(volumes.cloned());
    }

    /// Ends a directory's backoff, because something about it has changed.
    pub(super) fn skip_backoff(&mut self, dir: &VolumeDir) {
        self.dirty.dirs.insert(dir.clone());
        if let Some(retry) = self.tasks.get_mut(dir).and_then(|task| task.retry.as_mut()) {
            retry.at = None;
        }
    }

    fn skip_backoff_where(&mut self, concerned: impl Fn(&Self, &VolumeDir) -> bool) {
        let dirs: Vec<_> = self.tasks.keys().filter(|s| concerned(self, s)).cloned().collect();
        for dir in &dirs {
            self.skip_backoff(dir);
        }
    }
}
