//! Finds containers that hold a stale mount. Each has a bind of what the host had at its start.

use std::{collections::BTreeSet, path::Path};

use mountwarden_core::{Certainty, FindingKind, Observation, Pod};
use mountwarden_host::{Namespace, Process, container_namespaces, content};

use crate::{MountedVolume, view::entries};

/// Parts of the names of runtime classes, and of processes, whose mounts are inside a sandbox.
const SANDBOXES: [&str; 6] = ["gvisor", "runsc", "kata", "qemu", "firecracker", "cloud-hyperviso"];

/// Reports the pod's containers that don't have the host's current mount of a volume.
pub(crate) fn stale(
    pod: &Pod,
    volume: &MountedVolume,
    processes: &[(&Process, &Namespace)],
) -> Option<Observation> {
    let commands = processes.iter().map(|(process, _)| &process.comm);
    let mut names = pod.details.runtime_class.iter().chain(commands);
    if names.any(|name| SANDBOXES.iter().any(|sandbox| name.contains(sandbox))) {
        return None;
    }
    let mut stale = BTreeSet::new();
    for container in &pod.details.containers {
        let is_its = |process: &Process| container.is(process.owner.container.as_ref(), pod);
        let uses = container.mounts.iter().filter(|used| {
            !used.sub_path && entries(pod, &volume.role).any(|entry| entry.name == used.volume)
        });
        for path in uses.map(|used| Path::new(&used.path)) {
            let own = processes.iter().copied().filter(|(process, _)| is_its(process));
            // A mount that the container has put on top of its volume is no fault.
            let differs = |namespace: &Namespace| {
                let held = namespace.mounts_at(path);
                !held.is_empty() && held.iter().all(|held| content(held) != content(&volume.mount))
            };
            if container_namespaces(own).into_iter().any(differs) {
                stale.insert(format!("container {} at {}", container.name, path.display()));
            }
        }
    }
    let message = format!(
        "the host has the volume mounted, and an older mount or the bare directory is held by {}",
        Vec::from_iter(stale.iter().map(String::as_str)).join(", ")
    );
    (!stale.is_empty())
        .then(|| volume.observe(FindingKind::StaleContainer, Certainty::Certain, message))
}
