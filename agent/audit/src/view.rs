//! The node as an audit sees it: mounts by path, and what is known of the pods that they are for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use mountwarden_core::{
    Certainty, FindingKind, Location, LostMount, Observation, Pod, PodUid, PodVolume, Reconciler,
};
use mountwarden_disk::{KubeletPath, Layout, MountPoint, Plugin};
use mountwarden_mounts::{Mount, Table};

use crate::history::{Filesystems, FirstMounts};

/// The node's state, which an audit reads.
#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    /// The watched namespace's mounts.
    pub table: &'a Table,
    /// The root's paths.
    pub layout: &'a Layout,
    /// The pods, and the CSI volumes.
    pub reconciler: &'a Reconciler,
    /// Whether kubelet runs the node. If not, nobody mounts the volumes that are not CSI's.
    pub beside_kubelet: bool,
}

/// The auditor's index of the mount table and the disk. Paths are as the table has them.
#[derive(Default)]
pub(crate) struct Index {
    pub(crate) mounts: BTreeMap<PathBuf, BTreeSet<u64>>,
    pub(crate) points: BTreeMap<PathBuf, MountPoint>,
    pub(crate) filesystems: Filesystems,
    pub(crate) first_mounts: FirstMounts,
    /// The volumes' paths that were seen to lose a mount, until a listing of the root lacks them.
    pub(crate) unmounted: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy)]
pub(crate) struct AuditView<'a> {
    pub(crate) node: NodeView<'a>,
    pub(crate) index: &'a Index,
}

/// A volume's mount point that is on disk or in the mount table.
pub(crate) struct VolumePath<'a> {
    pub(crate) path: &'a Path,
    pub(crate) role: KubeletPath,
    /// The top mount at the path.
    pub(crate) mount: Option<&'a Mount>,
}

/// A volume's mount, for a pod or for the node.
#[derive(Clone, Debug)]
pub struct MountedVolume {
    /// Which volume the mount belongs to.
    pub role: KubeletPath,
    /// The top mount at the volume's path.
    pub mount: Mount,
    pub(crate) template: Observation,
    /// The PersistentVolume's capacity in bytes.
    pub(crate) capacity: Option<u64>,
    pub(crate) ext4_errors_at_mount: u64,
}

impl MountedVolume {
    /// Makes an observation about this volume.
    pub fn observe(&self, kind: FindingKind, certainty: Certainty, message: String) -> Observation {
        Observation { kind, certainty, message, ..self.template.clone() }
    }
}

impl<'a> AuditView<'a> {
    pub(crate) fn role(self, path: &Path) -> Option<KubeletPath> {
        KubeletPath::of(&self.node.layout.in_root(path)?)
    }

