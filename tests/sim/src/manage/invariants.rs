//! What must hold at every step, and what must hold at rest.
//!
//! Each check goes by the world's truth, or by what the reconciler was told, and never by the
//! reconciler's own stores.

use std::collections::{BTreeMap, BTreeSet};

use mountwarden_core::{
    Action, Call, FindingKind, Input, Life, Mount, Outcome, Position, Reconciler, Site, Stage,
    Step, Time, VolumeId, VolumeMode,
};

use super::{
    Cast, Violation, World, agent::Agent, cast::Staging, disk::Dir, kernel::FOREIGN, require,
};

type Mounts = BTreeMap<u64, Mount>;

fn any_at(mounts: &Mounts, site: &Site) -> bool {
    mounts.values().any(|mount| mount.site == *site)
}

/// What one run of the agent has seen of each stage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ledger {
    /// The driver's last word on it was an OK to a stage.
    staged: BTreeSet<Site>,
    /// It has been seen with a mount, so an OK without one is a lie that can be told.
    seen_mounted: BTreeSet<Site>,
    /// Its unstage was confirmed, and nothing has staged it since.
    unstaged: BTreeSet<Site>,
}

impl Ledger {
    pub(crate) fn told(&mut self, input: &Input) {
        if let Input::Mounted(mount) = input {
            self.unstaged.remove(&mount.site);
        }
    }

    pub(crate) fn polled(&mut self, core: &Reconciler, mounts: &Mounts) {
        for site in mounts.values().map(|mount| &mount.site).filter(|site| site.pod().is_none()) {
            if !self.seen_mounted.contains(site) && core.volume_at(site).is_some() {
                self.seen_mounted.insert(site.clone());
            }
        }
    }

