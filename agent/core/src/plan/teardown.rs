//! Taking down what no pod wants. Everything here goes by the record and the kernel alone.

use super::{Clearance, Plan, Planner, Unwanted, Wait, proof::Released};
use crate::{
    Call, Position, Record, Removal, Site, Step, VolumeId, VolumeMode,
    store::{Entry, Phase},
};

impl Planner<'_> {
    /// For a target, or a pod's directory.
    pub(super) fn release(&self, entry: &Entry) -> Result<Plan, Wait> {
        match Unwanted::prove(self.node, self.site, entry) {
            Err(Wait::Needed) if matches!(self.site, Site::Pod(_)) => Ok(Plan::Rest(None)),
            unwanted => self.tear_down(entry, unwanted?),
        }
    }

    pub(super) fn tear_down(&self, entry: &Entry, unwanted: Unwanted) -> Result<Plan, Wait> {
        // A site that must wait takes no step at all: each would wake its volume's other sites.
        if let Some(record) = entry.identity().filter(|_| !self.is_done(entry)) {
            self.check_unpublishable(record)?;
        }
        let Some(released) = unwanted.vacated(self.clearance) else {
            return Ok(Plan::Do(Step::Census, Clearance::Vacant));
        };
        let Some(record) = entry.identity() else { return self.sweep() };
        if let Some(plan) = self.unbind_subpath(&released) {
            return Ok(plan);
        }
        if self.is_done(entry) {
            return Ok(remove(entry));
        }
        Ok(self.unpublish(record, &released))
    }

    /// Whether the driver has nothing left to undo.
    fn is_done(&self, entry: &Entry) -> bool {
        matches!(entry.phase, Phase::Unasked | Phase::Down)
            && !self.node.mounted.occupies(self.site)
    }

    fn sweep(&self) -> Result<Plan, Wait> {
        if self.node.mounted.occupies(self.site) {
            return Err(Wait::Anonymous);
        }
        Ok(Plan::Do(Step::Remove(Removal::EmptyDirectories), Clearance::None))
    }

    fn unbind_subpath(&self, _: &Released) -> Option<Plan> {
        // The longest path has no mount inside it.
        let binds = self.node.mounted.at(self.site, Position::SubPath);
        let innermost = binds.map(|mount| &mount.path).max_by_key(|path| path.as_os_str().len())?;
        Some(Plan::Do(Step::Unmount(innermost.clone()), Clearance::Vacant))
    }

    /// Some drivers unmount once and then remove all that is left. So they are asked only when
    /// one unmount will leave nothing: no second mount, and no file beneath.
    fn check_unpublishable(&self, record: &Record) -> Result<(), Wait> {
        let mounted = &self.node.mounted;
        if mounted.has(self.site, Position::Below)
            || mounted.has(self.site, Position::Hidden) && !mounted.has(self.site, Position::At)
            || mounted.layers(self.site).any(|(upper, lower)| upper.content != lower.content)
        {
            return Err(Wait::Obstructed);
        }
        self.driver(&record.volume).map(drop)
    }

    fn unpublish(&self, record: &Record, _: &Released) -> Plan {
        let mounted = &self.node.mounted;
        let block = self.site.mode() == Some(VolumeMode::Block);
        let mapped =
            self.clearance == Clearance::Vacant || mounted.has(self.site, Position::DeviceMap);
        if block && mapped {
            Plan::Do(Step::Unmap, Clearance::Unmapped)
        } else if let Some((copy, _)) = mounted.layers(self.site).next() {
            // The same directory stays mounted beneath, so this loses nothing.
            Plan::Do(Step::Unmount(copy.path.clone()), Clearance::Vacant)
        } else if self.clearance == Clearance::ToTearDown {
            Plan::Do(Step::Call(Call::Unpublish(record.volume.clone())), Clearance::Vacant)
        } else {
            // The files in the bare target of a driver that mounts nothing are the volume itself.
            let rescue =
                !self.node.mounts_nothing(&record.volume) || mounted.has(self.site, Position::At);
            Plan::Do(Step::Prepare { record: record.clone(), rescue }, Clearance::ToTearDown)
        }
    }

    pub(super) fn unstage(&self, entry: &Entry) -> Result<Plan, Wait> {
        // Once the driver has let go, clearing up takes nothing from any pod.
        if entry.identity().is_some() && self.is_done(entry) {
            return Ok(remove(entry));
        }
        if entry.volume().is_some_and(|volume| self.is_wanted_elsewhere(volume)) {
            return Ok(Plan::Rest(None));
        }
        let unwanted = Unwanted::prove(self.node, self.site, entry)?;
        match entry.identity() {
            Some(record) => self.call_unstage(entry, record, &unwanted),
            None => self.sweep(),
        }
    }

    /// For a wanted stage whose filesystem is dead. No pod has it, so it is made anew.
    pub(super) fn unstage_dead(&self, entry: &Entry) -> Result<Plan, Wait> {
        let record = entry.identity().ok_or(Wait::Anonymous)?;
        if self.is_published(&record.volume) {
            return Err(Wait::DeadStage);
        }
        self.call_unstage(entry, record, &Unwanted::dead_stage())
    }

    /// A driver may take an unstage to be about the volume, whatever the path. So a spare stage
    /// stays for as long as the volume is wanted at another.
    fn is_wanted_elsewhere(&self, volume: &VolumeId) -> bool {
        let mut wants = self.node.desired.wants_of(volume);
        wants.any(|want| Some(want.spec.mode) == self.site.mode() && self.node.fits(want))
    }

    fn call_unstage(&self, entry: &Entry, record: &Record, _: &Unwanted) -> Result<Plan, Wait> {
        if self.is_published(&record.volume) {
            return Err(Wait::Published);
        }
        if let Some(other) = self.node.mounted.other_sharing(self.site) {
            return Err(Wait::MountedElsewhere(other.path.clone()));
        }
        if !self.driver(&record.volume)?.stage && !self.node.mounted.occupies(self.site) {
            return Ok(remove(entry));
        }
        Ok(if self.clearance == Clearance::ToTearDown {
            Plan::Do(Step::Call(Call::Unstage(record.volume.clone())), Clearance::None)
        } else {
            Plan::Do(Step::Prepare { record: record.clone(), rescue: false }, Clearance::ToTearDown)
        })
    }

    /// Whether a target is owed an unpublish, or one of unknown identity shows this stage's files.
    fn is_published(&self, volume: &VolumeId) -> bool {
        let node = self.node;
        let owed = |site: &Site| {
            node.mounted.occupies(site)
                || node.recorded.get(site).is_some_and(|entry| entry.phase != Phase::Down)
        };
        let unknown = |site: &Site| {
            site.pod().is_some() && node.recorded.get(site).and_then(Entry::volume).is_none()
        };
        node.recorded.targets_of(volume).filter(|site| site.mode() == self.site.mode()).any(owed)
            || node.mounted.sharing(self.site).any(unknown)
    }
}

fn remove(entry: &Entry) -> Plan {
    Plan::Do(Step::Remove(Removal::Everything { late: entry.late() }), Clearance::None)
}
