//! Where kubelet mounts a volume, going by its spec.

use std::{
    ffi::OsString,
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use mountwarden_core::{DirName, PluginMount, PluginSource, PluginSpec};
use mountwarden_disk::{
    Layout,
    layout::{PLUGINS, pod_volumes_dir},
};

use crate::error::{Doing, Result, refuse};

/// The pod's mount point, as the mount table shows it.
pub(super) fn mount_point(
    layout: &Layout,
    PluginMount { pod, spec, .. }: &PluginMount,
) -> Result<PathBuf> {
    let plugin = match &spec.source {
        Some(PluginSource::Flex { driver, .. }) => driver.replace('/', "~"),
        Some(PluginSource::Local { .. }) => "kubernetes.io~local-volume".into(),
        Some(_) => format!("kubernetes.io~{}", spec.kind),
        None => return refuse("the agent can't mount this plugin"),
    };
    let name = DirName::new(&spec.dir).doing("name the volume's directory")?;
    Ok(layout.in_table(pod_volumes_dir(&pod.uid).join(plugin).join(name.as_str())))
}

/// The places that a volume's global mount point may have. The first of each list is today's.
pub(super) struct GlobalNames {
    dirs: Vec<PathBuf>,
    names: Vec<String>,
}

fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

impl GlobalNames {
    pub(super) fn of(layout: &Layout, spec: &PluginSpec) -> Option<Self> {
        let plugins = layout.in_table(PLUGINS).join("kubernetes.io");
        let (dirs, names) = match spec.source.as_ref()? {
            PluginSource::Nfs { .. } => return None,
            PluginSource::Local { .. } => {
                (vec![plugins.join("local-volume/mounts")], vec![spec.dir.clone()])
            }
            PluginSource::Flex { driver, .. } => {
                (vec![plugins.join(format!("flexvolume/{driver}/mounts"))], vec![spec.dir.clone()])
            }
            // Older kubelets name it after the first target or id alone.
            PluginSource::Fc { targets, lun, wwids } => {
                let (ids, end) = if targets.is_empty() {
                    (wwids, String::new())
                } else {
                    (targets, format!("-lun-{lun}"))
                };
                (vec![plugins.join("fc")], vec![ids.join("-") + &end, ids.first()?.clone() + &end])
            }
            PluginSource::Iscsi { portal, iqn, lun } => {
                let port = if portal.contains(':') { "" } else { ":3260" };
                let interfaces = entries(&plugins.join("iscsi"))
                    .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"iface-"));
                let default = [plugins.join("iscsi/iface-default")].into_iter();
                let dirs = default.chain(interfaces.map(|entry| entry.path()));
                (dirs.collect(), vec![format!("{portal}{port}-{iqn}-lun-{lun}")])
            }
        };
        Some(Self { dirs, names })
    }

    /// The name that it has, or will have.
    pub(super) fn name(&self) -> OsString {
        let existing = self.existing().and_then(|path| Some(path.file_name()?.to_owned()));
        existing.unwrap_or_else(|| self.names[0].clone().into())
    }

    /// The one that has been made, if any. Only the directories above it are read.
    pub(super) fn existing(&self) -> Option<PathBuf> {
        let is_named = |entry: &fs::DirEntry| self.names.iter().any(|it| entry.file_name() == **it);
        self.dirs
            .iter()
            .flat_map(|dir| entries(dir))
            .filter(is_named)
            .map(|entry| entry.path())
            .min()
    }

    /// The one to make. A local directory is bound as it is, and so is a volume of a FlexVolume
    /// driver whose name has no vendor.
    pub(super) fn new_one(&self, source: &PluginSource) -> Result<Option<PathBuf>> {
        let name = DirName::new(&self.names[0]).doing("name the global mount")?;
        let needs_one = match source {
            PluginSource::Local { path } => {
                fs::metadata(path).is_ok_and(|it| it.file_type().is_block_device())
            }
            PluginSource::Flex { driver, .. } => driver.matches('/').count() == 1,
            _ => true,
        };
        Ok(needs_one.then(|| self.dirs[0].join(name.as_str())))
    }
}
