//! What each of the reconciler's steps does on the disk, the API server and the drivers.

use std::{
    collections::BTreeSet,
    panic,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use mountwarden_core::{
    Call, DriverName, Location, ObjectRef, Outcome, OwnershipPolicy, PluginMount, PluginSource,
    PodInfo, PublishContext, SecretMap, Stage, Step, Target, VolumeDir, VolumeId, VolumeMode,
    VolumeSpec,
};
use mountwarden_csi::{Credentials, Driver, Exchange, Paths, Usage};
use mountwarden_disk::{Cgroups, Disk};
use mountwarden_kube::Source;
use mountwarden_mounter::Mounter;
use mountwarden_node::Label;
use mountwarden_pacing::on_own_thread;
use mountwarden_trace::Escaped;
use tokio::{
    sync::Semaphore,
    task::spawn_blocking,
    time::{sleep_until, timeout},
};
use tracing::{debug, info, warn};

use crate::{error::StepError, repair_history::Saved, verifier::Verifier};

/// How many steps work on the node's own disk at once.
pub(crate) const DISK_WORKERS: usize = 16;
/// How many steps work on volumes at once, not counting those that have run for longer than [`SLOW`].
pub(crate) const VOLUME_WORKERS: usize = 16;
const SLOW: Duration = Duration::from_millis(100);
/// A volume's other steps wait for a reading of its usage, so that gets little time.
const MEASURE_DEADLINE: Duration = Duration::from_secs(10);
/// How often a long ownership walk says how far it is.
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// What all steps share.
pub(crate) struct Tools {
    pub(crate) disk: Arc<Disk>,
    pub(crate) disk_workers: Semaphore,
    pub(crate) volume_workers: Semaphore,
    pub(crate) cgroups: Cgroups,
    pub(crate) source: Source,
    pub(crate) provisioner: Option<mountwarden_provisioner::Handle>,
    pub(crate) verifier: Verifier,
    pub(crate) saved: Option<Saved>,
    pub(crate) beside_kubelet: bool,
    pub(crate) csi_timeout: Duration,
    pub(crate) mounter: Mounter,
    pub(crate) no_mount_drivers: BTreeSet<DriverName>,
}

/// One step's directory, with what was known of it when the step was decided on.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) tools: Arc<Tools>,
    pub(crate) dir: VolumeDir,
    pub(crate) label: Label,
    pub(crate) driver: Option<Driver>,
    pub(crate) claim: Option<ObjectRef>,
    pub(crate) to_attach: Option<Arc<VolumeSpec>>,
    pub(crate) decided: Instant,
    pub(crate) history_revision: u64,
}

pub(crate) enum Ended {
    Step(Outcome),
    Called(Outcome, Box<Exchange>),
    /// A reading that failed holds nothing up: there is just no figure until the next.
    Measured(VolumeId, Option<Usage>),
}

impl Job {
    pub(crate) async fn run(self, step: Step) -> Ended {
        debug!("{}: {}", self.label, step.name());
        let result = match step {
            Step::Measure(volume) => {
                let usage = self.measure(&volume).await;
                return Ended::Measured(volume, usage);
            }
            // A driver's author wants to see each request. A fleet's trace has no room for them.
            Step::Call(ref call) if self.tools.source.claims().is_some() => {
                let mut exchange = Box::<Exchange>::default();
                let result = self.call(step.name(), call, Some(&mut exchange)).await;
                let outcome =
                    result.map_or_else(|error| Outcome::Failed(error.into()), |()| Outcome::Done);
                exchange.hide(&self.tools.source.provisioner_secrets(call.volume()).await);
                return Ended::Called(outcome, exchange);
            }
            Step::Call(ref call) => {
                self.call(step.name(), call, None).await.map(|()| Outcome::Done)
            }
            Step::Attach(volume) => self.attach(&volume).await.map(Outcome::Attached),
            Step::Verify(_) if self.tools.saved.as_ref().is_some_and(|it| !it.is_read()) => {
                Err(StepError::HistoryUnread)
            }
            Step::Verify(precondition) => {
                self.tools.verifier.verify(&precondition, self.decided).await
            }
            Step::Evict(ref pod, _) => self.evict(pod, step.clone()).await,
            Step::MountPlugin(mount) => self.mount_plugin(&mount).await.map(|()| Outcome::Done),
            Step::UnmountPlugins(wanted) if let Some(pod) = self.dir.pod() => {
                let Tools { mounter, no_mount_drivers, csi_timeout, .. } = &*self.tools;
                let unmounted =
                    mounter.unmount_plugins(pod.clone(), wanted, no_mount_drivers, *csi_timeout);
                unmounted.await.map(|()| Outcome::Done).map_err(Into::into)
            }
            Step::UnmountDead(paths) => {
                let unmounted = self.tools.mounter.unmount_dead(paths).await;
                unmounted.map(|()| Outcome::Done).map_err(Into::into)
            }
            Step::HealContainers(pod, volume) => {
                let healed = self.tools.mounter.heal_containers(*pod, volume).await;
                healed.map(Outcome::Noted).map_err(Into::into)
            }
            Step::Own { .. } | Step::Map | Step::Unmap | Step::Unmount(_) | Step::CheckFiles(_) => {
                self.run_on_volume(step).await
            }
            // Each of kubelet's teardowns leads to this check, but only a repair waits for it. The
            // walk must begin after the rest, so that the proof is as fresh as without one.
            Step::CheckCgroupEmpty
                if self.tools.beside_kubelet
                    && let Some(decided) = self.tools.cgroups.rest_ends() =>
            {
                sleep_until(decided.into()).await;
                Self { decided, ..self }.run_on_disk(step).await
            }
            _ => self.run_on_disk(step).await,
        };
        Ended::Step(result.unwrap_or_else(|error| Outcome::Failed(error.into())))
    }

