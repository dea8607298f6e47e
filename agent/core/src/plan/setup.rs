//! Setting a wanted volume up and keeping it so: attach, stage, publish, then the finishing steps.

use super::{Plan, Planner, Unwanted, Verified, Wait};
use crate::{
    AccessMode, Call, Capabilities, Life, Lifecycle, Position, PublishContext, Record, Setup,
    Stage, Step, Time, VolumeDir, VolumeMode,
    store::{DesiredVolume, Entry, Phase, Progress},
    world::Attachment,
};

impl Planner<'_> {
    pub(super) fn stage(&self, want: DesiredVolume<'_>) -> Result<Plan, Wait> {
        let driver = self.node.drivers.get(&want.spec.id.driver);
        if driver.is_some_and(|driver| !driver.can.stage) {
            return Ok(Plan::Rest(None));
        }
        match self.node.recorded.get(self.dir).map(|entry| (entry, entry.phase)) {
            Some((entry, _)) if self.node.manages() && self.node.is_dead(self.dir) => {
                self.unstage_dead(entry)
            }
            Some((entry, Phase::Up(Progress::Settled(_)))) => {
                Ok(restore(entry).unwrap_or(Plan::Rest(None)))
            }
            Some((entry, Phase::Up(_))) => Ok(settle(entry)),
            _ => {
                self.driver(&want.spec.id)?;
                self.check_unbound(want)?;
                self.check_one_mode(want)?;
                Ok(self.call(want, Call::Stage))
            }
        }
    }

    /// A mount on the staging directory would propagate to each bare bind of it, and cover what
    /// was written there with a layer that can't be taken off alone.
    fn check_unbound(&self, want: DesiredVolume<'_>) -> Result<(), Wait> {
        let mut targets = self.node.recorded.targets_of(&want.spec.id);
        match targets.find(|target| self.node.bare_bind(target).is_some()).and_then(VolumeDir::pod)
        {
            Some(pod) => Err(Wait::BareBind(pod.clone())),
            None => Ok(()),
        }
    }

    /// Writes through a raw device and through a filesystem on it would corrupt each other. So a
    /// volume gets no directory of one mode until those of the other have gone.
    fn check_one_mode(&self, want: DesiredVolume<'_>) -> Result<(), Wait> {
        let (recorded, id) = (&self.node.recorded, &want.spec.id);
        let other = |dir: &VolumeDir| dir.mode() != Some(want.spec.mode);
        let mut dirs = recorded.stages_of(id).chain(recorded.targets_of(id));
        let clash = recorded.get(self.dir).is_none() && dirs.any(other);
        if clash { Err(Wait::OtherMode) } else { Ok(()) }
    }

    pub(super) fn publish(&self, want: DesiredVolume<'_>) -> Result<Plan, Wait> {
        let Some(entry) = self.node.recorded.get(self.dir) else {
            self.check_exclusive(want)?;
            self.check_one_mode(want)?;
            return self.call_publish(want);
        };
        if self.node.bare_bind(self.dir).is_some() {
            return self.tear_down(entry, Unwanted::bare_bind(want.pod)?);
        }
        match entry.phase {
            Phase::Up(Progress::Settled(at)) => self.keep_up(want, entry, at),
            Phase::Up(progress) => self.finish(want, entry, progress),
            _ => self.call_publish(want),
        }
    }

    fn check_exclusive(&self, want: DesiredVolume<'_>) -> Result<(), Wait> {
        if want.spec.access != AccessMode::ReadWriteOncePod {
            return Ok(());
        }
        let mut holders = self.node.recorded.targets_of(&want.spec.id).filter_map(VolumeDir::pod);
        match holders.find(|&holder| *holder != want.pod.info.uid) {
            Some(holder) => Err(Wait::Exclusive(holder.clone())),
            None => Ok(()),
        }
    }

    fn call_publish(&self, want: DesiredVolume<'_>) -> Result<Plan, Wait> {
        let can = self.driver(&want.spec.id)?;
        let dead = |stage: Stage| self.node.is_dead(&stage.into());
        if !self.node.mounted.occupies(self.dir) && self.node.stage_of(want.spec).is_some_and(dead)
        {
            return self.make_way_for_unstage(want);
        }
        if let Some(stage) = self.node.missing_stage(want.spec) {
            return Err(Wait::Stage(stage));
        }
        if can.stage && !self.node.fits(want) {
            return Err(Wait::Label);
        }
        Ok(self.call(want, |setup| Call::Publish(setup, self.staging(want, can))))
    }

    /// A target whose set-up began before its stage was found dead would keep that stage for ever,
    /// since a stage is not unstaged while a target may be published.
    fn make_way_for_unstage(&self, want: DesiredVolume<'_>) -> Result<Plan, Wait> {
        match self.node.recorded.get(self.dir) {
            Some(entry) if self.node.manages() && !matches!(entry.phase, Phase::Up(_)) => {
                self.tear_down(entry, Unwanted::on_dead_stage(want.pod)?)
            }
            _ => Err(Wait::DeadStage),
        }
    }

    /// The staging path that a call carries. kubelet passes one for any block volume.
    fn staging(&self, want: DesiredVolume<'_>, can: Capabilities) -> Option<Stage> {
        self.node.stage_of(want.spec).filter(|_| can.stage || want.spec.mode == VolumeMode::Block)
    }

    /// The next step toward a call that sets up: the attachment, the record, then the call itself.
    fn call(&self, want: DesiredVolume<'_>, call: impl FnOnce(Setup) -> Call) -> Plan {
        let id = &want.spec.id;
        let publish_context = match self.node.volumes.get(id).map(|volume| &volume.attachment) {
            _ if !want.spec.policy.attach_required => PublishContext::new(),
            Some(Attachment::Listed(Some(context))) => context.clone(),
            _ => return Plan::Do(Step::Attach(id.clone()), Verified::None),
        };
        if self.verified == Verified::ToSetUp {
            return Plan::Do(Step::Call(call(setup(want, publish_context))), Verified::None);
        }
        let would_cover = matches!(self.dir, VolumeDir::Target(_))
            && !self.node.mounted.has(self.dir, Position::At)
            && !self.node.mounts_nothing(id);
        let record = Record::from(&**want.spec);
        Plan::Do(Step::Prepare { record, rescue: would_cover, subdir: None }, Verified::ToSetUp)
    }

    /// The first of the finishing steps, from `progress` on, that this volume needs.
    fn finish(
        &self,
        want: DesiredVolume<'_>,
        entry: &Entry,
        progress: Progress,
    ) -> Result<Plan, Wait> {
        let spec = want.spec;
        let next = |progress| self.finish(want, entry, progress);
        match progress {
            Progress::Mapping if spec.mode == VolumeMode::Block => {
                Ok(Plan::Do(Step::Map, Verified::None))
            }
            Progress::Mapping => next(Progress::Growing),
            Progress::Growing => self.expand(want).map_or_else(|| next(Progress::Owning(None)), Ok),
            Progress::Owning(policy) => match spec.fs_group.zip(spec.ownership) {
                Some((gid, asked)) if !self.driver(&spec.id)?.mount_group => {
                    Ok(Plan::Do(Step::Own { gid, policy: policy.unwrap_or(asked) }, Verified::None))
                }
                _ => next(Progress::Settling),
            },
            Progress::Settling | Progress::Settled(_) => Ok(settle(entry)),
        }
    }

    fn keep_up(&self, want: DesiredVolume<'_>, entry: &Entry, settled: Time) -> Result<Plan, Wait> {
        if !self.node.manages() {
            return Ok(restore(entry).unwrap_or(Plan::Rest(None)));
        }
        let is_due = |time: Option<Time>| time.is_some_and(|time| time <= self.now);
        let every = self.node.config.republish_every;
        let republish = want.spec.policy.republish.then_some(settled + every);
        if is_due(republish) {
            return self.call_publish(want);
        }
        let measure = self.next_measure(want);
        Ok(match restore(entry).or_else(|| self.expand(want)) {
            Some(plan) => plan,
            None if is_due(measure) => {
                Plan::Do(Step::Measure(want.spec.id.clone()), Verified::None)
            }
            None => Plan::Rest(republish.into_iter().chain(measure).min()),
        })
    }

    fn next_measure(&self, want: DesiredVolume<'_>) -> Option<Time> {
        let every = self.node.config.measure_every?;
        let offered = self.driver(&want.spec.id).ok()?.stats && want.pod.life == Life::Active;
        let last = self.node.volumes.get(&want.spec.id)?.measured;
        offered.then(|| last.map_or(self.now, |last| last + every))
    }

    fn expand(&self, want: DesiredVolume<'_>) -> Option<Plan> {
        let spec = want.spec;
        let can = self.driver(&spec.id).ok()?;
        let due = spec.grow_to? > self.node.volumes.get(&spec.id)?.grown_to
            && can.expand
            && !spec.read_only
            && spec.lifecycle == Lifecycle::Persistent
            && self.node.missing_stage(spec).is_none();
        let call = || Call::Expand(setup(want, PublishContext::new()), self.staging(want, can));
        due.then(|| Plan::Do(Step::Call(call()), Verified::None))
    }
}

fn setup(want: DesiredVolume<'_>, publish_context: PublishContext) -> Setup {
    Setup { pod: want.pod.info.clone(), spec: want.spec.clone(), publish_context }
}

fn settle(entry: &Entry) -> Plan {
    Plan::Do(Step::Settle { late: entry.late() }, Verified::None)
}

fn restore(entry: &Entry) -> Option<Plan> {
    entry.fault.as_ref()?;
    Some(Plan::Do(Step::Restore(entry.identity()?.clone()), Verified::None))
}
