//! What `/proc` adds to an explanation: each container's own mount, and who holds one that won't
//! go.

use std::path::{Path, PathBuf};

use mountwarden_audit::entries;
use mountwarden_disk::layout::PODS;
use mountwarden_host::{Namespace, ProcSnapshot, Process, container_namespaces, content, shows};
use mountwarden_mounts::Mount;
use mountwarden_proto::control::{Actor, ChainLink, MountHolder};

use super::state::{Draft, MountPoint};
use crate::names::{container_name, pod_name};

/// How many holders of one mount are named.
const NAMED: usize = 20;

pub(super) fn add(draft: &mut Draft<'_>) {
    let proc = ProcSnapshot::take();
    let watched = Namespace::id_of(std::process::id()).unwrap_or_default();
    for point in &draft.mount_points {
        let links = containers(draft, &proc, watched, point);
        draft.explanation.volumes[point.volume].chain.extend(links);
        let unwanted = !point.wanted && point.role.is_some();
        let Some(mount) =
            point.mount.as_ref().filter(|_| unwanted || draft.busy.contains(&point.path))
        else {
            continue;
        };
        let holders = proc.holders_of_mount(mount, watched);
        let named = holders.iter().take(NAMED).map(|(holder, direct)| MountHolder {
            path: point.path.to_string_lossy().into(),
            process: holder.process.as_ref().map(|process| actor(draft, process)),
            hold: holder.hold.to_string(),
            direct: *direct,
        });
        let named = Vec::from_iter(named);
        draft.explanation.holders.extend(named);
    }
    draft.explanation.holders.sort_by_key(|holder| !holder.direct);
}

/// Whether a container's mount is a bind of the node's own directory at a volume's path. The
/// node's filesystem may begin anywhere above the pod's directory, so only the path's end counts.
fn is_bare(held: &Mount, volume: &Path) -> bool {
    let depth = volume.iter().rev().position(|name| name == PODS).unwrap_or_default();
    let end = PathBuf::from_iter(volume.iter().skip(volume.iter().count() - depth));
    depth > 0 && held.root.ancestors().any(|dir| dir.ends_with(&end))
}

fn actor(draft: &Draft<'_>, Process { pid, comm, owner }: &Process) -> Actor {
    let pod = owner.pod.as_ref().and_then(|uid| draft.state.reconciler.known_pod(uid));
    Actor {
        pid: *pid,
        comm: comm.clone(),
        uid: None,
        container: owner.container.clone(),
        container_name: container_name(pod, &owner.container),
        pod: owner.pod.as_ref().map(|uid| pod_name(uid, pod.map(|pod| &*pod.info))),
    }
}

fn containers(
    draft: &Draft<'_>,
    proc: &ProcSnapshot,
    watched: u64,
    point: &MountPoint,
) -> Vec<ChainLink> {
    let pod = point
        .role
        .as_ref()
        .and_then(|role| Some((role, draft.state.reconciler.known_pod(role.pod()?)?)));
    let (Some((role, pod)), mut links) = (pod, Vec::new()) else { return Vec::new() };
    for container in &pod.details.containers {
        let is_its = |it: &Process| {
            it.owner.pod.as_ref() == Some(&pod.info.uid)
                && container.is(it.owner.container.as_ref(), pod)
        };
        let others = proc.namespaces().filter(|it| it.id() != watched);
        let processes = others.flat_map(|it| it.processes().iter().map(move |one| (one, it)));
        let namespaces = container_namespaces(processes.filter(|(process, _)| is_its(process)));
        for used in container
            .mounts
            .iter()
            .filter(|used| entries(pod, role).any(|it| it.name == used.volume))
        {
            let path = Path::new(&used.path);
            let held = Vec::from_iter(namespaces.iter().flat_map(|it| it.mounts_at(path)));
            let (state, broken) = match (held.first(), &point.mount) {
                _ if namespaces.is_empty() => ("no running container found", false),
                (None, _) => ("unknown: its mounts can't be read", false),
                (Some(_), Some(host)) if held.iter().any(|held| shows(held, &content(host))) => {
                    ("has what the host has", false)
                }
                (Some(held), Some(_)) if is_bare(held, &point.path) => (
                    "holds another mount than the host has: the bare directory on the node's disk",
                    true,
                ),
                (Some(held), None) if is_bare(held, &point.path) => {
                    ("has the bare directory, and writes to the node's disk", true)
                }
                (Some(_), Some(_)) => ("holds another mount than the host has", true),
                (Some(_), None) => ("still has the volume, from before the host lost it", false),
            };
            let name = format!("{}:{}", container.name, used.path);
            links.push(ChainLink { role: "container".into(), name, state: state.into(), broken });
        }
    }
    links
}
