//! kubelet's layout on the node's disk: records, reconstruction, and removal that loses nothing.
//!
//! All work is relative to directory handles. It follows no symlink below the root, and enters no
//! volume's mount, except where [`Disk::own`] and [`Disk::map`] must. Nothing is deleted but
//! records, placeholders and empty directories: any other file is moved to `<root>/rescued`.
//!
//! Calls block, and may run in parallel for different directories. Each step may be repeated, and
//! may be killed at any point.

mod block;
mod cgroups;
mod controller;
mod dir;
mod disk;
mod error;
mod find_root;
mod kubelet;
pub mod layout;
mod lookup;
mod loopdev;
mod mount_points;
mod notes;
mod ownership;
mod plugin_dirs;
mod record;
mod remove;
mod rescue;
mod restore;
mod root_lock;
mod scan;
mod strays;
mod unmount;
mod walk;

pub use cgroups::{CgroupError, Cgroups};
pub use controller::ControllerDir;
pub use disk::{Access, Disk};
pub use error::{Error, Kubelet, Result};
pub use find_root::why_no_root;
pub use layout::{GlobalPath, KubeletPath, Layout, Plugin};
pub use mount_points::MountPoint;
#[doc(hidden)]
pub use notes::{parse_note, render_note};
pub use record::RECORD_LIMIT;
#[doc(hidden)]
pub use record::{parse_record, render_record};
#[doc(hidden)]
pub use root_lock::parse_marker;
pub use scan::Scan;
