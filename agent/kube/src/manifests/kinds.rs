//! Which documents are the agent's to read, which are skipped, and which are slips.

use super::{
    decode::closest_name,
    error::ParseError,
    yaml::{Node, Value},
};
use crate::text::quoted;

/// The kinds that are read, by their `apiVersion`.
const KINDS: [(&str, &[&str]); 4] = [
    ("v1", &["Pod", "PersistentVolumeClaim", "PersistentVolume", "Secret", "List"]),
    ("storage.k8s.io/v1", &["CSIDriver", "VolumeAttachment", "StorageClass"]),
    ("apps/v1", &["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"]),
    ("batch/v1", &["Job"]),
];
const OF_VOLUMES: [&str; 4] = ["volumes", "volumeMounts", "volumeDevices", "volumeClaimTemplates"];

/// Whether objects of this kind give pods.
pub(super) fn is_workload(kind: &str) -> bool {
    KINDS[2..].iter().any(|(_, kinds)| kinds.contains(&kind))
}

/// Whether skipping an object that is malformed can cost no pod its volume.
pub(super) fn is_dispensable(node: &Node, kind: &str) -> bool {
    closest_kind(kind).is_some_and(|(meant, _)| {
        meant == "StorageClass" || is_workload(meant) && !node.mentions(&OF_VOLUMES)
    })
}

/// Whether a document is plainly no Kubernetes object, nor the start of one that was cut off.
pub(super) fn is_foreign(node: &Node) -> bool {
    let has = |key: &str| node.fields().iter().any(|field| field.key.eq_ignore_ascii_case(key));
    match &node.value {
        Value::List(_) => !node.mentions(&["kind"]),
        _ if ["metadata", "spec", "items"].into_iter().any(has) => false,
        // A Helm chart has an `apiVersion` of its own.
        _ if has("apiVersion") => !has("kind") && (has("version") || has("resources")),
        _ => node.fields().iter().any(|field| !field.key.eq_ignore_ascii_case("kind")),
    }
}

fn closest_kind(kind: &str) -> Option<(&'static str, &'static str)> {
    KINDS.iter().find_map(|(version, kinds)| Some((closest_name(kind, kinds, 1)?, *version)))
}

/// A typo in `kind` or `apiVersion` is an error, since skipping a pod would release its volumes.
pub(super) fn is_ours(node: &Node, kind: &str) -> Result<bool, ParseError> {
    let Some((meant, version)) = closest_kind(kind) else {
        return check_other(node, kind).map(|()| false);
    };
    let written = node.get("apiVersion").and_then(Node::text).unwrap_or(version);
    let group = written.split_once('/').map_or("", |(group, _)| group);
    if group.contains('.') && !group.ends_with(".k8s.io") {
        // A custom resource that shares the name.
        Ok(false)
    } else if kind != meant {
        Err(node.error("kind", format!("unknown kind; did you mean {meant}?")))
    } else if written != version {
        Err(node.error("apiVersion", format!("expected {version}")))
    } else {
        Ok(true)
    }
}

/// Refuses to skip what no cluster has a kind for, or what is plainly a pod or a list.
fn check_other(node: &Node, kind: &str) -> Result<(), ParseError> {
    let core = node.get("apiVersion").and_then(Node::text).is_none_or(|version| version == "v1");
    let pod = node.get("spec").is_some_and(|spec| spec.get("containers").is_some());
    let written = node.get("kind").and_then(Node::text).unwrap_or(kind);
    let list = node.get("items").is_some() && !written.ends_with("List");
    let plain = kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !plain || core && (pod || list) {
        return Err(node.error("kind", format!("unknown kind {}", quoted(written))));
    }
    Ok(())
}
