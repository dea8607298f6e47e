//! The gRPC services that mountwarden speaks, generated from the `.proto` files of this crate.

#![forbid(unsafe_code)]

mod redact;

/// The Identity and Node services of the Container Storage Interface.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// kubelet's plugin registration.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod registration {
    tonic::include_proto!("pluginregistration");
}
