//! The mount table as it really is. Ids are reused at once, as mountinfo's are.

use std::{collections::BTreeMap, path::PathBuf};

use mountwarden_core::{Content, Input, Mount, Position, Stage, VolumeDir};

/// The device of what other people mount.
pub(crate) const FOREIGN: (u32, u32) = (0, 99);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub(crate) mounts: BTreeMap<u64, Mount>,
    /// The changes of the current event, on their way to the agent's queue.
    pub(crate) changes: Vec<Input>,
}

impl Kernel {
    pub(crate) fn at<'a>(&'a self, dir: &'a VolumeDir) -> impl Iterator<Item = &'a Mount> {
        self.mounts.values().filter(move |mount| mount.dir == *dir)
    }

    /// The uppermost mount at one of a directory's paths.
    pub(crate) fn top<'a>(&'a self, dir: &'a VolumeDir, position: Position) -> Option<&'a Mount> {
        let here = move || self.at(dir).filter(move |mount| mount.position == position);
        here().find(|mount| here().all(|upper| upper.parent != mount.id))
    }

    /// The mounts that have none on or in them, and so can be unmounted.
    pub(crate) fn leaves(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.values().filter(|mount| self.is_leaf(mount.id))
    }

    fn is_leaf(&self, id: u64) -> bool {
        self.mounts.values().all(|child| child.parent != id)
    }

    pub(crate) fn mount(&mut self, dir: &VolumeDir, position: Position, content: Content) {
        self.attach(dir, position, content, None);
    }

    pub(crate) fn attach(
        &mut self,
        dir: &VolumeDir,
        position: Position,
        content: Content,
        bare_stage: Option<Stage>,
    ) {
        let inside = self.top(dir, Position::At).filter(|_| position == Position::Below);
        let parent = self.top(dir, position).or(inside).map_or(0, |mount| mount.id);
        let id = (1..).find(|id| !self.mounts.contains_key(id)).unwrap_or_default();
        let path = path(position);
        let mount = Mount {
            id,
            parent,
            dir: dir.clone(),
            position,
            path,
            content,
            propagation: Default::default(),
            has_context: false,
            is_aborted: false,
            bare_stage,
        };
        self.changes.push(Input::Mounted(mount.clone()));
        self.mounts.insert(id, mount);
    }

    /// False if the mount is busy.
    pub(crate) fn unmount(&mut self, id: u64) -> bool {
        let free = self.is_leaf(id);
        if free && self.mounts.remove(&id).is_some() {
            self.changes.push(Input::Unmounted(id));
        }
        free
    }

    /// Unmounts the top of one of a directory's paths, if anything is there. False if it is busy.
    pub(crate) fn unmount_top(&mut self, dir: &VolumeDir, position: Position) -> bool {
        self.top(dir, position).map(|mount| mount.id).is_none_or(|id| self.unmount(id))
    }
}

/// The reconciler compares paths only within a directory, so they need not name it.
pub(crate) fn path(position: Position) -> PathBuf {
    PathBuf::from(match position {
        Position::At => "at",
        Position::Below => "at/below",
        Position::SubPath => "subpath",
        Position::DeviceMap => "map",
        Position::Hidden => "hidden",
    })
}
