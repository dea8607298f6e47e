//! The node-side contract with CSI drivers and the control plane, shown with the real binary.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail the test")]

mod attachment;
mod bad_input;
mod capacity;
mod control_plane;
mod fields;
mod kinds;
mod manifests;
mod masking;
mod migration;
mod outside;
mod ownership;
mod pods;
mod secrets;
mod state_files;
mod support;
