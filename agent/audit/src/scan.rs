//! Scans beyond the watched namespace: containers, other namespaces, devices and their holders.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
};

use mountwarden_core::{
    Certainty, Content, Finding, FindingKind, Location, Observation, PodUid, Time,
};
use mountwarden_disk::{KubeletPath, Plugin};
use mountwarden_host::{HiddenProcesses, Namespace, ProcSnapshot, Process, content};
use mountwarden_mounts::{PendingCall, Syscall};

use crate::{
    Auditor, MountedVolume, NodeView,
    containers::Containers,
    devices::UsedDevice,
    pins::RootDirs,
    superblock::DeviceNumber,
    text::{holder_name, some_of},
};

/// How many stuck volumes have their holders looked for. Each search reads every descriptor.
const SEARCHES: usize = 16;

const UNHELD: &str = "no process holds the mount and no unmount of it is under way, so the driver \
    may have answered NodeUnpublishVolume with OK and left it mounted";

/// What a scan needs to know of the node, copied so that the scan can run on another thread.
pub struct ScanRequest {
    volumes: Vec<MountedVolume>,
    containers: Containers,
    root_dirs: RootDirs,
    shown: HashSet<Content>,
    released: Vec<(DeviceNumber, UsedDevice)>,
    /// The volumes whose teardown is stuck, each with the kind of its finding.
    stuck: Vec<(FindingKind, MountedVolume)>,
    unmounting: Vec<PendingCall>,
}

/// What a scan has found.
pub struct ScanResult {
    observations: Vec<Observation>,
    /// The mounts that other namespaces still have, and their holders, by path under the root.
    pins: BTreeMap<PathBuf, (Content, Vec<String>)>,
    held: BTreeMap<DeviceNumber, Option<Observation>>,
    /// Why the scan may have missed some processes.
    pub hidden_processes: Option<HiddenProcesses>,
}

impl Auditor {
    /// Prepares a scan. `calls` are the mount calls that have not returned.
    pub fn scan_request(
        &self,
        node: NodeView<'_>,
        now: Time,
        mut calls: Vec<PendingCall>,
    ) -> ScanRequest {
        let (volumes, reconciler) = (self.volumes(node), node.reconciler);
        let shown: HashSet<_> = node.table.iter().map(content).collect();
        let mounted: BTreeSet<_> = shown.iter().map(|content| content.device).collect();
        let released = self.devices.0.iter().filter(|(number, _)| !mounted.contains(number));
        let by_place: BTreeMap<&Location, _> =
            volumes.iter().map(|it| (&it.template.location, it)).collect();
        let stuck = reconciler.findings(now).into_iter().filter_map(
            |Finding { kind, location, .. }| {
                let held = matches!(kind, FindingKind::StuckTeardown | FindingKind::OrphanMount);
                Some((kind, (*by_place.get(&location).filter(|_| held)?).clone()))
            },
        );
        let stuck = stuck.take(SEARCHES).collect();
        calls.retain(|call| call.cause.syscall == Some(Syscall::Umount));
        ScanRequest {
            containers: Containers::of(self, node),
            root_dirs: RootDirs::of(self.view(node)),
            released: released.map(|(&number, used)| (number, used.clone())).collect(),
            unmounting: calls,
            volumes,
            shown,
            stuck,
        }
    }

    /// Applies a scan's result. Call it only if no volume's mounts have changed since the request.
    pub fn apply_scan(&mut self, node: NodeView<'_>, result: ScanResult) -> Vec<Observation> {
        let ScanResult { mut observations, pins, held, .. } = result;
        let mut reported = BTreeSet::new();
        for (number, seen) in held {
            match seen {
                None => _ = self.devices.0.remove(&number),
                Some(seen) => {
                    reported.insert(Content { device: number, root: "/".into() });
                    observations.push(seen);
                }
            }
        }
        let view = self.view(node);
        // A stage and its binds are one volume, and get one finding.
        for (path, (_, by)) in
            pins.into_iter().rev().filter(|(_, (it, _))| reported.insert(it.clone()))
        {
            let by = some_of(&by, by.len());
            let message =
                format!("the host has unmounted the volume, and another namespace has not: {by}");
            let what = (FindingKind::PinnedMount, Certainty::Passing);
            observations.extend(
                KubeletPath::of(&path)
                    .map(|role| view.observe(&node.layout.in_table(&path), &role, what, message)),
            );
        }
        observations
    }
}

