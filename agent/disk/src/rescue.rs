//! Moves stray files out of a driver's way, to `<root>/rescued/<directory>/<time>`.
//!
//! Files move by rename alone, within a clone of the root's mount that has nothing mounted in it.
//! So a rescue reaches what lies beneath a volume, and can't reach the volume.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    time::SystemTime,
};

use mountwarden_core::{Target, VolumeDir, VolumeMode};
use rustix::{
    fs::{Mode, RenameFlags, renameat_with},
    io::Errno,
};

use crate::{
    Disk, Error, KubeletPath, Layout, Result,
    dir::{DIR_MODE, Dir, Kind, retry_on_removal},
    layout::{RESCUED, VolumeEntry},
    walk::walk,
};

/// Rescued files keep their owners, and those may be anybody.
const PRIVATE: Mode = Mode::from_raw_mode(0o700);
/// How often a directory is emptied before it is clear that something keeps filling it.
const ROUNDS: usize = 8;

/// One step's rescue. It makes its directory when the first file needs it.
pub(crate) struct Rescue<'a> {
    root: &'a Dir,
    volume_dir: &'a VolumeDir,
    /// Relative to the root.
    destination: Option<PathBuf>,
    /// Each entry is exchanged for an empty directory, so that a kill never leaves its name free.
    leaves_a_directory: bool,
}

/// Whether something of this kind, at a path that a driver is given, is only a placeholder.
pub(crate) fn is_placeholder(volume_dir: &VolumeDir, kind: Kind) -> bool {
    let is_device = matches!(volume_dir, VolumeDir::Target(Target { mode: VolumeMode::Block, .. }));
    kind == Kind::EmptyFile || (is_device && matches!(kind, Kind::Device | Kind::Symlink))
}

impl<'a> Rescue<'a> {
    pub(crate) fn new(root: &'a Dir, volume_dir: &'a VolumeDir) -> Self {
        Self { root, volume_dir, destination: None, leaves_a_directory: false }
    }

    /// Where the files went, if there were any.
    pub(crate) fn destination(self, layout: &Layout) -> Option<PathBuf> {
        self.destination.map(|path| layout.root().join(path))
    }

    /// Moves all files at the directory's path, or beneath the mount there.
    pub(crate) fn clear_dir(&mut self, disk: &Disk) -> Result<()> {
        let Some((dir, name)) = disk.bare_place(self.root, self.volume_dir)? else { return Ok(()) };
        match dir.kind(name)? {
            Some(Kind::Directory) => dir.child(name)?.map_or(Ok(()), |dir| self.empty(&dir, name)),
            Some(kind) if !is_placeholder(self.volume_dir, kind) => self.take(&dir, name.as_ref()),
            _ => Ok(()),
        }
    }

    /// Moves one entry of `dir`, under its own name.
    pub(crate) fn take(&mut self, dir: &Dir, name: &OsStr) -> Result<()> {
        self.transfer(dir, &[name.to_owned()], "")
    }

    /// Moves all entries of `dir` into a directory called `label`. A mount point can't be renamed,
    /// so `dir` itself stays.
    fn empty(&mut self, dir: &Dir, label: &str) -> Result<()> {
        for _ in 0..ROUNDS {
            match dir.names()?.as_slice() {
                [] => return Ok(()),
                names => self.transfer(dir, names, label)?,
            }
        }
        Err(Error::refused("give up", dir.path(), "a process keeps writing to it; stop that first"))
    }

    fn transfer(&mut self, dir: &Dir, names: &[OsString], label: &str) -> Result<()> {
        names.iter().try_for_each(|name| refuse_mounts(dir, name))?;
        let view = self.root.beneath_mounts()?;
        let from = same_directory(&view, dir)?;
        let destination = match self.destination.take() {
            Some(destination) => destination,
            None => retry_on_removal(|| self.create_destination(&view))?,
        };
        let path = destination.join(label);
        let moved = view
            .create(&path, PRIVATE)
            .and_then(|to| rename_all(&from, names, &to, self.leaves_a_directory));
        match moved {
            Ok(()) => tracing::warn!(
                "moved files that were in {:?} to {:?}",
                dir.path(),
                view.path().join(&path)
            ),
            // A step that fails is repeated, and must not leave a directory each time.
            Err(_) => drop(view.prune(&path, "")),
        }
        self.destination = Some(destination);
        moved
    }

