//! Compiles the `.proto` files, with no need for `protoc`.

const FILES: &[&str] = &["csi.proto", "registration.proto"];

/// Messages that can hold a secret. `src/redact.rs` gives them their `Debug`.
const SENSITIVE: &[&str] = &[
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeExpandVolumeRequest",
    ".csi.v1.VolumeCapability.MountVolume",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(SENSITIVE.iter().copied())
        .compile_fds(protox::compile(FILES, ["."])?)?;
    Ok(())
}
