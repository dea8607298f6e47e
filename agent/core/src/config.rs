//! What is fixed for one run of the reconciler.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DriverName, RepairPolicy, Step};

/// What the agent may change. Beside kubelet it also rereads the disk, and adopts kubelet's mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// It changes nothing, unless a person asks for a repair.
    Observe,
    /// It runs the repairs that can't conflict with kubelet.
    Repair,
    /// It sets volumes up and tears them down, in place of kubelet.
    Manage,
}

impl Mode {
    /// Whether a step may run outside a repair.
    pub(crate) fn permits(self, step: &Step) -> bool {
        self == Self::Manage || matches!(step, Step::Inspect | Step::CheckCgroupEmpty)
    }
}

/// The reconciler's settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    /// What the agent may change.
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
