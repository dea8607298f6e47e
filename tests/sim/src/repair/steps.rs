//! What each of the reconciler's steps does to the world.

use mountwarden_core::{
    Call, Effect, Failure, Found, Input, Life, ListedPod, Outcome, Precondition, PublishContext,
    Record, RecordFault, Removal, Step, VolumeDir,
};

use super::{
    agent::path,
    drivers::Answer,
    kernel::Dir,
    mounter::refuse,
    world::{RecordFile, World},
};
use crate::Violation;

impl World {
    /// Ends the steps whose time has come. Returns whether one of them changed the node.
    pub(super) fn finish_steps(&mut self) -> Result<bool, Violation> {
        let Some(agent) = &mut self.agent else { return Ok(false) };
        let due = Vec::from_iter(agent.steps.extract_if(.., |_, (_, at)| *at <= self.now));
        let mut changed = false;
        for (volume_dir, (step, _)) in due {
            let harm = self.harm_of(&volume_dir, &step);
            let outcome = self.take(&volume_dir, &step);
            if !matches!(step, Step::Inspect | Step::CheckCgroupEmpty) {
                self.note(format_args!("agent at {volume_dir}: {}: {outcome:?}", step.name()));
                changed = true;
            }
            if outcome == Ok(Outcome::Done) {
                self.account_for(&volume_dir, &step, harm)?;
            }
            let outcome =
                outcome.unwrap_or_else(|why| Outcome::Failed(Failure::new(Effect::Ended, why)));
            self.hear_kernel();
            self.tell(Input::Finished(volume_dir, outcome));
        }
        Ok(changed)
    }

    pub(super) fn inspect(&self, dir: Dir) -> Option<Found> {
        let record = match &self.disk.get(&dir)?.record {
            RecordFile::Sound(record) => Ok(record.clone()),
            RecordFile::Torn => Err(RecordFault::Corrupt("it is torn".into())),
            RecordFile::Missing => Err(RecordFault::Missing),
        };
        Some(Found { record, node: None, note: None, is_symlink: false })
    }

    /// A pod's own directory, which the disk lists while it has no CSI volume. Only the directory
    /// of a pod that opts out is modelled, since it keeps the opt-out alive.
    pub(super) fn inspect_pod(&self, pod: usize) -> Option<Found> {
        let mut dirs = self.disk.keys().filter(|dir| dir.pod() == Some(pod)).peekable();
        let is_listed = self.ledger.opt_outs.contains(&pod)
            && dirs.peek().is_some()
            && dirs.all(|&dir| self.volume_dir(dir).is_none());
        is_listed.then(Found::unrecorded)
    }

    /// The directory of the mount that an unmount's path names.
    pub(super) fn mounted_at(&self, at: &std::path::Path) -> Option<Dir> {
        self.kernel.mounts.values().map(|mount| mount.at).find(|&dir| path(dir) == at)
    }

