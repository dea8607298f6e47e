//! Keeps an index of the mounts, and audits again only the scopes that an event has changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    path::{Path, PathBuf},
};

use mountwarden_core::{AuditReport, Content, Observation, Pod, PodUid, VolumeId};
use mountwarden_disk::{
    GlobalPath, KubeletPath, Layout, MountPoint, Plugin,
    layout::{PLUGINS, PODS, is_in_csi_dir},
};
use mountwarden_host::content;
use mountwarden_mounts::{Change, Mount, Update};

use crate::{
    MountedVolume, NodeView, RuntimeContainer,
    devices::{Devices, is_on_block_device},
    globals, identity, pod, server_of, stacks,
    superblock::DeviceNumber,
    view::{AuditView, Index},
};

/// A part of the node that is audited as a whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Pod(PodUid),
    Globals,
    /// The CSI targets and stages that show one directory.
    Content(Content),
    /// The PersistentVolumes that have one handle.
    Handle(VolumeId),
    /// The mounts of a filesystem that has had a global mount.
    Staged(DeviceNumber),
    Stack(PathBuf),
    Limit,
}

/// Audits the mount table and the root.
#[derive(Default)]
pub struct Auditor {
    pub(crate) index: Index,
    pub(crate) devices: Devices,
    /// The containers that the runtime has told of, by their pod and their name.
    pub(crate) containers: BTreeMap<PodUid, BTreeMap<String, RuntimeContainer>>,
    mount_max: Option<usize>,
    dirty: BTreeSet<Scope>,
    /// The last observations of each scope that has any.
    reported: BTreeMap<Scope, Vec<Observation>>,
}

impl Auditor {
    /// Starts from the current mount table.
    pub fn new(node: NodeView<'_>) -> Self {
        let mut auditor = Self::default();
        // Nothing else tells which of two mounts came first, and a lower id mostly did.
        let mut mounts = Vec::from_iter(node.table.iter());
        mounts.sort_by_key(|mount| mount.id);
        for mount in mounts {
            auditor.add(node, mount);
        }
        auditor
    }

    /// Applies changes to the mount table, and returns the volumes that they were at.
    pub fn mounts_changed(&mut self, node: NodeView<'_>, updates: &[Update]) -> Vec<KubeletPath> {
        for Update { change, .. } in updates {
            match change {
                Change::Added(new) => {
                    self.index.filesystems.add(new, true);
                    self.add(node, new);
                }
                Change::Removed(old) => {
                    self.remove(node, old);
                    self.index.filesystems.remove(old);
                }
                Change::Changed { old, new } => {
                    self.remove(node, old);
                    self.index.filesystems.change(old, new);
                    self.add(node, new);
                }
            }
        }
        updates.iter().filter_map(|it| self.view(node).role(&it.change.mount().target)).collect()
    }

    fn add(&mut self, node: NodeView<'_>, mount: &Mount) {
        self.index.mounts.entry(mount.target.clone()).or_default().insert(mount.id);
        let view = self.view(node);
        let global = view.role(&mount.target).filter(|role| identity::can_be_pinned(role, mount));
        let global = global.map(|role| view.volume(role, mount));
        let filesystem = self.index.filesystems.add(mount, false);
        if let (Some(volume), None) = (global, &filesystem.staged) {
            let is_outside = |id: &u64| {
                node.table.get(*id).is_some_and(|it| {
                    node.layout.in_root(&it.target).is_none() && !is_in_csi_dir(&it.target)
                })
            };
            let earlier = filesystem.mounts.iter().copied().filter(is_outside).collect();
            filesystem.staged = Some(Box::new((volume, earlier)));
        }
        self.mark_mount_dirty(node, mount);
    }

    fn remove(&mut self, node: NodeView<'_>, mount: &Mount) {
        let Index { mounts, points, unmounted, .. } = &mut self.index;
        if mounts.get_mut(&mount.target).is_some_and(|ids| ids.remove(&mount.id) && ids.is_empty())
        {
            mounts.remove(&mount.target);
        }
        // The mount point exists, whatever the last listing showed. A manager makes no listing, so
        // it would never remove this entry again.
        if node.beside_kubelet
            && let Some(path) = node.layout.in_root(&mount.target)
            && matches!(
                KubeletPath::of(&path),
                Some(KubeletPath::Volume(..) | KubeletPath::Global(_))
            )
        {
            let empty =
                MountPoint { path: path.into(), mounted: false, entries: 0, names: Vec::new() };
            // What lay beneath the mount is still there. What a bare directory held may not be.
            let listed = points.remove(&mount.target).filter(|point| point.mounted);
            let point = listed.map_or(empty, |point| MountPoint { mounted: false, ..point });
            points.insert(mount.target.clone(), point);
            unmounted.insert(mount.target.clone());
        }
        self.mark_mount_dirty(node, mount);
    }

