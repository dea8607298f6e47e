//! CSI migration: the in-tree volume sources that kubelet serves through a CSI driver.
//!
//! The names made here must equal those of Kubernetes' `csi-translation-lib`. The handle names the
//! staging directory and the VolumeAttachment, and the volume's name is its directory in the pod.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{core::v1 as k8s, storage::v1::CSINode};
use mountwarden_core::AccessMode;

use crate::text::quoted;

/// The CSINode's list of the plugins that are migrated on its node, with commas between them.
pub(crate) const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";
const ZONE_LABELS: [&str; 2] =
    ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
const AZURE_RESOURCE_GROUP: &str = "kubernetes.io/azure-file-resource-group";
const PORTWORX_SECRET: [&str; 2] =
    ["openstorage.io/auth-secret-namespace", "openstorage.io/auth-secret-name"];

/// An in-tree volume plugin that a CSI driver has replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plugin {
    /// The field that holds its source, in a pod's volume or a PersistentVolume.
    pub(crate) field: &'static str,
    name: &'static str,
    driver: &'static str,
}

const fn plugin(field: &'static str, name: &'static str, driver: &'static str) -> Plugin {
    Plugin { field, name, driver }
}

const AWS_EBS: Plugin = plugin("awsElasticBlockStore", "kubernetes.io/aws-ebs", "ebs.csi.aws.com");
const AZURE_DISK: Plugin = plugin("azureDisk", "kubernetes.io/azure-disk", "disk.csi.azure.com");
const AZURE_FILE: Plugin = plugin("azureFile", "kubernetes.io/azure-file", "file.csi.azure.com");
const CINDER: Plugin = plugin("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org");
const GCE_PD: Plugin = plugin("gcePersistentDisk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io");
const PORTWORX: Plugin =
    plugin("portworxVolume", "kubernetes.io/portworx-volume", "pxd.portworx.com");
const VSPHERE: Plugin =
    plugin("vsphereVolume", "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com");

/// The value of [`MIGRATED_PLUGINS`] for a node that has only CSI.
pub(crate) fn all_plugins() -> String {
    let all = [AWS_EBS, AZURE_DISK, AZURE_FILE, CINDER, GCE_PD, PORTWORX, VSPHERE];
    all.map(|plugin| plugin.name).join(",")
}

impl Plugin {
    /// Whether a supported kubelet can have this plugin's migration turned off by a feature gate.
    pub(crate) fn has_feature_gate(self) -> bool {
        [AZURE_FILE, PORTWORX, VSPHERE].contains(&self)
    }

    fn source(self, handle: &str, fs_type: &Option<String>) -> k8s::CSIPersistentVolumeSource {
        k8s::CSIPersistentVolumeSource {
            driver: self.driver.to_owned(),
            volume_handle: handle.to_owned(),
            fs_type: fs_type.clone(),
            ..Default::default()
        }
    }
}

/// What a CSINode says of migration on its node.
#[derive(Clone, Debug)]
pub(crate) struct MigratedPlugins(Option<String>);

impl From<CSINode> for MigratedPlugins {
    fn from(node: CSINode) -> Self {
        Self(node.metadata.annotations.and_then(|mut all| all.remove(MIGRATED_PLUGINS)))
    }
}

impl MigratedPlugins {
    /// Whether kubelet has listed its migrated plugins and left this one out.
    pub(crate) fn excludes(&self, plugin: Plugin) -> bool {
        self.0.as_ref().is_some_and(|list| list.split(',').all(|name| name != plugin.name))
    }
}

/// An in-tree source, and the PersistentVolume that kubelet turns it into.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Migrated {
    pub(crate) plugin: Plugin,
    /// The error names the field that kubelet would refuse too.
    pub(crate) translation: Result<Translation, String>,
}

/// The parts of a translated PersistentVolume that differ from the original.
///
/// The source's own `readOnly` is left out, since kubelet never passes it to a node's driver.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Translation {
    /// The volume's name. That of an inline volume may hold slashes.
    pub(crate) name: String,
    pub(crate) csi: k8s::CSIPersistentVolumeSource,
    /// The one access mode that it has. With `None`, a PersistentVolume keeps its own.
    pub(crate) access: Option<AccessMode>,
}

type Translated = Result<k8s::CSIPersistentVolumeSource, String>;

