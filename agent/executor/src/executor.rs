//! Runs each of the reconciler's steps as its own task, so that one that hangs delays no other.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mountwarden_core::{DriverName, Input, Mode, Outcome, Reconciler, Step, VolumeDir, VolumeId};
use mountwarden_csi::{Driver, Exchange, Usage};
use mountwarden_mounter::Mounter;
use mountwarden_node::{Label, NodeState};
use tokio::{
    sync::Semaphore,
    task::{JoinError, JoinSet},
};

use crate::{
    repair_history::RepairHistoryFile,
    steps::{DISK_WORKERS, Ended, Job, Tools, VOLUME_WORKERS},
    verifier::Verifier,
};

/// A step that has ended, for [`Executor::conclude`].
pub struct FinishedStep(VolumeDir, Ended);

impl FinishedStep {
    /// The request and the reply of a CSI call, where those are kept.
    pub fn exchange(&self) -> Option<(&VolumeDir, &Exchange)> {
        if let Ended::Called(_, exchange) = &self.1 { Some((&self.0, exchange)) } else { None }
    }
}

/// The steps in flight, and the drivers that they call.
pub struct Executor {
    tools: Arc<Tools>,
    drivers: BTreeMap<DriverName, Driver>,
    running: JoinSet<FinishedStep>,
    /// The last reading of each published volume.
    usage: Arc<BTreeMap<VolumeId, Usage>>,
}

impl Executor {
    /// An eviction waits until `history` has its count on disk.
    pub fn new(
        state: &NodeState,
        csi_timeout: Duration,
        history: Option<&RepairHistoryFile>,
        mounter: Mounter,
    ) -> Self {
        let tools = Tools {
            disk: state.disk.clone(),
            disk_workers: Semaphore::new(DISK_WORKERS),
            volume_workers: Semaphore::new(VOLUME_WORKERS),
            cgroups: state.cgroups.clone(),
            source: state.source.clone(),
            provisioner: state.provisioner.clone(),
            verifier: Verifier::new(state.source.clone(), &state.node),
            saved: history.map(RepairHistoryFile::saved),
            beside_kubelet: state.mode != Mode::Manage,
            csi_timeout,
            mounter,
            no_mount_drivers: state.reconciler.no_mount_drivers().cloned().collect(),
        };
        Self {
            tools: Arc::new(tools),
            drivers: BTreeMap::new(),
            running: JoinSet::new(),
            usage: Arc::default(),
        }
    }

    /// The registered drivers.
    pub fn drivers(&self) -> impl Iterator<Item = &Driver> {
        self.drivers.values()
    }

    /// The last reading of each published volume.
    pub fn usage(&self) -> Arc<BTreeMap<VolumeId, Usage>> {
        self.usage.clone()
    }

    /// Whether no step is in flight.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Uses this driver for later steps.
    pub fn add_driver(&mut self, driver: Driver) {
        self.drivers.insert(driver.name().clone(), driver);
    }

    /// Makes later calls of this driver fail unsent.
    pub fn remove_driver(&mut self, name: &DriverName) {
        self.drivers.remove(name);
    }

    /// Starts a step, whose outcome comes from [`Self::finished`].
    pub fn start(&mut self, dir: VolumeDir, step: Step, reconciler: &Reconciler) {
        let volume = reconciler.volume_at(&dir);
        if let (Step::Remove(_), Some(volume)) = (&step, volume)
            && !reconciler.is_wanted(volume)
        {
            Arc::make_mut(&mut self.usage).remove(volume);
        }
        let job = Job {
            tools: self.tools.clone(),
            label: Label::of(&dir, reconciler),
            driver: volume.and_then(|volume| self.drivers.get(&volume.driver)).cloned(),
            claim: reconciler.claim_at(&dir),
            to_attach: match &step {
                Step::Attach(volume) => reconciler.specs_of(volume).next().cloned().map(Arc::new),
                _ => None,
            },
            dir: dir.clone(),
            decided: Instant::now(),
            history_revision: reconciler.history_revision(),
        };
        self.running.spawn(async move { FinishedStep(dir, job.run(step).await) });
    }

    /// Waits for a step to end, and returns all that have. It is cancel safe. An error means that a
    /// step panicked.
    ///
    /// A turn of the loop can cost in proportion to the node. With one step for each turn, a busy
    /// machine would let a repair's checks go out of date again and again.
    pub async fn finished(&mut self) -> Result<Vec<FinishedStep>, JoinError> {
        let Some(first) = self.running.join_next().await else {
            return std::future::pending().await;
        };
        std::iter::successors(Some(first), |_| self.running.try_join_next()).collect()
    }

    /// Keeps a step's reading of usage, if it has one, and returns its outcome for the reconciler.
    pub fn conclude(&mut self, FinishedStep(dir, ended): FinishedStep) -> Input {
        let outcome = match ended {
            Ended::Step(outcome) | Ended::Called(outcome, _) => outcome,
            Ended::Measured(volume, usage) => {
                let readings = Arc::make_mut(&mut self.usage);
                match usage {
                    Some(usage) => readings.insert(volume, usage),
                    None => readings.remove(&volume),
                };
                Outcome::Done
            }
        };
        Input::Finished(dir, outcome)
    }
}
