//! Tells a container's own mount namespace from those that its processes have made since.
//!
//! BuildKit, bubblewrap and nested runtimes give their children other namespaces, with whatever
//! they choose at a volume's path. Only the namespace that the runtime set up shows which mount the
//! container was given.

use std::collections::BTreeMap;

use mountwarden_core::PodDetails;

use crate::{Namespace, Process, process::Start};

/// Whether a pod with this runtime class and these processes has its mounts in a kernel of its own.
pub fn is_sandboxed<'a>(
    runtime_class: Option<&'a str>,
    processes: impl Iterator<Item = &'a Process>,
) -> bool {
    let mut names = runtime_class.into_iter().chain(processes.map(|it| it.comm.as_str()));
    names.any(PodDetails::names_a_sandbox)
}

/// For each container that these processes are in, the mount namespace of its first process.
pub fn container_namespaces<'a>(
    processes: impl IntoIterator<Item = (&'a Process, &'a Namespace)>,
) -> Vec<&'a Namespace> {
    let mut containers = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (process, namespace) in processes {
        containers.entry(&process.owner).or_default().insert(process.pid, namespace);
    }
    containers.values().filter_map(namespace_of_first).collect()
}

fn namespace_of_first<'a>(by_pid: &BTreeMap<u32, &'a Namespace>) -> Option<&'a Namespace> {
    let any = *by_pid.values().next()?;
    if by_pid.values().all(|namespace| namespace.id() == any.id()) {
        return Some(any);
    }
    // Process ids wrap around, and a parent and its child can start in one tick of the clock.
    let ranked = by_pid.iter().filter_map(|(&pid, &namespace)| {
        let Start { parent, ticks } = Start::of(pid)?;
        Some(((ticks, by_pid.contains_key(&parent)), namespace))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, namespace)| namespace)
}