    pub(crate) fn answered(
        &mut self,
        site: &Site,
        step: &Step,
        outcome: &Outcome,
        mounts: &Mounts,
    ) {
        match (step, outcome) {
            (Step::Call(Call::Stage(_)), Outcome::Done) => _ = self.staged.insert(site.clone()),
            (Step::Call(Call::Unstage(_)), Outcome::Done) if !any_at(mounts, site) => {
                self.unstaged.insert(site.clone());
            }
            (Step::Remove(_), Outcome::Done) => _ = self.seen_mounted.remove(site),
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
        let (site, step) = match action {
            Action::Start(site, step) => (site, step),
            Action::InUse(volume, false) => return self.check_withdrawal(cast, agent, volume),
            _ => return Ok(()),
        };
        require(!agent.steps.contains_key(site), "two steps are in flight for one site")?;
        match step {
            Step::Call(call) => self.check_call(cast, agent, site, call),
            Step::Unmount(_) | Step::Unmap => self.check_unwanted(cast, agent, site),
            Step::Remove(_) => {
                let mut mounts = agent.mounts.values().filter(|m| m.position != Position::SubPath);
                require(mounts.all(|mount| mount.site != *site), "a mounted site was to be removed")
            }
            _ => Ok(()),
        }
    }

    fn check_call(
        &self,
        cast: &Cast,
        agent: &mut Agent,
        site: &Site,
        call: &Call,
    ) -> Result<(), Violation> {
        let volume = call.volume();
        let same = |(step, _): &(Step, _)| matches!(step, Step::Call(c) if c.volume() == volume);
        require(!agent.steps.values().any(same), "two calls are in flight for one volume")?;
        let right = match (site, cast.pod_at(site)) {
            (_, Some(pod)) => cast.volumes(pod).any(|(at, spec)| at == *site && spec.id == *volume),
            (Site::Stage(Stage::Hashed(..)), _) => *site == Stage::hashed(volume).into(),
            _ => true,
        };
        require(right, "a call names the wrong volume")?;
        if let Call::Stage(setup) | Call::Publish(setup, _) = call {
            let listed = !setup.spec.policy.attach_required || self.in_use.contains(volume);
            require(listed, "a volume was set up before the Node listed it as in use")?;
            let noted = self.disk.inspect(site).is_some_and(|found| found.note.is_some());
            require(noted, "a call was not written ahead")?;
        }
        let ledger = &mut agent.ledger;
        match call {
            Call::Stage(_) => {
                ledger.unstaged.remove(site);
                let covered = |mount: &Mount| {
                    mount.bare_stage.clone().map(Site::from).as_ref() == Some(site)
                        && self.disk.dirs.get(&mount.site).is_some_and(|dir| dir.record.is_ok())
                };
                require(!agent.mounts.values().any(covered), "a stage would cover a bare bind")?;
            }
            Call::Publish(setup, Some(stage)) if cast.staging != Staging::None => {
                let stage = Site::from(stage.clone());
                let by_word = ledger.staged.contains(&stage)
                    && !(cast.stage_mounts(&setup.spec) && ledger.seen_mounted.contains(&stage));
                let staged = any_at(&agent.mounts, &stage) || by_word;
                require(staged, "a volume was published from a stage that is not there")?;
            }
            Call::Unpublish(_) => self.check_unwanted(cast, agent, site)?,
            Call::Unstage(_) => {
                require(!ledger.unstaged.contains(site), "a confirmed unstage was repeated")?;
                ledger.staged.remove(site);
                check_unstage(cast, agent, volume)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn check_unwanted(&self, cast: &Cast, agent: &Agent, site: &Site) -> Result<(), Violation> {
        let Some(pod) = cast.pod_at(site) else { return Err("a stage was unmounted by hand") };
        require(!self.pods[pod].processes, "a volume was unmounted under a running pod")?;
        // A bind of the bare staging directory is not the volume, and is replaced.
        if agent.mounts.values().any(|mount| mount.site == *site && mount.bare_stage.is_some()) {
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
        let recorded = |site| self.disk.dirs.get(site).is_some_and(|dir| dir.record.is_ok());
        let content = cast.content(volume);
        let mut mounts = agent.mounts.values().filter(|mount| mount.content == content);
        require(!mounts.any(|m| recorded(&m.site)), "a mounted volume left volumesInUse")
    }

    pub(crate) fn check_readiness(&self, cast: &Cast) -> Result<(), Violation> {
        if !self.agent.as_ref().is_some_and(Agent::is_caught_up) {
            return Ok(());
        }
        for pod in (0..self.pods.len()).filter(|&pod| self.is_called_ready(cast, pod)) {
            for (site, spec) in cast.volumes(pod) {
                let block = spec.mode == VolumeMode::Block;
                let position = if block { Position::DeviceMap } else { Position::At };
                let content = cast.content(&spec.id);
                let mut mounts = self.kernel.at(&site).filter(|mount| mount.position == position);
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
            self.disk.dirs.get(&mount.site).is_some_and(|dir| dir.record.is_ok() || dir.is_torn())
                || self.disk.inspect(&mount.site).is_some_and(|found| found.note.is_some())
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
            for (site, spec) in cast.volumes(pod) {
                let listed = self.in_use.contains(&spec.id);
                require(listed == spec.policy.attach_required, "volumesInUse lacks a volume")?;
                targets.insert(site);
                volumes.insert(&spec.id);
            }
        }
        let wanted = |site: &Site| match site {
            Site::Stage(_) => agent.core.volume_at(site).is_some_and(|id| volumes.contains(id)),
            _ => targets.contains(site),
        };
        let mut left = self.disk.dirs.keys().chain(self.kernel.mounts.values().map(|m| &m.site));
        require(
            left.all(|site| wanted(site) || self.takes_a_person(agent, site)),
            "something is left",
        )?;
        let unnamed = self.kernel.mounts.values().any(|mount| !wanted(&mount.site));
        let stale = self.in_use.iter().any(|id| !volumes.contains(id));
        require(!stale || unnamed, "a volume is stuck in volumesInUse")
    }

    /// A site whose record was torn, and whose identity nothing else tells, stays and is reported.
    pub(crate) fn takes_a_person(&self, agent: &Agent, site: &Site) -> bool {
        let lost = self.disk.dirs.get(site).is_some_and(Dir::is_torn);
        let reported = || {
            let findings = agent.core.findings(Time(std::time::Duration::MAX));
            let place = mountwarden_core::Place::Site(site.clone());
            findings.iter().any(|f| f.place == place && (f.kind == FindingKind::BadRecord))
        };
        lost && agent.core.volume_at(site).is_none() && reported()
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
    let staged = |m: &Mount| m.site.pod().is_none() && m.content == content;
    let published = |m: &Mount| m.site.pod().is_some() && m.content == content;
    let binds = agent.mounts.values().any(staged) && agent.mounts.values().any(published);
    require(!binds, "a volume was unstaged while published")
}
