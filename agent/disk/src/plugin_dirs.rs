//! The mount points that a manager makes for the volumes that it mounts itself.

use std::path::{Path, PathBuf};

use mountwarden_core::PodUid;

use crate::{
    Disk, Error, KubeletPath, Result,
    dir::{DIR_MODE, retry_on_removal},
    layout::{self, PLUGINS, PODS},
    scan::{is_mountable, mount_points_of},
};

const MARKERS: &str = "first-mounts";

impl Disk {
    /// Makes a pod's mount point or a global one. Returns true for a pod's that the agent has made,
    /// until [`Self::note_mounted`] has seen it mounted.
    pub fn make_mount_point(&self, path: &Path) -> Result<bool> {
        let (root, inside) = (self.managed_root()?, self.inside("create", path)?);
        let (Some(parent), Some(name), true) =
            (inside.parent(), inside.file_name(), is_mountable(&inside))
        else {
            return Err(Error::refused("create", path, "it is no volume's mount point"));
        };
        retry_on_removal(|| {
            let (parent, marker) = (root.create(parent, DIR_MODE)?, marker_of(&inside));
            if let Some(marker) = marker
                .as_ref()
                .filter(|_| matches!(parent.has(name.to_str().unwrap_or_default()), Ok(false)))
            {
                root.create(marker, DIR_MODE)?;
            }
            parent.make_dir(name, DIR_MODE)?;
            marker.map_or(Ok(false), |marker| Ok(root.descend(marker)?.is_some()))
        })
    }

    /// Notes that a pod has had those of its volumes that are mounted now.
    pub fn note_mounted(&self, pod: &PodUid) -> Result<()> {
        let root = self.managed_root()?;
        if root.descend(layout::pod_dir(pod).join(MARKERS))?.is_none() {
            return Ok(());
        }
        let mounted =
            mount_points_of(&root, pod)?.into_iter().filter(|it| self.is_mounted(it) == Some(true));
        mounted.filter_map(|it| marker_of(&it)).try_for_each(|marker| root.prune(&marker, PODS))
    }

    /// A pod's NFS, local, FC, iSCSI and FlexVolume mount points, relative to the root.
    pub fn mount_points_of(&self, pod: &PodUid) -> Result<Vec<PathBuf>> {
        self.root()?.map_or(Ok(Vec::new()), |root| mount_points_of(&root, pod))
    }

    /// Removes such a mount point once nothing is mounted there, with the directories of its subPath
    /// binds, and then each parent that this leaves empty. Files that lie in a pod's are rescued.
    pub fn remove_mount_point(&self, path: &Path) -> Result<()> {
        let (root, inside) = (self.managed_root()?, self.inside("remove", path)?);
        match KubeletPath::of(&inside).filter(|_| is_mountable(&inside)) {
            Some(KubeletPath::Volume(pod, _, name)) => {
                marker_of(&inside).map_or(Ok(()), |marker| root.prune(&marker, PODS))?;
                crate::remove::plugin_volume(&root, &inside, KubeletPath::SubPath(pod, name))?;
                root.prune(&inside, PODS)
            }
            Some(_) => root.prune(&inside, PLUGINS),
            None => Err(Error::refused("remove", path, "it is no volume's mount point")),
        }
    }
}

/// The empty directory that says that a pod has yet to have a volume for the first time.
fn marker_of(inside: &Path) -> Option<PathBuf> {
    let KubeletPath::Volume(pod, _, name) = KubeletPath::of(inside)? else { return None };
    Some(layout::pod_dir(&pod).join(MARKERS).join(name))
}
