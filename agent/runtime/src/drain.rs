//! Whether every volume of the node is really free, so that it can be detached or powered off.
//!
//! A drain leaves the DaemonSets' pods, so their tmpfs and inline volumes don't count.

use mountwarden_audit::MountedVolume;
use mountwarden_core::{FindingKind, Lifecycle, Reconciler};
use mountwarden_disk::KubeletPath;
use mountwarden_monitor::Monitor;
use mountwarden_node::NodeState;
use tokio::time::Instant;

/// Returns `Ok` if every volume is free, and else the first reason why not.
pub(crate) fn released(state: &NodeState, monitor: &Monitor, asked: Instant) -> Result<(), String> {
    let reconciler = &state.reconciler;
    if !reconciler.is_ready() {
        return Err("the list of pods has not been read yet".into());
    }
    for pod in reconciler.listed_pods().filter(|pod| pod.needs_volumes()) {
        let mut claims =
            pod.volumes.iter().filter(|volume| volume.spec().is_some() || volume.is_unread());
        if let Some(claim) = claims.find_map(|volume| pod.claim_of(volume)) {
            return Err(format!("pod {} still needs claim {claim}", pod.info.name));
        }
    }
    let mut volumes = monitor.mounted_volumes(state);
    volumes.retain(|volume| !is_inline(reconciler, volume));
    if let [first, rest @ ..] = &volumes[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(", and {} more", rest.len()) };
        return Err(format!("{} is still mounted{more}", first.mount.target.display()));
    }
    if let Some((volume, _)) = reconciler.volumes().find(|(_, staged)| *staged) {
        return Err(format!("volume {volume} is still staged"));
    }
    if let Some(volume) = reconciler.volumes_in_use().next() {
        return Err(format!("the Node's volumesInUse still lists volume {volume}"));
    }
    monitor.has_read_node(state, asked)?;
    let holds = |kind| matches!(kind, FindingKind::PinnedMount | FindingKind::DeviceBusy);
    match reconciler.observed_now().find(|seen| holds(seen.kind)) {
        Some(seen) => Err(format!("{}: {}", seen.kind.name(), seen.message)),
        None if monitor.has_scanned_namespaces() => Ok(()),
        None => Err("other namespaces and devices are still being looked at".into()),
    }
}

fn is_inline(reconciler: &Reconciler, volume: &MountedVolume) -> bool {
    let KubeletPath::Volume(uid, _, name) = &volume.role else { return false };
    let pod = reconciler.listed_pod(uid).filter(|pod| pod.needs_volumes());
    let mut specs = pod.into_iter().flat_map(|pod| pod.specs());
    specs.any(|spec| spec.dir.as_str() == name && spec.lifecycle == Lifecycle::Ephemeral)
}
