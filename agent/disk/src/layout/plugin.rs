//! Kubernetes' volume plugins, and how the volumes of each behave.

use std::borrow::Cow;

/// How the directory of each in-tree plugin begins. A FlexVolume driver's begins with its vendor.
pub(super) const IN_TREE: &str = "kubernetes.io~";
pub(super) const CSI_DIR: &str = "kubernetes.io~csi";
pub(super) static CSI: Plugin = Plugin(Cow::Borrowed(CSI_DIR));

/// A volume plugin, by the name of its directory in a pod, such as `kubernetes.io~nfs`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plugin(Cow<'static, str>);

impl Plugin {
    pub(super) fn new(dir: impl Into<String>) -> Self {
        Self(dir.into().into())
    }

    fn in_tree_name(&self) -> Option<&str> {
        self.0.strip_prefix(IN_TREE)
    }

    /// The name as Kubernetes writes it, such as `kubernetes.io/nfs`.
    pub fn name(&self) -> String {
        self.0.replace('~', "/")
    }

    /// Whether this is the CSI plugin.
    pub fn is_csi(&self) -> bool {
        *self == CSI
    }

    /// Whether this is the plugin for local PersistentVolumes.
    pub fn is_local(&self) -> bool {
        self.in_tree_name() == Some("local-volume")
    }

    /// Whether this is the plugin for `emptyDir` volumes.
    pub fn is_empty_dir(&self) -> bool {
        self.in_tree_name() == Some("empty-dir")
    }

    /// A FlexVolume driver's name, without its vendor.
    pub fn flex_driver(&self) -> Option<&str> {
        self.0.rsplit('~').next().filter(|_| self.in_tree_name().is_none())
    }

    /// Whether each volume is a tmpfs that kubelet mounts and fills.
    pub fn is_tmpfs(&self) -> bool {
        matches!(self.in_tree_name(), Some("secret" | "projected" | "downward-api"))
    }

    /// Whether the volumes are storage that outlives the pod.
    pub fn is_storage(&self) -> bool {
        !self.is_tmpfs()
            && !matches!(self.in_tree_name(), Some("empty-dir" | "configmap" | "git-repo"))
    }

    /// Whether kubelet tears a pod's volume down by a plain unmount, which loses no data.
    pub fn only_mounts(&self) -> bool {
        matches!(self.in_tree_name(), Some("fc" | "iscsi" | "nfs" | "local-volume"))
    }
}
