//! Claims, volumes and drivers, cut down to what the resolver asks of them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{core::v1 as k8s, storage::v1::CSIDriver},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::OwnerReference},
};
use mountwarden_core::{
    AccessMode, DriverName, DriverPolicy, ObjectRef, TokenRequest, VolumeHandle, VolumeId,
    VolumeMode,
};

use crate::{
    migration::{self, Migrated},
    other_source::OtherSource,
    quantity,
};

/// The resizer's annotation to say that the controller's expansion was all that a volume needed.
const NO_NODE_EXPANSION: &str = "volume.kubernetes.io/node-expansion-not-required";

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub(crate) uid: Option<String>,
    /// The PersistentVolume that it names.
    pub(crate) volume: Option<String>,
    pub(crate) bound: bool,
    /// The claim is being deleted, and nothing protects it any more.
    pub(crate) deleting: bool,
    pub(crate) controller: Option<OwnerReference>,
    pub(crate) mode: VolumeMode,
    /// The size that its status shows.
    pub(crate) capacity: Option<u64>,
    /// Each node that has the volume must expand it, though the first to do so updates the status.
    pub(crate) grows_on_each_node: bool,
}

/// A PersistentVolume.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Volume {
    /// The claim that it is reserved for, and that claim's UID.
    pub(crate) claim: Option<(ObjectRef, Option<String>)>,
    pub(crate) mode: VolumeMode,
    pub(crate) access: Vec<AccessMode>,
    pub(crate) mount_options: Vec<mountwarden_core::Secret>,
    pub(crate) capacity: Option<u64>,
    pub(crate) source: VolumeSource,
}

/// The storage behind a PersistentVolume.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum VolumeSource {
    Csi(k8s::CSIPersistentVolumeSource),
    Migrated(Migrated),
    Other(OtherSource),
}

impl Volume {
    /// Its identity, if it is a CSI volume with valid names.
    pub(crate) fn id(&self) -> Option<VolumeId> {
        let csi = self.source.csi()?;
        let (driver, handle) =
            (DriverName::new(&csi.driver), VolumeHandle::new(&csi.volume_handle));
        Some(VolumeId { driver: driver.ok()?, handle: handle.ok()? })
    }
}

impl VolumeSource {
    /// The CSI source, as it was written or translated.
    pub(crate) fn csi(&self) -> Option<&k8s::CSIPersistentVolumeSource> {
        match self {
            Self::Csi(csi) => Some(csi),
            Self::Migrated(migrated) => migrated.translation.as_ref().ok().map(|it| &it.csi),
            Self::Other(_) => None,
        }
    }
}

/// A CSIDriver.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Driver {
    pub(crate) policy: DriverPolicy,
    pub(crate) fs_group: FsGroupPolicy,
    pub(crate) selinux_mount: bool,
    pub(crate) persistent: bool,
    pub(crate) inline: bool,
}

/// A CSIDriver's `fsGroupPolicy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FsGroupPolicy {
    None,
    File,
    ReadWriteOnceWithFsType,
}

impl From<k8s::PersistentVolumeClaim> for Claim {
    fn from(claim: k8s::PersistentVolumeClaim) -> Self {
        let (meta, spec) = (claim.metadata, claim.spec.unwrap_or_default());
        let status = claim.status.unwrap_or_default();
        let protected =
            meta.finalizers.iter().flatten().any(|name| name == "kubernetes.io/pvc-protection");
        let mut owners = meta.owner_references.into_iter().flatten();
        let shared = spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteMany");
        let exempt = meta.annotations.is_some_and(|it| it.contains_key(NO_NODE_EXPANSION));
        Self {
            grows_on_each_node: shared && !exempt,
            uid: given(meta.uid),
            volume: given(spec.volume_name),
            bound: status.phase.as_deref() == Some("Bound"),
            deleting: meta.deletion_timestamp.is_some() && !protected,
            controller: owners.find(|owner| owner.controller == Some(true)),
            mode: volume_mode(spec.volume_mode.as_deref()),
            capacity: storage(status.capacity.as_ref()),
        }
    }
}

impl From<k8s::PersistentVolume> for Volume {
    fn from(volume: k8s::PersistentVolume) -> Self {
        let migrated = migration::persistent_volume(&volume).map(VolumeSource::Migrated);
        let mut spec = volume.spec.unwrap_or_default();
        let source = spec.csi.take().map(VolumeSource::Csi).or(migrated).unwrap_or_else(|| {
            VolumeSource::Other(OtherSource::of(&spec).with_options(spec.mount_options.as_ref()))
        });
        Self {
            source,
            claim: spec.claim_ref.map(|claim| {
                (object_ref(claim.namespace, claim.name.unwrap_or_default()), given(claim.uid))
            }),
            mode: volume_mode(spec.volume_mode.as_deref()),
            access: spec.access_modes.iter().flatten().filter_map(|m| access_mode(m)).collect(),
            mount_options: spec.mount_options.into_iter().flatten().map(Into::into).collect(),
            capacity: storage(spec.capacity.as_ref()),
        }
    }
}

impl From<CSIDriver> for Driver {
    fn from(CSIDriver { spec, .. }: CSIDriver) -> Self {
        let modes = spec.volume_lifecycle_modes.unwrap_or_default();
        let tokens = spec.token_requests.into_iter().flatten().map(|token| TokenRequest {
            audience: token.audience,
            expiration_seconds: token.expiration_seconds,
        });
        Self {
            policy: DriverPolicy {
                attach_required: spec.attach_required.unwrap_or(true),
                pod_info: spec.pod_info_on_mount.unwrap_or(false),
                republish: spec.requires_republish.unwrap_or(false),
                tokens: tokens.collect(),
                tokens_in_secrets: spec.service_account_token_in_secrets.unwrap_or(false),
            },
            fs_group: match spec.fs_group_policy.as_deref() {
                Some("None") => FsGroupPolicy::None,
                Some("File") => FsGroupPolicy::File,
                _ => FsGroupPolicy::ReadWriteOnceWithFsType,
            },
            selinux_mount: spec.se_linux_mount.unwrap_or(false),
            persistent: modes.is_empty() || modes.iter().any(|mode| mode == "Persistent"),
            inline: modes.iter().any(|mode| mode == "Ephemeral"),
        }
    }
}

impl Default for Driver {
    /// What a cluster assumes of a driver that has no CSIDriver.
    fn default() -> Self {
        CSIDriver::default().into()
    }
}

/// The access mode that Kubernetes calls so.
pub fn access_mode(name: &str) -> Option<AccessMode> {
    match name {
        "ReadWriteOnce" => Some(AccessMode::ReadWriteOnce),
        "ReadWriteOncePod" => Some(AccessMode::ReadWriteOncePod),
        "ReadOnlyMany" => Some(AccessMode::ReadOnlyMany),
        "ReadWriteMany" => Some(AccessMode::ReadWriteMany),
        _ => None,
    }
}

pub(crate) fn object_ref(namespace: Option<String>, name: String) -> ObjectRef {
    ObjectRef { namespace: given(namespace).unwrap_or_else(|| "default".to_owned()), name }
}

/// Kubernetes takes an empty string for an absent one.
pub(crate) fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

pub(crate) fn storage(resources: Option<&BTreeMap<String, Quantity>>) -> Option<u64> {
    quantity::parse(&resources?.get("storage")?.0)
}

fn volume_mode(name: Option<&str>) -> VolumeMode {
    if name == Some("Block") { VolumeMode::Block } else { VolumeMode::Filesystem }
}