    fn take(&mut self, volume_dir: &VolumeDir, step: &Step) -> Result<Outcome, &'static str> {
        match (step, self.dir(volume_dir), self.pod_of(volume_dir)) {
            (Step::Inspect, None, Some(pod)) if matches!(volume_dir, VolumeDir::Pod(_)) => {
                return Ok(Outcome::Inspected(self.inspect_pod(pod)));
            }
            (Step::Inspect, dir, _) => {
                return Ok(Outcome::Inspected(dir.and_then(|it| self.inspect(it))));
            }
            (Step::Verify(precondition), ..) => return Ok(self.verify(precondition)),
            (Step::Attach(_), Some(dir), _) => {
                refuse(!self.in_use.contains(&dir.volume()), "it is not attached")?;
                return Ok(Outcome::Attached(PublishContext::new()));
            }
            (Step::CheckCgroupEmpty, _, Some(pod)) => {
                refuse(self.pods[pod].runs(), "its processes still run")
            }
            (Step::CheckKubeletDone(uids), ..) => {
                let kept = self.pods.iter().any(|pod| pod.has_cgroup && uids.contains(&pod.uid));
                refuse(kept && !self.kubelet.stopped, "kubelet keeps the pod's cgroup")
            }
            (Step::CheckFiles(at_risk), _, Some(pod)) => {
                refuse(
                    at_risk.empty_dirs && self.workload_of(pod).scratch,
                    "an emptyDir holds files",
                )?;
                let stages =
                    at_risk.stages.iter().filter_map(|stage| self.dir(&stage.clone().into()));
                let binds = at_risk.bare_binds.iter().filter_map(|path| self.mounted_at(path));
                let bound = binds.map(|bind| Dir::Stage(bind.volume()));
                refuse(stages.chain(bound).any(|dir| self.has_files(dir)), "files lie there")
            }
            (Step::Evict(..), _, Some(pod)) if self.workload_of(pod).protected => {
                return Ok(Outcome::Failed(Failure::new(Effect::None, "429")));
            }
            (Step::Evict(_, targets), _, Some(pod)) => {
                let named = targets.iter().filter_map(|target| self.dir(&target.clone().into()));
                let others =
                    self.targets(pod).filter(|it| self.cast.driver_of(it.volume()).is_none());
                refuse(named.chain(others).any(|dir| self.has_files(dir)), "files lie there")?;
                self.pods[pod].life =
                    Some(self.pods[pod].life.and(Some(Life::Terminating)).ok_or("404")?);
                Ok(())
            }
            (Step::Unmount(at), ..) => self.mounted_at(at).map_or(Ok(()), |dir| self.unmount(dir)),
            (Step::MountPlugin(mount), ..) => self.mount_plugin(mount),
            (Step::UnmountDead(paths), ..) => self.unmount_dead(paths),
            (Step::HealContainers(_, name), _, Some(pod)) => self.heal_container(pod, name),
            (Step::Rescue(location), ..) => self.rescue(location),
            (Step::Restore(record), Some(dir), _) => {
                refuse(!self.disk.contains_key(&dir), "the directory has gone")?;
                self.restore(dir, record)
            }
            (Step::Prepare { record, rescue, .. }, Some(dir), _) => {
                refuse(*rescue && self.has_files(dir), "files lie there")?;
                self.restore(dir, record)
            }
            (Step::Call(Call::Stage(_)), Some(dir), _) => self.stage(dir.volume()),
            (Step::Call(Call::Publish(..)), Some(dir), _) => self.publish(dir),
            (Step::Call(Call::Unpublish(_) | Call::Unstage(_)), Some(dir), _) => {
                self.take_down(dir)
            }
            (Step::Remove(removal), Some(dir), _) => {
                refuse(self.kernel.top(dir).is_some() || self.has_files(dir), "it is not empty")?;
                let has_record =
                    self.disk.get(&dir).is_some_and(|it| it.record != RecordFile::Missing);
                refuse(has_record && *removal == Removal::EmptyDirectories, "it holds a record")?;
                self.disk.remove(&dir);
                Ok(())
            }
            _ => unreachable!("{step:?} is no repair's step at {volume_dir}"),
        }
        .map(|()| Outcome::Done)
    }

    fn restore(&mut self, dir: Dir, record: &Record) -> Answer {
        let file = &mut self.disk.entry(dir).or_default().record;
        if matches!(file, RecordFile::Sound(old) if old != record) {
            return Err("kubelet has just written another");
        }
        *file = RecordFile::Sound(record.clone());
        Ok(())
    }

    fn verify(&mut self, precondition: &Precondition) -> Outcome {
        let pods = self.pods.iter().filter_map(|pod| {
            let listed = ListedPod { life: pod.life?, running: pod.runs(), opts_out: pod.opts_out };
            Some((pod.uid.clone(), listed))
        });
        let in_use = self.in_use.iter().filter_map(|&volume| self.cast.volumes[volume].id());
        precondition.verify(&pods.collect(), &in_use.cloned().collect())
    }
}
