//! What is fixed for one run of the reconciler.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DriverName, RepairPolicy, Step};

/// Which of the planned steps may run. The plans themselves are the same in every mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// Only those that change nothing.
    Observe,
    /// Those, and the steps of repairs that can't fight kubelet.
    Repair,
    /// All of them.
    Manage,
}

impl Mode {
    /// Whether a step may run outside a repair.
    pub(crate) fn permits(self, step: &Step) -> bool {
        self == Self::Manage || matches!(step, Step::Inspect | Step::Census)
    }
}

/// The reconciler's settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    /// Which steps may run.
    pub mode: Mode,
    /// The node that the pod list is for. That list proves nothing of a pod whose record names
    /// another node. `None` takes it to cover the whole root.
    pub node: Option<String>,
    /// How long a state that may be passing lasts before it is a finding.
    pub grace: Duration,
    /// Drivers that publish with no mount on the host, and are taken at their word.
    pub no_mount_drivers: BTreeSet<DriverName>,
    /// How often a driver that asks for it is told to publish again.
    pub republish_every: Duration,
    /// How often to ask for each volume's usage, if at all.
    pub measure_every: Option<Duration>,
    /// Seeds the jitter of retries. `None` turns it off.
    pub jitter: Option<u64>,
    /// The bounds on repairs.
    pub repairs: RepairPolicy,
}

impl Config {
    /// The defaults for a mode.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            node: None,
            grace: Duration::from_secs(300),
            no_mount_drivers: BTreeSet::new(),
            republish_every: Duration::from_secs(60),
            measure_every: None,
            jitter: None,
            repairs: RepairPolicy::default(),
        }
    }
}
