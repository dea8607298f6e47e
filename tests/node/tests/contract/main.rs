//! The node-side contract with CSI drivers and the control plane, shown with the real binary.

mod attachment;
mod bad_input;
mod capacity;
mod control_plane;
mod fields;
mod kinds;
mod manifests;
mod outside;
mod ownership;
mod pods;
mod secrets;
mod support;
