//! One root, opened for reading or for managing.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    path::{self, Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use mountwarden_core::{DirName, VolumeDir};

use crate::{
    Error, Kubelet, Layout, Result,
    dir::Dir,
    error::Doing,
    kubelet,
    layout::{self, VolumeEntry},
    notes::Notes,
    root_lock,
};

/// How many block volumes can have their shared files changed at once.
const BLOCK_LOCKS: usize = 32;

/// A record's inode, and when that last changed.
pub(crate) type RecordVersion = (u64, i64, u64);

/// What may be done to a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Only read the root, which need not exist. Every step is refused.
    ReadOnly,
    /// Repair the root beside kubelet. No file is moved and no note is kept, so a step that would
    /// have to rescue a file is refused.
    Repair,
    /// Be the root's only volume manager.
    Manage {
        /// Take over pods that another manager left in it.
        adopt: bool,
    },
}

/// A root in kubelet's layout. Between calls it holds nothing open below the root.
#[derive(Debug)]
pub struct Disk {
    pub(crate) layout: Layout,
    pub(crate) node: String,
    pub(crate) notes: Notes,
    access: Access,
    /// The root, locked, if it is managed.
    root_lock: Option<Dir>,
    /// A clone of the managed root's mount, with nothing mounted in it. It is kept because the
    /// kernel walks every mount in the root to make one.
    pub(crate) bare: Option<Dir>,
    block_locks: [Mutex<()>; BLOCK_LOCKS],
    hasher: RandomState,
    /// The records that this run has synced, with their parent directories.
    durable: Mutex<HashMap<VolumeDir, RecordVersion>>,
}

impl Disk {
    /// Opens a root, which may be or lie behind a symlink or a bind mount.
    ///
    /// To manage it, this creates it. Before changing anything it refuses a root of another manager
    /// or a live kubelet, and, without `adopt`, one with pods that mountwarden did not set up.
    pub fn open(
        root: impl AsRef<Path>,
        state_dir: impl AsRef<Path>,
        node_name: &str,
        access: Access,
    ) -> Result<Self> {
        let (root, state_dir) = (absolute(root.as_ref())?, absolute(state_dir.as_ref())?);
        if let Some(path) = [root.clone(), resolve(&root)].iter().find(|p| p.to_str().is_none()) {
            let reason = "its path is not UTF-8, and CSI can carry no other; rename it";
            return Err(Error::refused("use the root", path, reason));
        }
        let root_lock = match access {
            Access::ReadOnly | Access::Repair => Dir::top(&root).map(|_| None)?,
            Access::Manage { adopt } => Some(root_lock::acquire(&root, adopt)?),
        };
        let layout = Layout::new(&root, resolve(&root));
        Ok(Self {
            notes: Notes::new(&state_dir, layout.resolved_root()),
            // A manager moves files within the root by rename, so it follows no link out of it.
            layout: if root_lock.is_some() { layout } else { layout.following_links() },
            node: node_name.to_owned(),
            access,
            bare: root_lock.as_ref().and_then(|root| root.beneath_mounts().ok()),
            root_lock,
            block_locks: Default::default(),
            hasher: RandomState::new(),
            durable: Mutex::default(),
        })
    }

    /// The root's paths.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The kubelet that runs on this root now, if one can be seen.
    pub fn live_kubelet(&self) -> Option<Kubelet> {
        kubelet::find(&self.root().ok()??)
    }

    /// The root as its path shows it now. A handle that was kept would not see into a later bind of
    /// the root onto itself, which is where drivers would then mount.
    pub(crate) fn root(&self) -> Result<Option<Dir>> {
        let root = Dir::top(self.layout.resolved_root())?;
        Ok(root.map(|root| if self.layout.has_links() { root.following_links() } else { root }))
    }

    pub(crate) fn durable(&self) -> MutexGuard<'_, HashMap<VolumeDir, RecordVersion>> {
        self.durable.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn manages(&self) -> bool {
        self.root_lock.is_some()
    }

    pub(crate) fn repairs(&self) -> bool {
        self.access == Access::Repair
    }

    /// The root, for a step that changes something.
    pub(crate) fn managed_root(&self) -> Result<Dir> {
        let refuse = |reason| Err(Error::refused("change", self.layout.root(), reason));
        match (&self.root_lock, self.root()?) {
            (None, Some(root)) if self.repairs() && root.is_read_only()? => {
                refuse("it is read-only here; repair from an agent that has it writable")
            }
            (None, Some(root)) if self.repairs() => Ok(root),
            (None, _) => refuse("it was opened for reading only"),
            (Some(root_lock), Some(root)) if root_lock.identity()? == root.identity()? => Ok(root),
            _ => refuse("it was removed, replaced or covered since the agent started; restart it"),
        }
    }

    /// Locks the record and the directories that all directories of a block volume share.
    pub(crate) fn lock_shared(&self, volume_dir: &VolumeDir) -> Result<Option<MutexGuard<'_, ()>>> {
        let Some(volume) = layout::block_volume(volume_dir) else { return Ok(None) };
        self.refuse_reserved(volume)?;
        let lock = &self.block_locks[self.hasher.hash_one(volume) as usize % BLOCK_LOCKS];
        Ok(Some(lock.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub(crate) fn refuse_reserved(&self, volume: &DirName) -> Result<()> {
        if layout::is_reserved(volume) {
            let path = self.layout.root().join(layout::block_dir(volume));
            let reason = "kubelet's layout reserves that name; give the PersistentVolume another";
            return Err(Error::refused("keep a block volume in", &path, reason));
        }
        Ok(())
    }
}

impl VolumeEntry<'_> {
    /// Whether anything lies here. A mount on it is left untouched.
    pub(crate) fn exists(&self, root: &Dir) -> Result<bool> {
        root.descend(&self.dir)?.map_or(Ok(false), |dir| dir.has(self.name))
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(path::absolute(path).doing("find", path)?.components().collect())
}

/// Resolves the symlinks in as much of a path as exists.
fn resolve(path: &Path) -> PathBuf {
    let through = |known: &Path| {
        let rest = path.strip_prefix(known).ok()?;
        Some(known.canonicalize().ok()?.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(through).unwrap_or_else(|| path.into())
}