    /// A VolumeAttachment comes first, and is waited for if the driver has no controller.
    async fn attach(&self, volume: &VolumeId) -> Result<PublishContext, StepError> {
        let Tools { source, provisioner, .. } = &*self.tools;
        if let (Some(provisioner), Some(spec)) = (provisioner, self.to_attach.clone())
            && let Some(unattached) = source.unattached(volume).await
            && let Some(context) =
                provisioner.attach(spec, unattached.secret).await.map_err(StepError::Driver)?
        {
            return Ok(context);
        }
        source.attachment(volume).await.map_err(StepError::ApiRead)
    }

    async fn evict(&self, pod: &PodInfo, step: Step) -> Result<Outcome, StepError> {
        if let Some(saved) = self.tools.saved.clone() {
            saved.reach(self.history_revision).await;
        }
        self.run_on_volume(step).await.map_err(|why| StepError::NotEvicted(why.into()))?;
        self.tools.source.evict(pod).await.map_err(|error| match &error {
            mountwarden_kube::Error::Api(api) if api.code().is_some_and(|code| code < 500) => {
                StepError::NotEvicted(StepError::ApiWrite(error).into())
            }
            _ => StepError::ApiWrite(error),
        })?;
        Ok(Outcome::Done)
    }

    async fn mount_plugin(&self, mount: &PluginMount) -> Result<(), StepError> {
        let Tools { source, mounter, csi_timeout, .. } = &*self.tools;
        let mut secrets = SecretMap::new();
        if let Some(PluginSource::Flex { secret: Some(name), secret_namespace, .. }) =
            &mount.spec.source
        {
            let namespace = secret_namespace.as_ref().unwrap_or(&mount.pod.name.namespace).clone();
            let secret = source.secret(&ObjectRef { namespace, name: name.clone() }).await;
            secrets = secret.map_err(|error| StepError::Credentials("mounting", error))?;
        }
        Ok(mounter.mount_plugin(mount, &secrets, *csi_timeout).await?)
    }

    /// Runs a step that touches a volume. That can hang, so it takes no thread of the pool.
    async fn run_on_volume(&self, step: Step) -> Result<Outcome, StepError> {
        let (job, turn) = (self.clone(), self.tools.volume_workers.acquire().await);
        let mut work = pin!(on_own_thread("volume", move || job.on_disk(step)));
        let quick = timeout(SLOW, &mut work).await;
        drop(turn);
        match quick {
            Ok(result) => result,
            Err(_) => work.await,
        }
        .map_err(StepError::NoThread)?
    }

