//! The node as an audit sees it: mounts by path, and what is known of the pods that they are for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use mountwarden_core::{
    FindingKind, Observation, Place, Pod, PodUid, PodVolume, Reconciler, Resolution, Weight,
};
use mountwarden_disk::{KubeletPath, Layout, MountPoint, Plugin};
use mountwarden_mounts::{Mount, Table};

/// What an audit is given.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// The watched namespace's mounts.
    pub table: &'a Table,
    /// The root's paths.
    pub layout: &'a Layout,
    /// The pods, and the CSI volumes.
    pub reconciler: &'a Reconciler,
    /// Whether kubelet runs the node. If not, nobody mounts the volumes that are not CSI's.
    pub beside_kubelet: bool,
}

/// What the auditor keeps of the table and the disk. Every path is as the table has it.
#[derive(Default)]
pub(crate) struct Index {
    pub(crate) mounts: BTreeMap<PathBuf, BTreeSet<u64>>,
    pub(crate) points: BTreeMap<PathBuf, MountPoint>,
    /// The mounts whose filesystem was seen to turn read-only.
    pub(crate) turned_read_only: BTreeSet<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) facts: Facts<'a>,
    pub(crate) index: &'a Index,
}

/// A spot that is on disk or mounted.
pub(crate) struct Slot<'a> {
    pub(crate) path: &'a Path,
    pub(crate) spot: KubeletPath,
    /// The mount that its path leads to.
    pub(crate) mount: Option<&'a Mount>,
}

/// A volume's mount, for a pod or for the node.
#[derive(Clone, Debug)]
pub struct MountedVolume {
    /// What it is for.
    pub spot: KubeletPath,
    /// The top mount there.
    pub mount: Mount,
    pub(crate) blank: Observation,
}

impl MountedVolume {
    /// An observation about it.
    pub fn observe(&self, kind: FindingKind, weight: Weight, message: String) -> Observation {
        Observation { kind, weight, message, ..self.blank.clone() }
    }
}

impl<'a> View<'a> {
    pub(crate) fn root(self) -> &'a Path {
        self.facts.layout.resolved_root()
    }

    pub(crate) fn spot(self, path: &Path) -> Option<KubeletPath> {
        KubeletPath::of(path.strip_prefix(self.root()).ok()?)
    }

    pub(crate) fn mounts_at(self, path: &Path) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.index
            .mounts
            .get(path)
            .into_iter()
            .flatten()
            .filter_map(move |&id| self.facts.table.get(id))
    }

    /// A mount at a path that has none on top of it. Twins show the same, so any will do.
    pub(crate) fn top(self, path: &Path) -> Option<&'a Mount> {
        let covered: BTreeSet<_> = self.mounts_at(path).map(|mount| mount.parent_id).collect();
        self.mounts_at(path)
            .find(|mount| !covered.contains(&mount.id) || mount.parent_id == mount.id)
    }

    /// Every slot in a directory, which is given relative to the root.
    pub(crate) fn slots(self, dir: impl AsRef<Path>) -> Vec<Slot<'a>> {
        let dir = self.root().join(dir);
        let inside = |path: &&PathBuf| path.starts_with(&dir);
        let mounted =
            self.index.mounts.range(dir.clone()..).map(|(path, _)| path).take_while(inside);
        let listed =
            self.index.points.range(dir.clone()..).map(|(path, _)| path).take_while(inside);
        let slot =
            |path: &'a PathBuf| Some(Slot { path, spot: self.spot(path)?, mount: self.top(path) });
        mounted.chain(listed).collect::<BTreeSet<_>>().into_iter().filter_map(slot).collect()
    }

    pub(crate) fn pod(self, uid: &PodUid) -> Option<&'a Pod> {
        self.facts.reconciler.listed_pod(uid)
    }

    pub(crate) fn runs(self, uid: &PodUid) -> bool {
        self.pod(uid).is_some_and(|pod| self.facts.reconciler.runs(pod))
    }

    /// How much it shows that a running pod lacks a mount.
    pub(crate) fn weight_of_loss(self, uid: &PodUid) -> Weight {
        if self.pod(uid).is_some_and(Pod::may_end_unseen) {
            Weight::Passing
        } else {
            Weight::Certain
        }
    }

    /// A path as people and drivers know it.
    pub(crate) fn shown(self, path: &Path) -> PathBuf {
        path.strip_prefix(self.root())
            .map_or(path.into(), |rest| self.facts.layout.root().join(rest))
    }

    /// An observation that names all that is known of a spot.
    pub(crate) fn observe(
        self,
        path: &Path,
        spot: &KubeletPath,
        (kind, weight): (FindingKind, Weight),
        message: String,
    ) -> Observation {
        let is_csi = spot.plugin().is_some_and(Plugin::is_csi);
        let site = self.facts.layout.locate(path).filter(|_| is_csi).map(|(site, _)| site);
        let volume = site.as_ref().and_then(|site| self.facts.reconciler.volume_at(site));
        let pod = spot.pod().and_then(|uid| self.facts.reconciler.known_pod(uid));
        let claim = pod.and_then(|pod| pod.claim_of(entries(pod, spot).next()?));
        Observation {
            pod: spot.pod().cloned(),
            claim: claim.or_else(|| self.facts.reconciler.claim_of(volume?).cloned()),
            volume: volume.cloned(),
            mount: self.top(path).map(|mount| mount.id),
            plugin: spot.plugin().filter(|_| !is_csi).map(Plugin::name),
            ..Observation::new(
                kind,
                site.map_or_else(|| Place::Path(self.shown(path)), Place::Site),
                weight,
                message,
            )
        }
    }

    pub(crate) fn volume(self, spot: KubeletPath, mount: &Mount) -> MountedVolume {
        let any = (FindingKind::DeadMount, Weight::Remark);
        let blank = self.observe(&mount.target, &spot, any, String::new());
        MountedVolume { spot, mount: mount.clone(), blank }
    }
}

/// The entries of a pod's `volumes` that a spot serves. A claim that is not CSI's has its
/// PersistentVolume's name on disk, so that is found only if the pod has one of its kind.
pub fn entries<'a>(
    pod: &'a Pod,
    spot: &KubeletPath,
) -> impl Iterator<Item = &'a PodVolume> + use<'a> {
    let (KubeletPath::Volume(_, _, name) | KubeletPath::SubPath(_, name)) = spot else {
        return Vec::new().into_iter();
    };
    let named = pod.volumes.iter().filter(|volume| match volume.spec() {
        Some(spec) => spec.dir.as_str() == name,
        None => volume.claim.is_none() && volume.name == *name,
    });
    let mut found: Vec<_> = named.collect();
    if found.is_empty() {
        found.extend(pod.volumes.iter().filter(|volume| match &volume.resolution {
            Resolution::Unmanaged(kind) if volume.claim.is_some() => {
                spot.plugin().is_some_and(|plugin| Plugin::for_kind(kind).as_ref() == Some(plugin))
            }
            _ => false,
        }));
        found.truncate(usize::from(found.len() == 1));
    }
    found.into_iter()
}

/// As in `a, b, c and 4 more`.
pub(crate) fn some_of(items: impl IntoIterator<Item = impl ToString>, total: usize) -> String {
    let shown: Vec<_> = items.into_iter().take(3).map(|item| item.to_string()).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
