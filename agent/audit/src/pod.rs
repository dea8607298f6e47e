//! The audit of one pod's directory.

use std::{os::unix::ffi::OsStrExt, path::Path};

use mountwarden_core::{
    AccessMode, Certainty::*, FindingKind::*, Life, Location, Observation, Pod, PodUid, Resolution,
};
use mountwarden_disk::{
    GlobalPath, KubeletPath, Plugin,
    layout::{self, PODS},
};
use mountwarden_mounts::Mount;

use crate::{
    text::some_of,
    view::{AuditView, VolumePath, entries},
};

/// Filesystems that can't be written at all.
const IMMUTABLE: [&str; 4] = ["erofs", "squashfs", "iso9660", "cramfs"];

pub(crate) fn audit(view: AuditView<'_>, uid: &PodUid) -> Vec<Observation> {
    let points = view.points_in(Path::new(PODS).join(uid.as_str()));
    let checks = [stale_subpath, read_only, stray_data, missing, wrong_device, leftover];
    let checks = if view.node.beside_kubelet { &checks[..] } else { &checks[..2] };
    let mut seen: Vec<_> = points
        .iter()
        .flat_map(|point| checks.iter().filter_map(move |check| check(view, point)))
        .collect();
    seen.extend(view.pod(uid).into_iter().flat_map(|pod| awaited(view, pod, &points)));
    seen
}

fn stale_subpath(
    view: AuditView<'_>,
    VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let deleted = (*mount)?.root.as_os_str().as_bytes().ends_with(b"//deleted");
    let message = || "a subPath bind shows a file that has since been deleted or replaced".into();
    (matches!(role, KubeletPath::SubPath(..)) && deleted)
        .then(|| view.observe(path, role, (StaleSubpath, Certain), message()))
}

/// The option by which a filesystem says that it takes no writes.
pub(crate) fn read_only_option(mount: &Mount) -> Option<&'static str> {
    let options = || mount.super_options.as_bytes().split(|&byte| byte == b',');
    ["shutdown", "emergency_ro", "ro"]
        .into_iter()
        .find(|word| options().any(|it| it == word.as_bytes()))
}

fn read_only(
    view: AuditView<'_>,
    VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let (mount, uid) = ((*mount)?, role.pod()?);
    let option =
        read_only_option(mount).filter(|_| role.plugin().is_some_and(Plugin::is_storage))?;
    // An error makes the filesystem read-only, and leaves each of its mounts marked writable.
    let meant_writable =
        mount.options.starts_with("rw") || view.index.turned_read_only.contains(&mount.id);
    let writes = match view.pod(uid) {
        None => meant_writable && !view.node.reconciler.is_ready(),
        Some(pod) if !pod.needs_volumes() => false,
        Some(pod) if entries(pod, role).next().is_none() => meant_writable,
        Some(pod) => entries(pod, role).any(|volume| {
            let mut uses = pod.details.containers.iter().flat_map(|container| &container.mounts);
            let asked = volume.spec().map_or(meant_writable, |spec| {
                let mut options =
                    spec.mount_options.iter().flat_map(|list| list.expose().split(','));
                !spec.read_only
                    && spec.access != AccessMode::ReadOnlyMany
                    && !options.any(|it| it == "ro")
            });
            asked && uses.any(|used| used.volume == volume.name && !used.read_only)
        }),
    };
    let message =
        format!("the filesystem takes no writes (it shows `{option}`), and the pod writes");
    (writes && !IMMUTABLE.iter().any(|fstype| mount.fstype == *fstype))
        .then(|| view.observe(path, role, (ReadOnly, Certain), message))
}

/// Whether this volume is a mount point once it is set up.
fn must_mount(view: AuditView<'_>, VolumePath { role, .. }: &VolumePath<'_>) -> bool {
    let (KubeletPath::Volume(uid, plugin, name), reconciler) = (role, view.node.reconciler) else {
        return false;
    };
    if plugin.is_csi() {
        let volume = role.volume_dir().and_then(|volume_dir| reconciler.volume_at(&volume_dir));
        !volume.is_some_and(|volume| reconciler.mounts_nothing(volume))
    } else if let Some(driver) = plugin.flex_driver() {
        reconciler.no_mount_drivers().all(|exempt| exempt.as_str() != driver)
    } else if plugin.is_empty_dir() {
        view.pod(uid).is_some_and(|pod| pod.details.memory_volumes.contains(name))
    } else {
        plugin.is_tmpfs() || plugin.only_mounts()
    }
}