/// Translates a PersistentVolume, unless its source is not one that migrates.
pub(crate) fn persistent_volume(volume: &k8s::PersistentVolume) -> Option<Migrated> {
    let (meta, spec) = (&volume.metadata, volume.spec.as_ref()?);
    let name = meta.name.clone().unwrap_or_default();
    let annotation = |key: &str| meta.annotations.as_ref()?.get(key).cloned();
    let mut access = None;
    let (plugin, csi) = if let Some(disk) = &spec.aws_elastic_block_store {
        (AWS_EBS, aws_ebs(disk))
    } else if let Some(disk) = &spec.azure_disk {
        (AZURE_DISK, azure_disk(disk))
    } else if let Some(share) = &spec.azure_file {
        let of_claim =
            spec.claim_ref.as_ref().map(|it| it.namespace.as_deref().unwrap_or("default"));
        let namespace = share.secret_namespace.as_deref().or(of_claim).unwrap_or_default();
        let group = annotation(AZURE_RESOURCE_GROUP).unwrap_or_default();
        (AZURE_FILE, azure_file(&group, &share.secret_name, &share.share_name, &name, namespace))
    } else if let Some(disk) = &spec.cinder {
        (CINDER, by_id(CINDER, "volumeID", &disk.volume_id, &disk.fs_type))
    } else if let Some(disk) = &spec.gce_persistent_disk {
        // A disk has one writer at most, whatever its PersistentVolume says.
        let has = |mode: &str| spec.access_modes.iter().flatten().any(|it| it == mode);
        let writable = has("ReadWriteOnce") || has("ReadWriteMany");
        access = Some(disk_access(has("ReadOnlyMany") && !writable));
        let labels = ZONE_LABELS.map(|key| meta.labels.as_ref()?.get(key));
        let zones = labels.into_iter().flatten().find(|zones| !zones.is_empty());
        (GCE_PD, gce_pd(disk, zones.map(String::as_str)))
    } else if let Some(disk) = &spec.portworx_volume {
        let secret = match PORTWORX_SECRET.map(annotation) {
            [namespace @ Some(_), name @ Some(_)] => Some(k8s::SecretReference { namespace, name }),
            _ => None,
        };
        let csi = by_id(PORTWORX, "volumeID", &disk.volume_id, &disk.fs_type);
        let with_secret = |csi| k8s::CSIPersistentVolumeSource {
            node_stage_secret_ref: secret.clone(),
            node_publish_secret_ref: secret.clone(),
            node_expand_secret_ref: secret,
            ..csi
        };
        (PORTWORX, csi.map(with_secret))
    } else {
        (VSPHERE, vsphere(spec.vsphere_volume.as_ref()?))
    };
    Some(Migrated { plugin, translation: csi.map(|csi| Translation { name, csi, access }) })
}

/// Translates a volume in the spec of a pod, unless its source is not one that migrates.
pub(crate) fn inline_volume(volume: &k8s::Volume, namespace: &str) -> Option<Migrated> {
    let mut access = AccessMode::ReadWriteOnce;
    let (plugin, csi) = if let Some(disk) = &volume.aws_elastic_block_store {
        (AWS_EBS, aws_ebs(disk))
    } else if let Some(disk) = &volume.azure_disk {
        (AZURE_DISK, azure_disk(disk))
    } else if let Some(share) = &volume.azure_file {
        access = AccessMode::ReadWriteMany;
        (AZURE_FILE, azure_file("", &share.secret_name, &share.share_name, &volume.name, namespace))
    } else if let Some(disk) = &volume.cinder {
        (CINDER, by_id(CINDER, "volumeID", &disk.volume_id, &disk.fs_type))
    } else if let Some(disk) = &volume.gce_persistent_disk {
        access = disk_access(disk.read_only == Some(true));
        (GCE_PD, gce_pd(disk, None))
    } else if let Some(disk) = &volume.portworx_volume {
        access = disk_access(disk.read_only == Some(true));
        (PORTWORX, by_id(PORTWORX, "volumeID", &disk.volume_id, &disk.fs_type))
    } else {
        (VSPHERE, vsphere(volume.vsphere_volume.as_ref()?))
    };
    let translation = csi.map(|csi| {
        let name = match &volume.gce_persistent_disk {
            Some(disk) => format!("{}-{}", plugin.driver, disk.pd_name),
            None if plugin == AZURE_DISK || plugin == AZURE_FILE => csi.volume_handle.clone(),
            None => format!("{}-{}", plugin.driver, csi.volume_handle),
        };
        Translation { name, csi, access: Some(access) }
    });
    Some(Migrated { plugin, translation })
}

fn aws_ebs(disk: &k8s::AWSElasticBlockStoreVolumeSource) -> Translated {
    let mut id = disk.volume_id.as_str();
    if let Some(url) = id.strip_prefix("aws://") {
        id = url.split_once('/').map_or("", |(_zone, path)| path.trim_matches('/'));
        if !id.starts_with("vol-") || id.contains('/') {
            return Err("volumeID: expected vol-ID or aws://ZONE/vol-ID".to_owned());
        }
    }
    let csi = by_id(AWS_EBS, "volumeID", id, &disk.fs_type)?;
    Ok(with_attributes(csi, [("partition", &disk.partition.unwrap_or(0).to_string())]))
}

