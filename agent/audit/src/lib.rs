//! Finds what the reconciler's three stores don't show, and puts it as the core's observations.
//!
//! An [`Auditor`] goes by the mount table and a listing of the root, and does no I/O. A [`Brief`]
//! is taken from it, and then looks at the host's other namespaces and devices, which blocks.

#![forbid(unsafe_code)]

mod auditor;
mod containers;
mod devices;
mod globals;
mod outside;
mod pins;
mod pod;
mod remote;
mod stacks;
mod view;

pub use auditor::Auditor;
pub use outside::{Brief, Sighting};
pub use remote::server_of;
pub use view::{Facts, MountedVolume, entries};