fn stray_data(
    view: AuditView<'_>,
    point @ VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let listed = view.index.points.get(*path).filter(|listed| listed.entries > 0)?;
    if !must_mount(view, point) {
        return None;
    }
    let names = some_of(listed.names.iter().map(|name| format!("{name:?}")), listed.entries);
    let mut message = match mount {
        None => format!("nothing is mounted, and the node's own disk holds {names} there"),
        Some(_) => format!("the node's own disk holds {names} there, hidden beneath the mount"),
    };
    let containers = view.pod(role.pod()?).into_iter().flat_map(|pod| {
        let uses = |name: &String| entries(pod, role).any(|volume| volume.name == *name);
        pod.details.containers.iter().filter(move |it| it.mounts.iter().any(|m| uses(&m.volume)))
    });
    if let containers @ [_, ..] = &Vec::from_iter(containers.map(|it| it.name.as_str()))[..] {
        message += &format!("; the containers that use it are {}", containers.join(", "));
    }
    Some(view.observe(path, role, (StrayData, Certain), message))
}

/// The pod and plugin of a volume that is not a CSI volume. The reconciler checks CSI volumes.
fn other_plugin<'a>(point: &'a VolumePath<'_>) -> Option<(&'a PodUid, &'a Plugin)> {
    point.role.pod().zip(point.role.plugin().filter(|plugin| !plugin.is_csi()))
}

fn missing(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<Observation> {
    let (uid, _) = other_plugin(point)?;
    let message = || "the volume is not mounted, so writes to it land on the node's disk".into();
    (point.mount.is_none() && view.runs(uid) && must_mount(view, point)).then(|| {
        view.observe(point.path, &point.role, (MissingMount, view.weight_of_loss(uid)), message())
    })
}

fn wrong_device(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<Observation> {
    let (_, plugin) = other_plugin(point)?;
    let shown = GlobalPath::shown_by(&point.mount?.root)?;
    let message = || {
        "the mount is a bind of the bare global directory, so writes land on the node's disk".into()
    };
    matches!(shown, GlobalPath::Mount(owner, _) if owner == *plugin)
        .then(|| view.observe(point.path, &point.role, (WrongDevice, Certain), message()))
}

fn leftover(
    view: AuditView<'_>,
    point @ VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let (uid, reconciler) = (role.pod()?, view.node.reconciler);
    let unmountable = match role {
        KubeletPath::SubPath(..) => {
            reconciler.volume_at(&role.volume_dir()?).is_none().then_some(true)?
        }
        _ => other_plugin(point)?.1.only_mounts(),
    };
    mount.filter(|_| reconciler.knows_all_pods() && !uid.is_digest())?;
    let (kind, message) = match view.pod(uid) {
        None => (OrphanMount, "the volume is still mounted, and the pod is gone"),
        Some(pod) if !pod.needs_volumes() => {
            (StuckTeardown, "the pod no longer needs the volume, and it is still mounted")
        }
        Some(_) => return None,
    };
    Some(Observation { unmountable, ..view.observe(path, role, (kind, Passing), message.into()) })
}

/// The volumes that a pod waits for, and that have no directory in the reconciler.
fn awaited(view: AuditView<'_>, pod: &Pod, points: &[VolumePath<'_>]) -> Vec<Observation> {
    if pod.life != Life::Active || pod.running || pod.details.exited || view.runs(&pod.info.uid) {
        return Vec::new();
    }
    let lacks = |kind: &str| {
        let Some(plugin) = Plugin::for_kind(kind) else { return false };
        let same = |it: &Resolution| matches!(it, Resolution::Unmanaged(other) if other == kind);
        let mounted =
            |point: &VolumePath<'_>| point.mount.is_some() && point.role.plugin() == Some(&plugin);
        pod.volumes.iter().any(|volume| same(&volume.resolution)) && !points.iter().any(mounted)
    };
    let dir = view.node.layout.root().join(layout::pod_volumes_dir(&pod.info.uid));
    let observe = |volume: &mountwarden_core::PodVolume| {
        let why = match &volume.resolution {
            Resolution::Blocked(why) => why.clone(),
            Resolution::Unmanaged(kind) if view.node.beside_kubelet && lacks(kind) => {
                format!("kubelet has not mounted this {kind} volume")
            }
            _ => return None,
        };
        let message = format!("the pod has long waited for volume {}: {why}", volume.name);
        let seen =
            Observation::new(StuckVolume, Location::Path(dir.join(&volume.name)), Passing, message);
        Some(Observation { pod: Some(pod.info.uid.clone()), claim: pod.claim_of(volume), ..seen })
    };
    pod.volumes.iter().filter_map(observe).collect()
}
