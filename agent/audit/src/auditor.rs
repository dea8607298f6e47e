//! Keeps the index, and audits again only what news has touched.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    path::{Path, PathBuf},
};

use mountwarden_core::{Account, Observation, PodUid};
use mountwarden_disk::{KubeletPath, MountPoint, Plugin, layout::PODS};
use mountwarden_mounts::{Change, Mount, Update};

use crate::{
    Facts, MountedVolume,
    devices::Devices,
    globals, pod, server_of, stacks,
    view::{Index, View},
};

/// One field of view, which is audited as a whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Field {
    Pod(PodUid),
    Globals,
    Pile(PathBuf),
    Limit,
}

/// Audits the mount table and the root.
#[derive(Default)]
pub struct Auditor {
    pub(crate) index: Index,
    pub(crate) devices: Devices,
    mount_max: Option<usize>,
    touched: BTreeSet<Field>,
    /// What was last said of each field that is not well.
    said: BTreeMap<Field, Vec<Observation>>,
}

impl Auditor {
    /// Takes in the table as it is.
    pub fn new(facts: Facts<'_>) -> Self {
        let mut auditor = Self::default();
        facts.table.iter().for_each(|mount| auditor.add(facts, mount));
        auditor
    }

    /// Takes in changes to the table. Returns the spots at which they were.
    pub fn mounts_changed(&mut self, facts: Facts<'_>, updates: &[Update]) -> Vec<KubeletPath> {
        for Update { change, .. } in updates {
            match change {
                Change::Added(new) => self.add(facts, new),
                Change::Removed(old) => self.remove(facts, old),
                Change::Changed { old, new } => {
                    let turned = self.index.turned_read_only.contains(&old.id);
                    self.remove(facts, old);
                    self.add(facts, new);
                    if pod::refusal(new).is_some() && (turned || pod::refusal(old).is_none()) {
                        self.index.turned_read_only.insert(new.id);
                    }
                }
            }
        }
        updates.iter().filter_map(|it| self.view(facts).spot(&it.change.mount().target)).collect()
    }

    fn add(&mut self, facts: Facts<'_>, mount: &Mount) {
        self.index.mounts.entry(mount.target.clone()).or_default().insert(mount.id);
        self.touch_mount(facts, mount);
    }

    fn remove(&mut self, facts: Facts<'_>, mount: &Mount) {
        let Index { mounts, points, turned_read_only } = &mut self.index;
        turned_read_only.remove(&mount.id);
        if mounts.get_mut(&mount.target).is_some_and(|ids| ids.remove(&mount.id) && ids.is_empty())
        {
            mounts.remove(&mount.target);
        }
        // Its directory is there, whatever the last listing showed. A manager makes no listing, so
        // nothing would take the entry out again.
        if facts.beside_kubelet
            && let Ok(path) = mount.target.strip_prefix(facts.layout.resolved_root())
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
        self.touch_mount(facts, mount);
    }

    fn touch_mount(&mut self, facts: Facts<'_>, mount: &Mount) {
        let pile = Field::Pile(mount.target.clone());
        let piled = self.index.mounts.get(&mount.target).is_some_and(|ids| ids.len() > 1);
        if piled || self.said.contains_key(&pile) {
            self.touched.insert(pile);
        }
        self.touched.insert(Field::Limit);
        let view = View { facts, index: &self.index };
        if let Some(spot) = view.spot(&mount.target) {
            self.devices.note(|| view.volume(spot.clone(), mount), &spot, mount);
            self.touch(&spot);
        }
    }

    fn touch(&mut self, spot: &KubeletPath) {
        self.touched.extend(spot.pod().cloned().map(Field::Pod));
        if spot.plugin().is_some_and(|plugin| plugin.is_storage() && !plugin.is_csi()) {
            self.touched.insert(Field::Globals);
        }
    }

    /// Takes in a new listing of the root.
    pub fn listed(&mut self, root: &Path, points: Vec<MountPoint>) {
        let new = points.into_iter().map(|point| (root.join(&point.path), point)).collect();
        let old = mem::replace(&mut self.index.points, new);
        let new = &self.index.points;
        let differs = |path: &&PathBuf| old.get(*path) != new.get(*path);
        let changed = old.keys().chain(new.keys()).filter(differs);
        let spots: Vec<_> =
            changed.filter_map(|path| KubeletPath::of(path.strip_prefix(root).ok()?)).collect();
        spots.iter().for_each(|spot| self.touch(spot));
    }

