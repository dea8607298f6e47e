//! Looks at the host beyond one mount table: processes, other namespaces and block devices.
//!
//! This crate reads only the text of `/proc` and `/sys`, and calls `stat` only in `/dev`, so it
//! neither waits for a volume nor holds one. Its calls still block.

mod block;
mod container;
mod holders;
mod owner;
mod process;
mod snapshot;

pub use block::{BlockDevice, Ext4Errors};
pub use container::container_namespaces;
pub use holders::{Hold, Holder};
pub use owner::Owner;
pub use process::Process;
pub use snapshot::{
    HiddenProcesses, Namespace, ProcSnapshot, content, content_at, mount_for, shows,
};
