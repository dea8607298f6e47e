//! One look beyond the watched namespace: at containers, other namespaces, devices and holders.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use mountwarden_core::{
    Content, Finding, FindingKind, Observation, Place, Pod, PodUid, Time, Weight,
};
use mountwarden_disk::KubeletPath;
use mountwarden_host::{Blindness, Holder, Namespace, Process, Survey, content};
use mountwarden_mounts::{PendingCall, Syscall};

use crate::{
    Auditor, Facts, MountedVolume, containers,
    devices::{self, Number, Used},
    pins::Anchors,
    view::some_of,
};

/// For how many volumes that won't go the holders are looked for. That reads every descriptor.
const SEARCHES: usize = 16;

/// What a look needs to know of the node, copied so that it can be taken on another thread.
pub struct Brief {
    volumes: Vec<MountedVolume>,
    pods: BTreeMap<PodUid, Pod>,
    anchors: Anchors,
    shown: BTreeSet<Content>,
    released: Vec<(Number, Used)>,
    /// The volumes that won't go, each with the kind of its finding.
    stuck: Vec<(FindingKind, MountedVolume)>,
    unmounting: Vec<PendingCall>,
}

/// What a look has seen.
pub struct Sighting {
    observations: Vec<Observation>,
    /// By path relative to the root: what is pinned there, and by whom.
    pins: BTreeMap<PathBuf, (Content, Vec<String>)>,
    held: BTreeMap<Number, Option<Observation>>,
    /// Why it may have missed something.
    pub blindness: Option<Blindness>,
}

impl Auditor {
    /// Gets a look ready. `calls` are the mount calls that have not returned.
    pub fn brief(&self, facts: Facts<'_>, now: Time, mut calls: Vec<PendingCall>) -> Brief {
        let (volumes, reconciler) = (self.volumes(facts), facts.reconciler);
        let shown: BTreeSet<_> = facts.table.iter().map(content).collect();
        let mounted: BTreeSet<_> = shown.iter().map(|content| content.device).collect();
        let released = self.devices.0.iter().filter(|(number, _)| !mounted.contains(number));
        let by_place: BTreeMap<&Place, _> =
            volumes.iter().map(|it| (&it.blank.place, it)).collect();
        let stuck =
            reconciler.findings(now).into_iter().filter_map(|Finding { kind, place, .. }| {
                let held = matches!(kind, FindingKind::StuckTeardown | FindingKind::OrphanMount);
                Some((kind, (*by_place.get(&place).filter(|_| held)?).clone()))
            });
        let stuck = stuck.take(SEARCHES).collect();
        let pods = reconciler.listed_pods().filter(|pod| pod.needs_volumes());
        calls.retain(|call| call.cause.syscall == Some(Syscall::Umount));
        Brief {
            pods: pods.map(|pod| (pod.info.uid.clone(), pod.clone())).collect(),
            anchors: Anchors::of(self.view(facts)),
            released: released.map(|(&number, used)| (number, used.clone())).collect(),
            unmounting: calls,
            volumes,
            shown,
            stuck,
        }
    }

    /// Takes in a look that no change to a volume's mounts has overtaken.
    pub fn conclude(&mut self, facts: Facts<'_>, sighting: Sighting) -> Vec<Observation> {
        let Sighting { mut observations, pins, held, .. } = sighting;
        let mut told = BTreeSet::new();
        for (number, seen) in held {
            match seen {
                None => _ = self.devices.0.remove(&number),
                Some(seen) => {
                    told.insert(Content { device: number, root: "/".into() });
                    observations.push(seen);
                }
            }
        }
        let view = self.view(facts);
        // A stage and its binds are one volume, and get one finding.
        for (path, (_, by)) in pins.into_iter().rev().filter(|(_, (it, _))| told.insert(it.clone()))
        {
            let by = some_of(&by, by.len());
            let message = format!("the host has released it, and another namespace has not: {by}");
            let what = (FindingKind::PinnedMount, Weight::Passing);
            observations.extend(
                KubeletPath::of(&path)
                    .map(|spot| view.observe(&view.root().join(&path), &spot, what, message)),
            );
        }
        observations
    }
}

impl Brief {
    /// Takes the look. It reads `/proc` and `/sys`, and touches no volume.
    pub fn look(self) -> Sighting {
        let survey = Survey::take();
        let watched = Namespace::id_of(std::process::id()).unwrap_or_default();
        let others = || survey.namespaces().filter(|namespace| namespace.id() != watched);
        let mut by_pod: BTreeMap<&PodUid, Vec<(&Process, &Namespace)>> = BTreeMap::new();
        let mut pins: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for namespace in others() {
            for process in namespace.processes() {
                if let Some(uid) = &process.owner.pod {
                    by_pod.entry(uid).or_default().push((process, namespace));
                }
            }
            for (path, mount) in self.anchors.pinned(namespace, &self.shown) {
                let by = namespace.processes().first().map(|process| self.describe(process));
                let by = by.map(|by| format!("{by} has it mounted at {}", mount.target.display()));
                pins.entry(path).or_insert((content(mount), Vec::new())).1.extend(by);
            }
        }
        let stale = self.volumes.iter().filter_map(|volume| {
            let uid = volume.spot.pod()?;
            containers::stale(self.pods.get(uid)?, volume, by_pod.get(uid)?)
        });
        let holders = self.stuck.iter().filter_map(|(kind, volume)| {
            let unreturned = self.unreturned(volume).map(|remark| (remark, true));
            let (remark, holds_mount) = unreturned.or_else(|| holders(&survey, volume, watched))?;
            Some(Observation { holds_mount, ..volume.observe(*kind, Weight::Remark, remark) })
        });
        let held =
            self.released.iter().map(|(number, used)| (*number, used.holding(&survey, watched)));
        Sighting {
            observations: stale.chain(holders).collect(),
            pins,
            held: held.collect(),
            blindness: survey.blindness(),
        }
    }

    fn describe(&self, process: &Process) -> String {
        match process.owner.pod.as_ref().and_then(|uid| self.pods.get(uid)) {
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

/// Names those who hold a volume's files, and tells whether one of them holds this very mount. A
/// stage shows the same files as its binds, and is not in their way.
fn holders(survey: &Survey, volume: &MountedVolume, watched: u64) -> Option<(String, bool)> {
    let mut holders = survey.holders(&content(&volume.mount), watched);
    holders.retain(|holder| {
        holder.mount == Some(volume.mount.id)
            || !matches!(holder.hold, mountwarden_host::Hold::Mount(_))
    });
    holders.sort_by_key(|holder| holder.mount != Some(volume.mount.id));
    let holds_mount = holders.first()?.mount == Some(volume.mount.id);
    Some((some_of(holders.iter().map(name), holders.len()), holds_mount))
}

/// A holder, with the pod that it runs in.
pub(crate) fn name(holder: &Holder) -> String {
    match holder.process.as_ref().and_then(|process| Some((process, process.owner.pod.as_ref()?))) {
        Some((process, pod)) => format!("{process} of pod {pod} {}", holder.hold),
        None => holder.to_string(),
    }
}

impl MountedVolume {
    /// Whether the storage under it has gone. It reads `/sys`.
    pub fn lost_device(&self) -> Option<Observation> {
        devices::gone(self)
    }
}
