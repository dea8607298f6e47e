//! A subject's volumes as they are desired, recorded and mounted, from the device to each pod's
//! bind.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use mountwarden_core::{FindingKind, Pod, PodUid, Position, VolumeDir, mask};
use mountwarden_disk::KubeletPath;
use mountwarden_mounts::{Mount, Table};
use mountwarden_node::{MountStats, NodeState, TrackedFinding};
use mountwarden_proto::control::{ChainLink, ExplainedPlace, ExplainedVolume, Explanation};
use mountwarden_trace::name;

use super::subject::Subject;
use crate::{
    findings::{is_read_only, view},
    names::pod_name,
    snapshot::Snapshot,
};

/// An explanation in the making.
pub(super) struct Draft<'a> {
    pub(super) state: &'a NodeState<MountStats>,
    table: &'a Table,
    pub(super) explanation: Explanation,
    pub(super) subject: Subject,
    pub(super) mount_points: Vec<MountPoint>,
    /// The paths whose last unmount failed with EBUSY.
    pub(super) busy: Vec<PathBuf>,
}

/// One of the subject's mount points.
pub(super) struct MountPoint {
    /// Which of the explanation's volumes it is of.
    pub(super) volume: usize,
    /// The path as the mount table has it.
    pub(super) path: PathBuf,
    pub(super) role: Option<KubeletPath>,
    pub(super) mount: Option<Mount>,
    pub(super) wanted: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(snapshot: &'a Snapshot, table: &'a Table, word: &[u8]) -> Self {
        let state = &snapshot.state;
        let subject = Subject::find(&state.reconciler, &state.layout, word);
        let (volume_dirs, pods) = (subject.dirs.clone(), subject.pods.clone());
        let explanation = Explanation {
            node: state.node.clone(),
            subject: subject.title.clone(),
            caveats: [snapshot.problems(), snapshot.blind_spots()].concat(),
            ..Explanation::default()
        };
        let mut draft =
            Self { state, table, explanation, subject, mount_points: Vec::new(), busy: Vec::new() };
        // Stages come first.
        let (targets, stages): (Vec<_>, Vec<_>) =
            volume_dirs.iter().partition(|volume_dir| volume_dir.pod().is_some());
        stages.into_iter().chain(targets).for_each(|volume_dir| draft.add_dir(volume_dir));
        pods.iter().for_each(|uid| draft.add_other_volumes(uid));
        if let Some(path) = &draft.subject.path {
            let above = table.iter().map(|it| &it.target).filter(|it| path.starts_with(it));
            if let Some(nearest) = above.max_by_key(|it| it.as_os_str().len()) {
                draft.add_mount(nearest);
            }
        }
        let findings = snapshot.findings().into_iter().filter(|it| draft.concerns(it));
        draft.explanation.findings = findings.map(|it| view(state, &it)).collect();
        draft
    }

    fn concerns(&self, TrackedFinding { finding, path, .. }: &TrackedFinding) -> bool {
        let path = self.state.layout.resolve(path);
        let beside = path.parent().filter(|_| path.ends_with("vol_data.json")).unwrap_or(&path);
        let driver = finding.volume.as_ref().map(|volume| volume.driver.as_str());
        let waits = |it: &ExplainedVolume| {
            finding.kind == FindingKind::DriverMissing && it.driver.as_deref() == driver
        };
        finding.uid.as_ref().is_some_and(|uid| self.subject.pods.contains(uid))
            || self
                .mount_points
                .iter()
                .any(|point| point.path == path || point.path.parent() == Some(beside))
            || self.subject.path.as_ref().is_some_and(|asked| *asked == path)
            || self.explanation.volumes.iter().any(waits)
    }

    fn role(&self, path: &Path) -> Option<KubeletPath> {
        KubeletPath::of(&self.state.layout.in_root(path)?)
    }

    fn add_dir(&mut self, volume_dir: &VolumeDir) {
        let (reconciler, table) = (&self.state.reconciler, self.table);
        let (described, id) = (reconciler.describe(volume_dir), reconciler.volume_at(volume_dir));
        if id.is_none()
            && described.mounts.is_empty()
            && reconciler.dirs().all(|it| it != volume_dir)
        {
            return;
        }
        let (driver, handle) = id.map(|id| (id.driver.to_string(), id.handle.to_string())).unzip();
        let volumes = &mut self.explanation.volumes;
        let same =
            |it: &ExplainedVolume| id.is_some() && (&it.driver, &it.handle) == (&driver, &handle);
        let index = volumes.iter().position(same).unwrap_or_else(|| {
            let claim = id.and_then(|id| reconciler.claim_of(id)).map(ToString::to_string);
            let name = handle.clone().unwrap_or_default();
            volumes.push(ExplainedVolume { name, claim, driver, handle, ..Default::default() });
            volumes.len() - 1
        });
        let (volume, path) = (&mut volumes[index], self.state.layout.path(volume_dir));
        let at = |position| described.mounts.iter().filter(move |it| it.position == position);
        let top = at(Position::At)
            .chain(at(Position::Below))
            .find(|it| described.mounts.iter().all(|up| up.parent != it.id || up.path != it.path));
        let (mount, bare) =
            (top.and_then(|it| table.get(it.id)), top.is_some_and(|it| it.bare_stage.is_some()));
        let state = match (mount, at(Position::Hidden).next()) {
            _ if bare => "a bind of the bare staging directory".into(),
            (Some(mount), _) => mounted(mount),
            (None, Some(_)) => "hidden by a mount above it".into(),
            (None, None) => "no".into(),
        };
        let pod = volume_dir.pod().map(|uid| (uid, self.state.reconciler.known_pod(uid)));
        if let (VolumeDir::Target(target), Some((_, pod))) = (volume_dir, pod) {
            let mut entries = pod.iter().flat_map(|pod| &pod.volumes);
            let entry = entries.find(|it| it.spec().is_some_and(|spec| spec.dir == target.dir));
            volume.name = entry.map_or(target.dir.to_string(), |entry| entry.name.clone());
        }
        let (shown, path_hex) = name(&path);
        let (role, link) = if pod.is_some() { ("target", "bind") } else { ("stage", "stage") };
        if let Some(mount) =
            mount.filter(|_| !bare && volume.chain.iter().all(|it| it.role != "device"))
        {
            volume.chain.insert(0, device(mount));
        }
        let link_state = if state == "no" { "not mounted".into() } else { state.clone() };
        volume.chain.push(ChainLink {
            role: link.into(),
            name: shown.clone(),
            state: link_state,
            broken: described.lacking || bare,
        });
        volume.chain.extend(at(Position::SubPath).filter_map(|it| table.get(it.id)).map(subpath));
        volume.places.push(ExplainedPlace {
            role: role.into(),
            path: Some(shown),
            path_hex,
            pod: pod.map(|(uid, pod)| pod_name(uid, pod.map(|pod| &*pod.info))),
            desired: described.desired,
            recorded: described.recorded,
            mounted: state,
            obstacle: described.obstacle,
        });
        let path = self.state.layout.resolve(&path);
        let role = self.role(&path);
        self.mount_points.push(MountPoint {
            volume: index,
            path,
            role,
            mount: mount.cloned(),
            wanted: described.wanted,
        });
    }

