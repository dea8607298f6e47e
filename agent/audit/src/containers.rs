//! Finds containers that hold a stale mount. Each has a bind of what the host had at its start.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use mountwarden_core::{Certainty, FindingKind, Observation, Pod, PodUid, Severity};
use mountwarden_disk::{
    KubeletPath,
    layout::{PODS, SUBPATHS, bare_volume_shown_by},
};
use mountwarden_host::{
    Namespace, ProcSnapshot, Process, container_namespaces, content, is_same_nfs_root, shows,
};
use mountwarden_mounts::Mount;

use crate::{
    Auditor, MountedVolume, NodeView,
    pod::must_mount,
    view::{AuditView, entries},
};

/// A container, as its runtime describes it.
#[derive(Clone, Debug)]
pub struct RuntimeContainer {
    /// The pod that it is in.
    pub pod: PodUid,
    /// Its name in the pod's spec.
    pub name: String,
    /// The runtime's id for it.
    pub id: String,
    /// Its first process and that one's mount namespace, if it ran when the runtime described it.
    pub first: Option<(u32, u64)>,
    /// Its binds of its own pod's volumes.
    pub binds: Vec<VolumeBind>,
}

/// A container's bind of one of its pod's volumes, or of a subPath.
#[derive(Clone, Debug)]
pub struct VolumeBind {
    /// Which volume it is.
    pub role: KubeletPath,
    /// The source, as the host's mount table has it.
    pub source: PathBuf,
    /// The path in the container.
    pub destination: PathBuf,
}

/// What a scan needs to know of the containers.
pub(crate) struct Containers {
    pub(crate) pods: BTreeMap<PodUid, Pod>,
    described: BTreeMap<PodUid, BTreeMap<String, RuntimeContainer>>,
    /// The top mount at each of kubelet's subPath binds.
    subpaths: BTreeMap<PathBuf, Mount>,
    /// The host's path of the pods' directories.
    pods_dir: PathBuf,
    /// An observation for each volume that a described container uses, and that is not mounted.
    bare: BTreeMap<PathBuf, Observation>,
}

/// One place at which a container has a volume.
struct Use<'a> {
    container: &'a str,
    namespaces: Vec<&'a Namespace>,
    destination: &'a Path,
    /// kubelet's bind, for a subPath.
    subpath: Option<PathBuf>,
}

pub(crate) type Processes<'a> = [(&'a Process, &'a Namespace)];

impl Containers {
    pub(crate) fn of(auditor: &Auditor, node: NodeView<'_>) -> Self {
        let view = auditor.view(node);
        let pods = node.reconciler.listed_pods().filter(|pod| pod.needs_volumes());
        let is_subpath =
            |path: &&PathBuf| matches!(view.role(path), Some(KubeletPath::SubPath(..)));
        let subpaths = view.mount_points_in(PODS).filter(is_subpath);
        let binds = auditor.containers.values().flat_map(BTreeMap::values).flat_map(|it| &it.binds);
        Self {
            pods: pods.map(|pod| (pod.info.uid.clone(), pod.clone())).collect(),
            described: auditor.containers.clone(),
            subpaths: subpaths.filter_map(|it| Some((it.clone(), view.top(it)?.clone()))).collect(),
            pods_dir: node.layout.in_table(PODS),
            bare: binds.filter_map(|bind| bare(view, bind)).collect(),
        }
    }

    /// Reports the pod's containers that don't have the host's current mount of a volume.
    pub(crate) fn stale(
        &self,
        snapshot: &ProcSnapshot,
        volume: &MountedVolume,
        processes: &Processes<'_>,
    ) -> Option<Observation> {
        let uid = volume.role.pod()?;
        let class = self.pods.get(uid).and_then(|pod| pod.details.runtime_class.as_deref());
        if mountwarden_host::is_sandboxed(class, processes.iter().map(|(process, _)| *process)) {
            return None;
        }
        let uses = self.uses(snapshot, uid, &volume.role, processes);
        let differs = |it: &&Use<'_>| it.namespaces.iter().any(|ns| self.differs(volume, it, ns));
        let place =
            |it: &Use<'_>| format!("container {} at {}", it.container, it.destination.display());
        let stale = Vec::from_iter(BTreeSet::from_iter(uses.iter().filter(differs).map(place)));
        let message = format!(
            "the host has the volume mounted, and an older mount or the bare directory is held by {}",
            stale.join(", ")
        );
        (!stale.is_empty())
            .then(|| volume.observe(FindingKind::StaleContainer, Certainty::Certain, message))
    }

    /// Reports the described containers that run on the bare directory of an unmounted volume.
    pub(crate) fn on_bare_directories(
        &self,
        snapshot: &ProcSnapshot,
        by_pod: &BTreeMap<&PodUid, Vec<(&Process, &Namespace)>>,
    ) -> Vec<Observation> {
        let mut seen = Vec::new();
        for container in self.described.values().flat_map(BTreeMap::values) {
            let processes = by_pod.get(&container.pod).map_or(&[][..], Vec::as_slice);
            for bind in &container.binds {
                let Some(volume) = self.bare.get(&bind.source) else { continue };
                let is_bare = |namespace: &&Namespace| {
                    let top = namespace.mounts_at(&bind.destination).into_iter().next();
                    top.is_some_and(|it| bare_volume_shown_by(&it.root, &container.pod).is_some())
                };
                if namespaces_of(snapshot, container, processes).iter().any(is_bare) {
                    let message = format!(
                        "container {} was started while the volume was not mounted, and what it \
                         writes to {} lands on the node's disk",
                        container.name,
                        bind.destination.display()
                    );
                    seen.push(
                        Observation { message, ..volume.clone() }.with_severity(Severity::Critical),
                    );
                }
            }
        }
        seen
    }