impl ScanRequest {
    /// Runs the scan. It reads `/proc` and `/sys`, and touches no volume.
    pub fn run(self) -> ScanResult {
        let snapshot = ProcSnapshot::take();
        let watched = Namespace::id_of(std::process::id()).unwrap_or_default();
        let others = || snapshot.namespaces().filter(|namespace| namespace.id() != watched);
        let mut by_pod: BTreeMap<&PodUid, Vec<(&Process, &Namespace)>> = BTreeMap::new();
        let mut pins: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for namespace in others() {
            for process in namespace.processes() {
                if let Some(uid) = &process.owner.pod {
                    by_pod.entry(uid).or_default().push((process, namespace));
                }
            }
            for (path, mount) in self.root_dirs.pinned(namespace, &self.shown) {
                let by = namespace.processes().first().map(|process| self.describe(process));
                let by = by.map(|by| format!("{by} has it mounted at {}", mount.target.display()));
                pins.entry(path).or_insert((content(mount), Vec::new())).1.extend(by);
            }
        }
        let stale = self.volumes.iter().filter_map(|volume| {
            let processes = by_pod.get(volume.role.pod()?).map_or(&[][..], Vec::as_slice);
            self.containers.stale(&snapshot, volume, processes)
        });
        let holders = self.stuck.iter().filter_map(|(kind, volume)| {
            let unreturned = self.unreturned(volume).map(|remark| (remark, true));
            let unheld = || {
                let is_csi = volume.role.plugin().is_some_and(Plugin::is_csi);
                (is_csi
                    && *kind == FindingKind::StuckTeardown
                    && snapshot.hidden_processes().is_none())
                .then(|| (UNHELD.into(), false))
            };
            let (remark, holds_mount) =
                unreturned.or_else(|| holders(&snapshot, volume, watched)).or_else(unheld)?;
            Some(Observation { holds_mount, ..volume.observe(*kind, Certainty::Remark, remark) })
        });
        let held =
            self.released.iter().map(|(number, used)| (*number, used.holding(&snapshot, watched)));
        ScanResult {
            observations: (stale.chain(holders))
                .chain(self.containers.on_bare_directories(&snapshot, &by_pod))
                .collect(),
            pins,
            held: held.collect(),
            hidden_processes: snapshot.hidden_processes(),
        }
    }

    fn describe(&self, process: &Process) -> String {
        match process.owner.pod.as_ref().and_then(|uid| self.containers.pods.get(uid)) {
            Some(pod) => format!("{process} of pod {}", pod.info.name),
            None => process.to_string(),
        }
    }

    fn unreturned(&self, volume: &MountedVolume) -> Option<String> {
        let is_here = |call: &&PendingCall| call.read_path().as_ref() == Some(&volume.mount.target);
        let cause = &self.unmounting.iter().find(is_here)?.cause;
        Some(format!(
            "an unmount by {} (pid {}) has not returned",
            cause.comm.display(),
            cause.pid?
        ))
    }
}

/// Names the holders of a volume's files, and tells whether one of them holds this mount.
fn holders(
    snapshot: &ProcSnapshot,
    volume: &MountedVolume,
    watched: u64,
) -> Option<(String, bool)> {
    let holders = snapshot.holders_of_mount(&volume.mount, watched);
    let &(_, holds_mount) = holders.first()?;
    let names = holders.iter().map(|(holder, _)| holder_name(holder));
    Some((some_of(names, holders.len()), holds_mount))
}
