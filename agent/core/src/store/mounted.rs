//! The kernel's mounts at the directories. This is the only evidence that anything is mounted.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::{Content, Mount, OtherMount, Owner, PodUid, Position, Propagation, VolumeDir};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub(crate) struct Mounted {
    /// The mounts are boxed, since ascending ids leave half of each of a map's nodes empty.
    by_id: BTreeMap<u64, Box<Mount>>,
    others: BTreeMap<u64, Box<OtherMount>>,
    #[serde(skip)]
    by_place: Index<(VolumeDir, Position), u64>,
    /// By directory, so that a pile of any height is one entry. SubPath binds are left out.
    #[serde(skip)]
    by_content: BTreeMap<Content, Vec<(VolumeDir, usize)>>,
    #[serde(skip)]
    others_by_content: Index<Content, u64>,
    #[serde(skip)]
    globals_by_content: Index<Content, u64>,
    /// The mounts of any plugin in each pod's directory.
    #[serde(skip)]
    by_pod: Index<PodUid, u64>,
}

/// What propagation goes by, for a mount of either kind.
struct Link<'a> {
    id: u64,
    parent: u64,
    path: &'a Path,
    propagation: Propagation,
    is_volume: bool,
}

impl<'a> From<&'a Mount> for Link<'a> {
    fn from(Mount { id, parent, path, propagation, .. }: &'a Mount) -> Self {
        Self { id: *id, parent: *parent, path, propagation: *propagation, is_volume: true }
    }
}

impl<'a> From<&'a OtherMount> for Link<'a> {
    fn from(OtherMount { id, parent, path, propagation, owner, .. }: &'a OtherMount) -> Self {
        let is_volume = *owner != Owner::Host;
        Self { id: *id, parent: *parent, path, propagation: *propagation, is_volume }
    }
}

/// What a checkpoint holds. The indexes follow from it.
#[derive(Deserialize)]
struct Stored {
    by_id: BTreeMap<u64, Mount>,
    others: BTreeMap<u64, OtherMount>,
}

impl From<Stored> for Mounted {
    fn from(Stored { by_id, others }: Stored) -> Self {
        let mut mounted = Self::default();
        by_id.into_values().for_each(|mount| mounted.insert(mount));
        others.into_values().for_each(|mount| mounted.insert_other(mount));
        mounted
    }
}

impl Mounted {
    pub(crate) fn get(&self, id: u64) -> Option<&Mount> {
        self.by_id.get(&id).map(AsRef::as_ref)
    }

    pub(crate) fn insert(&mut self, mount: Mount) {
        self.remove(mount.id);
        self.index(&mount, true);
        self.by_id.insert(mount.id, mount.into());
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<Mount> {
        let mount = *self.by_id.remove(&id)?;
        self.index(&mount, false);
        Some(mount)
    }

    pub(crate) fn insert_other(&mut self, mount: OtherMount) {
        self.index_other(&mount, true);
        self.others.insert(mount.id, mount.into());
    }

    pub(crate) fn remove_other(&mut self, id: u64) -> Option<OtherMount> {
        let mount = *self.others.remove(&id)?;
        self.index_other(&mount, false);
        Some(mount)
    }

    fn index_other(&mut self, mount: &OtherMount, present: bool) {
        self.others_by_content.set(mount.content.clone(), mount.id, present);
        match &mount.owner {
            Owner::Pod(uid) => self.by_pod.set(uid.clone(), mount.id, present),
            Owner::Global => self.globals_by_content.set(mount.content.clone(), mount.id, present),
            Owner::Host => {}
        }
    }

    /// The global mount that a pod's mount with this content is a bind of, for a plugin that is not
    /// CSI.
    pub(crate) fn global_showing(&self, content: &Content) -> Option<&OtherMount> {
        self.other(*self.globals_by_content.get(content).next()?)
    }

    /// Whether one of a pod's mounts lies on top of another or inside it.
    pub(crate) fn has_nested_in(&self, uid: &PodUid) -> bool {
        let mut links = self.of_pod(uid).filter_map(|id| self.link(id));
        links.any(|link| self.of_pod(uid).any(|id| id == link.parent))
    }

    pub(crate) fn other(&self, id: u64) -> Option<&OtherMount> {
        self.others.get(&id).map(AsRef::as_ref)
    }

    pub(crate) fn others_showing<'a>(
        &'a self,
        content: &Content,
    ) -> impl Iterator<Item = &'a OtherMount> + use<'a> {
        self.others_by_content.get(content).filter_map(|id| self.other(*id))
    }