    fn create_destination(&self, view: &Dir) -> Result<PathBuf> {
        let path = Path::new(RESCUED).join(self.volume_dir.to_string());
        let parent = view.create(&path, PRIVATE)?;
        let mut time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        while !parent.make_dir(time.to_string(), PRIVATE)? {
            time += 1;
        }
        Ok(path.join(time.to_string()))
    }
}

impl Disk {
    /// Moves the bare directory of a pod's volume of any plugin, and leaves an empty one in its
    /// place. Returns where it went. A container's bind of it follows, and so loses no write.
    pub fn rescue_whole(&self, path: &Path) -> Result<Option<PathBuf>> {
        let (root, inside) = (self.managed_root()?, self.inside("rescue", path)?);
        let refuse = || Error::refused("rescue", path, "it is not a pod's volume");
        let Some(KubeletPath::Volume(pod, _, name)) = KubeletPath::of(&inside) else {
            return Err(refuse());
        };
        let volume_dir = KubeletPath::SubPath(pod, name).volume_dir().ok_or_else(refuse)?;
        let (parent, name) = inside.parent().zip(inside.file_name()).ok_or_else(refuse)?;
        let parent = root.descend(parent)?.ok_or_else(|| root.missing(parent))?;
        let mut rescue = Rescue::new(&root, &volume_dir);
        rescue.leaves_a_directory = true;
        rescue.take(&parent, name)?;
        Ok(rescue.destination(&self.layout))
    }

    /// The parent directory and name of a directory's path, as seen beneath any mount on it.
    pub(crate) fn bare_place<'a>(
        &self,
        root: &Dir,
        volume_dir: &'a VolumeDir,
    ) -> Result<Option<(Dir, &'a str)>> {
        let VolumeEntry { dir, name } = VolumeEntry::of(volume_dir);
        let Some(dir) = root.descend(dir)? else { return Ok(None) };
        if dir.kind(name)? != Some(Kind::Mount) {
            return Ok(Some((dir, name)));
        }
        let kept = self.bare.as_ref().and_then(|view| same_directory(view, &dir).ok());
        Ok(Some((kept.map_or_else(|| dir.beneath_mounts(), Ok)?, name)))
    }
}

/// Fails if anything is mounted on or in an entry: a rename would take that mount along.
pub(crate) fn refuse_mounts(dir: &Dir, name: &OsStr) -> Result<()> {
    let tree = match dir.inode(name)? {
        Some(inode) if inode.kind() == Kind::Directory => dir.child(name)?,
        _ => None,
    };
    let Some(tree) = tree else { return Ok(()) };
    walk(&tree, |entry| match entry.inode {
        Some(_) => Ok(()),
        None => Err(Error::Mounted(entry.parent.path().join(entry.name))),
    })
}

/// Finds `dir` in the view of the root. It is not there if `pods` or `plugins` is mounted from
/// elsewhere.
fn same_directory(view: &Dir, dir: &Dir) -> Result<Dir> {
    let seen = dir.path().strip_prefix(view.path()).map_or(Ok(None), |path| view.descend(path))?;
    match seen {
        Some(seen) if seen.identity()? == dir.identity()? => Ok(seen),
        _ => Err(Error::refused(
            "rescue the files in",
            dir.path(),
            "they are on another mount than the root, so no rename can move them; move them by hand",
        )),
    }
}

fn rename_all(from: &Dir, names: &[OsString], to: &Dir, exchange: bool) -> Result<()> {
    let moved = names.iter().try_for_each(|name| {
        let is_new = exchange && to.make_dir(name, DIR_MODE)?;
        let how = if is_new { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        match renameat_with(from, name, to, name, how) {
            Ok(()) => Ok(()),
            Err(Errno::NOENT) if from.kind(name)?.is_none() => Ok(()),
            Err(errno) => Err(Error::io("rescue", &from.path().join(name), errno)),
        }
    });
    // The new names are durable before the old ones are durably gone.
    moved.and(to.sync()).and(from.sync())
}
