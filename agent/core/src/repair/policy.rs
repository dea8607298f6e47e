//! The bounds that an administrator sets on repairs.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DriverName, FindingKind, Remedy};

/// Which repairs may run, and how fast. An empty list of kinds, drivers or namespaces means all.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RepairPolicy {
    /// The opt-in remedies that are allowed.
    pub allow: BTreeSet<Remedy>,
    /// The kinds of finding to repair.
    pub kinds: BTreeSet<FindingKind>,
    /// The drivers whose volumes to repair.
    pub drivers: BTreeSet<DriverName>,
    /// The namespaces whose pods and claims to repair.
    pub namespaces: BTreeSet<String>,
    /// The least time between two repairs that unmount or evict.
    pub pace: Duration,
    /// How long a running pod's mount is lost or dead before it is brought back. `None` means the
    /// whole grace.
    #[serde(default)]
    pub heal_after: Option<Duration>,
    /// With more pods and stages than this due for such a repair, or just past one, none runs.
    pub burst: usize,
    /// Why the host's processes can't be seen, if so. Then nothing is taken down.
    pub blind: Option<String>,
}

impl Default for RepairPolicy {
    fn default() -> Self {
        Self {
            allow: BTreeSet::new(),
            kinds: BTreeSet::new(),
            drivers: BTreeSet::new(),
            namespaces: BTreeSet::new(),
            pace: Duration::from_secs(30),
            heal_after: None,
            burst: 10,
            blind: None,
        }
    }
}
