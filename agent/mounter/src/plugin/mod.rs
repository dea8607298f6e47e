//! Mounts and unmounts NFS, local, FC, iSCSI and FlexVolume volumes as kubelet would.
//!
//! It never formats a device, checks a filesystem or logs in to a target.

mod devices;
mod flex;
mod job;
mod paths;
mod plan;
mod program;
mod steps;
mod teardown;

pub(crate) use self::{job::PluginJob, steps::GlobalLocks, teardown::Unmount};
