//! Taking down what no pod wants. Everything here goes by the record and the kernel alone.

use super::{Plan, Planner, Unwanted, Verified, Wait, proof::Released};
use crate::{
    Call, Position, Record, Removal, Step, VolumeDir, VolumeId, VolumeMode,
    store::{Entry, Phase},
};

impl Planner<'_> {
    /// Plans the teardown of a target, or of a pod's directory.
    pub(super) fn release(&self, entry: &Entry) -> Result<Plan, Wait> {
        match Unwanted::prove(self.node, self.dir, entry) {
            Err(Wait::Needed) if matches!(self.dir, VolumeDir::Pod(_)) => Ok(Plan::Rest(None)),
            unwanted => self.tear_down(entry, unwanted?),
        }
    }

    pub(super) fn tear_down(&self, entry: &Entry, unwanted: Unwanted) -> Result<Plan, Wait> {
        // A directory that must wait takes no step at all: each would wake its volume's other
        // directories.
        if let Some(record) = entry.identity().filter(|_| !self.is_done(entry)) {
            self.check_unpublishable(record)?;
        }
        let Some(released) = unwanted.release(self.verified) else {
            return Ok(Plan::Do(Step::CheckCgroupEmpty, Verified::CgroupEmpty));
        };
        if let Some(plan) = self.unmount_plugins() {
            return Ok(plan);
        }
        let Some(record) = entry.identity() else { return self.remove_empty_dirs() };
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
        matches!(entry.phase, Phase::Unasked | Phase::Down) && !self.node.mounted.occupies(self.dir)
    }

    fn remove_empty_dirs(&self) -> Result<Plan, Wait> {
        if self.node.mounted.occupies(self.dir) {
            return Err(Wait::Anonymous);
        }
        Ok(Plan::Do(Step::Remove(Removal::EmptyDirectories), Verified::None))
    }

    fn unbind_subpath(&self, _: &Released) -> Option<Plan> {
        // The longest path has no mount inside it.
        let binds = self.node.mounted.at(self.dir, Position::SubPath);
        let innermost = binds.map(|mount| &mount.path).max_by_key(|path| path.as_os_str().len())?;
        Some(Plan::Do(Step::Unmount(innermost.clone()), Verified::CgroupEmpty))
    }

    /// Some drivers unmount once and then remove all that is left. So they are asked only when
    /// one unmount will leave nothing: no second mount, and no file beneath.
    fn check_unpublishable(&self, record: &Record) -> Result<(), Wait> {
        let mounted = &self.node.mounted;
        if mounted.has(self.dir, Position::Below)
            || mounted.has(self.dir, Position::Hidden) && !mounted.has(self.dir, Position::At)
            || mounted.layers(self.dir).any(|(upper, lower)| upper.content != lower.content)
        {
            return Err(Wait::Obstructed);
        }
        self.driver(&record.volume).map(drop)
    }

    fn unpublish(&self, record: &Record, _: &Released) -> Plan {
        let mounted = &self.node.mounted;
        let block = self.dir.mode() == Some(VolumeMode::Block);
        let mapped =
            self.verified == Verified::CgroupEmpty || mounted.has(self.dir, Position::DeviceMap);
        if block && mapped {
            Plan::Do(Step::Unmap, Verified::Unmapped)
        } else if let Some((copy, _)) = mounted.layers(self.dir).next() {
            // The same directory stays mounted beneath, so this loses nothing.
            Plan::Do(Step::Unmount(copy.path.clone()), Verified::CgroupEmpty)
        } else if self.verified == Verified::ToTearDown {
            Plan::Do(Step::Call(Call::Unpublish(record.volume.clone())), Verified::CgroupEmpty)
        } else {
            // The files in the bare target of a driver that mounts nothing are the volume itself.
            let rescue =
                !self.node.mounts_nothing(&record.volume) || mounted.has(self.dir, Position::At);
            Plan::Do(
                Step::Prepare { record: record.clone(), rescue, subdir: None },
                Verified::ToTearDown,
            )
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
        let unwanted = Unwanted::prove(self.node, self.dir, entry)?;
        match entry.identity() {
            Some(record) => self.call_unstage(entry, record, &unwanted),
            None => self.remove_empty_dirs(),
        }
    }

    /// Unstages a wanted stage whose filesystem is dead, once no pod has it, so that it is staged
    /// anew.
    pub(super) fn unstage_dead(&self, entry: &Entry) -> Result<Plan, Wait> {
        let record = entry.identity().ok_or(Wait::Anonymous)?;
        // What was seen of the old mount stands until the next reading, and is no reason to repeat.
        if self.is_published(&record.volume) || self.is_done(entry) {
            return Err(Wait::DeadStage);
        }
        self.call_unstage(entry, record, &Unwanted::dead_stage())
    }

    /// A driver may take an unstage to be about the volume, whatever the path. So a spare stage
    /// stays for as long as the volume is wanted at another.
    fn is_wanted_elsewhere(&self, volume: &VolumeId) -> bool {
        let mut wants = self.node.desired.wants_of(volume);
        wants.any(|want| Some(want.spec.mode) == self.dir.mode() && self.node.fits(want))
    }

    fn call_unstage(&self, entry: &Entry, record: &Record, _: &Unwanted) -> Result<Plan, Wait> {
        if self.is_published(&record.volume) {
            return Err(Wait::Published);
        }
        if let Some(other) = self.node.mounted.other_sharing(self.dir) {
            return Err(Wait::MountedElsewhere(other.path.clone()));
        }
        if !self.driver(&record.volume)?.stage && !self.node.mounted.occupies(self.dir) {
            return Ok(remove(entry));
        }
        Ok(if self.verified == Verified::ToTearDown {
            Plan::Do(Step::Call(Call::Unstage(record.volume.clone())), Verified::None)
        } else {
            Plan::Do(
                Step::Prepare { record: record.clone(), rescue: false, subdir: None },
                Verified::ToTearDown,
            )
        })
    }

    /// Whether a target is owed an unpublish, or one of unknown identity shows this stage's files.
    fn is_published(&self, volume: &VolumeId) -> bool {
        let node = self.node;
        let owed = |dir: &VolumeDir| {
            node.mounted.occupies(dir)
                || node.recorded.get(dir).is_some_and(|entry| entry.phase != Phase::Down)
        };
        let unknown = |dir: &VolumeDir| {
            dir.pod().is_some() && node.recorded.get(dir).and_then(Entry::volume).is_none()
        };
        node.recorded.targets_of(volume).filter(|dir| dir.mode() == self.dir.mode()).any(owed)
            || node.mounted.sharing(self.dir).any(unknown)
    }
}

fn remove(entry: &Entry) -> Plan {
    Plan::Do(Step::Remove(Removal::Everything { late: entry.late() }), Verified::None)
}
