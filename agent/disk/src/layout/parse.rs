//! The one parser of paths in kubelet's root directory, for every volume plugin.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use mountwarden_core::{
    DirName, DriverName, PodUid, Position, Stage, Target, VolumeDir, VolumeMode,
};

use super::{
    names::*,
    plugin::{self, CSI_DIR, IN_TREE, Plugin},
    subpath,
};

/// What mountinfo appends to the name of a file that has been unlinked.
pub(super) const DELETED: &[u8] = b"//deleted";

/// A path at which kubelet has a volume mounted. Names are escaped, with `~` for `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KubeletPath {
    /// A pod's volume, with the name of its directory.
    Volume(PodUid, Plugin, String),
    /// A container's subPath bind, with the name of its volume's directory.
    SubPath(PodUid, String),
    /// A path in a plugin's own directory.
    Global(GlobalPath),
}

/// A volume's mount point under `plugins`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GlobalPath {
    /// The staging path of a CSI volume.
    Stage(Stage),
    /// The path at which a CSI driver publishes a block volume for one pod.
    Device(Target),
    /// The file to which kubelet binds that device.
    DeviceMap(Target),
    /// The global mount of an FC, iSCSI, local or FlexVolume volume, with its directory's name.
    Mount(Plugin, String),
}

impl KubeletPath {
    /// The volume that is mounted at exactly this path, which is relative to the root.
    ///
    /// A driver may stage a filesystem below its staging path, so any path there counts. A block
    /// volume's staging path and its map show no volume of their own, so neither counts.
    pub fn of(path: &Path) -> Option<Self> {
        use GlobalPath::{DeviceMap, Stage as Staged};
        match Self::parse(path)? {
            (Self::Global(Staged(Stage::Block(_)) | DeviceMap(_)), _) => None,
            (path @ Self::Global(Staged(_)), _) | (path, Position::At) => Some(path),
            _ => None,
        }
    }

    /// Parses a path relative to the root, and tells whether it is at or below the mount point.
    pub(super) fn parse(path: &Path) -> Option<(Self, Position)> {
        let names = components(path)?;
        let (found, rest) = match &names[..] {
            [PODS, pod, rest @ ..] => parse_in_pod(PodUid::new(pod).ok()?, rest)?,
            [PLUGINS, KUBERNETES, rest @ ..] => {
                parse_global(rest).map(|(global, rest)| (Self::Global(global), rest))?
            }
            _ => return None,
        };
        Some((found, if rest.is_empty() { Position::At } else { Position::Below }))
    }

    /// The reconciler's name for a CSI volume's directory.
    ///
    /// kubelet keeps the subPath binds of all plugins alike, so a subPath bind has a directory even
    /// if its volume is not a CSI volume.
    pub fn volume_dir(&self) -> Option<VolumeDir> {
        match self {
            Self::Volume(_, plugin, _) if !plugin.is_csi() => None,
            Self::Volume(pod, _, dir) | Self::SubPath(pod, dir) => {
                let (pod, dir) = (pod.clone(), DirName::new(dir).ok()?);
                Some(Target { pod, dir, mode: VolumeMode::Filesystem }.into())
            }
            Self::Global(GlobalPath::Stage(stage)) => Some(stage.clone().into()),
            Self::Global(GlobalPath::Device(target) | GlobalPath::DeviceMap(target)) => {
                Some(target.clone().into())
            }
            Self::Global(GlobalPath::Mount(..)) => None,
        }
    }

    /// The pod in whose directory the path lies.
    pub fn pod(&self) -> Option<&PodUid> {
        match self {
            Self::Volume(pod, ..) | Self::SubPath(pod, _) => Some(pod),
            Self::Global(_) => None,
        }
    }

    /// The name of the volume's directory under its pod's.
    pub fn volume_name(&self) -> Option<&str> {
        match self {
            Self::Volume(_, _, name) | Self::SubPath(_, name) => Some(name),
            Self::Global(_) => None,
        }
    }

    /// The volume's plugin. The path of a subPath bind does not name one.
    pub fn plugin(&self) -> Option<&Plugin> {
        match self {
            Self::Volume(_, plugin, _) | Self::Global(GlobalPath::Mount(plugin, _)) => Some(plugin),
            Self::Global(_) => Some(&plugin::CSI),
            Self::SubPath(..) => None,
        }
    }
}

impl GlobalPath {
    /// The mount point whose bare directory a bind mount shows, given the bind's root in mountinfo.
    ///
    /// The node's filesystem may begin anywhere down to `plugins`, so only the path's end counts.
    pub fn shown_by(mount_root: &Path) -> Option<Self> {
        let bytes = mount_root.as_os_str().as_bytes();
        let path = Path::new(OsStr::from_bytes(bytes.strip_suffix(DELETED).unwrap_or(bytes)));
        let names = components(path.strip_prefix("/").ok()?)?;
        (0..names.len()).find_map(|at| {
            match parse_global(names[at..].strip_prefix(&[KUBERNETES])?) {
                // Some drivers stage on a subdirectory, and bind that.
                Some((global, []) | (global @ Self::Stage(_), _)) => Some(global),
                _ => None,
            }
        })
    }
}

