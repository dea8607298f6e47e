//! Writes a row of the programs as mountinfo would.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use mountwarden_ebpf_events::rows::Row;

use crate::bpf::{device, string};
use crate::statmount::{super_flags, words};
use crate::{Mount, Propagation};

/// The kernel's `MNT_*` flags that mountinfo shows after `rw` or `ro`, in its order.
const MOUNT_OPTIONS: [(u32, &str); 7] = [
    (0x01, ",nosuid"),
    (0x02, ",nodev"),
    (0x04, ",noexec"),
    (0x08, ",noatime"),
    (0x10, ",nodiratime"),
    (0x20, ",relatime"),
    (0x80, ",nosymfollow"),
];
const MNT_READONLY: u32 = 0x40;
const MNT_SHARED: u32 = 0x1000;
const MNT_UNBINDABLE: u32 = 0x2000;

/// The mount, with those options of its filesystem that are flags. `root` is the path of what it
/// shows, below the top of that filesystem.
pub(super) fn mount(row: &Row, root: &Path, target: PathBuf, is_idmapped: bool) -> Mount {
    let mut options = words(row.flags & MNT_READONLY != 0, row.flags, &MOUNT_OPTIONS);
    options.extend(is_idmapped.then_some(",idmapped"));
    let mut fstype = string(&row.fstype).to_owned();
    if row.subtype[0] != 0 {
        fstype.extend([OsStr::new("."), string(&row.subtype)]);
    }
    let mut shown = OsString::new();
    if row.namespace_inode == 0 {
        let mark = if row.is_deleted == 0 { "" } else { "//deleted" };
        shown.extend([OsStr::new("/"), root.as_os_str(), OsStr::new(mark)]);
    } else {
        shown.extend([string(&row.namespace_type), format!(":[{}]", row.namespace_inode).as_ref()]);
    }
    Mount {
        id: row.id.into(),
        parent_id: row.parent_id.into(),
        device: device(row.device.into()),
        root: shown.into(),
        target,
        options,
        propagation: Propagation {
            shared: (row.flags & MNT_SHARED != 0).then_some(row.group.into()),
            master: (row.master_group != 0).then_some(row.master_group.into()),
            unbindable: row.flags & MNT_UNBINDABLE != 0,
        },
        fstype,
        source: string(&row.source).into(),
        super_options: super_flags(row.sb_flags),
    }
}

/// Whether only mountinfo has the row's root, type and source in full.
pub(super) fn is_incomplete(row: &Row) -> bool {
    let is_cut_short = |bytes: &[u8]| string(bytes).len() + 1 >= bytes.len();
    row.has_own_text != 0
        || [&row.fstype[..], &row.subtype, &row.source].into_iter().any(is_cut_short)
}
