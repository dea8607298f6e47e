//! Compiles the `.proto` files, with no need for `protoc`.

const FILES: &[&str] = &[
    "bundle.proto",
    "control.proto",
    "exec.proto",
    "explain.proto",
    "provision.proto",
    "repair.proto",
    "trace.proto",
    "csi.proto",
    "registration.proto",
];

/// Messages that can hold a secret. `src/redact.rs` gives them their `Debug`.
const SENSITIVE: &[&str] = &[
    ".csi.v1.ControllerPublishVolumeRequest",
    ".csi.v1.ControllerPublishVolumeResponse",
    ".csi.v1.ControllerUnpublishVolumeRequest",
    ".csi.v1.CreateVolumeRequest",
    ".csi.v1.DeleteVolumeRequest",
    ".csi.v1.Volume",
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeExpandVolumeRequest",
    ".csi.v1.VolumeCapability.MountVolume",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let json = r#"#[derive(serde::Serialize, serde::Deserialize)] #[serde(default, rename_all = "camelCase")]"#;
    let mut builder = tonic_prost_build::configure().message_attribute(".mountwarden.v1", json);
    let files = protox::compile(FILES, ["."])?;
    // JSON leaves out a field that is declared `optional` and is absent.
    for file in files.file.iter().filter(|file| file.package() == "mountwarden.v1") {
        for message in &file.message_type {
            for field in message.field.iter().filter(|field| field.proto3_optional()) {
                let path = format!(".mountwarden.v1.{}.{}", message.name(), field.name());
                let skip = r#"#[serde(skip_serializing_if = "Option::is_none")]"#;
                builder = builder.field_attribute(path, skip);
            }
        }
    }
    builder.btree_map(".").skip_debug(SENSITIVE.iter().copied()).compile_fds(files)?;
    let mut csi = protox::Compiler::new(["."])?;
    let descriptors =
        csi.include_imports(true).open_file("csi.proto")?.encode_file_descriptor_set();
    std::fs::write(format!("{}/csi.descriptors", std::env::var("OUT_DIR")?), descriptors)?;
    Ok(())
}
