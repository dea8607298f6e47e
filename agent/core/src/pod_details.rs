//! What audits and repairs need to know of a pod, and set-up does not.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A pod's containers, and its stand on repairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDetails {
    /// Its annotation asks that nothing of it be repaired.
    pub opts_out: bool,
    /// Its annotation asks that the start gate refuse none of its containers.
    pub opts_out_of_gate: bool,
    /// A controller will replace it if it is evicted.
    pub replaceable: bool,
    /// That controller.
    pub controller: Option<Controller>,
    /// Its annotation says that neither its scratch space nor its Job stands against an eviction.
    pub safe_to_evict: bool,
    /// The names of its generic ephemeral volumes, whose claims are deleted with it.
    pub ephemeral_volumes: Vec<String>,
    /// Its `runtimeClassName`.
    pub runtime_class: Option<String>,
    /// Its status shows a container that has ended.
    pub exited: bool,
    /// The names of its `emptyDir` volumes that are in memory, and so are mounts.
    pub memory_volumes: Vec<String>,
    /// Its containers of all kinds.
    pub containers: Vec<Container>,
}

impl PodDetails {
    /// With the value `false`, nothing of the pod is repaired, and no container is refused.
    pub const REPAIR: &str = "mountwarden/repair";
    /// With the value `false`, no container of the pod is refused.
    pub const START_GATE: &str = "mountwarden/start-gate";

    /// Whether a runtime class or a command of this name keeps its mounts in a kernel of its own.
    pub fn names_a_sandbox(name: &str) -> bool {
        let sandboxes = ["gvisor", "runsc", "kata", "qemu", "firecracker", "cloud-hyperviso"];
        sandboxes.iter().any(|sandbox| name.contains(sandbox))
    }

    /// Whether the value of one of those annotations opts out. A value that is not understood is more likely a
    /// "no" than a "yes".
    pub fn says_no(value: Option<&String>) -> bool {
        value.is_some_and(|value| !value.trim().eq_ignore_ascii_case("true"))
    }
}

/// The owner that controls a pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Controller {
    /// Its kind, such as `ReplicaSet`.
    pub kind: String,
    /// Its name, in the pod's namespace.
    pub name: String,
}

/// One of a pod's containers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    /// Its name in the pod's spec.
    pub name: String,
    /// The runtime's id for it, without the scheme, while it runs.
    pub id: Option<String>,
    /// Its `volumeMounts`.
    pub mounts: Vec<ContainerMount>,
    /// Its `volumeDevices`, each with only a volume and a path.
    pub devices: Vec<ContainerMount>,
}

/// Where a container has a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerMount {
    /// The volume's name in the pod's spec.
    pub volume: String,
    /// The path in the container.
    pub path: String,
    /// It has only a part of the volume, by `subPath` or `subPathExpr`.
    pub sub_path: bool,
    /// That part, unless it depends on a variable that only kubelet can resolve.
    pub part: Option<String>,
    /// It asks for it read-only.
    pub read_only: bool,
    /// Its mount propagation is `HostToContainer`.
    pub follows_host: bool,
    /// Its mount propagation is `Bidirectional`.
    pub is_bidirectional: bool,
}

impl Container {
    /// Whether a process of `pod`, in the container of this id, is in this one. With no id in the
    /// pod's status, only a sole container can be told.
    pub fn is(&self, id: Option<&String>, pod: &crate::Pod) -> bool {
        self.id.as_ref().map_or(pod.details.containers.len() == 1, |own| Some(own) == id)
            || id.is_some_and(|id| id.starts_with(&Self::exec_prefix(&self.name)))
    }

    /// The first half of each id that `mountwarden exec` gives to a container of this name.
    pub fn exec_prefix(name: &str) -> String {
        hex::encode(&Sha256::digest(format!("exec {name}"))[..16])
    }
}
