//! The fixed names in kubelet's root directory.

/// The directory of the pods' directories.
pub const PODS: &str = "pods";
/// The directory of the plugins' own directories.
pub const PLUGINS: &str = "plugins";
pub(crate) const REGISTRY: &str = "plugins_registry";
pub(crate) const KUBELET_SOCKET: &str = "pod-resources/kubelet.sock";
/// What `PODS` holds if it is a filesystem of its own.
pub(crate) const LOST_AND_FOUND: &str = "lost+found";
pub(crate) const RESCUED: &str = "rescued";
pub(crate) const CSI: &str = "plugins/kubernetes.io/csi";
pub(crate) const RECORD: &str = "vol_data.json";

// The mount points of a CSI volume, each beside its record.
pub(super) const MOUNT: &str = "mount";
pub(super) const GLOBAL_MOUNT: &str = "globalmount";

// In a pod's directory.
pub(crate) const VOLUMES: &str = "volumes";
pub(crate) const POD_VOLUMES: &str = "volumes/kubernetes.io~csi";
pub(crate) const POD_DEVICES: &str = "volumeDevices/kubernetes.io~csi";
/// The directory of a pod's subPath binds.
pub const SUBPATHS: &str = "volume-subpaths";

// In `PLUGINS`: the parent of the in-tree plugins' directories.
pub(super) const KUBERNETES: &str = "kubernetes.io";

// In the CSI plugin's directory, beside the drivers' directories.
pub(super) const LEGACY: &str = "pv";
pub(crate) const DEVICES: &str = "volumeDevices";

// In `DEVICES`, beside the block volumes' own directories.
pub(crate) const STAGING: &str = "staging";
pub(crate) const PUBLISH: &str = "publish";

// In a block volume's own directory.
pub(crate) const MAPS: &str = "dev";
pub(crate) const DATA: &str = "data";

/// Matches any one name in a pattern.
pub(crate) const ANY: &str = "*";
/// The global mount points of the plugins other than CSI, as patterns below `KUBERNETES`.
pub(super) const GLOBAL_MOUNTS: [&[&str]; 4] = [
    &["fc", ANY],
    &["iscsi", ANY, ANY],
    &["local-volume", "mounts", ANY],
    &["flexvolume", ANY, ANY, "mounts", ANY],
];
