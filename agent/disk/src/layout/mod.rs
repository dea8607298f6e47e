//! kubelet's layout: which volume a path belongs to, and where each volume's files lie.
//!
//! [`KubeletPath`] is the result of parsing a path, for a volume of any plugin. [`Layout`] applies
//! the parser to one root directory, and builds paths in it. Nothing here touches the disk.

mod entry;
mod names;
mod parse;
mod plugin;
mod root;
mod subpath;

pub(crate) use self::{
    entry::*,
    names::*,
    parse::{stage, target},
};
pub use self::{
    entry::{global_mount_dirs, pod_volumes_dir},
    names::{PLUGINS, PODS, SUBPATHS},
    parse::{GlobalPath, KubeletPath, bare_volume_shown_by, is_in_csi_dir, volume_name_in},
    plugin::Plugin,
    root::Layout,
};
