//! The API server's checks, as far as their absence would silently drop or change a volume.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    core::v1 as k8s,
    storage::v1::{CSIDriver, StorageClass},
};

use super::{
    error::ParseError,
    yaml::{Node, Value},
};
use crate::{container::containers, objects::storage, other_source::source_kinds, text::quoted};

const ACCESS_MODES: &[&str] =
    &["ReadWriteOnce", "ReadWriteOncePod", "ReadOnlyMany", "ReadWriteMany"];
const VOLUME_MODES: &[&str] = &["Filesystem", "Block"];

pub(super) fn pod(node: &Node, spec: &k8s::PodSpec) -> Result<(), ParseError> {
    require(node, !spec.containers.is_empty(), "spec.containers", "a pod needs a container")?;
    let mut names = BTreeSet::new();
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        let path = format!("spec.volumes[{index}]");
        let name = format!("{path}.name");
        require(node, !volume.name.is_empty(), &name, "it is missing")?;
        require(node, names.insert(&volume.name), &name, "another volume has this name")?;
        one_source(node, &path, source_kinds(volume).len(), index)?;
        if let Some(claim) = &volume.persistent_volume_claim {
            let path = format!("{path}.persistentVolumeClaim.claimName");
            require(node, !claim.claim_name.is_empty(), &path, "it is missing")?;
        }
    }
    for container in containers(spec) {
        let mounts = container.mounts.iter().map(|mount| ("volumeMounts", &mount.name));
        let devices = container.devices.iter().map(|device| ("volumeDevices", &device.name));
        let mut uses = mounts.enumerate().chain(devices.enumerate());
        if let Some((index, (list, name))) = uses.find(|(_, (_, name))| !names.contains(name)) {
            let (kind, position) = container.place;
            let path = format!("spec.{kind}[{position}].{list}[{index}].name");
            return Err(node.error(&path, format!("spec.volumes has no {}", quoted(name))));
        }
    }
    let Some(security) = &spec.security_context else { return Ok(()) };
    let path = "spec.securityContext.fsGroupChangePolicy";
    among(node, path, &security.fs_group_change_policy, &["Always", "OnRootMismatch"])
}

/// A cluster takes a volume with no source for an `emptyDir`. `emptyDir:` alone is common, but
/// any other bare key is more likely a truncated file or wrong indentation.
fn one_source(node: &Node, path: &str, sources: usize, index: usize) -> Result<(), ParseError> {
    let volumes = node.get("spec").and_then(|spec| spec.get("volumes"));
    let fields = volumes.and_then(|list| list.items().get(index)).map_or(&[][..], Node::fields);
    let blank = fields.iter().find(|field| {
        sources == 0 && matches!(field.node.value, Value::Null) && field.key != "emptyDir"
    });
    match blank {
        Some(field) => Err(node.error(&format!("{path}.{}", field.key), "it is empty")),
        None => require(node, sources < 2, path, "a volume can have only one source"),
    }
}

pub(super) fn claim(node: &Node, claim: &k8s::PersistentVolumeClaim) -> Result<(), ParseError> {
    let Some(spec) = &claim.spec else { return Err(node.error("spec", "it is missing")) };
    among(node, "spec.volumeMode", &spec.volume_mode, VOLUME_MODES)?;
    let shown = claim.status.as_ref().and_then(|status| status.capacity.as_ref());
    let sized =
        shown.is_none_or(|shown| !shown.contains_key("storage")) || storage(shown).is_some();
    require(node, sized, "status.capacity.storage", "expected a size, such as 1Gi")
}

pub(super) fn volume(node: &Node, volume: &k8s::PersistentVolume) -> Result<(), ParseError> {
    let Some(spec) = &volume.spec else { return Err(node.error("spec", "it is missing")) };
    require(node, source_kinds(spec).len() == 1, "spec", "expected one source, such as csi")?;
    among(node, "spec.volumeMode", &spec.volume_mode, VOLUME_MODES)?;
    among(node, "spec.accessModes", spec.access_modes.iter().flatten(), ACCESS_MODES)?;
    let sized = spec.capacity.is_none() || storage(spec.capacity.as_ref()).is_some();
    require(node, sized, "spec.capacity.storage", "expected a size, such as 1Gi")?;
    let Some(csi) = &spec.csi else { return Ok(()) };
    require(node, !csi.driver.is_empty(), "spec.csi.driver", "it is missing")?;
    require(node, !csi.volume_handle.is_empty(), "spec.csi.volumeHandle", "it is missing")
}

pub(super) fn driver(node: &Node, CSIDriver { spec, .. }: &CSIDriver) -> Result<(), ParseError> {
    let policies = ["None", "File", "ReadWriteOnceWithFSType"];
    among(node, "spec.fsGroupPolicy", &spec.fs_group_policy, &policies)?;
    let modes = spec.volume_lifecycle_modes.iter().flatten();
    among(node, "spec.volumeLifecycleModes", modes, &["Persistent", "Ephemeral"])
}

pub(super) fn class(node: &Node, class: &StorageClass) -> Result<(), ParseError> {
    require(node, !class.provisioner.is_empty(), "provisioner", "it is missing")?;
    let bytes = class.parameters.iter().flatten().map(|(key, value)| key.len() + value.len());
    require(node, bytes.sum::<usize>() <= 256 << 10, "parameters", "they have over 256 KiB")?;
    among(node, "reclaimPolicy", &class.reclaim_policy, &["Delete", "Retain"])?;
    among(
        node,
        "volumeBindingMode",
        &class.volume_binding_mode,
        &["Immediate", "WaitForFirstConsumer"],
    )
}

fn require(node: &Node, holds: bool, path: &str, message: &str) -> Result<(), ParseError> {
    if holds { Ok(()) } else { Err(node.error(path, message)) }
}

fn among<'a>(
    node: &Node,
    path: &str,
    values: impl IntoIterator<Item = &'a String>,
    allowed: &[&str],
) -> Result<(), ParseError> {
    let known = values.into_iter().all(|value| allowed.contains(&value.as_str()));
    require(node, known, path, &format!("expected one of {}", allowed.join(", ")))
}
