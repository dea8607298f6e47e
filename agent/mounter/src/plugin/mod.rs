//! Mounts NFS, local, FC, iSCSI and FlexVolume volumes as kubelet would.
//!
//! It never formats a device, checks a filesystem or logs in to a target.

mod devices;
mod flex;
mod job;
mod plan;
mod program;

pub(crate) use job::PluginJob;
