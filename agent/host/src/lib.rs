//! Looks at the host beyond one mount table: processes, other namespaces and block devices.
//!
//! This crate reads the text of `/proc` and `/sys`, calls `stat` only in `/dev`, and takes NFS's file
//! handles from the kernel's cache. So it never waits for a volume. Its calls still block.

mod block;
mod container;
mod holders;
mod nfs;
mod owner;
mod process;
mod snapshot;

pub use block::{BlockDevice, Ext4Errors, btrfs_has_lost_data};
pub use container::{container_namespaces, is_sandboxed};
pub use holders::{Hold, Holder};
pub use nfs::is_same_nfs_root;
pub use owner::Owner;
pub use process::{Process, fuse_daemons};
pub use snapshot::{
    HiddenProcesses, Namespace, ProcSnapshot, content, content_at, mount_for, shows,
};
