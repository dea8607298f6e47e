//! What must hold at every step, and what must hold at rest.
//!
//! Each check goes by the world's truth, or by what the reconciler was told, and never by the
//! reconciler's own stores.

use std::collections::{BTreeMap, BTreeSet};

use mountwarden_core::{
    Action, Call, FindingKind, Input, Life, Mount, Outcome, Position, Reconciler, Stage, Step,
    Time, VolumeDir, VolumeId, VolumeMode,
};

use super::{
    Cast, Violation, World, agent::Agent, cast::Staging, disk::Dir, kernel::FOREIGN, require,
};

type Mounts = BTreeMap<u64, Mount>;

fn any_at(mounts: &Mounts, volume_dir: &VolumeDir) -> bool {
    mounts.values().any(|mount| mount.dir == *volume_dir)
}

/// What one run of the agent has seen of each stage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ledger {
    /// The driver's last word on it was an OK to a stage.
    staged: BTreeSet<VolumeDir>,
    /// It has been seen with a mount, so an OK without one is a lie that can be told.
    seen_mounted: BTreeSet<VolumeDir>,
    /// Its unstage was confirmed, and nothing has staged it since.
    unstaged: BTreeSet<VolumeDir>,
}

impl Ledger {
    pub(crate) fn told(&mut self, input: &Input) {
        if let Input::Mounted(mount) = input {
            self.unstaged.remove(&mount.dir);
        }
    }

    pub(crate) fn polled(&mut self, core: &Reconciler, mounts: &Mounts) {
        for volume_dir in
            mounts.values().map(|mount| &mount.dir).filter(|volume_dir| volume_dir.pod().is_none())
        {
            if !self.seen_mounted.contains(volume_dir) && core.volume_at(volume_dir).is_some() {
                self.seen_mounted.insert(volume_dir.clone());
            }
        }
    }

    pub(crate) fn answered(
        &mut self,
        volume_dir: &VolumeDir,
        step: &Step,
        outcome: &Outcome,
        mounts: &Mounts,
    ) {
        match (step, outcome) {
            (Step::Call(Call::Stage(_)), Outcome::Done) => {
                _ = self.staged.insert(volume_dir.clone())
            }
            (Step::Call(Call::Unstage(_)), Outcome::Done) if !any_at(mounts, volume_dir) => {
                self.unstaged.insert(volume_dir.clone());
            }
            (Step::Remove(_), Outcome::Done) => _ = self.seen_mounted.remove(volume_dir),
            _ => {}
        }
    }
}

impl World {
    pub(crate) fn check_action(
        &self,
        cast: &Cast,
        agent: &mut Agent,
        action: &Action,
    ) -> Result<(), Violation> {
        let (volume_dir, step) = match action {
            Action::Start(volume_dir, step) => (volume_dir, step),
            Action::InUse(volume, false) => return self.check_withdrawal(cast, agent, volume),
            _ => return Ok(()),
        };
        require(
            !agent.steps.contains_key(volume_dir),
            "two steps are in flight for one directory",
        )?;
        match step {
            Step::Call(call) => self.check_call(cast, agent, volume_dir, call),
            Step::Unmount(_) | Step::Unmap => self.check_unwanted(cast, agent, volume_dir),
            Step::Remove(_) => {
                let mut mounts = agent.mounts.values().filter(|m| m.position != Position::SubPath);
                require(
                    mounts.all(|mount| mount.dir != *volume_dir),
                    "a mounted directory was to be removed",
                )
            }
            _ => Ok(()),
        }
    }

