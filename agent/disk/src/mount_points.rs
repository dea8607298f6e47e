//! Lists the mount points of every volume plugin from the disk, without entering a mount.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use crate::{
    Disk, Error,
    dir::{Dir, Kind},
    layout::{self, ANY, PODS},
    strays::refuse_files,
};

/// How many of a directory's entries are named.
const NAMED: usize = 3;

/// A directory that a volume is, or could be, mounted on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountPoint {
    /// The directory's path, relative to the root.
    pub path: PathBuf,
    /// Whether something was mounted on the directory.
    pub mounted: bool,
    /// The number of entries on the node's own disk, or 0 if they are all empty directories, such
    /// as kubelet makes for a subPath. Those beneath a mount are counted only in a pod's directory,
    /// and only where the agent may clone a mount.
    pub entries: usize,
    /// The names of the first few entries.
    pub names: Vec<OsString>,
}

impl Disk {
    /// Asks the kernel whether a container runtime that binds this path would get more than the
    /// bare directory: a mount, or a driver's symlink. The path is relative to the root.
    ///
    /// No volume's filesystem is asked. `None` means that not even the pod's directory is there.
    pub fn is_mounted(&self, path: &Path) -> Option<bool> {
        is_mounted_in(&self.root().ok()??, path)
    }

    /// The same, in the mount namespace of another process.
    pub fn is_mounted_for(&self, pid: u32, path: &Path) -> Option<bool> {
        let root = self.layout.resolved_root().strip_prefix("/").ok()?;
        is_mounted_in(&Dir::top(&Path::new(&format!("/proc/{pid}/root")).join(root)).ok()??, path)
    }

    /// Lists each pod's volumes of any plugin, and the global mount points that are not CSI's. An
    /// unreadable entry is left out, and [`scan`](Self::scan) reports it.
    ///
    /// The paths in `mounted`, relative to the root, are taken to have mounts and are not touched.
    /// Any other mount is held for an instant, in which its unmount fails.
    pub fn mount_points_given(&self, mounted: &HashSet<PathBuf>) -> Vec<MountPoint> {
        self.list_mount_points(mounted, "")
    }

    /// The same, for the global mount points alone.
    pub fn global_mount_points_given(&self, mounted: &HashSet<PathBuf>) -> Vec<MountPoint> {
        self.list_mount_points(mounted, layout::PLUGINS)
    }

    fn list_mount_points(&self, mounted: &HashSet<PathBuf>, top: &str) -> Vec<MountPoint> {
        let Ok(Some(root)) = self.root() else { return Vec::new() };
        let bare_pods = root.child(PODS).ok().flatten().and_then(|pods| pods.beneath_mounts().ok());
        let mut listing = Listing { mounted, bare_pods, found: Vec::new() };
        for pattern in layout::volume_patterns().filter(|it| it[0].starts_with(top)) {
            listing.visit(&root, Path::new(""), &pattern);
        }
        listing.found
    }
}

fn is_mounted_in(root: &Dir, path: &Path) -> Option<bool> {
    let pod_dir = PathBuf::from_iter(path.iter().take(2));
    let (pod, inside) = (root.descend(&pod_dir).ok()??, path.strip_prefix(&pod_dir).ok()?);
    let Some(parent) = pod.descend(inside.parent()?).ok()? else { return Some(false) };
    Some(matches!(parent.kind(inside.file_name()?).ok()?, Some(Kind::Mount | Kind::Symlink)))
}

struct Listing<'a> {
    mounted: &'a HashSet<PathBuf>,
    /// The pods' directories with nothing mounted in them.
    bare_pods: Option<Dir>,
    found: Vec<MountPoint>,
}

impl Listing<'_> {
    fn visit(&mut self, dir: &Dir, path: &Path, pattern: &[&str]) {
        let Some((&first, rest)) = pattern.split_first() else { return };
        let names = if first == ANY { dir.names().unwrap_or_default() } else { vec![first.into()] };
        let inner = layout::inner_mount_point(path);
        let rest = if inner.is_some() { inner.as_slice() } else { rest };
        for name in names {
            let path = path.join(&name);
            if rest.is_empty() {
                self.found.extend(self.point(dir, &name, path));
            } else if let Ok(Some(child)) = dir.child(&name) {
                self.visit(&child, &path, rest);
            }
        }
    }

    fn point(&self, dir: &Dir, name: &OsStr, path: PathBuf) -> Option<MountPoint> {
        let bare = match self.mounted.contains(&path) {
            true => None,
            false => match dir.child(name) {
                Err(Error::Mounted(_)) => None,
                opened => Some(opened.ok()??),
            },
        };
        let mounted = bare.is_none();
        let beneath = || self.bare_pods.as_ref()?.child(path.strip_prefix(PODS).ok()?).ok()?;
        let with_files = bare.or_else(beneath).filter(|dir| refuse_files(dir).is_err());
        let mut names = with_files.and_then(|dir| dir.names().ok()).unwrap_or_default();
        let entries = names.len();
        names.truncate(NAMED);
        Some(MountPoint { path, mounted, entries, names })
    }
}