    fn mark_mount_dirty(&mut self, node: NodeView<'_>, mount: &Mount) {
        let stack = Scope::Stack(mount.target.clone());
        let stacked = self.index.mounts.get(&mount.target).is_some_and(|ids| ids.len() > 1);
        if stacked || self.reported.contains_key(&stack) {
            self.dirty.insert(stack);
        }
        self.dirty.insert(Scope::Limit);
        self.dirty.extend(node.layout.pod_of(&mount.target).map(Scope::Pod));
        if self.index.filesystems.get(mount.device).is_some_and(|it| it.staged.is_some()) {
            self.dirty.insert(Scope::Staged(mount.device));
        }
        let view = AuditView { node, index: &self.index };
        if let Some(role) = view.role(&mount.target) {
            if role.plugin().is_some_and(Plugin::is_csi) {
                self.dirty.insert(Scope::Content(content(mount)));
            }
            self.devices.note(|| view.volume(role.clone(), mount), &role, mount);
            self.mark_dirty(&role);
        }
    }

    fn mark_dirty(&mut self, role: &KubeletPath) {
        self.dirty.extend(role.pod().cloned().map(Scope::Pod));
        if role.plugin().is_some_and(|plugin| plugin.is_storage() && !plugin.is_csi()) {
            self.dirty.insert(Scope::Globals);
        }
    }

    /// Applies a new listing of the root's mount points.
    pub fn listed(&mut self, layout: &Layout, points: Vec<MountPoint>) {
        let new = points.into_iter().map(|point| (layout.in_table(&point.path), point)).collect();
        let old = mem::replace(&mut self.index.points, new);
        let new = &self.index.points;
        self.index.unmounted.retain(|path| new.contains_key(path));
        let differs = |path: &&PathBuf| old.get(*path) != new.get(*path);
        let changed = old.keys().chain(new.keys()).filter(differs);
        let roles = changed.filter_map(|path| KubeletPath::of(&layout.in_root(path)?));
        for role in Vec::from_iter(roles) {
            self.mark_dirty(&role);
        }
    }

    /// Notes the runtime's account of a container, which replaces that of its predecessor.
    pub fn container_created(&mut self, container: RuntimeContainer) {
        let of_pod = self.containers.entry(container.pod.clone()).or_default();
        of_pod.insert(container.name.clone(), container);
    }

    /// Forgets a pod's containers.
    pub fn pod_gone(&mut self, uid: &PodUid) {
        self.containers.remove(uid);
    }

    /// Forgets the containers of each pod that has no mount left, and is not in the list of pods.
    pub fn forget_ended_containers(&mut self, node: NodeView<'_>) {
        let view = AuditView { node, index: &self.index };
        let has_mounts = |uid: &PodUid| {
            view.mount_points_in(Path::new(PODS).join(uid.as_str())).next().is_some()
        };
        self.containers.retain(|uid, _| view.pod(uid).is_some() || has_mounts(uid));
    }

    /// Sets the value of `fs.mount-max`.
    pub fn set_mount_max(&mut self, most: Option<usize>) {
        self.mount_max = most;
        self.dirty.insert(Scope::Limit);
    }

    /// Marks a pod for another audit, after a change to its spec or status.
    pub fn pod_changed(&mut self, uid: &PodUid) {
        self.dirty.extend([Scope::Pod(uid.clone()), Scope::Globals]);
    }

    /// Marks all pods for another audit, after the pod list became complete or incomplete.
    pub fn list_changed(&mut self, node: NodeView<'_>) {
        let paths = self.index.mounts.keys().chain(self.index.points.keys());
        let pods = Vec::from_iter(paths.filter_map(|path| node.layout.pod_of(path)));
        self.dirty.extend(pods.into_iter().map(Scope::Pod).chain([Scope::Globals]));
    }

