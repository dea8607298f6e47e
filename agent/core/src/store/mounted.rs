//! The kernel's mounts at the sites. This is the only evidence that anything is mounted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::{Content, Mount, OtherMount, Position, Site};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub(crate) struct Mounted {
    by_id: BTreeMap<u64, Mount>,
    others: BTreeMap<u64, OtherMount>,
    #[serde(skip)]
    by_place: Index<(Site, Position), u64>,
    /// By site, so that a pile of any height is one entry. SubPath binds are left out.
    #[serde(skip)]
    by_content: BTreeMap<Content, Vec<(Site, usize)>>,
    #[serde(skip)]
    others_by_content: Index<Content, u64>,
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

    pub(crate) fn insert_other(&mut self, mount: OtherMount) {
        self.others_by_content.set(mount.content.clone(), mount.id, true);
        self.others.insert(mount.id, mount);
    }

    pub(crate) fn remove_other(&mut self, id: u64) -> Option<OtherMount> {
        let mount = self.others.remove(&id)?;
        self.others_by_content.set(mount.content.clone(), id, false);
        Some(mount)
    }

    /// A mount outside the sites that shows what this site does.
    pub(crate) fn other_sharing(&self, site: &Site) -> Option<&OtherMount> {
        let mut ids = self.contents(site).flat_map(|content| self.others_by_content.get(content));
        self.others.get(ids.next()?)
    }

    /// What the site shows. One mount of each position stands for its twins and for a pile.
    fn contents<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = &'a Content> {
        let own = [Position::At, Position::Below, Position::Hidden].into_iter();
        own.filter_map(|position| Some(&self.at(site, position).next()?.content))
    }

    fn index(&mut self, mount: &Mount, present: bool) {
        self.by_place.set((mount.site.clone(), mount.position), mount.id, present);
        if mount.position == Position::SubPath {
            return;
        }
        let sites =
            self.by_content.entry(mount.content.clone()).or_insert_with(|| Vec::with_capacity(2));
        match sites.binary_search_by(|(site, _)| site.cmp(&mount.site)) {
            Err(place) => sites.insert(place, (mount.site.clone(), 1)),
            Ok(place) if present => sites[place].1 += 1,
            Ok(place) if sites[place].1 > 1 => sites[place].1 -= 1,
            Ok(place) => drop(sites.remove(place)),
        }
        if sites.is_empty() {
            self.by_content.remove(&mount.content);
        }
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
        [Position::At, Position::Below, Position::DeviceMap, Position::Hidden]
            .iter()
            .any(|&at| self.has(site, at))
    }

    /// Each site that a mount occupies, once for each mount.
    pub(crate) fn sites(&self) -> impl Iterator<Item = &Site> {
        let own = self.by_id.values().filter(|mount| mount.position != Position::SubPath);
        own.map(|mount| &mount.site)
    }

    /// The other sites that show the same directory as this one.
    pub(crate) fn sharing<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = &'a Site> {
        self.contents(site)
            .flat_map(|content| self.showing(content))
            .filter(move |other| *other != site)
    }

    /// The stages that hold the files which a target's subPath binds show.
    pub(crate) fn behind_subpaths<'a>(
        &'a self,
        site: &Site,
    ) -> impl Iterator<Item = &'a Site> + use<'a> {
        self.at(site, Position::SubPath).flat_map(|bind| {
            let Content { device, root } = &bind.content;
            let outer = root.ancestors().map(|root| Content { device: *device, root: root.into() });
            outer.flat_map(|content| self.showing(&content)).filter(|site| site.pod().is_none())
        })
    }

    pub(crate) fn showing<'a>(
        &'a self,
        content: &Content,
    ) -> impl Iterator<Item = &'a Site> + use<'a> {
        self.by_content.get(content).into_iter().flatten().map(|(site, _)| site)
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