fn azure_disk(disk: &k8s::AzureDiskVolumeSource) -> Translated {
    if let Some(kind) = disk.kind.as_ref().filter(|kind| !kind.eq_ignore_ascii_case("Managed")) {
        return Err(format!(
            "kind: the CSI driver serves only Managed disks, not {}",
            quoted(kind)
        ));
    }
    // These are the API server's defaults, which a manifest has not been given.
    let caching = disk.caching_mode.as_deref().unwrap_or("ReadWrite");
    let fs_type = disk.fs_type.as_deref().unwrap_or("ext4");
    let csi = by_id(AZURE_DISK, "diskURI", &disk.disk_uri, &Some(fs_type.to_owned()))?;
    Ok(with_attributes(csi, [("kind", "Managed"), ("cachingmode", caching), ("fstype", fs_type)]))
}

fn azure_file(group: &str, secret: &str, share: &str, name: &str, namespace: &str) -> Translated {
    require("secretName", secret)?;
    require("shareName", share)?;
    require("secretNamespace", namespace)?;
    let account = (secret.split_once("azure-storage-account-"))
        .and_then(|(_, rest)| rest.rsplit_once("-secret"))
        .map(|(account, _)| account)
        .filter(|account| !account.is_empty());
    let handle = [group, account.unwrap_or(secret), share, name, namespace].join("#");
    let mut csi = with_attributes(AZURE_FILE.source(&handle, &None), [("sharename", share)]);
    let (namespace, name) = (Some(namespace.to_owned()), Some(secret.to_owned()));
    csi.node_stage_secret_ref = Some(k8s::SecretReference { namespace, name });
    Ok(csi)
}

/// `zones` is the value of the zone label: one zone, or those of a regional disk joined by `__`.
fn gce_pd(disk: &k8s::GCEPersistentDiskVolumeSource, zones: Option<&str>) -> Translated {
    require("pdName", &disk.pd_name)?;
    let location = match zones.unwrap_or("UNSPECIFIED") {
        zones if zones.contains("__") => format!("regions/{}", gce_region(zones)?),
        zone => format!("zones/{zone}"),
    };
    let handle = format!("projects/UNSPECIFIED/{location}/disks/{}", disk.pd_name);
    let partition = disk.partition.filter(|number| *number != 0).map(|number| number.to_string());
    let csi = GCE_PD.source(&handle, &disk.fs_type);
    Ok(with_attributes(csi, [("partition", &partition.unwrap_or_default())]))
}

/// A zone is its region and one more part, as in `europe-west1-b`.
fn gce_region(zones: &str) -> Result<&str, String> {
    let regions = zones.split("__").map(|zone| {
        zone.rsplit_once('-').map(|(region, _)| region).filter(|it| it.matches('-').count() == 1)
    });
    match Vec::from_iter(BTreeSet::from_iter(regions))[..] {
        [Some(region)] => Ok(region),
        _ => Err(format!("its zone label {} does not name zones of one region", quoted(zones))),
    }
}

fn vsphere(disk: &k8s::VsphereVirtualDiskVolumeSource) -> Translated {
    let csi = by_id(VSPHERE, "volumePath", &disk.volume_path, &disk.fs_type)?;
    Ok(match disk.storage_policy_name.as_deref() {
        None | Some("") => csi,
        Some(policy) => with_attributes(csi, [("storagepolicyname", policy)]),
    })
}

/// A source whose handle is the value of one of its fields.
fn by_id(plugin: Plugin, field: &str, id: &str, fs_type: &Option<String>) -> Translated {
    require(field, id).map(|()| plugin.source(id, fs_type))
}

fn require(field: &str, value: &str) -> Result<(), String> {
    if value.is_empty() { Err(format!("{field}: it is missing")) } else { Ok(()) }
}

fn with_attributes<const N: usize>(
    csi: k8s::CSIPersistentVolumeSource,
    attributes: [(&str, &str); N],
) -> k8s::CSIPersistentVolumeSource {
    let attributes = BTreeMap::from(attributes.map(|(key, value)| (key.into(), value.into())));
    k8s::CSIPersistentVolumeSource { volume_attributes: Some(attributes), ..csi }
}

fn disk_access(read_only: bool) -> AccessMode {
    if read_only { AccessMode::ReadOnlyMany } else { AccessMode::ReadWriteOnce }
}