    /// The ids of the mounts in a pod's directory.
    pub(crate) fn of_pod(&self, uid: &PodUid) -> impl Iterator<Item = u64> {
        self.by_pod.get(uid).copied()
    }

    /// The mount of a pod's volume that is not CSI's, by the name of its directory. Of stacked
    /// mounts it is the top one.
    pub(crate) fn volume_of(&self, uid: &PodUid, dir: &str) -> Option<&OtherMount> {
        let mounts = || {
            let all = self.of_pod(uid).filter_map(|id| self.other(id));
            all.filter(|mount| mount.volume.as_deref() == Some(dir))
        };
        mounts().find(|mount| mounts().all(|upper| upper.parent != mount.id))
    }

    fn link(&self, id: u64) -> Option<Link<'_>> {
        self.get(id).map(Link::from).or_else(|| self.other(id).map(Link::from))
    }

    /// Whether this mount is in a pod's directory, and has no other on top of it or inside it.
    pub(crate) fn is_on_top(&self, id: u64) -> bool {
        let pod = match self.other(id) {
            Some(OtherMount { owner: Owner::Pod(uid), .. }) => Some(uid),
            _ => self.get(id).and_then(|mount| mount.dir.pod()),
        };
        pod.is_some_and(|uid| {
            self.of_pod(uid).filter_map(|other| self.link(other)).all(|it| it.parent != id)
        })
    }

    /// A path that would lose a mount if this one were unmounted.
    ///
    /// An unmount is repeated under each peer and slave of the mount's parent. Where the parent is
    /// the node's own filesystem, those are only other views of the same directory. Where it is a
    /// volume, they are its source and other pods' binds of it.
    pub(crate) fn unmount_propagates_to(&self, id: u64) -> Option<&Path> {
        let parent = self.link(self.link(id)?.parent).filter(|parent| parent.is_volume)?;
        let group = Some(parent.propagation.shared?);
        let mut all = self
            .by_id
            .values()
            .map(|it| Link::from(&**it))
            .chain(self.others.values().map(|it| Link::from(&**it)));
        let receives =
            |it: &Link<'_>| it.propagation.shared == group || it.propagation.master == group;
        all.find(|it| it.id != parent.id && receives(it)).map(|it| it.path)
    }

    /// A mount outside the directories that shows what this directory does.
    pub(crate) fn other_sharing(&self, dir: &VolumeDir) -> Option<&OtherMount> {
        let mut ids = self.contents(dir).flat_map(|content| self.others_by_content.get(content));
        self.other(*ids.next()?)
    }

    /// What the directory shows. One mount of each position stands for its twins and for a pile.
    fn contents<'a>(&'a self, dir: &'a VolumeDir) -> impl Iterator<Item = &'a Content> {
        let own = [Position::At, Position::Below, Position::Hidden].into_iter();
        own.filter_map(|position| Some(&self.at(dir, position).next()?.content))
    }

    fn index(&mut self, mount: &Mount, present: bool) {
        self.by_place.set((mount.dir.clone(), mount.position), mount.id, present);
        if let Some(uid) = mount.dir.pod() {
            self.by_pod.set(uid.clone(), mount.id, present);
        }
        if mount.position == Position::SubPath {
            return;
        }
        let dirs =
            self.by_content.entry(mount.content.clone()).or_insert_with(|| Vec::with_capacity(2));
        match dirs.binary_search_by(|(dir, _)| dir.cmp(&mount.dir)) {
            Err(location) => dirs.insert(location, (mount.dir.clone(), 1)),
            Ok(location) if present => dirs[location].1 += 1,
            Ok(location) if dirs[location].1 > 1 => dirs[location].1 -= 1,
            Ok(location) => drop(dirs.remove(location)),
        }
        if dirs.is_empty() {
            self.by_content.remove(&mount.content);
        }
    }

    pub(crate) fn at<'a>(
        &'a self,
        dir: &VolumeDir,
        position: Position,
    ) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.by_place.get(&(dir.clone(), position)).filter_map(|id| self.get(*id))
    }

    pub(crate) fn has(&self, dir: &VolumeDir, position: Position) -> bool {
        self.by_place.contains(&(dir.clone(), position))
    }

    /// Whether the driver's path has a mount that counts as the volume. A stage's may lie below it.
    pub(crate) fn holds_volume(&self, dir: &VolumeDir) -> bool {
        self.has(dir, Position::At)
            || matches!(dir, VolumeDir::Stage(_)) && self.has(dir, Position::Below)
    }

    /// Whether the kernel has stopped the writes of a filesystem in the directory after an error.
    pub(crate) fn is_aborted(&self, dir: &VolumeDir) -> bool {
        self.at(dir, Position::At)
            .chain(self.at(dir, Position::Below))
            .any(|mount| mount.is_aborted)
    }

    /// Whether anything of the directory's own is mounted. SubPath binds don't count: their
    /// directory has the same name for a volume that is not CSI's.
    pub(crate) fn occupies(&self, dir: &VolumeDir) -> bool {
        [Position::At, Position::Below, Position::DeviceMap, Position::Hidden]
            .iter()
            .any(|&at| self.has(dir, at))
    }

    /// Each directory that a mount occupies, once for each mount.
    pub(crate) fn dirs(&self) -> impl Iterator<Item = &VolumeDir> {
        let own = self
            .by_id
            .values()
            .map(AsRef::as_ref)
            .filter(|mount| mount.position != Position::SubPath);
        own.map(|mount| &mount.dir)
    }

    /// The other directories that show the same directory as this one.
    pub(crate) fn sharing<'a>(&'a self, dir: &'a VolumeDir) -> impl Iterator<Item = &'a VolumeDir> {
        self.contents(dir)
            .flat_map(|content| self.showing(content))
            .filter(move |other| *other != dir)
    }

    /// The stages that hold the files which a target's subPath binds show.
    pub(crate) fn behind_subpaths<'a>(
        &'a self,
        dir: &VolumeDir,
    ) -> impl Iterator<Item = &'a VolumeDir> + use<'a> {
        self.at(dir, Position::SubPath).flat_map(|bind| {
            let Content { device, root } = &bind.content;
            let outer = root.ancestors().map(|root| Content { device: *device, root: root.into() });
            outer.flat_map(|content| self.showing(&content)).filter(|dir| dir.pod().is_none())
        })
    }

    pub(crate) fn showing<'a>(
        &'a self,
        content: &Content,
    ) -> impl Iterator<Item = &'a VolumeDir> + use<'a> {
        self.by_content.get(content).into_iter().flatten().map(|(dir, _)| dir)
    }

    /// Each mount at the directory's path that sits on another there, with the one beneath it. The
    /// twins that propagation makes have other parents, and are not listed.
    pub(crate) fn layers<'a>(
        &'a self,
        dir: &VolumeDir,
    ) -> impl Iterator<Item = (&'a Mount, &'a Mount)> + use<'a> {
        self.at(dir, Position::At).filter_map(|upper| {
            let lower = self.get(upper.parent)?;
            (lower.id != upper.id && lower.path == upper.path).then_some((upper, lower))
        })
    }
}
