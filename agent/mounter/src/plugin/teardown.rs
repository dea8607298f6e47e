//! Takes down the volumes that a manager has mounted itself. It goes by the directories and the
//! mount table alone, since the pod's spec may be gone.

use std::{
    cmp::Reverse,
    collections::HashSet,
    path::{Path, PathBuf},
};

use mountwarden_disk::{Disk, GlobalPath, KubeletPath};
use mountwarden_mounts::Mount;
use rustix::mount::{UnmountFlags, unmount};
use serde::{Deserialize, Serialize};

use super::{flex, program};
use crate::{
    dead::is_mount_point,
    error::{Doing, Result, refuse},
};

/// One unmount, which is neither lazy nor forced.
#[derive(Serialize, Deserialize)]
pub(crate) struct Unmount {
    pub(crate) path: PathBuf,
    /// The FlexVolume driver that is to do it, and the call.
    driver: Option<(PathBuf, String)>,
    pub(crate) is_in_pod: bool,
}

impl Unmount {
    pub(crate) fn at(disk: &Disk, path: PathBuf, plugin_dir: &Path) -> Result<Self> {
        let role = disk.layout().volume_of(&path);
        let plugin = role.as_ref().and_then(KubeletPath::plugin);
        let call = if role.as_ref().is_some_and(|it| it.pod().is_some()) {
            "unmount"
        } else {
            "unmountdevice"
        };
        let driver = match plugin.filter(|plugin| plugin.flex_driver().is_some()) {
            Some(plugin) => Some((flex::program_of(&plugin.name(), plugin_dir)?, call.into())),
            None => None,
        };
        Ok(Self { path, driver, is_in_pod: false })
    }

    /// The unmounts of a pod's volumes at `points`, after those of their subPath binds.
    pub(crate) fn of_pod(disk: &Disk, points: &[PathBuf], plugin_dir: &Path) -> Result<Vec<Self>> {
        let layout = disk.layout();
        let roles = Vec::from_iter(points.iter().filter_map(|path| layout.volume_of(path)));
        let is_bind = |path: &PathBuf| match layout.volume_of(path) {
            Some(KubeletPath::SubPath(uid, name)) => {
                roles.iter().any(|it| it.pod() == Some(&uid) && it.volume_name() == Some(&name))
            }
            _ => false,
        };
        let targets = program::mount_table()?.into_iter().map(|mount| mount.target);
        let mut binds = Vec::from_iter(targets.filter(is_bind));
        binds.sort_by_key(|path| Reverse(path.as_os_str().len()));
        let paths = binds.into_iter().chain(points.iter().cloned());
        paths.map(|path| Self::at(disk, path, plugin_dir)).collect()
    }

    /// The global mount points that may be those of the volumes at `points`, and on which no pod's
    /// mount rests. FC and iSCSI name theirs after a LUN, of which a pod's directory tells nothing.
    pub(crate) fn unused_globals(disk: &Disk, points: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let (layout, table) = (disk.layout(), program::mount_table()?);
        let mounted = table.iter().filter_map(|it| Some(layout.in_root(&it.target)?.into()));
        let globals = disk.global_mount_points_given(&HashSet::from_iter(mounted));
        let is_unused = |path: &PathBuf| {
            let device = table.iter().rfind(|it| it.target == *path).map(|it| it.device);
            let Some(KubeletPath::Global(GlobalPath::Mount(plugin, name))) = layout.volume_of(path)
            else {
                return false;
            };
            // A FlexVolume driver may mount anything for a pod, so there the name counts.
            let rests_on_it = |mount: &Mount| match layout.volume_of(&mount.target) {
                Some(KubeletPath::Volume(_, own, dir)) if own == plugin => {
                    if plugin.flex_driver().is_some() {
                        dir == name
                    } else {
                        Some(mount.device) == device
                    }
                }
                _ => false,
            };
            let is_its = |point: &PathBuf| match layout.volume_of(point) {
                Some(KubeletPath::Volume(_, own, dir)) if own == plugin => {
                    dir == name || plugin.only_mounts() && !plugin.is_local()
                }
                _ => false,
            };
            points.iter().any(is_its) && !table.iter().any(rests_on_it)
        };
        let paths = globals.into_iter().map(|point| layout.in_table(point.path));
        Ok(paths.filter(is_unused).collect())
    }

    /// Runs in the disposable process, since an unmount waits for the volume's server.
    pub(crate) fn run(&self) -> Result<()> {
        let path = &self.path;
        if !is_mount_point(path) {
            return Ok(());
        }
        let is_done = match &self.driver {
            Some((driver, call)) => {
                if self.is_in_pod {
                    program::enter_node()?;
                }
                flex::call(driver, call, &[path.as_ref()])?.is_some()
            }
            None => false,
        };
        if !is_done {
            unmount(path, UnmountFlags::NOFOLLOW).doing(format_args!("unmount {path:?}"))?;
        }
        if is_mount_point(path) { refuse(format!("{path:?} is still mounted")) } else { Ok(()) }
    }
}
