//! A subject's volumes as the three stores have them, from the device to each pod's bind.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use mountwarden_core::{Pod, PodUid, Position, Resolution, VolumeDir, mask};
use mountwarden_disk::KubeletPath;
use mountwarden_mounts::Mount;
use mountwarden_proto::control::{
    ChainLink, ExplainedPlace, ExplainedVolume, Explanation, Finding,
};
use mountwarden_trace::name;

use super::Subject;
use crate::{
    agent::{Agent, Scene},
    serve::findings::{self, pod_name},
};

/// An explanation with what the main loop knows, and what the rest needs.
pub(super) struct Draft {
    pub(super) explanation: Explanation,
    pub(super) subject: Subject,
    pub(super) ends: Vec<End>,
    pub(super) pods: BTreeMap<PodUid, Pod>,
    /// The paths whose last unmount failed with EBUSY.
    pub(super) busy: Vec<PathBuf>,
}

/// One of the subject's mount points.
pub(super) struct End {
    /// Which of the explanation's volumes it is of.
    pub(super) volume: usize,
    /// As the table has it.
    pub(super) path: PathBuf,
    pub(super) spot: Option<KubeletPath>,
    pub(super) mount: Option<Mount>,
    pub(super) wanted: bool,
}

impl Draft {
    pub(super) fn of(agent: &Agent, subject: Subject) -> Self {
        let (scene, (volume_dirs, pods)) =
            (&agent.scene, (subject.dirs.clone(), subject.pods.clone()));
        let explanation = Explanation {
            node: scene.node.clone(),
            subject: subject.title.clone(),
            caveats: [agent.problems(), agent.blind_spots()].concat(),
            ..Explanation::default()
        };
        let known =
            scene.reconciler.known_pods().map(|pod| (pod.info.uid.clone(), pod.clone())).collect();
        let mut draft =
            Self { explanation, subject, ends: Vec::new(), pods: known, busy: Vec::new() };
        // Stages come first.
        let (targets, stages): (Vec<_>, Vec<_>) =
            volume_dirs.iter().partition(|volume_dir| volume_dir.pod().is_some());
        stages.into_iter().chain(targets).for_each(|volume_dir| draft.add_dir(scene, volume_dir));
        pods.iter().for_each(|uid| draft.add_other_volumes(scene, uid));
        if let Some(path) = draft.subject.path.clone() {
            let above =
                scene.kernel.watcher().table().iter().filter(|it| path.starts_with(&it.target));
            let nearest = above.map(|it| &it.target).max_by_key(|it| it.as_os_str().len());
            nearest.into_iter().for_each(|at| draft.add_mount(scene, at));
        }
        draft.explanation.findings =
            findings::all(agent).into_iter().filter(|it| draft.concerns(scene, it)).collect();
        draft
    }

    fn concerns(&self, scene: &Scene, finding: &Finding) -> bool {
        let path = scene.layout.resolve(finding.path.as_ref());
        let beside = path.parent().filter(|_| path.ends_with("vol_data.json")).unwrap_or(&path);
        let own = |uid: &str| self.subject.pods.iter().any(|it| it.as_str() == uid);
        let driver =
            |it: &ExplainedVolume| finding.kind == "driver-missing" && it.driver == finding.driver;
        finding.pod.as_ref().is_some_and(|pod| own(&pod.uid))
            || self.ends.iter().any(|end| end.path == path || end.path.parent() == Some(beside))
            || self.subject.path.as_ref().is_some_and(|asked| *asked == path)
            || self.explanation.volumes.iter().any(driver)
    }

    fn add_dir(&mut self, scene: &Scene, volume_dir: &VolumeDir) {
        let (reconciler, table) = (&scene.reconciler, scene.kernel.watcher().table());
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
        let (volume, path) = (&mut volumes[index], scene.layout.path(volume_dir));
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
        let pod = volume_dir.pod().map(|uid| (uid, self.pods.get(uid)));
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
        let path = scene.layout.resolve(&path);
        let spot = spot(scene, &path);
        self.ends.push(End {
            volume: index,
            path,
            spot,
            mount: mount.cloned(),
            wanted: described.wanted,
        });
    }

    /// A pod's volumes that have no directory: those that are not CSI's, and those not resolved.
    fn add_other_volumes(&mut self, scene: &Scene, uid: &PodUid) {
        let dir = scene.layout.resolve(&scene.layout.path(&VolumeDir::Pod(uid.clone())));
        let mounts = scene.kernel.watcher().table().iter().filter(|it| it.target.starts_with(&dir));
        let other = |path: &&PathBuf| matches!(spot(scene, path), Some(KubeletPath::Volume(_, plugin, _)) if !plugin.is_csi());
        let paths =
            std::collections::BTreeSet::from_iter(mounts.map(|it| &it.target).filter(other));
        paths.into_iter().for_each(|path| self.add_mount(scene, path));
        let Some(pod) = self.pods.get(uid) else { return };
        for volume in &pod.volumes {
            if let Resolution::Blocked(why) | Resolution::Unknown(why) = &volume.resolution {
                let [desired, recorded, mounted] = ["yes", "no", "no"].map(Into::into);
                let (role, obstacle) = ("target".into(), Some(why.clone()));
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
    fn add_mount(&mut self, scene: &Scene, path: &Path) {
        let here =
            Vec::from_iter(scene.kernel.watcher().table().iter().filter(|it| it.target == path));
        let Some(&mount) =
            here.iter().find(|it| here.iter().all(|up| up.parent_id != it.id || up.id == it.id))
        else {
            return;
        };
        let (spot, (shown, path_hex)) = (spot(scene, path), name(path));
        let uid = spot.as_ref().and_then(KubeletPath::pod);
        let wanted =
            uid.and_then(|uid| scene.reconciler.listed_pod(uid)).is_some_and(Pod::needs_volumes);
        let location = ExplainedPlace {
            role: if uid.is_some() { "target" } else { "path" }.into(),
            path: Some(shown.clone()),
            path_hex,
            pod: uid.map(|uid| pod_name(uid, scene.reconciler.pod(uid))),
            desired: if wanted { "yes" } else { "by no pod" }.into(),
            recorded: "its plugin keeps none".into(),
            mounted: mounted(mount),
            obstacle: None,
        };
        let bind =
            ChainLink { role: "bind".into(), name: shown, state: mounted(mount), broken: false };
        self.explanation.volumes.push(ExplainedVolume {
            name: name(path.file_name().unwrap_or(path.as_os_str())).0,
            plugin: spot.as_ref().and_then(KubeletPath::plugin).map(|plugin| plugin.name()),
            places: vec![location],
            chain: vec![device(mount), bind],
            ..Default::default()
        });
        let volume = self.explanation.volumes.len() - 1;
        self.ends.push(End { volume, path: path.into(), spot, mount: Some(mount.clone()), wanted });
    }
}

fn spot(scene: &Scene, path: &Path) -> Option<KubeletPath> {
    KubeletPath::of(path.strip_prefix(scene.layout.resolved_root()).ok()?)
}

fn mounted(mount: &Mount) -> String {
    let read_only = mount.options.starts_with("ro")
        || mount.super_options.as_encoded_bytes().starts_with(b"ro");
    if read_only { "mounted read-only" } else { "mounted" }.into()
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