    /// The runtime's list is exact, and needs no API server. The pod's spec serves for the rest.
    fn uses<'a>(
        &'a self,
        snapshot: &'a ProcSnapshot,
        uid: &PodUid,
        role: &'a KubeletPath,
        processes: &Processes<'a>,
    ) -> Vec<Use<'a>> {
        let (mut uses, mut described) = (Vec::new(), BTreeSet::new());
        for container in self.described.get(uid).into_iter().flat_map(BTreeMap::values) {
            let namespaces = namespaces_of(snapshot, container, processes);
            described.extend((!namespaces.is_empty()).then_some(&container.name));
            let binds = container.binds.iter().filter(|it| match &it.role {
                KubeletPath::SubPath(_, name) => role.volume_name() == Some(name),
                whole => whole == role,
            });
            uses.extend(binds.map(|bind| Use {
                container: &container.name,
                namespaces: namespaces.clone(),
                destination: &bind.destination,
                subpath: bind.role.plugin().is_none().then(|| bind.source.clone()),
            }));
        }
        let Some(pod) = self.pods.get(uid) else { return uses };
        for container in pod.details.containers.iter().filter(|it| !described.contains(&it.name)) {
            let own =
                processes.iter().filter(|(it, _)| container.is(it.owner.container.as_ref(), pod));
            for (index, used) in container.mounts.iter().enumerate() {
                if entries(pod, role).any(|entry| entry.name == used.volume) {
                    let dir = role.volume_name().unwrap_or_default();
                    let bind = || format!("{uid}/{SUBPATHS}/{dir}/{}/{index}", container.name);
                    uses.push(Use {
                        container: &container.name,
                        namespaces: container_namespaces(own.clone().copied()),
                        destination: Path::new(&used.path),
                        subpath: used.sub_path.then(|| self.pods_dir.join(bind())),
                    });
                }
            }
        }
        uses
    }

    fn differs(&self, volume: &MountedVolume, used: &Use<'_>, namespace: &Namespace) -> bool {
        // A mount that the container has put on top of its volume is no fault.
        let held = namespace.mounts_at(used.destination);
        let is_same = |host: &Mount| {
            let same = held.iter().position(|it| content(it) == content(host));
            same.is_some_and(|at| at > 0 || is_same_nfs_root(host, namespace, used.destination))
        };
        let is_current = match &used.subpath {
            None => is_same(&volume.mount),
            Some(path) => {
                let is_bare = |bind: &&Mount| {
                    volume
                        .role
                        .pod()
                        .is_some_and(|it| bare_volume_shown_by(&bind.root, it).is_some())
                };
                match self.subpaths.get(path).filter(|bind| !is_bare(bind)) {
                    // A dead bind has a finding of its own.
                    Some(bind) if is_same(bind) => true,
                    // All of NFS's mounts show `/`, so nothing ties this one to the volume's.
                    _ if volume.mount.fstype.as_encoded_bytes().starts_with(b"nfs") => false,
                    _ => held.iter().any(|it| shows(it, &content(&volume.mount))),
                }
            }
        };
        !held.is_empty() && !is_current
    }
}

fn bare(view: AuditView<'_>, bind: &VolumeBind) -> Option<(PathBuf, Observation)> {
    let volume = match view.top(&bind.source) {
        Some(mount) => {
            view.node.layout.in_table(bare_volume_shown_by(&mount.root, bind.role.pod()?)?)
        }
        None => bind.source.clone(),
    };
    let role =
        view.role(&volume).filter(|role| view.top(&volume).is_none() && must_mount(view, role))?;
    let what = (FindingKind::UnsafeStart, Certainty::Certain);
    Some((bind.source.clone(), view.observe(&volume, &role, what, String::new())))
}

/// A container is found by its cgroup. The runtime's pid serves where the cgroups name no pod.
fn namespaces_of<'a>(
    snapshot: &'a ProcSnapshot,
    container: &RuntimeContainer,
    processes: &Processes<'a>,
) -> Vec<&'a Namespace> {
    let own = processes.iter().filter(|(it, _)| it.owner.container.as_ref() == Some(&container.id));
    let by_cgroup = container_namespaces(own.copied());
    let by_pid = || {
        let (pid, id) =
            container.first.filter(|&(pid, id)| Namespace::id_of(pid).ok() == Some(id))?;
        Process::of(pid).filter(|it| it.owner.container.is_none())?;
        snapshot.namespaces().find(|namespace| namespace.id() == id)
    };
    if by_cgroup.is_empty() { Vec::from_iter(by_pid()) } else { by_cgroup }
}
