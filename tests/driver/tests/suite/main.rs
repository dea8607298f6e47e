//! The agent's CSI crate against the dev driver, over real gRPC and real mounts.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod failures;
mod node;
mod registration;
mod requests;
mod volumes;
