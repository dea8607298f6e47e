//! Looks at the host beyond one mount table: processes, other namespaces and block devices.
//!
//! All of it goes by the text of `/proc` and `/sys`, and never by `stat`, so it neither waits for a
//! volume nor holds one. It still blocks, so call it from a thread that may.

mod block;
mod container;
mod holders;
mod owner;
mod process;
mod survey;

pub use block::BlockDevice;
pub use container::container_namespaces;
pub use holders::{Hold, Holder};
pub use owner::Owner;
pub use process::Process;
pub use survey::{Blindness, Namespace, Survey, content, shows};
