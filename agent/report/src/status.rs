//! The agent's state as the control API's messages.

use std::path::PathBuf;

use mountwarden_core::{Mode, PodReport, VolumeReport, VolumeState, mask};
use mountwarden_csi::{Controller, Driver};
use mountwarden_disk::Layout;
use mountwarden_mounts::{ActiveSource, Mount, Table};
use mountwarden_node::{GateMode, GateStatus, NodeState};
use mountwarden_proto::control;
use mountwarden_provisioner::{ClaimReport, ClaimState};
use mountwarden_trace::name;

use crate::{findings::view, snapshot::Snapshot};

impl Snapshot {
    /// What `mountwarden status` shows.
    pub fn status(&self) -> control::Status {
        let NodeState { reconciler, mounts, layout, .. } = &self.state;
        let mount_events_reason = match &mounts.source {
            ActiveSource::Mountinfo { why } => Some(why.to_string()),
            ActiveSource::Tracepoints { why, .. } => Some(format!("tracepoints only: {why}")),
            ActiveSource::Fanotify { why } => {
                Some(format!("with fanotify in place of hooks: {why}"))
            }
            _ => None,
        };
        let mut pods: Vec<_> = reconciler.pods().map(|report| pod(layout, report)).collect();
        pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        let volumes = reconciler.volumes().map(|(id, staged)| control::Volume {
            driver: id.driver.to_string(),
            handle: id.handle.to_string(),
            staged,
        });
        let (counts, provisioning) = (mounts.counters, self.provisioning());
        let details =
            self.drivers.iter().map(|it| driver(it, provisioning.controllers.get(it.name())));
        control::Status {
            mode: mode(self.state.mode).into(),
            ready: self.is_ready(),
            mount_events: mounts.source.name().into(),
            mount_events_reason,
            pods,
            volumes: volumes.collect(),
            findings: self.finding_views(),
            drivers: self.drivers.iter().map(|it| it.name().to_string()).collect(),
            driver_details: details.collect(),
            skipped: self.state.source.skipped(),
            claims: provisioning.claims.iter().map(claim).collect(),
            problems: self.problems(),
            blind_spots: self.blind_spots(),
            repair_problem: reconciler.repair_problem(),
            start_gate: self.gate_status().map(start_gate),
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

    /// The findings as people and scripts get them.
    pub fn finding_views(&self) -> Vec<control::Finding> {
        self.findings().iter().map(|tracked| view(&self.state, tracked)).collect()
    }
}

pub(crate) fn mode(mode: Mode) -> &'static str {
    match mode {
        Mode::Observe => "observe",
        Mode::Repair => "repair",
        Mode::Manage => "manage",
    }
}

fn driver(driver: &Driver, controller: Option<&Controller>) -> control::DriverDetails {
    let (info, owned) =
        (driver.node_info(), |names: Vec<&str>| names.into_iter().map(Into::into).collect());
    control::DriverDetails {
        name: driver.name().to_string(),
        endpoint: name(driver.endpoint()).0,
        node_id: info.node_id.clone(),
        max_volumes: info.max_volumes.map(i64::unsigned_abs),
        topology: info.topology.clone(),
        node_capabilities: owned(driver.capability_names()),
        controller_endpoint: controller.map(|it| name(it.endpoint()).0),
        controller_capabilities: owned(
            controller.map(Controller::capability_names).unwrap_or_default(),
        ),
    }
}

fn claim(claim: &ClaimReport) -> control::Claim {
    let state = match claim.state {
        ClaimState::Pending => "pending",
        ClaimState::Bound => "bound",
        ClaimState::Released => "released",
        ClaimState::Deleting => "deleting",
    };
    let released = claim
        .volume
        .as_ref()
        .filter(|_| matches!(claim.state, ClaimState::Released | ClaimState::Deleting));
    control::Claim {
        name: claim.name.to_string(),
        state: state.into(),
        volume: claim.volume.clone(),
        driver: claim.driver.as_ref().map(ToString::to_string),
        handle: claim.handle.as_ref().map(ToString::to_string),
        reason: claim.reason.clone(),
        delete_command: released.map(|volume| format!("mountwarden delete-volume {volume}")),
    }
}

fn start_gate(GateStatus { mode, runtime, counts, .. }: GateStatus) -> control::StartGate {
    let [allowed, exempt, doubted, warned, refused] = counts;
    let mode = if mode == GateMode::Refuse { "refuse" } else { "warn" }.into();
    let (connected, runtime) = (runtime.is_ok(), runtime.ok());
    control::StartGate { mode, connected, runtime, allowed, exempt, doubted, warned, refused }
}

pub(crate) fn pod(layout: &Layout, PodReport { info, ready, volumes }: PodReport) -> control::Pod {
    control::Pod {
        namespace: info.name.namespace.clone(),
        name: info.name.name.clone(),
        uid: info.uid.to_string(),
        ready,
        volumes: volumes.into_iter().map(|report| volume(layout, report)).collect(),
    }
}

fn volume(layout: &Layout, report: VolumeReport) -> control::PodVolume {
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
    let path = target.map(|target| layout.pod_path(&target));
    let shown = |path: PathBuf| Some(layout.root().join(layout.in_root(&path)?));
    let path = path.or_else(|| shown(report.mount_point?));
    control::PodVolume {
        name: report.name,
        state: state.into(),
        path: path.map(|path| path.to_string_lossy().into()),
        driver: id.as_ref().map(|id| id.driver.to_string()),
        handle: id.as_ref().map(|id| id.handle.to_string()),
        reason: report.reason,
    }
}

/// What `mountwarden mounts` shows.
pub fn mount_list(table: &Table) -> control::MountList {
    control::MountList { mounts: table.iter().map(mount).collect() }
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
