//! The audit of one pod's directory.

use std::{os::unix::ffi::OsStrExt, path::Path};

use mountwarden_core::{
    Certainty::*, FindingKind::*, Life, Location, Observation, Pod, PodUid, Resolution, Severity,
    VolumeDir,
};
use mountwarden_disk::{
    GlobalPath, KubeletPath, Plugin,
    layout::{self, PODS},
};

use crate::{
    identity, modes,
    text::some_of,
    view::{AuditView, VolumePath},
};

/// How many of a released pod's mounts are looked at for one that is in kubelet's way.
const NAMED_MOUNTS: usize = 256;

pub(crate) fn audit(view: AuditView<'_>, uid: &PodUid) -> Vec<Observation> {
    let points = view.points_in(Path::new(PODS).join(uid.as_str()));
    let always = [stale_subpath, modes::read_only, modes::writable, identity::replaced];
    let beside_kubelet = [stray_data, missing, wrong_device, identity::other_export, leftover];
    let checks = || always.iter().chain(beside_kubelet.iter().filter(|_| view.node.beside_kubelet));
    let mut seen: Vec<_> = points
        .iter()
        .flat_map(|point| checks().filter_map(move |check| check(view, point)))
        .collect();
    seen.extend(view.pod(uid).into_iter().flat_map(|pod| awaited(view, pod, &points)));
    seen.extend(nested(view, uid));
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

/// Whether this volume is a mount point once it is set up.
pub(crate) fn must_mount(view: AuditView<'_>, role: &KubeletPath) -> bool {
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
    VolumePath { path, role, mount }: &VolumePath<'_>,
) -> Option<Observation> {
    let listed = view.index.points.get(*path).filter(|listed| listed.entries > 0)?;
    if !must_mount(view, role) {
        return None;
    }
    let names = some_of(listed.names.iter().map(|name| format!("{name:?}")), listed.entries);
    let mut message = match mount {
        None => format!("nothing is mounted, and the node's own disk holds {names} there"),
        Some(_) => format!("the node's own disk holds {names} there, hidden beneath the mount"),
    };
    let containers = view.pod(role.pod()?).into_iter().flat_map(|pod| {
        let uses = |name: &String| view.node.entries(role).any(|volume| volume.name == *name);
        pod.details.containers.iter().filter(move |it| it.mounts.iter().any(|m| uses(&m.volume)))
    });
    if let containers @ [_, ..] = &Vec::from_iter(containers.map(|it| it.name.as_str()))[..] {
        message += &format!("; the containers that use it are {}", containers.join(", "));
    }
    let seen = view.observe(path, role, (StrayData, Certain), message);
    // A pod that runs on the bare directory is losing data now.
    Some(if mount.is_none() && view.runs(role.pod()?) {
        seen.with_severity(Severity::Critical)
    } else {
        seen
    })
}

/// The pod and plugin of a volume that is not a CSI volume. The reconciler checks CSI volumes.
fn other_plugin<'a>(point: &'a VolumePath<'_>) -> Option<(&'a PodUid, &'a Plugin)> {
    point.role.pod().zip(point.role.plugin().filter(|plugin| !plugin.is_csi()))
}

fn missing(view: AuditView<'_>, point: &VolumePath<'_>) -> Option<Observation> {
    let (uid, _) = other_plugin(point)?;
    let message = || format!("the volume {}", MissingMount.state());
    (point.mount.is_none() && view.runs(uid) && must_mount(view, &point.role)).then(|| {
        let what = (MissingMount, view.weight_of_loss(uid));
        Observation {
            lost: view.lost(point),
            ..view.observe(point.path, &point.role, what, message())
        }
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

/// The mounts inside a volume, and the subPath binds, of a pod that no longer needs them. kubelet
/// can't remove the volume before them, and unmounts only its own binds.
fn nested(view: AuditView<'_>, uid: &PodUid) -> Vec<Observation> {
    let (reconciler, layout) = (view.node.reconciler, view.node.layout);
    let kind = match view.pod(uid) {
        None if reconciler.knows_all_pods() && !uid.is_digest() => OrphanMount,
        Some(pod) if !pod.needs_volumes() => StuckTeardown,
        _ => return Vec::new(),
    };
    let remark =
        |kind, dir, message| Observation::new(kind, Location::VolumeDir(dir), Remark, message);
    let mut seen = Vec::new();
    for path in view.mount_points_in(Path::new(PODS).join(uid.as_str())).take(NAMED_MOUNTS) {
        let Some(mount) = view.top(path) else { continue };
        let (shown, source) = (view.shown(path), identity::describe(mount));
        let inside = format!("{source} is still mounted at {}", shown.display());
        match (view.role(path), layout.locate(path)) {
            (Some(KubeletPath::SubPath(..)), Some((dir, _))) => {
                let message = format!("its subPath bind {} is still mounted", shown.display());
                seen.push(remark(kind, dir, message));
            }
            (Some(_), _) => {}
            (None, Some((dir, _))) => seen.push(remark(kind, dir, inside)),
            (None, None) => {
                let message = format!("{inside}, inside the pod's directory");
                let own = Observation::new(kind, Location::Path(shown), Passing, message);
                seen.push(Observation { pod: Some(uid.clone()), mount: Some(mount.id), ..own });
                seen.push(remark(OrphanRecord, VolumeDir::Pod(uid.clone()), inside));
            }
        }
    }
    seen
}

/// The volumes that a pod waits for, and that have no directory in the reconciler.
fn awaited(view: AuditView<'_>, pod: &Pod, points: &[VolumePath<'_>]) -> Vec<Observation> {
    if pod.life != Life::Active || pod.running || pod.details.exited || view.runs(&pod.info.uid) {
        return Vec::new();
    }
    let is_mounted = |name: &str| {
        let is_its = |role: &_| matches!(role, KubeletPath::Volume(_, _, dir) if dir == name);
        points.iter().any(|point| point.mount.is_some() && is_its(&point.role))
    };
    let dir = view.node.layout.root().join(layout::pod_volumes_dir(&pod.info.uid));
    let observe = |volume: &mountwarden_core::PodVolume| {
        let why = match &volume.resolution {
            Resolution::Blocked(why) => why.clone(),
            Resolution::OtherPlugin(spec) if view.node.beside_kubelet && !is_mounted(&spec.dir) => {
                format!("kubelet has not mounted this {} volume", spec.kind)
            }
            Resolution::OtherPlugin(spec)
                if view.node.reconciler.manages_plugin(spec) && !is_mounted(&spec.dir) =>
            {
                format!("this {} volume is not mounted", spec.kind)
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
