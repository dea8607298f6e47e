//! Selects events by time, pod, volume, path, caller or kind.

use std::path::{Path, PathBuf};

use mountwarden_core::path_bytes::os_string;

use crate::{Event, Kind, Pod, Process, Timestamp, Volume};

/// The shortest start of a container's id that selects it.
const SHORTEST_ID: usize = 12;

/// An event passes if it matches every field that is set. Any one entry of a list matches.
///
/// A gap may hide any event, so only the times and `kinds` filter a gap out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// The earliest time.
    pub since: Option<Timestamp>,
    /// The latest time.
    pub until: Option<Timestamp>,
    /// The pods affected, each as `namespace/name`, a name or a UID.
    pub pods: Vec<String>,
    /// The namespace of the pod or the claim affected.
    pub namespace: Option<String>,
    /// The volumes affected, each by any of its names, its handle, or its claim.
    pub volumes: Vec<String>,
    /// Paths at or under which something happened.
    pub paths: Vec<PathBuf>,
    /// The callers, each by pid, command, container or pod, or by its parent's pid or command.
    pub processes: Vec<String>,
    /// The kinds of event.
    pub kinds: Vec<Kind>,
    /// Whether only failures pass.
    pub failed: bool,
}

impl Filter {
    /// Whether `event` passes. Each of the mounts that a call changed counts as affected.
    pub fn matches(&self, event: &Event) -> bool {
        let (changes, process) = (|| event.changes.iter(), event.process.as_ref());
        let has_pod = |wanted: &String| {
            let mut pods = event.pod.iter().chain(changes().flat_map(|change| &change.pod));
            pods.any(|pod| is_pod(pod, wanted))
        };
        let has_volume = |wanted: &String| {
            is_volume(&event.volume, &event.claim, wanted)
                || changes().any(|change| is_volume(&change.volume, &change.claim, wanted))
        };
        let has_namespace = |wanted: &String| {
            let is_in = |pod: &Option<Pod>, claim: &Option<String>| {
                let of_claim = claim.as_ref().and_then(|claim| claim.split('/').next());
                pod.as_ref().and_then(|pod| pod.namespace.as_deref()).or(of_claim) == Some(wanted)
            };
            is_in(&event.pod, &event.claim) || changes().any(|it| is_in(&it.pod, &it.claim))
        };
        let has_path = |wanted: &PathBuf| {
            is_under(event.target.as_ref(), &event.target_hex, wanted)
                || changes().any(|change| {
                    is_under(Some(&change.target), &change.target_hex, wanted)
                        || is_under(change.from.as_ref(), &change.from_hex, wanted)
                })
        };
        let concerned = || {
            (!self.failed || event.failed())
                && meets(self.namespace.as_slice(), has_namespace)
                && meets(&self.pods, has_pod)
                && meets(&self.volumes, has_volume)
                && meets(&self.paths, has_path)
                && meets(&self.processes, |wanted| process.is_some_and(|p| is_process(p, wanted)))
        };
        self.since.is_none_or(|since| event.time >= since)
            && self.until.is_none_or(|until| event.time <= until)
            && meets(&self.kinds, |&kind| kind == event.kind)
            && (event.kind == Kind::Gap || concerned())
    }
}

fn meets<T>(list: &[T], test: impl FnMut(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(test)
}

fn is_pod(pod: &Pod, wanted: &str) -> bool {
    let (namespace, name) = (pod.namespace.as_deref(), pod.name.as_deref());
    match wanted.split_once('/') {
        Some(both) => namespace.zip(name) == Some(both),
        None => pod.uid == wanted || name == Some(wanted),
    }
}

fn is_volume(volume: &Option<Volume>, claim: &Option<String>, wanted: &str) -> bool {
    let claim_name = claim.as_ref().and_then(|claim| claim.rsplit('/').next());
    let named = |Volume { name, spec_name, driver, handle }: &Volume| {
        [name, spec_name, handle].into_iter().flatten().any(|name| name == wanted)
            || wanted
                .split_once('^')
                .is_some_and(|id| Some(id) == driver.as_deref().zip(handle.as_deref()))
    };
    [claim.as_deref(), claim_name].contains(&Some(wanted)) || volume.as_ref().is_some_and(named)
}

fn is_under(text: Option<&String>, bytes: &Option<String>, wanted: &Path) -> bool {
    match bytes.as_ref().and_then(|bytes| hex::decode(bytes).ok()) {
        Some(bytes) => Path::new(&os_string(bytes)).starts_with(wanted),
        None => text.is_some_and(|text| Path::new(text).starts_with(wanted)),
    }
}

fn is_process(process: &Process, wanted: &str) -> bool {
    /// The kernel keeps this many bytes of a command's name.
    const COMM_MAX: usize = 15;
    let container = process.container.as_ref().filter(|_| wanted.len() >= SHORTEST_ID);
    let comm = Some(wanted.get(..COMM_MAX).unwrap_or(wanted));
    [Some(process.comm.as_str()), process.parent_comm.as_deref()].contains(&comm)
        || wanted.parse().is_ok_and(|pid| [process.pid, process.parent_pid].contains(&Some(pid)))
        || process.container_name.as_deref() == Some(wanted)
        || container.is_some_and(|id| id.starts_with(wanted))
        || process.pod.as_ref().is_some_and(|pod| is_pod(pod, wanted))
}
