//! A mount table with shared propagation.

use std::collections::BTreeMap;

/// The id of the node's root mount, and of its peer group.
pub(super) const ROOT: u64 = 1;

/// A directory that can be mounted on. Pods and volumes go by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Dir {
    Target {
        pod: usize,
        volume: usize,
    },
    SubPath {
        pod: usize,
        volume: usize,
    },
    /// A CSI staging directory, or another plugin's global one.
    Stage(usize),
    /// The path of a local volume.
    Host(usize),
}

impl Dir {
    pub(super) fn pod(self) -> Option<usize> {
        match self {
            Self::Target { pod, .. } | Self::SubPath { pod, .. } => Some(pod),
            Self::Stage(_) | Self::Host(_) => None,
        }
    }

    pub(super) fn volume(self) -> usize {
        match self {
            Self::Target { volume, .. } | Self::SubPath { volume, .. } => volume,
            Self::Stage(volume) | Self::Host(volume) => volume,
        }
    }
}

/// What a mount shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shows {
    /// A directory of the node's own disk.
    Bare(Dir),
    /// The top of the filesystem with this device number.
    Filesystem(u32),
    /// A subdirectory of that filesystem.
    Part(u32),
    /// A bare directory that has been moved away, with the files in it.
    Rescued,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Mount {
    pub(super) id: u64,
    pub(super) parent: u64,
    pub(super) at: Dir,
    pub(super) shows: Shows,
    pub(super) group: u64,
}

#[derive(Default)]
pub(super) struct Kernel {
    pub(super) mounts: BTreeMap<u64, Mount>,
    /// The ids of the mounts that have come or gone since the agent last looked.
    pub(super) changed: Vec<u64>,
    last_id: u64,
}

impl Kernel {
    fn next_id(&mut self) -> u64 {
        self.last_id = self.last_id.max(ROOT) + 1;
        self.last_id
    }

    fn child_of(&self, parent: u64, at: Dir) -> Option<&Mount> {
        self.mounts.values().find(|mount| mount.parent == parent && mount.at == at)
    }

    pub(super) fn top(&self, at: Dir) -> Option<&Mount> {
        std::iter::successors(self.child_of(ROOT, at), |below| self.child_of(below.id, at)).last()
    }

    /// What a path leads to.
    pub(super) fn shown(&self, at: Dir) -> Shows {
        self.top(at).map_or(Shows::Bare(at), |mount| mount.shows)
    }

    /// Each place at which a change under `parent` at `at` happens, as a parent and a directory.
    fn receivers(&self, parent: u64, at: Dir) -> Vec<(u64, Dir)> {
        let (group, point) =
            self.mounts.get(&parent).map_or((ROOT, Shows::Bare(at)), |it| (it.group, it.shows));
        let peers = self.mounts.values().filter(|it| it.group == group && it.shows == point);
        let in_root = if let Shows::Bare(dir) = point { Some((ROOT, dir)) } else { None };
        peers.map(|peer| (peer.id, peer.at)).chain(in_root).collect()
    }

    fn attach(&mut self, at: Dir, shows: Shows, group: u64) {
        let parent = self.top(at).map_or(ROOT, |top| top.id);
        for (parent, at) in self.receivers(parent, at) {
            if self.child_of(parent, at).is_none() {
                let id = self.next_id();
                self.mounts.insert(id, Mount { id, parent, at, shows, group });
                self.changed.push(id);
            }
        }
    }

    /// Mounts a filesystem, in a new peer group.
    pub(super) fn mount(&mut self, at: Dir, device: u32) {
        let group = self.next_id();
        self.attach(at, Shows::Filesystem(device), group);
    }

    /// Binds whatever `from` leads to, as a peer of its source.
    pub(super) fn bind(&mut self, from: Dir, at: Dir) {
        let group = self.top(from).map_or(ROOT, |top| top.group);
        let shows = match (self.shown(from), at) {
            (Shows::Filesystem(device), Dir::SubPath { .. }) => Shows::Part(device),
            (shows, _) => shows,
        };
        self.attach(at, shows, group);
    }

    /// The mounts that unmounting the top one at a path would take.
    pub(super) fn taken_by_unmount(&self, at: Dir) -> Vec<Mount> {
        let receivers = self.top(at).into_iter().flat_map(|top| self.receivers(top.parent, at));
        let children = receivers.filter_map(|(parent, at)| self.child_of(parent, at));
        children.filter(|child| self.child_of(child.id, child.at).is_none()).copied().collect()
    }

    pub(super) fn unmount(&mut self, at: Dir) {
        for mount in self.taken_by_unmount(at) {
            self.mounts.remove(&mount.id);
            self.changed.push(mount.id);
        }
    }

    /// Whether a mount at another path shows what this one does.
    pub(super) fn has_references(&self, at: Dir) -> bool {
        let Some(Shows::Filesystem(device)) = self.top(at).map(|top| top.shows) else {
            return false;
        };
        let same = |shows| shows == Shows::Filesystem(device) || shows == Shows::Part(device);
        let mut others = self.mounts.values().filter(|mount| mount.at != at);
        others.any(|mount| mount.at.volume() == at.volume() && same(mount.shows))
    }
}
