//! The sources of volumes that no CSI driver serves.

use std::sync::Arc;

use mountwarden_core::{PluginSource, PluginSpec, Resolution};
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
    /// All of the spec that does not depend on the pod.
    spec: Box<PluginSpec>,
}

impl OtherSource {
    pub(crate) fn of(volume: &impl Serialize) -> Self {
        let (kind, source) = sources(volume).pop().unwrap_or(("unknown".into(), Value::Null));
        let text = |field: &str| source[field].as_str().filter(|text| !text.is_empty());
        let spec = PluginSpec {
            export: text("path").filter(|_| kind == "nfs").map(Into::into),
            read_only: source["readOnly"] == true,
            source: storage(&kind, &source),
            fs_type: text("fsType").unwrap_or_default().into(),
            kind: kind.clone(),
            ..PluginSpec::default()
        };
        let mounts =
            MOUNTED.contains(&kind.as_str()) || kind == "emptyDir" && text("medium").is_some();
        Self { kind, mounts, spec: Box::new(spec) }
    }

    pub(crate) fn with_options(mut self, options: Option<&Vec<String>>) -> Self {
        self.spec.mount_options = options.into_iter().flatten().map(Into::into).collect();
        self
    }

    /// What the source stands for, if a pod has it in the directory `dir`.
    pub(crate) fn resolution(&self, dir: &str, read_only: bool) -> Resolution {
        let Self { kind, mounts, spec } = self.clone();
        if !mounts {
            return Resolution::Unmanaged(kind);
        }
        let read_only = read_only || spec.read_only;
        Resolution::OtherPlugin(Arc::new(PluginSpec { dir: dir.into(), read_only, ..*spec }))
    }
}

fn storage(kind: &str, source: &Value) -> Option<PluginSource> {
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
    let list =
        |field: &str| source[field].as_array().into_iter().flatten().filter_map(text).collect();
    let lun = u32::try_from(source["lun"].as_u64().unwrap_or(0)).ok()?;
    Some(match kind {
        "nfs" => PluginSource::Nfs { server: text(&source["server"])? },
        "local" => PluginSource::Local { path: text(&source["path"])? },
        "fc" => PluginSource::Fc { targets: list("targetWWNs"), lun, wwids: list("wwids") },
        "iscsi" => PluginSource::Iscsi {
            portal: text(&source["targetPortal"])?,
            iqn: text(&source["iqn"])?,
            lun,
        },
        "flexVolume" => PluginSource::Flex {
            driver: text(&source["driver"])?,
            options: serde_json::from_value(source["options"].clone()).unwrap_or_default(),
            secret: text(&source["secretRef"]["name"]),
            secret_namespace: text(&source["secretRef"]["namespace"]),
        },
        _ => return None,
    })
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