    pub(crate) fn mounts_at(self, path: &Path) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.index
            .mounts
            .get(path)
            .into_iter()
            .flatten()
            .filter_map(move |&id| self.node.table.get(id))
    }

    /// The top mount at a path. If there are several, they show the same files.
    pub(crate) fn top(self, path: &Path) -> Option<&'a Mount> {
        let covered: BTreeSet<_> = self.mounts_at(path).map(|mount| mount.parent_id).collect();
        self.mounts_at(path)
            .find(|mount| !covered.contains(&mount.id) || mount.parent_id == mount.id)
    }

    /// Every path that has a mount in a directory, which is given relative to the root.
    pub(crate) fn mount_points_in(
        self,
        dir: impl AsRef<Path>,
    ) -> impl Iterator<Item = &'a PathBuf> {
        paths_in(&self.index.mounts, self.node.layout.in_table(dir))
    }

    /// Every volume's mount point in a directory, which is given relative to the root.
    pub(crate) fn points_in(self, dir: impl AsRef<Path>) -> Vec<VolumePath<'a>> {
        let mounted = self.mount_points_in(&dir);
        let listed = paths_in(&self.index.points, self.node.layout.in_table(&dir));
        let point = |path: &'a PathBuf| {
            Some(VolumePath { path, role: self.role(path)?, mount: self.top(path) })
        };
        mounted.chain(listed).collect::<BTreeSet<_>>().into_iter().filter_map(point).collect()
    }

    pub(crate) fn pod(self, uid: &PodUid) -> Option<&'a Pod> {
        self.node.reconciler.listed_pod(uid)
    }

    pub(crate) fn runs(self, uid: &PodUid) -> bool {
        self.pod(uid).is_some_and(|pod| self.node.reconciler.runs(pod))
    }

    /// The weight of the observation that a running pod lacks a mount.
    pub(crate) fn weight_of_loss(self, uid: &PodUid) -> Certainty {
        if self.pod(uid).is_some_and(Pod::may_end_unseen) {
            Certainty::Passing
        } else {
            Certainty::Certain
        }
    }

    /// What it takes to mount a pod's volume, or its global mount, again.
    pub(crate) fn lost(self, point: &VolumePath<'_>) -> Option<Box<LostMount>> {
        let (pod, dir) = (point.role.pod()?.clone(), point.role.volume_name()?.into());
        let first = self.index.first_mounts.get(&pod).and_then(|all| all.get(point.path));
        let had = first.map(|first| &first.mount).or(point.mount).map(mountwarden_host::content);
        Some(Box::new(LostMount { pod, dir, had }))
    }

    /// A path under the root's name as the user gave it.
    pub(crate) fn shown(self, path: &Path) -> PathBuf {
        self.node
            .layout
            .in_root(path)
            .map_or(path.into(), |rest| self.node.layout.root().join(rest))
    }

    /// Makes an observation that names the pod, claim and volume of a mount point.
    pub(crate) fn observe(
        self,
        path: &Path,
        role: &KubeletPath,
        (kind, certainty): (FindingKind, Certainty),
        message: String,
    ) -> Observation {
        let is_csi = role.plugin().is_some_and(Plugin::is_csi);
        let volume_dir =
            self.node.layout.locate(path).filter(|_| is_csi).map(|(volume_dir, _)| volume_dir);
        let volume =
            volume_dir.as_ref().and_then(|volume_dir| self.node.reconciler.volume_at(volume_dir));
        let pod = role.pod().and_then(|uid| self.node.reconciler.known_pod(uid));
        let claim = pod.and_then(|pod| pod.claim_of(self.node.entries(role).next()?));
        Observation {
            pod: role.pod().cloned(),
            claim: claim.or_else(|| self.node.reconciler.claim_of(volume?).cloned()),
            volume: volume.cloned(),
            mount: self.top(path).map(|mount| mount.id),
            plugin: role.plugin().filter(|_| !is_csi).map(Plugin::name),
            ..Observation::new(
                kind,
                volume_dir.map_or_else(|| Location::Path(self.shown(path)), Location::VolumeDir),
                certainty,
                message,
            )
        }
    }

    pub(crate) fn volume(self, role: KubeletPath, mount: &Mount) -> MountedVolume {
        let any = (FindingKind::DeadMount, Certainty::Remark);
        let template = self.observe(&mount.target, &role, any, String::new());
        let spec = template.volume.as_ref().and_then(|id| self.node.reconciler.specs_of(id).next());
        let capacity = spec.and_then(|spec| spec.capacity);
        let at_mount = self.index.filesystems.get(mount.device).and_then(|it| it.at_mount);
        let ext4_errors_at_mount = at_mount.map_or(0, |it| it.ext4_errors);
        MountedVolume { role, mount: mount.clone(), template, capacity, ext4_errors_at_mount }
    }
}

fn paths_in<V>(paths: &BTreeMap<PathBuf, V>, dir: PathBuf) -> impl Iterator<Item = &PathBuf> {
    paths.range(dir.clone()..).map(|(path, _)| path).take_while(move |path| path.starts_with(&dir))
}

impl<'a> NodeView<'a> {
    /// The entries of its pod's `volumes` that a path serves.
    pub(crate) fn entries(
        self,
        role: &KubeletPath,
    ) -> impl Iterator<Item = &'a PodVolume> + use<'a> {
        let named = role.pod().zip(role.volume_name());
        named.map(|(uid, dir)| self.reconciler.volumes_in(uid, dir)).into_iter().flatten()
    }
}

/// The entries of a pod's `volumes` that a path serves. It looks at each of them.
pub fn entries<'a>(pod: &'a Pod, role: &'a KubeletPath) -> impl Iterator<Item = &'a PodVolume> {
    pod.volumes
        .iter()
        .filter(|volume| volume.dir().is_some_and(|dir| Some(dir) == role.volume_name()))
}
