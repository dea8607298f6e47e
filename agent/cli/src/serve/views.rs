//! The agent's state as the control API's messages.

use mountwarden_core::{Mode, PodReport, VolumeReport, VolumeState, mask};
use mountwarden_mounts::{ActiveSource, Mount};
use mountwarden_proto::control;
use mountwarden_trace::name;

use super::findings;
use crate::agent::Agent;

pub(crate) fn status(agent: &Agent) -> control::Status {
    let (reconciler, watcher) = (&agent.scene.reconciler, agent.scene.kernel.watcher());
    let mount_events_reason = match watcher.source() {
        ActiveSource::Mountinfo { why } => Some(why.to_string()),
        ActiveSource::Tracepoints { why, .. } => Some(format!("tracepoints only: {why}")),
        ActiveSource::Fanotify { why } => Some(format!("with fanotify in place of hooks: {why}")),
        _ => None,
    };
    let mut pods: Vec<_> = reconciler.pods().map(|report| pod(agent, report)).collect();
    pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    let volumes = reconciler.volumes().map(|(id, staged)| control::Volume {
        driver: id.driver.to_string(),
        handle: id.handle.to_string(),
        staged,
    });
    let counts = watcher.counters();
    control::Status {
        mode: mode(agent.scene.mode).into(),
        ready: reconciler.is_ready(),
        mount_events: watcher.source().name().into(),
        mount_events_reason,
        pods,
        volumes: volumes.collect(),
        findings: findings::all(agent),
        drivers: agent.executor.drivers().map(ToString::to_string).collect(),
        problems: agent.problems(),
        blind_spots: agent.blind_spots(),
        repair_problem: reconciler.repair_problem(),
        counters: Some(control::Counters {
            mountinfo_reads: counts.mountinfo_reads,
            mountinfo_reads_since_boot: counts.mountinfo_reads_since_boot,
            events: counts.events,
            dropped_events: counts.dropped_events,
            resyncs: counts.resyncs.total(),
            statmount_calls: counts.statmount_calls,
        }),
    }
}

pub(super) fn mode(mode: Mode) -> &'static str {
    match mode {
        Mode::Observe => "observe",
        Mode::Repair => "repair",
        Mode::Manage => "manage",
    }
}

fn pod(agent: &Agent, PodReport { info, ready, volumes }: PodReport) -> control::Pod {
    control::Pod {
        namespace: info.name.namespace.clone(),
        name: info.name.name.clone(),
        uid: info.uid.to_string(),
        ready,
        volumes: volumes.into_iter().map(|report| volume(agent, report)).collect(),
    }
}

fn volume(agent: &Agent, report: VolumeReport) -> control::PodVolume {
    let state = match report.state {
        VolumeState::Unmanaged => "unmanaged",
        VolumeState::Unresolved => "unresolved",
        VolumeState::Pending => "pending",
        VolumeState::Mounted => "mounted",
        VolumeState::Published => "published",
        VolumeState::Releasing => "releasing",
        VolumeState::Released => "released",
    };
    let (target, id) = report.location.unzip();
    let path = target.map(|target| agent.scene.layout.pod_path(&target));
    control::PodVolume {
        name: report.name,
        state: state.into(),
        path: path.map(|path| path.to_string_lossy().into()),
        driver: id.as_ref().map(|id| id.driver.to_string()),
        handle: id.as_ref().map(|id| id.handle.to_string()),
        reason: report.reason,
    }
}

pub(crate) fn mounts(agent: &Agent) -> control::MountList {
    control::MountList { mounts: agent.scene.kernel.watcher().table().iter().map(mount).collect() }
}

fn mount(mount: &Mount) -> control::Mount {
    let (target, target_hex) = name(mount.target.as_os_str());
    let (root, root_hex) = name(mount.root.as_os_str());
    let (source, source_hex) = name(mask::source(&mount.source));
    let (fstype, fstype_hex) = name(&mount.fstype);
    control::Mount {
        id: mount.id,
        parent_id: mount.parent_id,
        target,
        root,
        source,
        fstype,
        options: mount.options.clone(),
        target_hex,
        root_hex,
        source_hex,
        fstype_hex,
    }
}
