//! Tells a container's own mount namespace from those that its processes have made since.
//!
//! BuildKit, bubblewrap and nested runtimes give their children other namespaces, with whatever
//! they choose at a volume's path. Only the namespace that the runtime set up shows which mount the
//! container was given.

use std::{collections::BTreeMap, fs};

use crate::{Namespace, Process, process::entry};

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
        let Start { parent, ticks } = Start::parse(&fs::read(entry(pid, "stat")).ok()?)?;
        Some(((ticks, by_pid.contains_key(&parent)), namespace))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, namespace)| namespace)
}

/// The fields `ppid` and `starttime` of `/proc/<pid>/stat`.
#[derive(Debug, PartialEq, Eq)]
struct Start {
    parent: u32,
    ticks: u64,
}

impl Start {
    fn parse(stat: &[u8]) -> Option<Self> {
        // The command's name comes before these fields, in parentheses, and may hold any byte.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let fields = Vec::from_iter(str::from_utf8(after_name).ok()?.split_ascii_whitespace());
        Some(Self { parent: fields.get(1)?.parse().ok()?, ticks: fields.get(19)?.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commands_name_cannot_pass_for_the_fields_after_it() {
        let stat =
            b"9 (a) S 1 \xff) S 7 9 9 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 4242 5500 224\n";
        assert_eq!(Start::parse(stat), Some(Start { parent: 7, ticks: 4242 }));
    }
}
