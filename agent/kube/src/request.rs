//! A pod, cut down to what it asks of volumes.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1 as k8s;
use mountwarden_core::{
    InvalidName, Life, ObjectRef, Pod, PodDetails, PodInfo, PodUid, PodVolume, Resolution,
};

use crate::container::containers;
use crate::{
    container::Container,
    migration::{self, Migrated},
    other_source::OtherSource,
    pod_details,
};

const MIRROR: &str = "kubernetes.io/config.mirror";
const CONFIG_HASH: &str = "kubernetes.io/config.hash";

/// What a pod asks for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PodRequest {
    pub(crate) info: Arc<PodInfo>,
    /// `metadata.uid`, which is not the directory's name for a mirror pod.
    pub(crate) object_uid: String,
    pub(crate) life: Life,
    pub(crate) running: bool,
    pub(crate) details: Arc<PodDetails>,
    pub(crate) fs_group: Option<i64>,
    pub(crate) on_root_mismatch: bool,
    /// The pod opts out of SELinux mounts.
    pub(crate) relabel_recursively: bool,
    /// Only those that a container uses.
    pub(crate) volumes: Vec<VolumeRequest>,
}

/// One entry of a pod's `volumes`, and how its containers use it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VolumeRequest {
    pub(crate) name: String,
    pub(crate) backing: Backing,
    pub(crate) as_mount: bool,
    pub(crate) as_device: bool,
    /// The SELinux file label of each container that mounts it: `None` for one that sets no level.
    pub(crate) labels: BTreeSet<Option<String>>,
}

/// What stands behind a pod's volume.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Backing {
    Claim {
        name: String,
        read_only: bool,
        generated: bool,
    },
    Inline(k8s::CSIVolumeSource),
    /// An in-tree source in the pod's spec, which kubelet treats as a CSI PersistentVolume.
    Migrated(Box<Migrated>),
    Other(OtherSource),
}

impl PodRequest {
    /// Fails only if the pod's UID can't name a directory.
    pub(crate) fn new(pod: k8s::Pod) -> Result<Self, InvalidName> {
        let details = Arc::new(pod_details::of(&pod));
        let (meta, spec) = (pod.metadata, pod.spec.unwrap_or_default());
        let status = pod.status.unwrap_or_default();
        let object_uid = meta.uid.unwrap_or_default();
        let annotations = meta.annotations.unwrap_or_default();
        let hash = annotations.get(MIRROR).map(|own| annotations.get(CONFIG_HASH).unwrap_or(own));
        let life = match status.phase.as_deref() {
            _ if hash.is_some() => Life::Static,
            Some("Succeeded" | "Failed") => Life::Finished,
            _ if meta.deletion_timestamp.is_some() => Life::Terminating,
            _ => Life::Active,
        };
        let accounts = [&spec.service_account_name, &spec.service_account];
        let account = accounts.into_iter().flatten().find(|name| !name.is_empty());
        let info = PodInfo {
            uid: PodUid::new(hash.unwrap_or(&object_uid))?,
            name: ObjectRef {
                namespace: meta.namespace.unwrap_or_default(),
                name: meta.name.unwrap_or_default(),
            },
            service_account: account.map_or("default", String::as_str).to_owned(),
        };
        let security = spec.security_context.clone().unwrap_or_default();
        let containers = containers(&spec);
        let volumes = (spec.volumes.iter().flatten())
            .filter_map(|volume| VolumeRequest::new(&info.name, volume, &containers, &security))
            .collect();
        Ok(Self {
            info: Arc::new(info),
            object_uid,
            life,
            running: pod_details::running(&status).next().is_some(),
            details,
            fs_group: security.fs_group,
            on_root_mismatch: security.fs_group_change_policy.as_deref() == Some("OnRootMismatch"),
            relabel_recursively: security.se_linux_change_policy.as_deref() == Some("Recursive"),
            volumes,
        })
    }

    /// The pod as the core knows it.
    pub(crate) fn to_pod(&self, mut resolve: impl FnMut(&VolumeRequest) -> Resolution) -> Pod {
        let volumes = self.volumes.iter().map(|volume| PodVolume {
            name: volume.name.clone(),
            claim: volume.claim().map(str::to_owned),
            resolution: resolve(volume),
        });
        let (info, volumes) = (self.info.clone(), volumes.collect());
        Pod { info, life: self.life, running: self.running, volumes, details: self.details.clone() }
    }

    /// The object called `name` in the pod's namespace.
    pub(crate) fn object_ref(&self, name: &str) -> ObjectRef {
        ObjectRef { namespace: self.info.name.namespace.clone(), name: name.to_owned() }
    }
}

impl VolumeRequest {
    /// `None` if no container uses the volume.
    fn new(
        pod: &ObjectRef,
        volume: &k8s::Volume,
        containers: &[Container<'_>],
        security: &k8s::PodSecurityContext,
    ) -> Option<Self> {
        let name = &volume.name;
        let mounting = || containers.iter().filter(|c| c.mounts.iter().any(|m| m.name == *name));
        let as_mount = mounting().next().is_some();
        let as_device = containers.iter().flat_map(|c| c.devices).any(|d| d.name == *name);
        let labels = mounting().filter_map(|container| {
            let own = container.security.and_then(|own| own.se_linux_options.as_ref());
            own.or(security.se_linux_options.as_ref()).map(file_label)
        });
        (as_mount || as_device).then(|| Self {
            name: name.clone(),
            backing: Backing::new(pod, volume),
            as_mount,
            as_device,
            labels: labels.collect(),
        })
    }

    pub(crate) fn claim(&self) -> Option<&str> {
        match &self.backing {
            Backing::Claim { name, .. } => Some(name),
            Backing::Inline(_) | Backing::Migrated(_) | Backing::Other(_) => None,
        }
    }
}

impl Backing {
    fn new(pod: &ObjectRef, volume: &k8s::Volume) -> Self {
        if let Some(claim) = &volume.persistent_volume_claim {
            let read_only = claim.read_only.unwrap_or(false);
            Self::Claim { name: claim.claim_name.clone(), read_only, generated: false }
        } else if volume.ephemeral.is_some() {
            let name = format!("{}-{}", pod.name, volume.name);
            Self::Claim { name, read_only: false, generated: true }
        } else if let Some(csi) = &volume.csi {
            Self::Inline(csi.clone())
        } else if let Some(migrated) = migration::inline_volume(volume, &pod.namespace) {
            Self::Migrated(Box::new(migrated))
        } else {
            Self::Other(OtherSource::of(volume))
        }
    }
}

/// A file takes its user and level from the process. Its role and type are the policy's.
fn file_label(options: &k8s::SELinuxOptions) -> Option<String> {
    let level = options.level.as_deref().filter(|level| !level.is_empty())?;
    let user = options.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("system_u");
    Some(format!("{user}:object_r:container_file_t:{level}"))
}
