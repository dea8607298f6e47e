//! The mount points of every volume plugin, as the disk has them. No mount is entered.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::{
    Disk,
    dir::Dir,
    layout::{POD_VOLUMES, PODS},
};

/// How many of a directory's entries are named.
const NAMED: usize = 3;
/// Where the plugins that are not CSI mount, each `*` being any one name.
const PATTERNS: [&str; 5] = [
    "pods/*/volumes/*/*",
    "plugins/kubernetes.io/fc/*",
    "plugins/kubernetes.io/iscsi/*/*",
    "plugins/kubernetes.io/local-volume/mounts/*",
    "plugins/kubernetes.io/flexvolume/*/*/mounts/*",
];

/// A directory that a volume is, or could be, mounted on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountPoint {
    /// Its path, relative to the root.
    pub path: PathBuf,
    /// Whether something was mounted on it.
    pub mounted: bool,
    /// How many entries lie in it, if nothing is mounted on it.
    pub entries: usize,
    /// The names of the first few.
    pub names: Vec<OsString>,
}

impl Disk {
    /// Each pod's volumes of any kind, and the global mount points that are not CSI's. What can't
    /// be read is left out: [`scan`](Self::scan) tells of that.
    pub fn mount_points(&self) -> Vec<MountPoint> {
        let mut found = Vec::new();
        if let Ok(Some(root)) = self.root() {
            for pattern in PATTERNS {
                let pattern = Vec::from_iter(pattern.split('/'));
                visit(&root, Path::new(""), &pattern, &mut found);
            }
        }
        found
    }
}

fn visit(dir: &Dir, path: &Path, pattern: &[&str], found: &mut Vec<MountPoint>) {
    let Some((&first, rest)) = pattern.split_first() else { return };
    let names = if first == "*" { dir.names().unwrap_or_default() } else { vec![first.into()] };
    let is_csi = path.starts_with(PODS) && path.ends_with(POD_VOLUMES);
    let rest = if is_csi { &["mount"] } else { rest };
    for name in names {
        let path = path.join(&name);
        match (dir.child(&name), rest) {
            (Ok(Some(child)), []) => {
                let mut names = child.names().unwrap_or_default();
                let entries = names.len();
                names.truncate(NAMED);
                found.push(MountPoint { path, mounted: false, entries, names });
            }
            (Err(crate::Error::Mounted(_)), []) => {
                found.push(MountPoint { path, mounted: true, entries: 0, names: Vec::new() });
            }
            (Ok(Some(child)), rest) => visit(&child, &path, rest, found),
            _ => {}
        }
    }
}
