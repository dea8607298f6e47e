//! kubelet's volume manager, pod workers and orphan cleaner, as Kubernetes 1.34 has them.
//!
//! It trusts its own memory. It never looks at a mount again, it needs a pod's `vol_data.json` to
//! unpublish, and after a restart it knows only what the pods' directories tell.

use std::collections::{BTreeMap, BTreeSet};

use mountwarden_core::Life;

use super::{
    cast::Plugin,
    drivers::Answer,
    kernel::Dir,
    world::{RecordFile, World},
};

/// The first and the longest delay after a failed operation, in milliseconds.
const BACKOFF: (u64, u64) = (500, 122_000);

#[derive(Default)]
pub(super) struct Kubelet {
    pub(super) stopped: bool,
    /// Its actual state of the world: the targets and stages that it believes to be set up.
    pub(super) actual: BTreeMap<Dir, Belief>,
    /// The volumes that it keeps in that state with no directory, until it restarts.
    pub(super) leaked: BTreeSet<usize>,
    /// For each directory whose last operation failed, the delay and when that is over.
    backoff: BTreeMap<Dir, (u64, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Belief {
    Mounted,
    Uncertain,
}

impl Kubelet {
    /// The first end of a backoff after `now`.
    pub(super) fn next_retry(&self, now: u64) -> Option<u64> {
        self.backoff.values().map(|(_, until)| *until).filter(|&until| until > now).min()
    }

    pub(super) fn stop(&mut self) {
        *self = Self { stopped: true, ..Self::default() };
    }

    fn has_pod(&self, pod: usize) -> bool {
        self.actual.keys().any(|dir| dir.pod() == Some(pod))
    }
}

impl World {
    /// Starts kubelet, which reconstructs its actual state from the pods' directories.
    pub(super) fn start_kubelet(&mut self) {
        self.kubelet = Kubelet::default();
        let targets = self.disk.keys().filter(|dir| matches!(dir, Dir::Target { .. }));
        for target in Vec::from_iter(targets.copied()) {
            let volume = target.volume();
            let reconstructed = match self.cast.volumes[volume].plugin {
                Plugin::Csi(_) => self.load_record(target).is_ok(),
                // It finds the global mount among the references of the pod's bind.
                Plugin::Fc => self.kernel.has_references(target),
                Plugin::Nfs | Plugin::Local => true,
            };
            if reconstructed {
                self.kubelet.actual.insert(target, Belief::Uncertain);
                if self.cast.is_staged(volume) {
                    self.kubelet.actual.insert(Dir::Stage(volume), Belief::Uncertain);
                }
            } else if !self.is_desired(target) {
                // What can't be reconstructed gets one attempt at cleaning up.
                _ = self.unmount_volume(target);
            }
        }
    }

    /// One pass of every loop. Returns whether anything has changed.
    pub(super) fn run_kubelet(&mut self) -> bool {
        if self.kubelet.stopped {
            return false;
        }
        let mut changed = (0..self.pods.len()).fold(false, |any, pod| self.sync_pod(pod) | any);
        changed |= self.report_volumes_in_use();
        for dir in Vec::from_iter(self.kubelet.actual.keys().copied()) {
            changed |= match dir {
                _ if self.is_desired(dir) => false,
                Dir::Stage(volume) if self.has_targets(volume) => false,
                Dir::Stage(_) => self.attempt(dir, Self::unmount_device),
                _ => self.attempt(dir, Self::unmount_volume),
            };
        }
        let wanted = (0..self.pods.len()).filter(|&pod| self.pods[pod].needs_volumes());
        let owed =
            wanted.flat_map(|pod| self.targets(pod)).filter(|it| !self.believes_mounted(*it));
        for target in Vec::from_iter(owed) {
            changed |= self.attempt(target, Self::mount_volume_for_pod);
        }
        changed | self.clean_orphans()
    }

    fn is_desired(&self, dir: Dir) -> bool {
        dir.pod().map_or_else(|| self.is_wanted(dir.volume()), |pod| self.pods[pod].needs_volumes())
    }

    fn has_targets(&self, volume: usize) -> bool {
        self.kubelet.actual.keys().any(|dir| dir.pod().is_some() && dir.volume() == volume)
    }

    fn believes_mounted(&self, dir: Dir) -> bool {
        self.kubelet.actual.get(&dir) == Some(&Belief::Mounted)
    }

    /// Runs an operation unless it is in backoff. Returns whether it changed anything.
    fn attempt(&mut self, dir: Dir, operation: fn(&mut Self, Dir) -> Answer) -> bool {
        let last = self.kubelet.backoff.get(&dir).copied();
        if last.is_some_and(|(_, until)| until > self.now) {
            return false;
        }
        let mounts = self.kernel.changed.len();
        let answer = operation(self, dir);
        self.note(format_args!("kubelet works on {dir:?}: {answer:?}"));
        if answer.is_ok() {
            self.kubelet.backoff.remove(&dir);
            return true;
        }
        let delay = last.map_or(BACKOFF.0, |(delay, _)| (delay * 2).min(BACKOFF.1));
        self.kubelet.backoff.insert(dir, (delay, self.now + delay));
        last.is_none() || self.kernel.changed.len() != mounts
    }

    /// The pod worker. It starts and kills containers, and deletes a pod whose volumes have gone.
    fn sync_pod(&mut self, pod: usize) -> bool {
        let (life, runs) = (self.pods[pod].life, self.pods[pod].runs());
        match life {
            Some(Life::Active)
                if !runs && self.targets(pod).all(|it| self.believes_mounted(it)) =>
            {
                self.start_container(pod);
            }
            Some(Life::Active) => return false,
            _ if runs && !self.pods[pod].unkillable => self.pods[pod].container = None,
            Some(Life::Terminating) if self.has_finished_with(pod) => {
                self.pods[pod].life = None;
            }
            None if self.pods[pod].has_cgroup && self.has_finished_with(pod) => {
                self.pods[pod].has_cgroup = false
            }
            _ => return false,
        }
        true
    }

    fn has_finished_with(&self, pod: usize) -> bool {
        !self.pods[pod].needs_volumes() && !self.kubelet.has_pod(pod) && !self.has_mounts(pod)
    }

    fn has_mounts(&self, pod: usize) -> bool {
        self.kernel.mounts.values().any(|mount| mount.at.pod() == Some(pod))
    }

    /// The runtime binds whatever each target leads to, and makes the directory if there is none.
    pub(super) fn start_container(&mut self, pod: usize) {
        let targets = Vec::from_iter(self.targets(pod));
        for &target in &targets {
            self.disk.entry(target).or_default();
            let subpath = Dir::SubPath { pod, volume: target.volume() };
            let is_csi = self.cast.driver_of(target.volume()).is_some();
            let is_volume =
                matches!(self.kernel.shown(target), super::kernel::Shows::Filesystem(_));
            if self.workload_of(pod).subpaths
                && is_csi
                && is_volume
                && self.kernel.top(subpath).is_none()
            {
                self.kernel.bind(target, subpath);
            }
        }
        if self.workload_of(pod).relapses && !self.pods[pod].runs() {
            self.pods[pod].relapse = Some(self.now + 20_000);
        }
        self.pods[pod].container = Some(targets.iter().map(|&it| self.kernel.shown(it)).collect());
    }

    /// A volume is listed from before its first operation until after its last.
    fn report_volumes_in_use(&mut self) -> bool {
        let is_in_use = |&volume: &usize| {
            let known = || self.kubelet.actual.keys().any(|dir| dir.volume() == volume);
            self.cast.is_attached(volume)
                && (self.is_wanted(volume) || known() || self.kubelet.leaked.contains(&volume))
        };
        let in_use: BTreeSet<_> = (0..self.cast.volumes.len()).filter(is_in_use).collect();
        std::mem::replace(&mut self.in_use, in_use) != self.in_use
    }

    fn write_record(&mut self, dir: Dir) {
        let record = self.cast.volumes[dir.volume()].record();
        self.disk.entry(dir).or_default().record =
            record.map_or(RecordFile::Missing, RecordFile::Sound);
    }

    fn load_record(&self, dir: Dir) -> Answer {
        match self.disk.get(&dir).map(|directory| &directory.record) {
            Some(RecordFile::Sound(_)) => Ok(()),
            _ => Err("failed to load volume data"),
        }
    }

    fn mount_volume_for_pod(&mut self, target: Dir) -> Answer {
        let (volume, stage) = (target.volume(), Dir::Stage(target.volume()));
        if self.cast.is_staged(volume) && !self.believes_mounted(stage) {
            self.write_record(stage);
            self.kubelet.actual.insert(stage, Belief::Uncertain);
            self.stage(volume)?;
            self.kubelet.actual.insert(stage, Belief::Mounted);
        }
        self.write_record(target);
        self.kubelet.actual.insert(target, Belief::Uncertain);
        self.publish(target)?;
        self.kubelet.actual.insert(target, Belief::Mounted);
        Ok(())
    }

    fn unmount_volume(&mut self, target: Dir) -> Answer {
        let Dir::Target { pod, volume } = target else { return Ok(()) };
        let is_csi = self.cast.driver_of(volume).is_some();
        if is_csi {
            self.load_record(target)?;
        }
        self.kubelet.actual.entry(target).and_modify(|belief| *belief = Belief::Uncertain);
        self.unmount(Dir::SubPath { pod, volume })?;
        self.take_down(target).inspect_err(|_| self.ledger.kubelet_failed(target, self.now))?;
        match self.kernel.top(target) {
            // A driver's OK counts, whatever is still mounted.
            Some(_) if is_csi => {}
            Some(_) => return Err("it is still a mount point"),
            None => self.remove_directory(target)?,
        }
        self.kubelet.actual.remove(&target);
        Ok(())
    }

    fn unmount_device(&mut self, stage: Dir) -> Answer {
        if self.kernel.has_references(stage) {
            return Err("the device mount path is still mounted by other references");
        }
        let record = self.disk.get(&stage).map_or(&RecordFile::Missing, |it| &it.record);
        match record {
            // With no record it skips the driver, and counts that as done.
            RecordFile::Missing if self.cast.driver_of(stage.volume()).is_some() => {}
            RecordFile::Torn => return Err("failed to parse volume data"),
            _ => {
                self.take_down(stage)?;
                self.remove_directory(stage)?;
            }
        }
        self.kubelet.actual.remove(&stage);
        Ok(())
    }

    fn remove_directory(&mut self, dir: Dir) -> Answer {
        if self.has_files(dir) || self.kernel.top(dir).is_some() {
            return Err("the directory is not empty");
        }
        self.disk.remove(&dir);
        Ok(())
    }

    /// The orphan cleaner has only rmdir, so any file stops it, even a record.
    fn clean_orphans(&mut self) -> bool {
        let is_orphan = |pod: usize| self.pods[pod].life.is_none() && self.has_finished_with(pod);
        let empty =
            self.disk.iter().filter(|(_, it)| !it.files && it.record == RecordFile::Missing);
        let found = empty.map(|(dir, _)| *dir).find(|dir| dir.pod().is_some_and(is_orphan));
        found.is_some_and(|dir| self.disk.remove(&dir).is_some())
    }
}
