//! The gRPC services that mountwarden speaks, generated from the `.proto` files of this crate.

#![forbid(unsafe_code)]

mod redact;

/// The agent's own control API. `control.proto` documents it.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod control {
    tonic::include_proto!("mountwarden.v1");
}

/// The Identity, Controller and Node services of the Container Storage Interface.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod csi {
    tonic::include_proto!("csi.v1");

    /// The encoded `FileDescriptorSet` of these services.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/csi.descriptors"));
}

/// kubelet's plugin registration.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod registration {
    tonic::include_proto!("pluginregistration");
}