    /// Whether any scope has changed since its last audit.
    pub fn is_behind(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Audits the changed scopes, and returns the reports that differ from the last ones.
    pub fn audit(&mut self, node: NodeView<'_>) -> Vec<AuditReport> {
        let (mut reports, mut dirty) = (Vec::new(), mem::take(&mut self.dirty));
        let pod =
            |scope: &Scope| if let Scope::Pod(uid) = scope { Some(uid.clone()) } else { None };
        let pods = Vec::from_iter(dirty.iter().filter_map(pod));
        for uid in &pods {
            dirty.extend(self.follow_pod(node, uid));
        }
        // A pod that has gone no longer says which volumes it had.
        let is_shared = |scope: &&Scope| matches!(scope, Scope::Content(_) | Scope::Handle(_));
        dirty.extend(self.reported.keys().filter(is_shared).filter(|_| !pods.is_empty()).cloned());
        for scope in dirty {
            let view = self.view(node);
            let observations = match &scope {
                Scope::Pod(uid) => pod::audit(view, uid),
                Scope::Globals => globals::audit(view),
                Scope::Content(shown) => identity::mixed_up(view, shown),
                Scope::Handle(id) => Vec::from_iter(identity::duplicate_handle(view, id)),
                Scope::Staged(device) => Vec::from_iter(identity::outliving(view, *device)),
                Scope::Stack(path) => Vec::from_iter(stacks::stack(view, path)),
                Scope::Limit => {
                    Vec::from_iter(self.mount_max.and_then(|most| stacks::limit(view, most)))
                }
            };
            if self.reported.remove(&scope).unwrap_or_default() != observations {
                reports.push(AuditReport {
                    scope: format!("{scope:?}"),
                    observations: observations.clone(),
                });
            }
            if !observations.is_empty() {
                self.reported.insert(scope, observations);
            }
        }
        reports
    }

    /// Remembers the mounts of a pod while it runs, and returns the scopes that its volumes are in.
    fn follow_pod(&mut self, node: NodeView<'_>, uid: &PodUid) -> Vec<Scope> {
        let mut first_mounts = self.index.first_mounts.remove(uid).unwrap_or_default();
        let view = self.view(node);
        let points = view.points_in(Path::new(PODS).join(uid.as_str()));
        let of_csi = points.iter().filter(|point| point.role.plugin().is_some_and(Plugin::is_csi));
        let contents = of_csi.filter_map(|point| Some(Scope::Content(content(point.mount?))));
        let specs = view.pod(uid).into_iter().flat_map(Pod::specs);
        let scopes = contents.chain(specs.map(|spec| Scope::Handle(spec.id.clone()))).collect();
        if view.runs(uid) {
            for point in &points {
                if !first_mounts.contains_key(point.path) {
                    first_mounts.extend(
                        identity::first_mount(view, point).map(|it| (point.path.into(), it)),
                    );
                }
            }
            self.index.first_mounts.insert(uid.clone(), first_mounts);
        }
        scopes
    }

    /// The ids of a filesystem's mounts.
    pub fn mounts_of(&self, device: DeviceNumber) -> impl Iterator<Item = u64> {
        self.index.filesystems.get(device).into_iter().flat_map(|it| it.mounts.iter().copied())
    }

    /// Every mount of a volume that is storage from outside its pod.
    pub fn volumes(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        self.volumes_where(node, |role, _| is_storage(role))
    }

    /// The mounted filesystems of storage volumes, and the subPath binds of those that depend on a
    /// server or a daemon. There one directory can fail while the rest works.
    pub fn filesystems(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        self.volumes_where(node, |role, mount| {
            let is_remote_part =
                matches!(role, KubeletPath::SubPath(..)) && server_of(mount).is_some();
            let is_raw = matches!(role, KubeletPath::Global(GlobalPath::Device(_)));
            // Nothing can go wrong with a tmpfs, unless it was given few inodes.
            let is_plain_tmpfs = mount.fstype == "tmpfs"
                && !mount.super_options.to_string_lossy().contains("nr_inodes=");
            is_storage(role) && !is_raw && !is_plain_tmpfs || is_remote_part
        })
    }

    /// The storage volumes that are on a block device, or are raw block volumes.
    pub fn volumes_on_devices(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        self.volumes_where(node, |role, mount| {
            is_storage(role) && (is_on_block_device(mount) || mount.fstype == "devtmpfs")
        })
    }

    fn volumes_where(
        &self,
        node: NodeView<'_>,
        wanted: impl Fn(&KubeletPath, &Mount) -> bool,
    ) -> Vec<MountedVolume> {
        let view = self.view(node);
        let volume = |path: &PathBuf| {
            let (role, mount) = (view.role(path)?, view.top(path)?);
            wanted(&role, mount).then(|| view.volume(role, mount))
        };
        view.mount_points_in(PLUGINS).chain(view.mount_points_in(PODS)).filter_map(volume).collect()
    }

    pub(crate) fn view<'a>(&'a self, node: NodeView<'a>) -> AuditView<'a> {
        AuditView { node, index: &self.index }
    }
}

fn is_storage(role: &KubeletPath) -> bool {
    role.plugin().is_some_and(Plugin::is_storage)
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{Config, Mode, Reconciler};
    use mountwarden_mounts::{Table, mountinfo};

    use super::*;

    #[test]
    fn a_volume_that_came_and_went_leaves_nothing_that_a_listing_would_not_clear() {
        let line = b"2 1 0:9 / /k/pods/u/volumes/kubernetes.io~csi/pv/mount rw - tmpfs none rw";
        let mount = &mountinfo::parse(line).unwrap()[0];
        let (table, layout) = (&Table::default(), &Layout::new("/k", "/k"));
        for (mode, beside_kubelet) in [(Mode::Manage, false), (Mode::Observe, true)] {
            let reconciler = &Reconciler::new(Config::new(mode));
            let node = NodeView { table, layout, reconciler, beside_kubelet };
            let mut auditor = Auditor::new(node);
            auditor.add(node, mount);
            auditor.remove(node, mount);
            assert_eq!(auditor.index.points.len(), usize::from(beside_kubelet));
            if beside_kubelet {
                auditor.listed(layout, Vec::new());
            }
            auditor.audit(node);
            let Index { mounts, points, .. } = &auditor.index;
            assert!(mounts.is_empty() && points.is_empty() && auditor.reported.is_empty());
        }
    }
}