    /// A pod's volumes that have no directory: those that are not CSI's, and those not resolved.
    fn add_other_volumes(&mut self, uid: &PodUid) {
        let dir = self.state.layout.resolve(&self.state.layout.path(&VolumeDir::Pod(uid.clone())));
        let mounts = self.table.iter().filter(|it| it.target.starts_with(&dir));
        let other = |path: &&PathBuf| matches!(self.role(path), Some(KubeletPath::Volume(_, plugin, _)) if !plugin.is_csi());
        let paths = BTreeSet::from_iter(mounts.map(|it| &it.target).filter(other));
        paths.into_iter().for_each(|path| self.add_mount(path));
        let Some(pod) = self.state.reconciler.known_pod(uid) else { return };
        let reports = self.state.reconciler.report(pod).volumes;
        for (volume, report) in pod.volumes.iter().zip(reports) {
            let is_absent = volume.spec().is_none() && report.mount_point.is_none();
            if let Some(why) = report.reason.filter(|_| is_absent) {
                let [desired, recorded, mounted] = ["yes", "no", "no"].map(Into::into);
                let (role, obstacle) = ("target".into(), Some(why));
                let places = vec![ExplainedPlace {
                    role,
                    desired,
                    recorded,
                    mounted,
                    obstacle,
                    ..Default::default()
                }];
                let (name, claim) =
                    (volume.name.clone(), pod.claim_of(volume).map(|it| it.to_string()));
                self.explanation.volumes.push(ExplainedVolume {
                    name,
                    claim,
                    places,
                    ..Default::default()
                });
            }
        }
    }

    /// A mount that the reconciler has no directory for.
    fn add_mount(&mut self, path: &Path) {
        let here = Vec::from_iter(self.table.iter().filter(|it| it.target == path));
        let Some(&mount) =
            here.iter().find(|it| here.iter().all(|up| up.parent_id != it.id || up.id == it.id))
        else {
            return;
        };
        let (role, (shown, path_hex)) = (self.role(path), name(path));
        let uid = role.as_ref().and_then(KubeletPath::pod);
        let wanted = uid
            .and_then(|uid| self.state.reconciler.listed_pod(uid))
            .is_some_and(Pod::needs_volumes);
        let location = ExplainedPlace {
            role: if uid.is_some() { "target" } else { "path" }.into(),
            path: Some(shown.clone()),
            path_hex,
            pod: uid.map(|uid| pod_name(uid, self.state.reconciler.pod(uid))),
            desired: if wanted { "yes" } else { "by no pod" }.into(),
            recorded: "its plugin keeps none".into(),
            mounted: mounted(mount),
            obstacle: None,
        };
        let bind =
            ChainLink { role: "bind".into(), name: shown, state: mounted(mount), broken: false };
        self.explanation.volumes.push(ExplainedVolume {
            name: name(path.file_name().unwrap_or(path.as_os_str())).0,
            plugin: role.as_ref().and_then(KubeletPath::plugin).map(|plugin| plugin.name()),
            places: vec![location],
            chain: vec![device(mount), bind],
            ..Default::default()
        });
        let volume = self.explanation.volumes.len() - 1;
        self.mount_points.push(MountPoint {
            volume,
            path: path.into(),
            role,
            mount: Some(mount.clone()),
            wanted,
        });
    }
}

fn mounted(mount: &Mount) -> String {
    if is_read_only(mount) { "mounted read-only" } else { "mounted" }.into()
}

fn device(mount: &Mount) -> ChainLink {
    let ((major, minor), fstype) = (mount.device, mount.fstype.display());
    let part = if mount.root == Path::new("/") {
        String::new()
    } else {
        format!(", at {}", mount.root.display())
    };
    let state = format!("{fstype} on {major}:{minor}{part}");
    ChainLink {
        role: "device".into(),
        name: name(mask::source(&mount.source)).0,
        state,
        broken: false,
    }
}

fn subpath(mount: &Mount) -> ChainLink {
    let broken = mount.root.as_os_str().as_encoded_bytes().ends_with(b"//deleted");
    let state = if broken { "its source is deleted".into() } else { mounted(mount) };
    ChainLink { role: "subpath".into(), name: name(&mount.target).0, state, broken }
}
