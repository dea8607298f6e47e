//! Keeps an index of the mounts, and audits again only the scopes that an event has changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    path::{Path, PathBuf},
};

use mountwarden_core::{AuditReport, Observation, PodUid};
use mountwarden_disk::{KubeletPath, MountPoint, Plugin, layout::PODS};
use mountwarden_mounts::{Change, Mount, Update};

use crate::{
    MountedVolume, NodeView,
    devices::Devices,
    globals, pod, server_of, stacks,
    view::{AuditView, Index},
};

/// A part of the node that is audited as a whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Pod(PodUid),
    Globals,
    Stack(PathBuf),
    Limit,
}

/// Audits the mount table and the root.
#[derive(Default)]
pub struct Auditor {
    pub(crate) index: Index,
    pub(crate) devices: Devices,
    mount_max: Option<usize>,
    dirty: BTreeSet<Scope>,
    /// The last observations of each scope that has any.
    reported: BTreeMap<Scope, Vec<Observation>>,
}

impl Auditor {
    /// Starts from the current mount table.
    pub fn new(node: NodeView<'_>) -> Self {
        let mut auditor = Self::default();
        for mount in node.table.iter() {
            auditor.add(node, mount);
        }
        auditor
    }

    /// Applies changes to the mount table, and returns the volumes that they were at.
    pub fn mounts_changed(&mut self, node: NodeView<'_>, updates: &[Update]) -> Vec<KubeletPath> {
        for Update { change, .. } in updates {
            match change {
                Change::Added(new) => self.add(node, new),
                Change::Removed(old) => self.remove(node, old),
                Change::Changed { old, new } => {
                    let turned = self.index.turned_read_only.contains(&old.id);
                    self.remove(node, old);
                    self.add(node, new);
                    if pod::read_only_option(new).is_some()
                        && (turned || pod::read_only_option(old).is_none())
                    {
                        self.index.turned_read_only.insert(new.id);
                    }
                }
            }
        }
        updates.iter().filter_map(|it| self.view(node).role(&it.change.mount().target)).collect()
    }

    fn add(&mut self, node: NodeView<'_>, mount: &Mount) {
        self.index.mounts.entry(mount.target.clone()).or_default().insert(mount.id);
        self.mark_mount_dirty(node, mount);
    }

    fn remove(&mut self, node: NodeView<'_>, mount: &Mount) {
        let Index { mounts, points, turned_read_only } = &mut self.index;
        turned_read_only.remove(&mount.id);
        if mounts.get_mut(&mount.target).is_some_and(|ids| ids.remove(&mount.id) && ids.is_empty())
        {
            mounts.remove(&mount.target);
        }
        // The mount point exists, whatever the last listing showed. A manager makes no listing, so
        // it would never remove this entry again.
        if node.beside_kubelet
            && let Ok(path) = mount.target.strip_prefix(node.layout.resolved_root())
            && matches!(
                KubeletPath::of(path),
                Some(KubeletPath::Volume(..) | KubeletPath::Global(_))
            )
        {
            let empty =
                MountPoint { path: path.into(), mounted: false, entries: 0, names: Vec::new() };
            // What lay beneath the mount is still there. What a bare directory held may not be.
            let listed = points.remove(&mount.target).filter(|point| point.mounted);
            let point = listed.map_or(empty, |point| MountPoint { mounted: false, ..point });
            points.insert(mount.target.clone(), point);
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
        let view = AuditView { node, index: &self.index };
        if let Some(role) = view.role(&mount.target) {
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
    pub fn listed(&mut self, root: &Path, points: Vec<MountPoint>) {
        let new = points.into_iter().map(|point| (root.join(&point.path), point)).collect();
        let old = mem::replace(&mut self.index.points, new);
        let new = &self.index.points;
        let differs = |path: &&PathBuf| old.get(*path) != new.get(*path);
        let changed = old.keys().chain(new.keys()).filter(differs);
        let roles = changed.filter_map(|path| KubeletPath::of(path.strip_prefix(root).ok()?));
        for role in Vec::from_iter(roles) {
            self.mark_dirty(&role);
        }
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
        let points = self.view(node).points_in(PODS);
        let pods: Vec<_> = points.iter().filter_map(|point| point.role.pod().cloned()).collect();
        self.dirty.extend(pods.into_iter().map(Scope::Pod).chain([Scope::Globals]));
    }

    /// Whether any scope has changed since its last audit.
    pub fn is_behind(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Audits the changed scopes, and returns the accounts that differ from the last ones.
    pub fn audit(&mut self, node: NodeView<'_>) -> Vec<AuditReport> {
        let mut accounts = Vec::new();
        for scope in mem::take(&mut self.dirty) {
            let view = self.view(node);
            let observations = match &scope {
                Scope::Pod(uid) => pod::audit(view, uid),
                Scope::Globals => globals::audit(view),
                Scope::Stack(path) => Vec::from_iter(stacks::stack(view, path)),
                Scope::Limit => {
                    Vec::from_iter(self.mount_max.and_then(|most| stacks::limit(view, most)))
                }
            };
            if self.reported.remove(&scope).unwrap_or_default() != observations {
                accounts.push(AuditReport {
                    scope: format!("{scope:?}"),
                    observations: observations.clone(),
                });
            }
            if !observations.is_empty() {
                self.reported.insert(scope, observations);
            }
        }
        accounts
    }

    /// Every mount of a volume that is storage from outside its pod.
    pub fn volumes(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        let view = self.view(node);
        let storage = |role: &KubeletPath| role.plugin().is_some_and(|plugin| plugin.is_storage());
        let points = view.points_in("").into_iter().filter(|point| storage(&point.role));
        points.filter_map(|point| Some(view.volume(point.role, point.mount?))).collect()
    }

    /// The storage volumes that depend on a server or a daemon.
    pub fn remote_volumes(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        self.volumes_where(node, |mount| server_of(mount).is_some())
    }

    /// The storage volumes that are on a block device, or are raw block volumes.
    pub fn volumes_on_devices(&self, node: NodeView<'_>) -> Vec<MountedVolume> {
        self.volumes_where(node, |mount| mount.device.0 != 0 || mount.fstype == "devtmpfs")
    }

    fn volumes_where(&self, node: NodeView<'_>, wanted: fn(&Mount) -> bool) -> Vec<MountedVolume> {
        let view = self.view(node);
        let paths = node.table.iter().filter(|mount| wanted(mount)).map(|mount| &mount.target);
        let volume = |path: &PathBuf| {
            let role = view.role(path).filter(|it| it.plugin().is_some_and(Plugin::is_storage))?;
            Some(view.volume(role, view.top(path).filter(|mount| wanted(mount))?))
        };
        BTreeSet::from_iter(paths).into_iter().filter_map(volume).collect()
    }

    pub(crate) fn view<'a>(&'a self, node: NodeView<'a>) -> AuditView<'a> {
        AuditView { node, index: &self.index }
    }
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{Config, Mode, Reconciler};
    use mountwarden_disk::Layout;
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
                auditor.listed("/k".as_ref(), Vec::new());
            }
            auditor.audit(node);
            let Index { mounts, points, .. } = &auditor.index;
            assert!(mounts.is_empty() && points.is_empty() && auditor.reported.is_empty());
        }
    }
}
