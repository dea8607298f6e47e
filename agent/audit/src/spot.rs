//! What a path under the root is for, under any volume plugin.

use std::path::Path;

use mountwarden_core::PodUid;

/// A volume plugin, by its name in kubelet's directories, such as `kubernetes.io~nfs`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plugin(String);

impl Plugin {
    fn built_in(name: &str) -> Self {
        Self(format!("kubernetes.io~{name}"))
    }

    /// The plugin that serves a pod's volume of this kind, if that is storage which outlives it.
    pub(crate) fn for_kind(kind: &str) -> Option<Self> {
        match kind {
            "fc" | "iscsi" | "nfs" => Some(Self::built_in(kind)),
            "local" => Some(Self::built_in("local-volume")),
            _ => None,
        }
    }

    /// Its name without the prefix. A FlexVolume driver has none.
    fn short(&self) -> Option<&str> {
        self.0.strip_prefix("kubernetes.io~")
    }

    /// As Kubernetes writes it, such as `kubernetes.io/nfs`.
    pub fn name(&self) -> String {
        self.0.replace('~', "/")
    }

    /// Whether it is CSI's.
    pub fn is_csi(&self) -> bool {
        self.short() == Some("csi")
    }

    pub(crate) fn is_local(&self) -> bool {
        self.short() == Some("local-volume")
    }

    pub(crate) fn is_empty_dir(&self) -> bool {
        self.short() == Some("empty-dir")
    }

    /// A FlexVolume driver's name, without its vendor.
    pub(crate) fn flex_driver(&self) -> Option<&str> {
        self.0.rsplit('~').next().filter(|_| self.short().is_none())
    }

    /// Whether its volumes are kubelet's own tmpfs.
    pub(crate) fn is_tmpfs(&self) -> bool {
        matches!(self.short(), Some("secret" | "projected" | "downward-api"))
    }

    /// Whether its volumes are storage from outside the pod.
    pub fn is_storage(&self) -> bool {
        !self.is_tmpfs() && !matches!(self.short(), Some("empty-dir" | "configmap" | "git-repo"))
    }

    /// Whether a pod's mount is all that kubelet itself undoes, so that an unmount loses nothing.
    pub(crate) fn only_mounts(&self) -> bool {
        matches!(self.short(), Some("fc" | "iscsi" | "nfs" | "local-volume"))
    }
}

/// A place at which kubelet has something mounted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Spot {
    /// A pod's volume, with the name of its directory.
    Volume(PodUid, Plugin, String),
    /// A container's subPath bind, with the name of its volume's directory.
    SubPath(PodUid, String),
    /// A volume's mount for the whole node, or a raw device of CSI's.
    Global(Plugin),
}

impl Spot {
    /// Takes a path that is relative to the root.
    pub fn of(path: &Path) -> Option<Self> {
        let names: Vec<_> = path.iter().map(|name| name.to_str()).collect::<Option<_>>()?;
        let volume = |pod, plugin: &str, name: &str| {
            Some(Self::Volume(PodUid::new(pod).ok()?, Plugin(plugin.into()), name.into()))
        };
        match names[..] {
            ["pods", pod, "volumes", plugin @ "kubernetes.io~csi", name, "mount"] => {
                volume(pod, plugin, name)
            }
            ["pods", _, "volumes", "kubernetes.io~csi", _] => None,
            ["pods", pod, "volumes", plugin, name] => volume(pod, plugin, name),
            ["pods", pod, "volume-subpaths", name, _, _] => {
                Some(Self::SubPath(PodUid::new(pod).ok()?, name.into()))
            }
            ["plugins", "kubernetes.io", ref rest @ ..] => global(rest).map(Self::Global),
            _ => None,
        }
    }

    /// The pod that it belongs to.
    pub fn pod(&self) -> Option<&PodUid> {
        match self {
            Self::Volume(pod, ..) | Self::SubPath(pod, _) => Some(pod),
            Self::Global(_) => None,
        }
    }

    /// Its plugin, which a subPath's place does not tell.
    pub fn plugin(&self) -> Option<&Plugin> {
        match self {
            Self::Volume(_, plugin, _) | Self::Global(plugin) => Some(plugin),
            Self::SubPath(..) => None,
        }
    }
}

fn global(names: &[&str]) -> Option<Plugin> {
    match *names {
        ["csi", "volumeDevices", "publish", _, _] | ["csi", _, _, "globalmount", ..] => {
            Some(Plugin::built_in("csi"))
        }
        [_, "volumeDevices", ..] => None,
        [plugin @ "fc", _] | [plugin @ "iscsi", _, _] | [plugin @ "local-volume", "mounts", _] => {
            Some(Plugin::built_in(plugin))
        }
        ["flexvolume", vendor, driver, "mounts", _] => Some(Plugin(format!("{vendor}~{driver}"))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_mount_and_its_global_mount_have_one_plugin() {
        for (own, global) in [
            ("kubernetes.io~fc/pv", "fc/500a0981-lun-0"),
            ("kubernetes.io~iscsi/pv", "iscsi/iface-default/10.0.0.1:3260-iqn.x-lun-0"),
            ("kubernetes.io~local-volume/pv", "local-volume/mounts/pv"),
            ("acme~disk/pv", "flexvolume/acme/disk/mounts/pv"),
            ("kubernetes.io~csi/pv/mount", "csi/rbd.csi.ceph.com/abc/globalmount/handle"),
        ] {
            let own = Spot::of(&Path::new("pods/u/volumes").join(own)).unwrap();
            let global = Spot::of(&Path::new("plugins/kubernetes.io").join(global)).unwrap();
            assert_eq!(Spot::Global(own.plugin().unwrap().clone()), global);
        }
    }

    #[test]
    fn the_directories_around_a_mount_point_are_no_spots() {
        for path in [
            "pods/u/volumes/kubernetes.io~csi/pv",
            "pods/u/volumes/kubernetes.io~nfs/pv/inner",
            "plugins/kubernetes.io/fc/volumeDevices",
            "plugins/kubernetes.io/iscsi/iface-default",
        ] {
            assert_eq!(Spot::of(path.as_ref()), None, "{path}");
        }
    }
}
