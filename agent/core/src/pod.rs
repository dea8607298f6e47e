//! What pods ask for, with Kubernetes' own types left behind at the edge.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    DirName, ObjectRef, PodDetails, PodUid, Secret, SecretMap, Target, VolumeId, VolumeMode,
};

/// A pod of this node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pod {
    /// Who it is.
    pub info: Arc<PodInfo>,
    /// Where it stands in its life.
    pub life: Life,
    /// Whether its status shows a running container of any kind.
    pub running: bool,
    /// The volumes that its containers use, in the order of its spec.
    pub volumes: Vec<PodVolume>,
    /// Its containers, and its stand on repairs.
    pub details: Arc<PodDetails>,
}

/// What never changes about a pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodInfo {
    /// The name of its directory. For a static pod that is not the mirror pod's UID.
    pub uid: PodUid,
    /// Its namespace and name.
    pub name: ObjectRef,
    /// The service account that it runs as.
    pub service_account: String,
}

/// Where a pod stands in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Life {
    /// It runs, or is to run.
    Active,
    /// It has a deletion timestamp.
    Terminating,
    /// Its phase is `Succeeded` or `Failed`.
    Finished,
    /// It is the mirror of a static pod, whose volumes are kubelet's alone.
    Static,
}

/// One entry of a pod's `volumes`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodVolume {
    /// Its name in the pod's spec, which is kept nowhere else.
    pub name: String,
    /// The claim in the pod's namespace that it names, or that is made for it.
    pub claim: Option<String>,
    /// What it turned out to be.
    pub resolution: Resolution,
}

/// How far the populator got from a pod's volume to the storage behind it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Resolution {
    /// A CSI volume, with all that its driver is to be told.
    Csi(Arc<VolumeSpec>),
    /// A volume that one of kubelet's other plugins mounts.
    OtherPlugin(Arc<PluginSpec>),
    /// A volume with no mount of its own. The text is its kind, such as `configMap` or `hostPath`.
    Unmanaged(String),
    /// The objects were read, and give no volume yet: the claim is absent or unbound, say.
    Blocked(String),
    /// The objects have not been read, so it could be any volume. The text says why.
    Unknown(String),
}

/// A volume of an in-tree or FlexVolume plugin, as one pod asks for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PluginSpec {
    /// The name of its source in the API, such as `nfs` or `secret`.
    pub kind: String,
    /// The name of its directory under the pod's.
    pub dir: String,
    /// The path that an NFS server exports it under.
    pub export: Option<String>,
    /// Whether the pod or the source asks for it read-only.
    pub read_only: bool,
    /// Where its storage is, for the plugins whose volumes the agent can mount.
    #[serde(default)]
    pub source: Option<PluginSource>,
    /// The filesystem type, or empty.
    #[serde(default)]
    pub fs_type: String,
    /// The PersistentVolume's mount options.
    #[serde(default)]
    pub mount_options: Vec<Secret>,
}

/// The storage behind a volume of an in-tree or FlexVolume plugin.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PluginSource {
    /// An NFS export.
    Nfs {
        /// The server's name or address.
        server: String,
    },
    /// A directory or a block device of the node.
    Local {
        /// Its path.
        path: String,
    },
    /// A Fibre Channel LUN, by its targets or else by its own ids.
    Fc {
        /// The targets' worldwide port names.
        targets: Vec<String>,
        /// Its number at those targets.
        lun: u32,
        /// Its worldwide ids.
        wwids: Vec<String>,
    },
    /// An iSCSI LUN.
    Iscsi {
        /// The target's first portal.
        portal: String,
        /// The target's name.
        iqn: String,
        /// Its number at that target.
        lun: u32,
    },
    /// Whatever a FlexVolume driver mounts.
    Flex {
        /// The driver, as `vendor/name`.
        driver: String,
        /// The driver's options.
        options: SecretMap,
        /// The name of the Secret that its calls carry.
        secret: Option<String>,
        /// That Secret's namespace, if it is not the pod's.
        secret_namespace: Option<String>,
    },
}

