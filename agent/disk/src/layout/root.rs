//! The paths of one root directory.

use std::{
    borrow::Cow,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use mountwarden_core::{PodUid, Position, Stage, Target, VolumeDir, VolumeMode};

use super::{
    entry::{VolumeEntry, record_dir},
    names::{CSI, GLOBAL_MOUNT, MOUNT, PLUGINS, POD_VOLUMES, PODS, RECORD, REGISTRY},
    parse::{DELETED, GlobalPath, KubeletPath},
};

/// A root directory, under the name that the user gave and the name that the mount table shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    root: PathBuf,
    resolved: PathBuf,
    /// The directories in the root that are symlinks, each with the path that it leads to.
    links: Vec<(&'static str, PathBuf)>,
}

impl Layout {
    /// Takes the root as an absolute path, and the same path with its symlinks resolved.
    pub fn new(root: impl Into<PathBuf>, resolved: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), resolved: resolved.into(), links: Vec::new() }
    }

    /// Takes account of `pods` and `plugins` being symlinks, as they are where an administrator has
    /// moved them to another disk.
    pub fn following_links(mut self) -> Self {
        let link = |name| {
            let path = self.resolved.join(name);
            Some((name, path.is_symlink().then(|| path.canonicalize().ok())??))
        };
        self.links = [PODS, PLUGINS].into_iter().filter_map(link).collect();
        self
    }

    pub(crate) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// The path that the mount table shows for a path relative to the root.
    pub fn in_table(&self, relative: impl AsRef<Path>) -> PathBuf {
        let relative = relative.as_ref();
        let through = |(name, to): &(_, PathBuf)| Some(to.join(relative.strip_prefix(name).ok()?));
        self.links.iter().find_map(through).unwrap_or_else(|| self.resolved.join(relative))
    }

    /// The reverse of [`in_table`](Self::in_table). `None` for a path outside the root.
    pub fn in_root<'a>(&self, path: &'a Path) -> Option<Cow<'a, Path>> {
        let through =
            |(name, to): &(&str, _)| Some(Path::new(name).join(path.strip_prefix(to).ok()?));
        let linked = self.links.iter().find_map(through).map(Cow::Owned);
        linked.or_else(|| path.strip_prefix(&self.resolved).ok().map(Cow::Borrowed))
    }

    /// The root as drivers and runtimes know it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The root as the mount table shows it.
    pub fn resolved_root(&self) -> &Path {
        &self.resolved
    }

    /// A path as the mount table shows it, if it is given under [`root`](Self::root).
    pub fn resolve(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.root).map_or_else(|_| path.into(), |rest| self.in_table(rest))
    }

    /// Where drivers put their registration sockets.
    pub fn registry(&self) -> PathBuf {
        self.root.join(REGISTRY)
    }

    /// The path that a CSI driver is given for a directory, or the directory of a pod.
    pub fn path(&self, volume_dir: &VolumeDir) -> PathBuf {
        self.root.join(VolumeEntry::of(volume_dir).path())
    }

    /// The directory's `vol_data.json`, or the directory of a pod. A block volume's directories
    /// share one.
    pub fn record_path(&self, volume_dir: &VolumeDir) -> PathBuf {
        record_dir(volume_dir)
            .map_or_else(|| self.path(volume_dir), |dir| self.root.join(dir).join(RECORD))
    }

    /// The path that a container runtime uses: the mount, or the link to the device.
    pub fn pod_path(&self, target: &Target) -> PathBuf {
        self.root.join(match target.mode {
            VolumeMode::Filesystem => VolumeEntry::target(target).path(),
            VolumeMode::Block => VolumeEntry::link(target).path(),
        })
    }

    /// The directory of a mount point, given as mountinfo shows it.
    ///
    /// A [`Position::SubPath`] alone does not show that the volume is a CSI volume.
    pub fn locate(&self, mount_point: &Path) -> Option<(VolumeDir, Position)> {
        if mount_point.as_os_str().as_bytes().ends_with(DELETED) {
            return None;
        }
        let (path, position) = KubeletPath::parse(&self.in_root(mount_point)?)?;
        let position = match path {
            KubeletPath::SubPath(..) => Position::SubPath,
            KubeletPath::Global(GlobalPath::DeviceMap(_)) => Position::DeviceMap,
            _ => position,
        };
        Some((path.volume_dir()?, position))
    }

    /// The directory that a path from a user means. A volume's directory and its record count too.
    pub fn dir_of(&self, path: &Path) -> Option<VolumeDir> {
        let path = self.resolve(path);
        let dir = path.parent().filter(|_| path.ends_with(RECORD)).unwrap_or(&path);
        [&path, &dir.join(MOUNT), &dir.join(GLOBAL_MOUNT)]
            .into_iter()
            .find_map(|path| Some(self.locate(path)?.0))
    }

    /// The volume of any plugin that is mounted at or above a path.
    pub fn volume_of(&self, path: &Path) -> Option<KubeletPath> {
        self.relative(path)?.ancestors().find_map(KubeletPath::of)
    }

    /// The pod in whose directory a path lies.
    pub fn pod_of(&self, path: &Path) -> Option<PodUid> {
        PodUid::new(self.relative(path)?.strip_prefix(PODS).ok()?.iter().next()?.to_str()?).ok()
    }

    /// A path relative to the root, if it is given under either of the root's names.
    pub fn relative<'a>(&self, path: &'a Path) -> Option<Cow<'a, Path>> {
        self.in_root(path).or_else(|| path.strip_prefix(&self.root).ok().map(Cow::Borrowed))
    }

    /// Whether a mount at this path, as mountinfo shows it, could hide the mounts of CSI volumes.
    pub fn may_hide_dirs(&self, mount_point: &Path) -> bool {
        let is_in_line =
            |path: &Path, dir| path.starts_with(dir) || Path::new(dir).starts_with(path);
        let leads_to_dirs = |inside: &Path| match inside.strip_prefix(PODS) {
            Ok(in_pods) => is_in_line(&PathBuf::from_iter(in_pods.iter().skip(1)), POD_VOLUMES),
            Err(_) => is_in_line(inside, CSI),
        };
        match self.in_root(mount_point) {
            // A lookup starts at the process's own root, whatever is mounted on that.
            _ if mount_point == Path::new("/") => false,
            Some(inside) => leads_to_dirs(&inside) && self.locate(mount_point).is_none(),
            None => {
                self.resolved.starts_with(mount_point)
                    || self.links.iter().any(|(_, to)| to.starts_with(mount_point))
            }
        }
    }

    /// The filesystem stage whose bare directory, or a directory in it, a bind shows, given the
    /// bind's root in mountinfo.
    pub fn bare_stage(&self, mount_root: &Path) -> Option<Stage> {
        match GlobalPath::shown_by(mount_root)? {
            GlobalPath::Stage(stage) if stage.mode() == VolumeMode::Filesystem => Some(stage),
            _ => None,
        }
    }
}
