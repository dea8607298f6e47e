//! The sources of volumes that no CSI driver serves.

use std::sync::Arc;

use mountwarden_core::{PluginSpec, Resolution};
use serde::Serialize;
use serde_json::Value;

/// The sources for which kubelet always makes a mount in the pod's directory.
const MOUNTED: [&str; 8] =
    ["downwardAPI", "fc", "flexVolume", "iscsi", "local", "nfs", "projected", "secret"];

/// An in-tree or FlexVolume source, in a pod's volume or a PersistentVolume's spec.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OtherSource {
    /// The name of its field, such as `nfs`.
    pub(crate) kind: String,
    mounts: bool,
    export: Option<String>,
    read_only: bool,
}

impl OtherSource {
    pub(crate) fn of(volume: &impl Serialize) -> Self {
        let (kind, source) = sources(volume).pop().unwrap_or(("unknown".into(), Value::Null));
        let text = |field: &str| source[field].as_str().filter(|text| !text.is_empty());
        Self {
            mounts: MOUNTED.contains(&kind.as_str())
                || kind == "emptyDir" && text("medium").is_some(),
            export: text("path").filter(|_| kind == "nfs").map(Into::into),
            read_only: source["readOnly"] == true,
            kind,
        }
    }

    /// What the source stands for, if a pod has it in the directory `dir`.
    pub(crate) fn resolution(&self, dir: &str, read_only: bool) -> Resolution {
        let Self { kind, mounts, export, .. } = self.clone();
        if !mounts {
            return Resolution::Unmanaged(kind);
        }
        let read_only = read_only || self.read_only;
        Resolution::OtherPlugin(Arc::new(PluginSpec { kind, dir: dir.into(), export, read_only }))
    }
}

/// The names of the sources, such as `nfs`, that are set in a pod's volume or a PersistentVolume's
/// spec.
pub(crate) fn source_kinds(volume: &impl Serialize) -> Vec<String> {
    sources(volume).into_iter().map(|(name, _)| name).collect()
}

fn sources(volume: &impl Serialize) -> Vec<(String, Value)> {
    let Ok(Value::Object(fields)) = serde_json::to_value(volume) else { return Vec::new() };
    let is_source = |name: &str| !matches!(name, "capacity" | "claimRef" | "nodeAffinity");
    fields.into_iter().filter(|(name, value)| value.is_object() && is_source(name)).collect()
}
