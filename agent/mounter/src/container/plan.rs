//! Works out the replacements for one volume of one pod, from its spec and the text of `/proc`.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use mountwarden_core::{Container, ContainerMount, Pod, PodUid, Resolution};
use mountwarden_disk::{
    Cgroups, GlobalPath, KubeletPath, Layout,
    layout::{PODS, SUBPATHS, bare_volume_shown_by},
};
use mountwarden_host::{Namespace, ProcSnapshot, container_namespaces, is_sandboxed, mount_for};
use mountwarden_mounts::{Mount, mountinfo};

use super::{
    freezer::Freezer,
    replacement::{Bind, Replacement},
};
use crate::error::{Doing, Error, Result, refuse};

/// One place at which a container has the volume.
pub(crate) struct Planned {
    /// As in `container main at /data`.
    pub(crate) place: String,
    pub(crate) replacement: Result<Replacement>,
    /// Each process that holds the mount which is there now, and how.
    pub(crate) held_by: Vec<String>,
}

struct Planner<'a> {
    layout: &'a Layout,
    pod: &'a Pod,
    pod_dir: PathBuf,
    host: Vec<Mount>,
    freezer: Option<PathBuf>,
}

/// `volume` is the name of the volume's directory under the pod's.
pub(crate) fn plan(
    layout: &Layout,
    cgroups: &Cgroups,
    pod: &Pod,
    volume: &str,
) -> Result<Vec<Planned>> {
    let (snapshot, uid) = (ProcSnapshot::take(), &pod.info.uid);
    let own = Namespace::id_of(std::process::id()).doing("read the agent's mount namespace")?;
    let others = snapshot.namespaces().filter(|namespace| namespace.id() != own);
    let processes =
        others.flat_map(|namespace| namespace.processes().iter().map(move |it| (it, namespace)));
    let processes = Vec::from_iter(processes.filter(|(it, _)| it.owner.pod.as_ref() == Some(uid)));
    if is_sandboxed(pod.details.runtime_class.as_deref(), processes.iter().map(|(it, _)| *it)) {
        return refuse("the pod's runtime is a sandbox, whose mounts are out of the host's reach");
    }
    let freezer = cgroups.freezer(uid);
    if freezer.as_deref().is_some_and(|it| Freezer::open(it).is_ok_and(|it| it.is_requested())) {
        return refuse("something else has frozen the pod, and a heal would thaw it");
    }
    let host = fs::read("/proc/self/mountinfo").doing("read mountinfo")?;
    let host = mountinfo::parse(&host).doing("read mountinfo")?;
    let pod_dir = layout.in_table(Path::new(PODS).join(uid.as_str()));
    let planner = Planner { layout, pod, pod_dir, host, freezer };

    let mut planned = Vec::new();
    for container in &pod.details.containers {
        let its = processes.iter().filter(|(it, _)| container.is(it.owner.container.as_ref(), pod));
        for namespace in container_namespaces(its.clone().copied()) {
            let Some((first, _)) = its.clone().find(|(_, it)| it.id() == namespace.id()) else {
                continue;
            };
            for (index, used) in container.mounts.iter().enumerate() {
                let old = namespace.mounts_at(&destination(used)).into_iter().next();
                let Some(old) = old.filter(|_| planner.dir_of(used) == Some(volume)) else {
                    continue;
                };
                planned.push(Planned {
                    place: format!("container {} at {}", container.name, used.path),
                    replacement: planner.replacement(container, index, namespace, first.pid, old),
                    held_by: namespace.holders_of(old).iter().map(ToString::to_string).collect(),
                });
            }
        }
    }
    if planned.is_empty() {
        return refuse("the pod's status and cgroup show no running container that has the volume");
    }
    Ok(planned)
}

/// Whether a mount shows the bare directory of one of this pod's volumes, or of a global mount.
pub(crate) fn is_bare(mount: &Mount, uid: &PodUid) -> bool {
    bare_volume_shown_by(&mount.root, uid).is_some() || GlobalPath::shown_by(&mount.root).is_some()
}

/// kubelet takes a `mountPath` that is not absolute from the container's root.
fn destination(used: &ContainerMount) -> PathBuf {
    Path::new("/").join(&used.path).components().collect()
}