    async fn run_on_disk(&self, step: Step) -> Result<Outcome, StepError> {
        let (job, _turn) = (self.clone(), self.tools.disk_workers.acquire().await);
        match spawn_blocking(move || job.on_disk(step)).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            Err(_) => Err(StepError::Cancelled),
        }
    }

    fn on_disk(&self, step: Step) -> Result<Outcome, StepError> {
        let (disk, dir) = (&self.tools.disk, &self.dir);
        match (step, dir) {
            (Step::Inspect, _) => return Ok(Outcome::Inspected(disk.inspect(dir))),
            (
                Step::CheckCgroupEmpty,
                VolumeDir::Target(Target { pod, .. }) | VolumeDir::Pod(pod),
            ) => {
                self.tools.cgroups.check_empty_since(pod, self.decided)?;
                self.tools.cgroups.remove_exec_cgroups(pod);
            }
            (Step::Restore(record), _) => {
                disk.restore(dir, &record)?;
                info!("{}: restored its record", self.label);
            }
            (Step::CheckKubeletDone(pods), _) => {
                for pod in pods {
                    if self.tools.cgroups.exists(&pod, self.decided)?
                        && disk.live_kubelet().is_some()
                    {
                        return Err(StepError::KubeletBusy(pod));
                    }
                }
            }
            (Step::Rescue(location), _) => {
                let path = match location {
                    Location::VolumeDir(dir) => disk.layout().path(&dir),
                    Location::Path(path) => path,
                };
                let Some(moved) = disk.rescue_whole(&path)? else { return Ok(Outcome::Done) };
                return Ok(Outcome::Noted(format!("the files are now in {}", moved.display())));
            }
            (
                Step::CheckFiles(at_risk),
                VolumeDir::Target(Target { pod, .. }) | VolumeDir::Pod(pod),
            ) => {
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
            (Step::Prepare { record, rescue, subdir }, _) => {
                if matches!(dir, VolumeDir::Stage(_)) && self.tools.beside_kubelet {
                    disk.refuse_loops(dir)?;
                }
                match subdir {
                    Some(subdir) => disk.prepare_subdir(dir, &record, &subdir)?,
                    None => self.log_rescue(disk.prepare(dir, &record, rescue)?),
                }
            }
            (Step::Settle { late }, _) => disk.settle(dir, late.as_ref()),
            (Step::Remove(removal), _) => {
                self.log_rescue(disk.remove(dir, &removal)?);
                info!("{}: removed", self.label);
            }
            (Step::Unmount(path), _) => disk.unmount(&path)?,
            (Step::Map, VolumeDir::Target(target)) => disk.map(target)?,
            (Step::Unmap, VolumeDir::Target(target)) => disk.unmap(target)?,
            (Step::Own { gid, policy }, VolumeDir::Target(target)) => {
                self.own(target, gid, policy)?
            }
            (step, _) => return Err(StepError::Misplaced(step.name(), dir.clone())),
        }
        Ok(Outcome::Done)
    }

    fn log_rescue(&self, destination: Option<PathBuf>) {
        if let Some(destination) = destination {
            warn!("{}: files lay outside the volume, and are now in {destination:?}", self.label);
        }
    }

    fn own(&self, target: &Target, gid: u32, policy: OwnershipPolicy) -> Result<(), StepError> {
        let mut logged = Instant::now();
        let progress = |files| {
            if files == 1 || logged.elapsed() >= PROGRESS_EVERY {
                info!("{}: giving its files to group {gid}, {files} so far", self.label);
                logged = Instant::now();
            }
        };
        let tools = &self.tools;
        if self.driver.as_ref().is_some_and(|d| tools.no_mount_drivers.contains(d.name())) {
            Ok(tools.disk.own_unmounted(target, gid, policy, progress)?)
        } else {
            Ok(tools.disk.own(target, gid, policy, progress)?)
        }
    }

    async fn call(
        &self,
        name: &'static str,
        call: &Call,
        shown: Option<&mut Exchange>,
    ) -> Result<(), StepError> {
        let driver = self.driver.as_ref().ok_or(StepError::NoDriver(name))?;
        let credentials =
            self.credentials(call).await.map_err(|it| StepError::Credentials(name, it))?;
        let start = Instant::now();
        let (paths, deadline) = (self.paths(call), self.tools.csi_timeout);
        driver
            .call_showing(call, &paths, &credentials, deadline, shown)
            .await
            .map_err(StepError::Driver)?;
        info!("{}: {name} answered OK in {:.1?}", self.label, start.elapsed());
        if let (Call::Expand(setup, _), Some(claim)) = (call, &self.claim) {
            let recorded = self.tools.source.resized(claim, setup.spec.grow_to.unwrap_or(0)).await;
            recorded.map_err(StepError::ApiWrite)?;
        }
        Ok(())
    }

    /// Secrets are fetched for each call and go nowhere else. Teardown needs none.
    async fn credentials(&self, call: &Call) -> Result<Credentials, mountwarden_kube::Error> {
        let (source, mut credentials) = (&self.tools.source, Credentials::default());
        let secret = match call {
            Call::Stage(setup) => &setup.spec.secrets.stage,
            Call::Publish(setup, _) => &setup.spec.secrets.publish,
            Call::Expand(setup, _) => &setup.spec.secrets.expand,
            Call::Unpublish(_) | Call::Unstage(_) => &None,
        };
        if let Some(secret) = secret {
            credentials.secrets = source.secret(secret).await?;
        }
        if let Call::Publish(setup, _) = call
            && setup.spec.mode == VolumeMode::Filesystem
            && !setup.spec.policy.tokens.is_empty()
        {
            credentials.tokens = Some(source.tokens(&setup.pod, &setup.spec.policy.tokens).await?);
        }
        Ok(credentials)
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
        usage.inspect_err(|error| debug!("{}: {}", self.label, Escaped(error))).ok()
    }
}
