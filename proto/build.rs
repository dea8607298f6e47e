//! Compiles the `.proto` files, with no need for `protoc`.

const FILES: &[&str] = &["control.proto", "csi.proto", "registration.proto"];

/// Messages that can hold a secret. `src/redact.rs` gives them their `Debug`.
const SENSITIVE: &[&str] = &[
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeExpandVolumeRequest",
    ".csi.v1.VolumeCapability.MountVolume",
];

/// Fields that JSON leaves out when they are absent.
const OPTIONAL: &[&str] = &[
    "Status.mount_events_reason",
    "PodVolume.path",
    "PodVolume.driver",
    "PodVolume.handle",
    "PodVolume.reason",
    "Finding.pod",
    "Finding.claim",
    "Finding.driver",
    "PodName.namespace",
    "PodName.name",
    "Mount.target_hex",
    "Mount.root_hex",
    "Mount.source_hex",
    "Mount.fstype_hex",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let json = r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#;
    let mut builder = tonic_prost_build::configure().message_attribute(".mountwarden.v1", json);
    for field in OPTIONAL {
        let skip = r#"#[serde(skip_serializing_if = "Option::is_none")]"#;
        builder = builder.field_attribute(format!(".mountwarden.v1.{field}"), skip);
    }
    builder
        .btree_map(".")
        .skip_debug(SENSITIVE.iter().copied())
        .compile_fds(protox::compile(FILES, ["."])?)?;
    Ok(())
}