/// The name of the volume that a path belongs to, if the path leads through a pod's directory in
/// any root.
pub fn volume_name_in(path: &Path) -> Option<String> {
    let names = components(path.strip_prefix("/").unwrap_or(path))?;
    (0..names.len()).find_map(|at| match &names[at..] {
        [PODS, _, VOLUMES | DEVICES, _, name, ..] => Some((*name).to_owned()),
        [PODS, _, SUBPATHS, rest @ ..] => Some(subpath::split_volume(rest)?.0),
        _ => None,
    })
}

/// The volume of this pod whose bare directory, or a part of that, a bind mount shows, given the
/// bind's root in mountinfo. The result is relative to kubelet's root.
///
/// The node's filesystem may begin anywhere down to `pods`, so only what follows the UID counts.
pub fn bare_volume_shown_by(mount_root: &Path, pod: &PodUid) -> Option<PathBuf> {
    let bytes = mount_root.as_os_str().as_bytes();
    let path = Path::new(OsStr::from_bytes(bytes.strip_suffix(DELETED).unwrap_or(bytes)));
    let inside = PathBuf::from_iter(path.iter().skip_while(|name| *name != pod.as_str()));
    let is_volume = |path: &&Path| matches!(KubeletPath::of(path), Some(KubeletPath::Volume(..)));
    Path::new(PODS).join(inside).ancestors().find(is_volume).map(Into::into)
}

/// Whether a path leads through the CSI plugin's directory in any root.
pub fn is_in_csi_dir(path: &Path) -> bool {
    path.iter().zip(path.iter().skip(1)).any(|(dir, name)| dir == KUBERNETES && name == "csi")
}

/// A path's components. One that is not UTF-8 comes out empty, which is no valid name.
fn components(path: &Path) -> Option<Vec<&str>> {
    path.components()
        .map(|component| match component {
            Component::Normal(name) => Some(name.to_str().unwrap_or_default()),
            _ => None,
        })
        .collect()
}

/// What a path begins with, and the names that follow.
type Parsed<'a, T> = Option<(T, &'a [&'a str])>;

fn parse_in_pod<'a>(pod: PodUid, names: &'a [&'a str]) -> Parsed<'a, KubeletPath> {
    let (plugin, name, rest) = match names {
        [VOLUMES, CSI_DIR, name, MOUNT, rest @ ..] => (plugin::CSI.clone(), name, rest),
        [VOLUMES, CSI_DIR | "", ..] => return None,
        [VOLUMES, plugin, name, rest @ ..] => (Plugin::new(*plugin), name, rest),
        [SUBPATHS, rest @ ..] => {
            let (name, [_container, _index, rest @ ..]) = subpath::split_volume(rest)? else {
                return None;
            };
            return Some((KubeletPath::SubPath(pod, name), rest));
        }
        _ => return None,
    };
    (!name.is_empty()).then(|| (KubeletPath::Volume(pod, plugin, (*name).into()), rest))
}

/// Parses the names below `plugins/kubernetes.io`.
fn parse_global<'a>(names: &'a [&'a str]) -> Parsed<'a, GlobalPath> {
    let device = |pod, dir| target(pod, dir, VolumeMode::Block);
    Some(match names {
        ["csi", DEVICES, STAGING, dir, rest @ ..] => {
            (GlobalPath::Stage(Stage::Block(DirName::new(dir).ok()?)), rest)
        }
        ["csi", DEVICES, PUBLISH, dir, pod, rest @ ..] => {
            (GlobalPath::Device(device(pod, dir)?), rest)
        }
        ["csi", DEVICES, dir, MAPS, pod] => (GlobalPath::DeviceMap(device(pod, dir)?), &[]),
        [_, DEVICES, ..] => return None,
        ["csi", group, dir, GLOBAL_MOUNT, rest @ ..] => {
            (GlobalPath::Stage(stage(group, dir)?), rest)
        }
        _ => GLOBAL_MOUNTS.iter().find_map(|pattern| parse_global_mount(pattern, names))?,
    })
}

fn parse_global_mount<'a>(pattern: &[&str], names: &'a [&'a str]) -> Parsed<'a, GlobalPath> {
    let (own, rest) = names.split_at_checked(pattern.len())?;
    let fits = |(word, name): (&&str, &&str)| word == name || *word == ANY && !name.is_empty();
    let plugin = match own {
        _ if !pattern.iter().zip(own).all(fits) => return None,
        ["flexvolume", vendor, driver, ..] => format!("{vendor}~{driver}"),
        _ => format!("{IN_TREE}{}", own.first()?),
    };
    Some((GlobalPath::Mount(Plugin::new(plugin), (*own.last()?).into()), rest))
}

/// The target that these directory names stand for, if they are valid.
pub(crate) fn target(pod: &str, dir: &str, mode: VolumeMode) -> Option<Target> {
    Some(Target { pod: PodUid::new(pod).ok()?, dir: DirName::new(dir).ok()?, mode })
}

/// The filesystem stage in `<CSI>/<group>/<dir>`.
pub(crate) fn stage(group: &str, dir: &str) -> Option<Stage> {
    let is_digest = dir.len() == 64 && dir.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    let dir = DirName::new(dir).ok()?;
    match group {
        LEGACY => Some(Stage::Legacy(dir)),
        driver if is_digest => Some(Stage::Hashed(DriverName::new(driver).ok()?, dir)),
        _ => None,
    }
}
