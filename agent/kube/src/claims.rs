//! What a folder of manifests asks of a provisioner, and what that answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mountwarden_core::{
    AccessMode, DriverName, ObjectRef, Secret, SecretMap, VolumeHandle, VolumeId, VolumeMode,
};

pub use crate::objects::access_mode;

/// The folder's claims at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claims {
    /// Every file has been read, so what is not here is not in the folder.
    pub is_complete: bool,
    /// No file is being written, or stands for its last good content.
    pub is_up_to_date: bool,
    /// The claims that the manifests do not bind themselves.
    pub unbound: BTreeMap<ObjectRef, UnboundClaim>,
    /// Every claim that the folder has, or that one of its pods names.
    pub named: BTreeSet<ObjectRef>,
    /// The volumes of its PersistentVolumes.
    pub volumes: BTreeSet<VolumeId>,
    /// The `volumeName` of each claim that has one.
    pub volume_names: BTreeSet<String>,
    /// How the names begin of the claims that its StatefulSets retain.
    pub retained_prefixes: Vec<ObjectRef>,
    /// Its StorageClasses, with `None` for one that is malformed.
    pub classes: BTreeMap<String, Option<ClassTerms>>,
}

impl Claims {
    /// Whether a volume's StorageClass or its claim's StatefulSet says to keep it.
    pub fn retains(&self, claim: &ObjectRef, volume: &Provisioned) -> bool {
        let is_its = |prefix: &ObjectRef| {
            let ordinal = claim.name.strip_prefix(&prefix.name);
            prefix.namespace == claim.namespace
                && ordinal.is_some_and(|it| it.parse::<u32>().is_ok())
        };
        let class = self.classes.get(&volume.provision.class).and_then(Option::as_ref);
        class.is_some_and(|it| !it.deletes) || self.retained_prefixes.iter().any(is_its)
    }

    /// Whether a manifest names a provisioned volume itself, and not through its claim.
    pub fn names(&self, volume: &Provisioned) -> bool {
        self.volumes.contains(&volume.id()) || self.volume_names.contains(&volume.provision.name)
    }
}

/// The parts of a StorageClass that still bear on a volume once it has been created.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassTerms {
    /// Its parameters, without those that are Kubernetes' own.
    pub parameters: SecretMap,
    /// Its mount options.
    pub mount_options: Vec<Secret>,
    /// Its `reclaimPolicy` is `Delete`.
    pub deletes: bool,
}

/// The ways in which a claim could be bound.
#[derive(Clone, Debug, PartialEq)]
pub struct UnboundClaim {
    /// The smallest free PersistentVolume that fits, unless the claim has a [`Binding`] already.
    pub matched: Option<String>,
    /// The volume to create for it, or why there can be none.
    pub provision: Result<Provision, String>,
}

/// A volume to create, from a claim and its StorageClass.
#[derive(Clone, Debug, PartialEq)]
pub struct Provision {
    /// The PersistentVolume's name, which is also the name in CreateVolume.
    pub name: String,
    /// The StorageClass's name.
    pub class: String,
    /// Its provisioner.
    pub driver: DriverName,
    /// Its parameters, without those that are Kubernetes' own.
    pub parameters: SecretMap,
    /// The filesystem type, or empty.
    pub fs_type: String,
    /// Its mount options.
    pub mount_options: Vec<Secret>,
    /// The Secrets that it names, by their use, such as `provisioner` or `node-stage`.
    pub secrets: BTreeMap<String, ObjectRef>,
    /// The size that the claim requests.
    pub bytes: u64,
    /// The claim's limit on the size, or zero.
    pub limit_bytes: u64,
    /// The claim's access modes.
    pub access: Vec<AccessMode>,
    /// The claim's volume mode.
    pub mode: VolumeMode,
    /// A cluster would delete the volume once the manifest of its claim has gone.
    pub deletes: bool,
}

/// What has become of each claim that the manifests do not bind, also of those that have gone.
pub type Bindings = BTreeMap<ObjectRef, Binding>;

/// What has become of one.
#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    /// It has no volume, for this reason.
    Pending(String),
    /// A volume has been asked for, and can't be used for this reason.
    Provisioning(String),
    /// It has this PersistentVolume of the folder.
    Matched(String),
    /// It has a volume that was created for it.
    Provisioned(Arc<Provisioned>),
}

/// A volume that a driver has created.
#[derive(Clone, Debug, PartialEq)]
pub struct Provisioned {
    /// What was asked for.
    pub provision: Provision,
    /// The driver's id for it.
    pub handle: VolumeHandle,
    /// Its size.
    pub bytes: u64,
    /// Its volume context.
    pub attributes: SecretMap,
    /// The driver's controller attaches volumes.
    pub attaches: bool,
}

impl Provisioned {
    /// The volume's identity.
    pub fn id(&self) -> VolumeId {
        VolumeId { driver: self.provision.driver.clone(), handle: self.handle.clone() }
    }
}

/// A volume that no VolumeAttachment of the folder attaches.
pub struct Unattached {
    /// Its PersistentVolume's `controllerPublishSecretRef`.
    pub secret: Option<ObjectRef>,
}