impl Planner<'_> {
    fn dir_of(&self, used: &ContainerMount) -> Option<&str> {
        self.pod.volumes.iter().find(|it| it.name == used.volume)?.dir()
    }

    fn replacement(
        &self,
        container: &Container,
        index: usize,
        namespace: &Namespace,
        pid: u32,
        old: &Mount,
    ) -> Result<Replacement> {
        let (used, uid) = (&container.mounts[index], &self.pod.info.uid);
        let parent = namespace.mounts().iter().find(|it| it.id == old.parent_id);
        if used.is_bidirectional
            || parent.into_iter().chain([old]).any(|it| it.propagation.shared.is_some())
        {
            return refuse(
                "its mounts propagate both ways, so a change there could reach the host",
            );
        }
        let is_inside = |path: &Path| path.starts_with(&old.target) && path != old.target;
        let mut nested =
            Vec::from_iter(container.mounts.iter().filter(|it| is_inside(&destination(it))));
        nested.sort_by_key(|it| destination(it));
        let is_known = |mount: &&Mount| nested.iter().any(|it| destination(it) == mount.target);
        if let Some(other) =
            namespace.mounts().iter().find(|it| is_inside(&it.target) && !is_known(it))
        {
            return refuse(format!(
                "it has a mount at {:?} that is no volume's, and would lose it",
                other.target
            ));
        }
        let bind = |used| self.bind(used, namespace, old);
        let binds = [used].into_iter().chain(nested).map(bind).collect::<Result<Vec<_>>>()?;
        if binds[0].device.is_none() {
            return refuse("the volume is not mounted on the host");
        }
        let is_bare = |mount: &Mount| is_bare(mount, uid);
        // Unlike a dead mount, a bare directory goes on taking writes once it is replaced.
        if is_bare(old)
            && let Some(holder) = namespace.holders_of(old).first()
        {
            return refuse(format!("{holder}, and would go on writing to the bare directory"));
        }
        let dir = self.dir_of(used).unwrap_or_default();
        let subpath = self.pod_dir.join(format!("{SUBPATHS}/{dir}/{}/{index}", container.name));
        Ok(Replacement {
            pod_uid: uid.to_string(),
            pod_dir: self.pod_dir.clone(),
            pid,
            namespace: namespace.id(),
            old: old.id,
            is_bare: is_bare(old),
            binds,
            subpath_bind: (used.sub_path && self.mount_at(&subpath).is_none_or(is_bare))
                .then_some(subpath),
            freezer: self.freezer.clone(),
            is_resumed: false,
        })
    }

    fn mount_at(&self, path: &Path) -> Option<&Mount> {
        mount_for(&self.host, path).filter(|mount| mount.target == path)
    }

    /// `outer` is the mount to be replaced. One inside it may have vanished with it already.
    fn bind(&self, used: &ContainerMount, namespace: &Namespace, outer: &Mount) -> Result<Bind> {
        let (name, destination) = (&used.volume, destination(used));
        let not_here = || {
            Error::Failed(format!(
                "volume {name} has no directory of its own in the pod's, so it can't be mounted again"
            ))
        };
        let (source, role) = self.source(used).ok_or_else(not_here)?;
        let mount = self.mount_at(&source);
        let resolution =
            self.pod.volumes.iter().find(|it| it.name == *name).map(|it| &it.resolution);
        if mount.is_none() && !matches!(resolution, Some(Resolution::Unmanaged(_)))
            || mount.is_some_and(|it| GlobalPath::shown_by(&it.root).is_some())
        {
            return refuse(format!("volume {name} is not mounted on the host"));
        }
        let part = PathBuf::from(used.part.as_deref().unwrap_or_default());
        if used.sub_path && used.part.is_none()
            || part.components().any(|it| it == Component::ParentDir)
        {
            return refuse(format!("only kubelet can resolve the subPath of volume {name}"));
        }
        if used.is_bidirectional {
            return refuse(format!("volume {name} has Bidirectional propagation"));
        }
        let held = namespace.mounts_at(&destination).into_iter().next();
        let inherited = outer.options.split(',').filter(|option| *option == "idmapped");
        let mut options = held.map_or_else(|| inherited.collect(), |it| it.options.clone());
        // kubelet gives no container a volume that it fills itself to write to.
        let is_kubelets = role.plugin().is_some_and(|it| !it.is_storage() && !it.is_empty_dir());
        let is_asked = match resolution {
            Some(Resolution::Csi(spec)) => spec.read_only,
            Some(Resolution::OtherPlugin(spec)) => spec.read_only,
            _ => false,
        };
        if used.read_only || is_kubelets || is_asked {
            options += ",ro";
        }
        let follows_host =
            used.follows_host || held.is_some_and(|it| it.propagation.master.is_some());
        Ok(Bind {
            source,
            device: mount.map(|it| it.device),
            part,
            destination,
            options,
            follows_host,
        })
    }

    /// Where kubelet has a volume. Only the plugins' directories are read, and no volume.
    fn source(&self, used: &ContainerMount) -> Option<(PathBuf, KubeletPath)> {
        let dir = self.dir_of(used)?;
        let plugins =
            fs::read_dir(self.pod_dir.join("volumes")).ok()?.flatten().map(|it| it.path());
        let has_it = |plugin: &PathBuf| {
            fs::read_dir(plugin).into_iter().flatten().flatten().any(|it| it.file_name() == dir)
        };
        // A PersistentVolume may have the name of another of the pod's volumes.
        let is_csi =
            self.pod.volumes.iter().any(|it| it.name == used.volume && it.spec().is_some());
        let plugins = plugins.filter(|plugin| plugin.ends_with("kubernetes.io~csi") == is_csi);
        let [plugin] = &Vec::from_iter(plugins.filter(has_it))[..] else { return None };
        let own = plugin.join(dir);
        [own.clone(), own.join("mount")].into_iter().find_map(|path| {
            let role = KubeletPath::of(&self.layout.in_root(&path)?)?;
            Some((path, role))
        })
    }
}
