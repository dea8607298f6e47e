//! Finds the faults that the reconciler's stores don't show, and reports them as observations.
//!
//! An [`Auditor`] works from the mount table and a listing of the root, and does no I/O. It
//! prepares a [`ScanRequest`], which reads the host's other namespaces and devices on a thread that
//! may block.

#![forbid(unsafe_code)]

mod auditor;
mod binds;
mod containers;
mod devices;
mod filesystems;
mod globals;
mod history;
mod identity;
mod modes;
mod pins;
mod pod;
mod remote;
mod scan;
mod stacks;
mod superblock;
mod text;
mod view;

pub use auditor::Auditor;
pub use binds::{BindFault, BindState};
pub use containers::{RuntimeContainer, VolumeBind};
pub use devices::is_on_block_device;
pub use filesystems::Usage;
pub use remote::server_of;
pub use scan::{ScanRequest, ScanResult};
pub use superblock::is_aborted;
pub use view::{MountedVolume, NodeView, entries};
