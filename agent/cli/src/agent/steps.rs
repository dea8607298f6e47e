//! What each of the reconciler's steps comes to, on the disk, the API server and the drivers.

use std::{
    collections::BTreeSet,
    fmt::Display,
    panic,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use mountwarden_core::{
    Call, DriverName, Effect, Failure, ObjectRef, Outcome, OwnershipPolicy, PodInfo, Stage, Step,
    Target, VolumeDir, VolumeId, VolumeMode,
};
use mountwarden_csi::{Credentials, Driver, Paths, Usage};
use mountwarden_disk::{CgroupError, Cgroups, Disk};
use mountwarden_kube::Source;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tracing::{debug, info, warn};

use super::{journal::Subject, repair_history::Saved, verifier::Verifier};
use crate::text::Text;

/// How many steps work on the node's own disk at once.
pub(super) const DISK_WORKERS: usize = 16;
/// A volume's other steps wait for a reading of its usage, so that gets little time.
const MEASURE_DEADLINE: Duration = Duration::from_secs(10);
/// How often a long ownership walk says how far it is.
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// What steps are done with.
pub(super) struct Tools {
    pub(super) disk: Arc<Disk>,
    pub(super) disk_workers: Semaphore,
    pub(super) cgroups: Cgroups,
    pub(super) source: Source,
    pub(super) verifier: Verifier,
    pub(super) saved: Option<Saved>,
    pub(super) beside_kubelet: bool,
    pub(super) csi_timeout: Duration,
    pub(super) no_mount_drivers: BTreeSet<DriverName>,
}

/// One step's directory, with what was known of it when the step was decided on.
#[derive(Clone)]
pub(super) struct Job {
    pub(super) tools: Arc<Tools>,
    pub(super) dir: VolumeDir,
    pub(super) subject: Subject,
    pub(super) driver: Option<Driver>,
    pub(super) claim: Option<ObjectRef>,
    pub(super) decided: Instant,
    pub(super) history_revision: u64,
}

pub(super) enum Ended {
    Step(Outcome),
    /// A reading that failed holds nothing up: there is just no figure until the next.
    Measured(VolumeId, Option<Usage>),
}

fn failure(effect: Effect, error: impl Display) -> Failure {
    Failure::new(effect, error.to_string())
}

impl Job {
    pub(super) async fn run(self, step: Step) -> Ended {
        debug!("{}: {}", self.subject, step.name());
        let result = match step {
            Step::Measure(volume) => {
                let usage = self.measure(&volume).await;
                return Ended::Measured(volume, usage);
            }
            Step::Call(ref call) => self.call(step.name(), call).await.map(|()| Outcome::Done),
            Step::Attach(volume) => {
                let context = self.tools.source.attachment(&volume).await;
                context.map(Outcome::Attached).map_err(|error| failure(Effect::None, error))
            }
            Step::Verify(precondition) => {
                let verified = self.tools.verifier.verify(&precondition, self.decided).await;
                verified.map_err(|error| failure(Effect::None, error))
            }
            Step::Evict(ref pod, _) => self.evict(pod, step.clone()).await,
            // These touch a volume, which can hang, so they take none of the disk's workers.
            Step::Own { .. } | Step::Map | Step::Unmap | Step::Unmount(_) | Step::CheckFiles(_) => {
                self.block(step).await
            }
            _ => {
                let _turn = self.tools.disk_workers.acquire().await;
                self.block(step).await
            }
        };
        Ended::Step(result.unwrap_or_else(Outcome::Failed))
    }

    async fn evict(&self, pod: &PodInfo, step: Step) -> Result<Outcome, Failure> {
        if let Some(saved) = self.tools.saved.clone() {
            saved.reach(self.history_revision).await;
        }
        self.block(step).await.map_err(|refusal| Failure { effect: Effect::None, ..refusal })?;
        let evicted = self.tools.source.evict(pod).await;
        evicted.map(|()| Outcome::Done).map_err(|error| match &error {
            mountwarden_kube::Error::Api(api) if api.code().is_some_and(|code| code < 500) => {
                failure(Effect::None, error)
            }
            _ => failure(Effect::Ended, error),
        })
    }

    async fn block(&self, step: Step) -> Result<Outcome, Failure> {
        let job = self.clone();
        match spawn_blocking(move || job.on_disk(step)).await {
            Ok(result) => result.map_err(|error| match error.downcast_ref() {
                Some(CgroupError::CannotLook { .. }) => failure(Effect::None, error),
                _ => failure(Effect::Ended, error),
            }),
            Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            Err(error) => Err(failure(Effect::None, error)),
        }
    }

    fn on_disk(&self, step: Step) -> anyhow::Result<Outcome> {
        let (disk, dir) = (&self.tools.disk, &self.dir);
        match (step, dir) {
            (Step::Inspect, _) => return Ok(Outcome::Inspected(disk.inspect(dir))),
            (
                Step::CheckCgroupEmpty,
                VolumeDir::Target(Target { pod, .. }) | VolumeDir::Pod(pod),
            ) => {
                self.tools.cgroups.check_empty_since(pod, self.decided)?;
            }
            (Step::Restore(record), _) => {
                disk.restore(dir, &record)?;
                info!("{}: restored its record", self.subject);
            }
            (Step::CheckKubeletDone(pods), _) => {
                for pod in &pods {
                    anyhow::ensure!(
                        !self.tools.cgroups.exists(pod, self.decided)?
                            || disk.live_kubelet().is_none(),
                        "kubelet has not finished with pod {pod}: it still keeps that pod's cgroup"
                    );
                }
            }
            (Step::CheckFiles(at_risk), VolumeDir::Pod(pod)) => {
                if at_risk.empty_dirs {
                    disk.refuse_scratch_files(pod)?;
                }
                at_risk
                    .stages
                    .into_iter()
                    .try_for_each(|stage| disk.refuse_strays(&stage.into()))?;
                at_risk.bare_binds.iter().try_for_each(|bind| disk.refuse_files_in_bind(bind))?;
            }
            (Step::Evict(pod, targets), _) => {
                disk.refuse_strays_of_other_plugins(&pod.uid)?;
                targets.into_iter().try_for_each(|target| disk.refuse_strays(&target.into()))?;
            }
            (Step::Prepare { record, rescue }, _) => {
                if matches!(dir, VolumeDir::Stage(_)) && self.tools.beside_kubelet {
                    disk.refuse_loops(dir)?;
                }
                self.tell_rescue(disk.prepare(dir, &record, rescue)?);
            }
            (Step::Settle { late }, _) => disk.settle(dir, late.as_ref()),
            (Step::Remove(removal), _) => {
                self.tell_rescue(disk.remove(dir, &removal)?);
                info!("{}: removed", self.subject);
            }
            (Step::Unmount(path), _) => disk.unmount(&path)?,
            (Step::Map, VolumeDir::Target(target)) => disk.map(target)?,
            (Step::Unmap, VolumeDir::Target(target)) => disk.unmap(target)?,
            (Step::Own { gid, policy }, VolumeDir::Target(target)) => {
                self.own(target, gid, policy)?
            }
            (step, _) => anyhow::bail!("{} is not a step for {dir}", step.name()),
        }
        Ok(Outcome::Done)
    }

    fn tell_rescue(&self, destination: Option<PathBuf>) {
        if let Some(destination) = destination {
            warn!("{}: files lay outside the volume, and are now in {destination:?}", self.subject);
        }
    }

    fn own(&self, target: &Target, gid: u32, policy: OwnershipPolicy) -> anyhow::Result<()> {
        let mut told = Instant::now();
        let progress = |files| {
            if files == 1 || told.elapsed() >= PROGRESS_EVERY {
                info!("{}: giving its files to group {gid}, {files} so far", self.subject);
                told = Instant::now();
            }
        };
        let tools = &self.tools;
        if self.driver.as_ref().is_some_and(|d| tools.no_mount_drivers.contains(d.name())) {
            Ok(tools.disk.own_unmounted(target, gid, policy, progress)?)
        } else {
            Ok(tools.disk.own(target, gid, policy, progress)?)
        }
    }

    async fn call(&self, name: &str, call: &Call) -> Result<(), Failure> {
        let unsent = |error: &dyn Display| failure(Effect::None, format_args!("{name}: {error}"));
        let driver = self.driver.as_ref().ok_or_else(|| unsent(&"the driver is not registered"))?;
        let supplies = self.supplies(call).await.map_err(|error| unsent(&error))?;
        let start = Instant::now();
        driver.call(call, &self.paths(call), &supplies, self.tools.csi_timeout).await?;
        info!("{}: {name} answered OK in {:.1?}", self.subject, start.elapsed());
        if let (Call::Expand(setup, _), Some(claim)) = (call, &self.claim) {
            let recorded = self.tools.source.resized(claim, setup.spec.grow_to.unwrap_or(0)).await;
            recorded.map_err(|error| failure(Effect::Ended, error))?;
        }
        Ok(())
    }

    /// Secrets are fetched for each call and go nowhere else. Teardown needs none.
    async fn supplies(&self, call: &Call) -> Result<Credentials, mountwarden_kube::Error> {
        let (source, mut supplies) = (&self.tools.source, Credentials::default());
        let secret = match call {
            Call::Stage(setup) => &setup.spec.secrets.stage,
            Call::Publish(setup, _) => &setup.spec.secrets.publish,
            Call::Expand(setup, _) => &setup.spec.secrets.expand,
            Call::Unpublish(_) | Call::Unstage(_) => &None,
        };
        if let Some(secret) = secret {
            supplies.secrets = source.secret(secret).await?;
        }
        if let Call::Publish(setup, _) = call
            && setup.spec.mode == VolumeMode::Filesystem
            && !setup.spec.policy.tokens.is_empty()
        {
            supplies.tokens = Some(source.tokens(&setup.pod, &setup.spec.policy.tokens).await?);
        }
        Ok(supplies)
    }

    fn paths(&self, call: &Call) -> Paths {
        let layout = self.tools.disk.layout();
        let here = Some(layout.path(&self.dir));
        let path = |stage: &Stage| layout.path(&stage.clone().into());
        match call {
            Call::Stage(_) | Call::Unstage(_) => Paths { target: None, staging: here },
            Call::Unpublish(_) => Paths { target: here, staging: None },
            Call::Publish(_, stage) | Call::Expand(_, stage) => {
                Paths { target: here, staging: stage.as_ref().map(path) }
            }
        }
    }

    async fn measure(&self, volume: &VolumeId) -> Option<Usage> {
        let path = self.tools.disk.layout().path(&self.dir);
        let deadline = MEASURE_DEADLINE.min(self.tools.csi_timeout);
        let usage = self.driver.as_ref()?.stats(volume, &path, deadline).await;
        usage.inspect_err(|error| debug!("{}: {}", self.subject, Text(error))).ok()
    }
}