/// A CSI volume as one pod asks for it. It names its Secrets, and does not hold their data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VolumeSpec {
    /// Its identity.
    pub id: VolumeId,
    /// The name of its directory under the pod's.
    pub dir: DirName,
    /// Whether it outlives the pod.
    pub lifecycle: Lifecycle,
    /// Whether it is mounted or handed over as a device.
    pub mode: VolumeMode,
    /// The first of the PersistentVolume's access modes.
    pub access: AccessMode,
    /// Whether the pod asks for it read-only.
    pub read_only: bool,
    /// The filesystem type, or empty.
    pub fs_type: String,
    /// The PersistentVolume's mount options, without the SELinux context.
    pub mount_options: Vec<Secret>,
    /// The SELinux label to mount it with, where that applies.
    pub selinux_label: Option<String>,
    /// The volume's attributes, without pod information.
    pub attributes: SecretMap,
    /// The secrets that its calls carry.
    pub secrets: SecretRefs,
    /// The pod's `fsGroup`, which a driver may offer to apply itself.
    pub fs_group: Option<u32>,
    /// When the agent applies `fs_group`, if the driver does not. `None` where policy says never.
    pub ownership: Option<OwnershipPolicy>,
    /// What the CSIDriver object asks for.
    pub policy: DriverPolicy,
    /// The size in bytes that the volume has been given, while its claim still shows less.
    pub grow_to: Option<u64>,
    /// The PersistentVolume's capacity in bytes.
    #[serde(default)]
    pub capacity: Option<u64>,
    /// The PersistentVolume's own `readOnly`, which is not passed on to NodePublishVolume.
    #[serde(default)]
    pub declared_read_only: bool,
}

impl VolumeSpec {
    /// A persistent, writable filesystem volume with no options, of a driver that asks for nothing.
    pub fn new(id: VolumeId, dir: DirName) -> Self {
        Self {
            id,
            dir,
            lifecycle: Lifecycle::Persistent,
            mode: VolumeMode::Filesystem,
            access: AccessMode::ReadWriteOnce,
            read_only: false,
            fs_type: String::new(),
            mount_options: Vec::new(),
            selinux_label: None,
            attributes: SecretMap::new(),
            secrets: SecretRefs::default(),
            fs_group: None,
            ownership: None,
            policy: DriverPolicy::default(),
            grow_to: None,
            capacity: None,
            declared_read_only: false,
        }
    }

    /// Where it is published for `pod`.
    pub fn target(&self, pod: &PodUid) -> Target {
        Target { pod: pod.clone(), dir: self.dir.clone(), mode: self.mode }
    }
}

/// CSI's volume lifecycle mode. A generic ephemeral volume is a claim, and so `Persistent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lifecycle {
    /// Backed by a PersistentVolume.
    Persistent,
    /// Inline in the pod. It is never staged, and unpublishing erases it.
    Ephemeral,
}

/// A Kubernetes access mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AccessMode {
    /// Writable from one node.
    ReadWriteOnce,
    /// Writable from one pod.
    ReadWriteOncePod,
    /// Readable from many nodes.
    ReadOnlyMany,
    /// Writable from many nodes.
    ReadWriteMany,
}

/// The Secret that goes with each call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SecretRefs {
    /// For NodeStageVolume.
    pub stage: Option<ObjectRef>,
    /// For NodePublishVolume.
    pub publish: Option<ObjectRef>,
    /// For NodeExpandVolume.
    pub expand: Option<ObjectRef>,
}

/// A pod's `fsGroupChangePolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OwnershipPolicy {
    /// Walk the whole volume.
    Always,
    /// Walk it only if its top directory does not match.
    OnRootMismatch,
}

/// The parts of a CSIDriver object that shape the calls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DriverPolicy {
    /// Set-up waits for a VolumeAttachment. Never so for an inline volume.
    pub attach_required: bool,
    /// Publishing passes the pod's identity.
    pub pod_info: bool,
    /// Publishing is repeated every minute.
    pub republish: bool,
    /// The service account tokens that publishing passes.
    pub tokens: Vec<TokenRequest>,
    /// The tokens travel with the secrets, not in the volume context.
    pub tokens_in_secrets: bool,
}

/// A service account token that a driver asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TokenRequest {
    /// Its audience, or empty for the API server's own.
    pub audience: String,
    /// How long it is to last.
    pub expiration_seconds: Option<i64>,
}