    /// Takes in `fs.mount-max`.
    pub fn set_mount_max(&mut self, most: Option<usize>) {
        self.mount_max = most;
        self.touched.insert(Field::Limit);
    }

    /// What is known of a pod has changed.
    pub fn pod_changed(&mut self, uid: &PodUid) {
        self.touched.extend([Field::Pod(uid.clone()), Field::Globals]);
    }

    /// Whether the list of pods is complete has changed.
    pub fn list_changed(&mut self, facts: Facts<'_>) {
        let slots = self.view(facts).slots(PODS);
        let pods: Vec<_> = slots.iter().filter_map(|slot| slot.spot.pod().cloned()).collect();
        self.touched.extend(pods.into_iter().map(Field::Pod).chain([Field::Globals]));
    }

    /// Whether there is news that has not been audited.
    pub fn is_behind(&self) -> bool {
        !self.touched.is_empty()
    }

    /// Audits what news has touched, and returns the accounts that differ from the last.
    pub fn audit(&mut self, facts: Facts<'_>) -> Vec<Account> {
        let mut accounts = Vec::new();
        for field in mem::take(&mut self.touched) {
            let view = self.view(facts);
            let observations = match &field {
                Field::Pod(uid) => pod::audit(view, uid),
                Field::Globals => globals::audit(view),
                Field::Pile(path) => Vec::from_iter(stacks::pile(view, path)),
                Field::Limit => {
                    Vec::from_iter(self.mount_max.and_then(|most| stacks::limit(view, most)))
                }
            };
            if self.said.remove(&field).unwrap_or_default() != observations {
                accounts.push(Account {
                    field: format!("{field:?}"),
                    observations: observations.clone(),
                });
            }
            if !observations.is_empty() {
                self.said.insert(field, observations);
            }
        }
        accounts
    }

    /// Every mount of a volume that is storage from outside its pod.
    pub fn volumes(&self, facts: Facts<'_>) -> Vec<MountedVolume> {
        let view = self.view(facts);
        let storage = |spot: &KubeletPath| spot.plugin().is_some_and(|plugin| plugin.is_storage());
        let slots = view.slots("").into_iter().filter(|slot| storage(&slot.spot));
        slots.filter_map(|slot| Some(view.volume(slot.spot, slot.mount?))).collect()
    }

    /// Those of them that depend on a server or a daemon.
    pub fn remote_volumes(&self, facts: Facts<'_>) -> Vec<MountedVolume> {
        self.volumes_where(facts, |mount| server_of(mount).is_some())
    }

    /// Those that are on a block device, or are one.
    pub fn volumes_on_devices(&self, facts: Facts<'_>) -> Vec<MountedVolume> {
        self.volumes_where(facts, |mount| mount.device.0 != 0 || mount.fstype == "devtmpfs")
    }

    fn volumes_where(&self, facts: Facts<'_>, wanted: fn(&Mount) -> bool) -> Vec<MountedVolume> {
        let view = self.view(facts);
        let paths = facts.table.iter().filter(|mount| wanted(mount)).map(|mount| &mount.target);
        let volume = |path: &PathBuf| {
            let spot = view.spot(path).filter(|it| it.plugin().is_some_and(Plugin::is_storage))?;
            Some(view.volume(spot, view.top(path).filter(|mount| wanted(mount))?))
        };
        BTreeSet::from_iter(paths).into_iter().filter_map(volume).collect()
    }

    pub(crate) fn view<'a>(&'a self, facts: Facts<'a>) -> View<'a> {
        View { facts, index: &self.index }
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
            let facts = Facts { table, layout, reconciler, beside_kubelet };
            let mut auditor = Auditor::new(facts);
            auditor.add(facts, mount);
            auditor.remove(facts, mount);
            assert_eq!(auditor.index.points.len(), usize::from(beside_kubelet));
            beside_kubelet.then(|| auditor.listed("/k".as_ref(), Vec::new()));
            auditor.audit(facts);
            let Index { mounts, points, .. } = &auditor.index;
            assert!(mounts.is_empty() && points.is_empty() && auditor.said.is_empty());
        }
    }
}
