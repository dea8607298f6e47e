//! Finds the pod, claim, volume or path that a person has named.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use mountwarden_core::{Pod, PodUid, Reconciler, VolumeDir, VolumeId};
use mountwarden_disk::Layout;
use mountwarden_trace::Filter;

#[derive(Default)]
pub(super) struct Subject {
    /// As in `pod default/db`.
    pub(super) title: String,
    /// Whether the state or the history has it.
    pub(super) known: bool,
    pub(super) pods: BTreeSet<PodUid>,
    pub(super) dirs: BTreeSet<VolumeDir>,
    /// A path that is at no directory, as the table has it.
    pub(super) path: Option<PathBuf>,
    /// Its history is what passes any of these.
    pub(super) filters: Vec<Filter>,
}

impl Subject {
    /// A pod comes before a claim or a volume of the same name.
    pub(super) fn find(reconciler: &Reconciler, layout: &Layout, word: &[u8]) -> Self {
        let text = String::from_utf8_lossy(word);
        let is_it = |pod: &&Pod| {
            let name = &pod.info.name;
            [name.to_string().as_str(), &name.name, pod.info.uid.as_str()].contains(&&*text)
        };
        let pods: Vec<_> = reconciler.known_pods().filter(is_it).collect();
        let volumes = volumes_named(reconciler, &text);
        let mut subject = match (&pods[..], volumes.first()) {
            _ if word.starts_with(b"/") => {
                Self::of_path(reconciler, layout, Path::new(OsStr::from_bytes(word)))
            }
            ([first, ..], _) => {
                let uids = pods.iter().map(|pod| pod.info.uid.clone());
                Self::of_pods(reconciler, format!("pod {}", first.info.name), uids.collect())
            }
            (_, Some(first)) => {
                let claim = reconciler.claim_of(first).map(|claim| format!("claim {claim}"));
                let dirs = volumes.iter().flat_map(|id| reconciler.dirs_of_volume(id)).collect();
                Self {
                    title: claim.unwrap_or(format!("volume {first}")),
                    known: true,
                    dirs,
                    ..Self::default()
                }
            }
            _ => Self::of_other(reconciler, &text),
        };
        let ids: BTreeSet<_> =
            subject.dirs.iter().filter_map(|dir| reconciler.volume_at(dir)).collect();
        let stages =
            ids.iter().flat_map(|id| reconciler.dirs_of_volume(id)).filter(|it| it.pod().is_none());
        subject.dirs.extend(Vec::from_iter(stages));
        if subject.pods.is_empty() && !ids.is_empty() {
            let volumes = ids.iter().map(ToString::to_string).collect();
            subject.filters.push(Filter { volumes, ..Filter::default() });
        }
        let both = |dir| [layout.path(dir), layout.resolve(&layout.path(dir))];
        let paths: Vec<_> = subject.dirs.iter().flat_map(both).collect();
        if !paths.is_empty() {
            subject.filters.push(Filter { paths, ..Filter::default() });
        }
        subject
    }

    fn of_pods(reconciler: &Reconciler, title: String, pods: BTreeSet<PodUid>) -> Self {
        let filter =
            Filter { pods: pods.iter().map(ToString::to_string).collect(), ..Filter::default() };
        let dirs = pods.iter().flat_map(|uid| reconciler.dirs_of_pod(uid));
        let dirs = dirs.filter(|dir| !matches!(dir, VolumeDir::Pod(_))).collect();
        Self { title, known: true, pods, dirs, path: None, filters: vec![filter] }
    }

    fn of_path(reconciler: &Reconciler, layout: &Layout, given: &Path) -> Self {
        let path = layout.resolve(given);
        let title = format!("path {}", given.display());
        let filters = vec![Filter { paths: vec![given.into(), path.clone()], ..Filter::default() }];
        match (layout.dir_of(&path), layout.volume_of(&path), layout.pod_of(&path)) {
            (Some(dir), ..) => Self { title, dirs: [dir].into(), filters, ..Self::default() },
            (None, None, Some(uid)) => Self::of_pods(reconciler, title, [uid].into()),
            _ => Self { title, path: Some(path), filters, ..Self::default() },
        }
    }

    /// A pod that is only on disk, or what only the history has.
    fn of_other(reconciler: &Reconciler, text: &str) -> Self {
        let on_disk = PodUid::new(text).ok().filter(|uid| !reconciler.dirs_of_pod(uid).is_empty());
        if let Some(uid) = on_disk {
            return Self::of_pods(reconciler, format!("pod {uid}"), [uid].into());
        }
        let (names, any) = (vec![text.to_owned()], Filter::default);
        let filters =
            vec![Filter { pods: names.clone(), ..any() }, Filter { volumes: names, ..any() }];
        Self { title: text.into(), filters, ..Self::default() }
    }
}

/// Finds volumes by handle, unique name, claim or the PersistentVolume's name.
fn volumes_named(reconciler: &Reconciler, text: &str) -> BTreeSet<VolumeId> {
    let text = text.strip_prefix("kubernetes.io/csi/").unwrap_or(text);
    let is_it = |id: &&VolumeId| {
        let by_dir = |dir: &VolumeDir| matches!(dir, VolumeDir::Target(target) if target.dir.as_str() == text);
        [id.handle.as_str(), &id.to_string()].contains(&text)
            || reconciler
                .claim_of(id)
                .is_some_and(|claim| claim.name == text || claim.to_string() == text)
            || reconciler.dirs_of_volume(id).iter().any(by_dir)
    };
    reconciler.volumes().map(|(id, _)| id).filter(is_it).cloned().collect()
}