    fn check_call(
        &self,
        cast: &Cast,
        agent: &mut Agent,
        volume_dir: &VolumeDir,
        call: &Call,
    ) -> Result<(), Violation> {
        let volume = call.volume();
        let same = |(step, _): &(Step, _)| matches!(step, Step::Call(c) if c.volume() == volume);
        require(!agent.steps.values().any(same), "two calls are in flight for one volume")?;
        let right = match (volume_dir, cast.pod_at(volume_dir)) {
            (_, Some(pod)) => {
                cast.volumes(pod).any(|(at, spec)| at == *volume_dir && spec.id == *volume)
            }
            (VolumeDir::Stage(Stage::Hashed(..)), _) => *volume_dir == Stage::hashed(volume).into(),
            _ => true,
        };
        require(right, "a call names the wrong volume")?;
        if let Call::Stage(setup) | Call::Publish(setup, _) = call {
            let listed = !setup.spec.policy.attach_required || self.in_use.contains(volume);
            require(listed, "a volume was set up before the Node listed it as in use")?;
            let noted = self.disk.inspect(volume_dir).is_some_and(|found| found.note.is_some());
            require(noted, "a call was not written ahead")?;
        }
        let ledger = &mut agent.ledger;
        match call {
            Call::Stage(_) => {
                ledger.unstaged.remove(volume_dir);
                let covered = |mount: &Mount| {
                    mount.bare_stage.clone().map(VolumeDir::from).as_ref() == Some(volume_dir)
                        && self.disk.dirs.get(&mount.dir).is_some_and(|dir| dir.record.is_ok())
                };
                require(!agent.mounts.values().any(covered), "a stage would cover a bare bind")?;
            }
            Call::Publish(setup, Some(stage)) if cast.staging != Staging::None => {
                let stage = VolumeDir::from(stage.clone());
                let by_word = ledger.staged.contains(&stage)
                    && !(cast.stage_mounts(&setup.spec) && ledger.seen_mounted.contains(&stage));
                let staged = any_at(&agent.mounts, &stage) || by_word;
                require(staged, "a volume was published from a stage that is not there")?;
            }
            Call::Unpublish(_) => self.check_unwanted(cast, agent, volume_dir)?,
            Call::Unstage(_) => {
                require(!ledger.unstaged.contains(volume_dir), "a confirmed unstage was repeated")?;
                ledger.staged.remove(volume_dir);
                check_unstage(cast, agent, volume)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn check_unwanted(
        &self,
        cast: &Cast,
        agent: &Agent,
        volume_dir: &VolumeDir,
    ) -> Result<(), Violation> {
        let Some(pod) = cast.pod_at(volume_dir) else {
            return Err("a stage was unmounted by hand");
        };
        require(!self.pods[pod].processes, "a volume was unmounted under a running pod")?;
        // A bind of the bare staging directory is not the volume, and is replaced.
        if agent.mounts.values().any(|mount| mount.dir == *volume_dir && mount.bare_stage.is_some())
        {
            return Ok(());
        }
        require(agent.complete, "a volume was unmounted on an incomplete pod list")?;
        require(
            !needs_volumes(cast, agent, pod),
            "a volume was unmounted under a pod that wants it",
        )
    }

    fn check_withdrawal(
        &self,
        cast: &Cast,
        agent: &Agent,
        volume: &VolumeId,
    ) -> Result<(), Violation> {
        // A mount that came late, or whose record was torn, may not be known as this volume's.
        let recorded =
            |volume_dir| self.disk.dirs.get(volume_dir).is_some_and(|dir| dir.record.is_ok());
        let content = cast.content(volume);
        let mut mounts = agent.mounts.values().filter(|mount| mount.content == content);
        require(!mounts.any(|m| recorded(&m.dir)), "a mounted volume left volumesInUse")
    }

    pub(crate) fn check_readiness(&self, cast: &Cast) -> Result<(), Violation> {
        if !self.agent.as_ref().is_some_and(Agent::is_caught_up) {
            return Ok(());
        }
        for pod in (0..self.pods.len()).filter(|&pod| self.is_called_ready(cast, pod)) {
            for (volume_dir, spec) in cast.volumes(pod) {
                let block = spec.mode == VolumeMode::Block;
                let position = if block { Position::DeviceMap } else { Position::At };
                let content = cast.content(&spec.id);
                let mut mounts =
                    self.kernel.at(&volume_dir).filter(|mount| mount.position == position);
                let mounted = mounts.any(|mount| mount.content == content || block);
                require(mounted, "a pod is ready without its mount")?;
                let owned = spec.ownership.is_none() || self.owned.contains(&spec.id);
                require(owned, "a pod is ready before its volume's ownership is set")?;
            }
        }
        Ok(())
    }

    /// Every mount that a call made can be traced to its volume from the disk alone.
    pub(crate) fn check_remembered(&self) -> Result<(), Violation> {
        let ours =
            |mount: &&Mount| mount.position != Position::SubPath && mount.content.device != FOREIGN;
        let remembered = self.kernel.mounts.values().filter(ours).all(|mount| {
            self.disk.dirs.get(&mount.dir).is_some_and(|dir| dir.record.is_ok() || dir.is_torn())
                || self.disk.inspect(&mount.dir).is_some_and(|found| found.note.is_some())
        });
        require(remembered, "a mount that the agent asked for is forgotten")
    }

    /// Whether the node is as its pods want it, and holds nothing else but what takes a person.
    pub fn check_converged(&self, cast: &Cast) -> Result<(), Violation> {
        let Some(agent) = &self.agent else { return Err("the agent is not running") };
        let live = (0..self.pods.len()).filter(|&n| self.pods[n].object == Some(Life::Active));
        let (mut targets, mut volumes) = (BTreeSet::new(), BTreeSet::new());
        for pod in live {
            let report = agent.core.pods().find(|report| report.info == cast.pods[pod].info);
            let report = report.filter(|report| report.ready).ok_or("a pod never became ready")?;
            let names = report.volumes.iter().map(|volume| &volume.name);
            let spec_names = cast.pods[pod].volumes.iter().map(|volume| &volume.name);
            require(names.eq(spec_names), "a volume is not known by its name in the pod's spec")?;
            for (volume_dir, spec) in cast.volumes(pod) {
                let listed = self.in_use.contains(&spec.id);
                require(listed == spec.policy.attach_required, "volumesInUse lacks a volume")?;
                targets.insert(volume_dir);
                volumes.insert(&spec.id);
            }
        }
        let wanted = |volume_dir: &VolumeDir| match volume_dir {
            VolumeDir::Stage(_) => {
                agent.core.volume_at(volume_dir).is_some_and(|id| volumes.contains(id))
            }
            _ => targets.contains(volume_dir),
        };
        let mut left = self.disk.dirs.keys().chain(self.kernel.mounts.values().map(|m| &m.dir));
        require(
            left.all(|volume_dir| wanted(volume_dir) || self.takes_a_person(agent, volume_dir)),
            "something is left",
        )?;
        let unnamed = self.kernel.mounts.values().any(|mount| !wanted(&mount.dir));
        let stale = self.in_use.iter().any(|id| !volumes.contains(id));
        require(!stale || unnamed, "a volume is stuck in volumesInUse")
    }

    /// A directory whose record was torn, and whose identity nothing else tells, stays and is
    /// reported.
    pub(crate) fn takes_a_person(&self, agent: &Agent, volume_dir: &VolumeDir) -> bool {
        let lost = self.disk.dirs.get(volume_dir).is_some_and(Dir::is_torn);
        let reported = || {
            let findings = agent.core.findings(Time(std::time::Duration::MAX));
            let location = mountwarden_core::Location::VolumeDir(volume_dir.clone());
            findings.iter().any(|f| f.location == location && (f.kind == FindingKind::BadRecord))
        };
        lost && agent.core.volume_at(volume_dir).is_none() && reported()
    }
}

/// Whether the pod needs its volumes, going by what the reconciler has been told of it.
fn needs_volumes(cast: &Cast, agent: &Agent, pod: usize) -> bool {
    agent.pods.get(&cast.pods[pod].info.uid).is_some_and(|p| p.life == Life::Active || p.running)
}

fn check_unstage(cast: &Cast, agent: &Agent, volume: &VolumeId) -> Result<(), Violation> {
    require(agent.complete, "a volume was unstaged on an incomplete pod list")?;
    let mut users = (0..cast.pods.len()).filter(|&pod| needs_volumes(cast, agent, pod));
    let wanted = users.any(|pod| cast.volumes(pod).any(|(_, spec)| spec.id == *volume));
    require(!wanted, "a volume was unstaged under a pod that wants it")?;
    let content = cast.content(volume);
    let staged = |m: &Mount| m.dir.pod().is_none() && m.content == content;
    let published = |m: &Mount| m.dir.pod().is_some() && m.content == content;
    let binds = agent.mounts.values().any(staged) && agent.mounts.values().any(published);
    require(!binds, "a volume was unstaged while published")
}
