//! Judges what a container would get from a bind of one of its pod's volumes.

use std::path::{Path, PathBuf};

use mountwarden_core::{Certainty, FindingKind, Observation, PluginSource, PodUid, Severity};
use mountwarden_disk::{
    GlobalPath, KubeletPath,
    layout::{PODS, bare_volume_shown_by},
};
use mountwarden_mounts::Mount;

use crate::{
    Auditor, NodeView, pod::must_mount, server_of, superblock::read_only_option, view::AuditView,
};

/// What a bind of a volume's path would show.
#[derive(Clone, Debug)]
pub enum BindState {
    /// The volume, or a directory that is no mount by design.
    Sound,
    /// That can't be told, for this reason.
    Unknown(&'static str),
    /// Something that a container must not start on.
    Faulty(Box<BindFault>),
}

/// What is wrong with a volume that a container is to start on.
#[derive(Clone, Debug)]
pub struct BindFault {
    /// The kind of the finding that the volume has or will have.
    pub kind: FindingKind,
    /// Words that follow the volume's name, as in "is not mounted".
    pub cause: String,
    /// Where the fault is, as the mount table has it. For a subPath that may be its volume's path.
    pub path: PathBuf,
    /// It names that place, and its pod and claim.
    pub volume: Observation,
    /// The agent has seen the volume mounted, or sees a bad mount. If not, all that it knows is that
    /// a mount is absent, which a wrong view of the node would show too.
    pub is_witnessed: bool,
}

impl Auditor {
    /// Judges a bind of a pod's volume or subPath, by its path in the mount table.
    ///
    /// `is_mounted` is the kernel's answer for that path, which also knows a symlink and a mount
    /// that another hides. Without it, the table is taken at its word.
    pub fn judge_bind(
        &self,
        node: NodeView<'_>,
        path: &Path,
        is_mounted: Option<bool>,
    ) -> BindState {
        let view = self.view(node);
        let Some(role) = view.role(path) else { return BindState::Sound };
        match (view.top(path), is_mounted, &role) {
            (_, Some(false), _) | (None, None, _) => unmounted(view, path, &role),
            // It has gone since the kernel was asked.
            (None, Some(true), _) if view.index.unmounted.contains(path) => {
                unmounted(view, path, &role)
            }
            // A driver may publish a symlink.
            (None, Some(true), _) => BindState::Sound,
            (Some(mount), _, KubeletPath::SubPath(uid, _)) => subpath(view, uid, &role, mount),
            (Some(mount), ..) => mounted(view, &role, mount),
        }
    }
}

fn fault(view: AuditView<'_>, path: &Path, kind: FindingKind, cause: String) -> BindState {
    let Some(role) = view.role(path) else { return BindState::Sound };
    let reconciler = view.node.reconciler;
    let is_of_unknown_driver = role.plugin().is_some_and(|plugin| plugin.is_csi())
        && role.volume_dir().is_some_and(|dir| reconciler.volume_at(&dir).is_none());
    let may_be_bare = matches!(kind, FindingKind::MissingMount | FindingKind::WrongDevice);
    if may_be_bare && is_of_unknown_driver && reconciler.no_mount_drivers().next().is_some() {
        return BindState::Unknown("its driver is not known yet, and may mount nothing");
    }
    let what = (FindingKind::UnsafeStart, Certainty::Certain);
    let mut volume = view.observe(path, &role, what, String::new());
    let by_spec = || match &view.node.entries(&role).next()?.plugin_spec()?.source {
        Some(PluginSource::Nfs { server }) => Some(server.clone()),
        _ => None,
    };
    volume.server = view.top(path).and_then(server_of).or_else(by_spec);
    let is_witnessed = kind != FindingKind::MissingMount || view.index.unmounted.contains(path);
    BindState::Faulty(Box::new(BindFault { kind, cause, path: path.into(), volume, is_witnessed }))
}

fn unmounted(view: AuditView<'_>, path: &Path, role: &KubeletPath) -> BindState {
    let cause = match role {
        KubeletPath::SubPath(..) => "has lost the mount of its subPath",
        _ if must_mount(view, role) => "is not mounted",
        _ => return BindState::Sound,
    };
    let cause = format!("{cause}, so the container would write to the node's disk");
    fault(view, path, FindingKind::MissingMount, cause)
}

fn mounted(view: AuditView<'_>, role: &KubeletPath, mount: &Mount) -> BindState {
    use FindingKind::*;
    let path = &mount.target;
    if shows_bare_global(view, role, mount) {
        let cause = "is a bind of the bare staging directory, so the container would write to the \
                     node's disk";
        return fault(view, path, WrongDevice, cause.into());
    }
    if read_only_option(mount) == Some("shutdown") {
        return fault(view, path, DeadMount, "has a filesystem that has shut down".into());
    }
    let location = view.observe(path, role, (DeadMount, Certainty::Remark), String::new()).location;
    let known =
        [(DeadMount, "is dead"), (DeviceGone, "is dead"), (WrongVolume, "is the wrong one")];
    for (kind, state) in known {
        if let Some(seen) = view.node.reconciler.observed_at(kind, &location)
            && (seen.certainty, seen.mount) == (Certainty::Certain, Some(mount.id))
            && seen.severity.is_none_or(|severity| severity == Severity::Critical)
        {
            return fault(view, path, kind, format!("{state} ({})", seen.message));
        }
    }
    BindState::Sound
}

/// kubelet makes a subPath's bind anew for each container, from whatever is at the volume's path.
fn subpath(view: AuditView<'_>, uid: &PodUid, role: &KubeletPath, mount: &Mount) -> BindState {
    if let Some(volume) = bare_volume(view, uid, mount) {
        let cause = "is not mounted, so its subPath is a directory of the node's disk";
        return fault(view, &volume, FindingKind::MissingMount, cause.into());
    }
    let points = view.points_in(Path::new(PODS).join(uid.as_str()));
    let whole = points.iter().find_map(|point| {
        let is_its =
            point.role.plugin().is_some() && point.role.volume_name() == role.volume_name();
        Some((&point.role, point.mount.filter(|it| is_its && it.device == mount.device)?))
    });
    match whole.map(|(role, whole)| mounted(view, role, whole)) {
        Some(faulty @ BindState::Faulty(_)) => faulty,
        _ => mounted(view, role, mount),
    }
}

/// The path of the pod's volume whose bare directory a mount shows, if that should be a mount.
fn bare_volume(view: AuditView<'_>, uid: &PodUid, mount: &Mount) -> Option<PathBuf> {
    let path = view.node.layout.in_table(bare_volume_shown_by(&mount.root, uid)?);
    must_mount(view, &view.role(&path)?).then_some(path)
}

fn shows_bare_global(view: AuditView<'_>, role: &KubeletPath, mount: &Mount) -> bool {
    match (GlobalPath::shown_by(&mount.root), role.plugin()) {
        (Some(GlobalPath::Mount(owner, _)), Some(plugin)) => owner == *plugin,
        (Some(_), Some(plugin)) if plugin.is_csi() => {
            view.node.layout.bare_stage(&mount.root).is_some() && must_mount(view, role)
        }
        _ => false,
    }
}
