//! Runs each of the reconciler's steps as its own task, so that one that hangs delays no other.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use anyhow::{Context, Result};
use mountwarden_core::{DriverName, Input, Outcome, Reconciler, Step, VolumeDir, VolumeId};
use mountwarden_csi::{Driver, Usage};
use tokio::task::JoinSet;

use super::{
    journal::Subject,
    steps::{Ended, Job, Tools},
};

pub(crate) struct Executor {
    tools: Arc<Tools>,
    drivers: BTreeMap<DriverName, Driver>,
    running: JoinSet<(VolumeDir, Ended)>,
    /// The last reading of each published volume.
    usage: BTreeMap<VolumeId, Usage>,
}

impl Executor {
    pub(super) fn new(tools: Tools) -> Self {
        Self {
            tools: Arc::new(tools),
            drivers: BTreeMap::new(),
            running: JoinSet::new(),
            usage: BTreeMap::new(),
        }
    }

    pub(crate) fn drivers(&self) -> impl Iterator<Item = &DriverName> {
        self.drivers.keys()
    }

    pub(crate) fn usage(&self, volume: &VolumeId) -> Option<&Usage> {
        self.usage.get(volume)
    }

    /// Whether no step is in flight.
    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn add_driver(&mut self, driver: Driver) {
        self.drivers.insert(driver.name().clone(), driver);
    }

    pub(super) fn remove_driver(&mut self, name: &DriverName) {
        self.drivers.remove(name);
    }

    pub(super) fn start(&mut self, dir: VolumeDir, step: Step, reconciler: &Reconciler) {
        let volume = reconciler.volume_at(&dir);
        if let (Step::Remove(_), Some(volume)) = (&step, volume)
            && !reconciler.is_wanted(volume)
        {
            self.usage.remove(volume);
        }
        let job = Job {
            tools: self.tools.clone(),
            subject: Subject::of(&dir, reconciler),
            driver: volume.and_then(|volume| self.drivers.get(&volume.driver)).cloned(),
            claim: reconciler.claim_at(&dir),
            dir: dir.clone(),
            decided: Instant::now(),
            history_revision: reconciler.history_revision(),
        };
        self.running.spawn(async move { (dir, job.run(step).await) });
    }

    /// The end of the next step to end. An error means that one panicked.
    pub(super) async fn next(&mut self) -> Result<Input> {
        let Some(joined) = self.running.join_next().await else {
            return std::future::pending().await;
        };
        let (dir, ended) = joined.context("a step was cut short by a bug")?;
        let outcome = match ended {
            Ended::Step(outcome) => outcome,
            Ended::Measured(volume, usage) => {
                match usage {
                    Some(usage) => self.usage.insert(volume, usage),
                    None => self.usage.remove(&volume),
                };
                Outcome::Done
            }
        };
        Ok(Input::Finished(dir, outcome))
    }
}
