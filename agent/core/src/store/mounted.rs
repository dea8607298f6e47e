//! The kernel's mounts at the sites. This is the only evidence that anything is mounted.

use std::collections::BTreeMap;

use super::index::Index;
use crate::{Content, Mount, Position, Site};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Mounted {
    by_id: BTreeMap<u64, Mount>,
    by_place: Index<(Site, Position), u64>,
    by_content: Index<Content, u64>,
}

impl Mounted {
    pub(crate) fn get(&self, id: u64) -> Option<&Mount> {
        self.by_id.get(&id)
    }

    pub(crate) fn insert(&mut self, mount: Mount) {
        self.remove(mount.id);
        self.index(&mount, true);
        self.by_id.insert(mount.id, mount);
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<Mount> {
        let mount = self.by_id.remove(&id)?;
        self.index(&mount, false);
        Some(mount)
    }

    fn index(&mut self, mount: &Mount, present: bool) {
        self.by_place.set((mount.site.clone(), mount.position), mount.id, present);
        self.by_content.set(mount.content.clone(), mount.id, present);
    }

    pub(crate) fn at<'a>(
        &'a self,
        site: &Site,
        position: Position,
    ) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.by_place.get(&(site.clone(), position)).filter_map(|id| self.by_id.get(id))
    }

    pub(crate) fn has(&self, site: &Site, position: Position) -> bool {
        self.by_place.contains(&(site.clone(), position))
    }

    /// Whether the driver's path has a mount that counts as the volume. A stage's may lie below it.
    pub(crate) fn holds_volume(&self, site: &Site) -> bool {
        self.has(site, Position::At)
            || matches!(site, Site::Stage(_)) && self.has(site, Position::Below)
    }

    /// Whether anything of the site's own is mounted. SubPath binds don't count: their directory
    /// has the same name for a volume that is not CSI's.
    pub(crate) fn occupies(&self, site: &Site) -> bool {
        [Position::At, Position::Below, Position::DeviceMap].iter().any(|&at| self.has(site, at))
    }

    /// Each site that a mount occupies, once for each mount.
    pub(crate) fn sites(&self) -> impl Iterator<Item = &Site> {
        let own = self.by_id.values().filter(|mount| mount.position != Position::SubPath);
        own.map(|mount| &mount.site)
    }

    /// The other sites that show the same directory as this one.
    pub(crate) fn sharing<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = &'a Site> {
        // One mount of each position stands for its twins and for a pile.
        let own = [Position::At, Position::Below].into_iter();
        own.filter_map(|position| self.at(site, position).next())
            .flat_map(|mount| self.showing(&mount.content))
            .filter(move |other| *other != site)
    }

    fn showing<'a>(&'a self, content: &Content) -> impl Iterator<Item = &'a Site> + use<'a> {
        let mounts = self.by_content.get(content).filter_map(|id| self.by_id.get(id));
        mounts.filter(|mount| mount.position != Position::SubPath).map(|mount| &mount.site)
    }

    /// Each mount at the site's path that sits on another there, with the one beneath it. The
    /// twins that propagation makes have other parents, and are not listed.
    pub(crate) fn layers<'a>(
        &'a self,
        site: &Site,
    ) -> impl Iterator<Item = (&'a Mount, &'a Mount)> + use<'a> {
        self.at(site, Position::At).filter_map(|upper| {
            let lower = self.by_id.get(&upper.parent)?;
            (lower.id != upper.id && lower.path == upper.path).then_some((upper, lower))
        })
    }
}
