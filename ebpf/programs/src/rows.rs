//! Describes a mount on request, where the kernel has no statmount that can.
//!
//! These programs are attached to nothing. The watcher runs each with `BPF_PROG_TEST_RUN`, and
//! takes the answer from a map. They hold no lock, so the address that they are given may have been
//! freed: the watcher checks afterwards that it was not.

use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_kernel_str};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use mountwarden_ebpf_events::rows::{NAME_SIZE, NAMES_PER_RUN, NAMES_SIZE, Names, Row};

use crate::kernel::{Mount, field, read, setting};

const NSFS_MAGIC: u32 = 0x6e73_6673;
/// The offset of `prev` in a `struct list_head`.
const PREVIOUS: u64 = 8;

#[map]
static ROW: Array<Row> = Array::with_max_entries(1, 0);

#[map]
static NAMES: Array<Names> = Array::with_max_entries(1, 0);

/// Takes a mount's address, or 0 for the mount of the caller's root directory.
#[raw_tracepoint]
fn describe_mount(ctx: RawTracePointContext) {
    let Some(row) = ROW.get_ptr_mut(0) else { return };
    // SAFETY: the pointer is to the map's value, and the watcher runs one program at a time.
    let row = unsafe { &mut *row };
    let mount = match ctx.arg(0) {
        0 => root_mount(),
        address => address,
    };
    describe_place(mount, row);
    describe_filesystem(field!(mount, rows.mount_sb as u64), row);
    row.id = field!(mount, rows.mount_id as u32);
    row.flags = field!(mount, rows.mount_flags as u32);
    row.group = Mount(mount).peer_group();
    row.master_group = match field!(mount, rows.mount_master as u64) {
        0 => 0,
        master => Mount(master).peer_group(),
    };
    let has_idmaps = setting!(layout.rows.mount_idmap) != 0;
    row.idmap = if has_idmaps { field!(mount, rows.mount_idmap as u64) } else { 0 };
    match field!(mount, rows.mount_devname as u64) {
        0 => row.source[..5].copy_from_slice(b"none\0"),
        source => copy_string(source, &mut row.source),
    }
    row.is_watched = Mount(mount).namespace().is_watched().into();
}

#[inline(always)]
fn root_mount() -> u64 {
    // SAFETY: the helper takes no arguments.
    let fs = field!(unsafe { bpf_get_current_task() }, rows.task_fs as u64);
    field!(fs, rows.fs_root_mnt as u64).wrapping_sub(setting!(layout.mount_mnt))
}

/// Fills in where the mount is in the tree, and which directory it shows.
#[inline(always)]
fn describe_place(mount: u64, row: &mut Row) {
    let (children, sibling) =
        (setting!(layout.rows.mount_mounts), setting!(layout.rows.mount_child));
    let parent = field!(mount, rows.mount_parent as u64);
    let child_of = |owner: u64, link: u64| match read::<u64>(link) {
        head if head == owner.wrapping_add(children) => 0,
        other => other.wrapping_sub(sibling),
    };
    (row.address, row.parent) = (mount, parent);
    row.parent_id = field!(parent, rows.mount_id as u32);
    row.mountpoint = field!(mount, rows.mount_mountpoint as u64);
    row.first_child = child_of(mount, mount + children);
    row.next_sibling = child_of(parent, mount + sibling);
    row.previous_sibling = child_of(parent, mount + sibling + PREVIOUS);
    row.root = field!(mount, rows.mount_root as u64);
    let shows_top = field!(row.root, rows.dentry_parent as u64) == row.root;
    row.shows_top = shows_top.into();
    row.is_deleted = (!shows_top && field!(row.root, rows.dentry_hash_pprev as u64) == 0).into();
}

#[inline(always)]
fn describe_filesystem(sb: u64, row: &mut Row) {
    row.device = field!(sb, sb_dev as u32);
    row.sb_flags = field!(sb, rows.sb_flags as u64) as u32;
    let fstype = field!(field!(sb, rows.sb_type as u64), rows.fstype_name as u64);
    copy_string(fstype, &mut row.fstype);
    copy_string(field!(sb, rows.sb_subtype as u64), &mut row.subtype);
    if field!(sb, rows.sb_magic as u64) == u64::from(NSFS_MAGIC) {
        let inode = field!(row.root, rows.dentry_inode as u64);
        let operations = field!(field!(inode, rows.inode_private as u64), rows.ns_ops as u64);
        copy_string(field!(operations, rows.nsops_name as u64), &mut row.namespace_type);
        (row.namespace_inode, row.has_own_text) = (field!(inode, rows.inode_ino as u64), 0);
    } else {
        let operations = field!(sb, rows.sb_op as u64);
        let show = field!(operations, rows.sop_show_path as u64)
            | field!(operations, rows.sop_show_devname as u64);
        (row.namespace_inode, row.has_own_text) = (0, (show != 0).into());
    }
}

/// A null pointer gives the empty string.
#[inline(always)]
fn copy_string<const SIZE: usize>(address: u64, to: &mut [u8; SIZE]) {
    to[0] = 0;
    if address != 0 {
        // SAFETY: the helper checks the address, and writes at most `SIZE` bytes.
        unsafe { bpf_probe_read_kernel_str(to.as_mut_ptr().cast(), SIZE as u32, address as _) };
    }
}

/// Takes two dentries, and goes from the first up to the second or to the top of its filesystem.
#[raw_tracepoint]
fn name_dentries(ctx: RawTracePointContext) {
    let Some(names) = NAMES.get_ptr_mut(0) else { return };
    // SAFETY: the pointer is to the map's value, and the watcher runs one program at a time.
    let names = unsafe { &mut *names };
    let goal: u64 = ctx.arg(1);
    (names.reached, names.is_top, names.length) = (ctx.arg(0), 0, 0);
    for _ in 0..NAMES_PER_RUN {
        // The verifier would follow each value of a sum that stayed in a register.
        // SAFETY: this reads a field of the map's value.
        let length = unsafe { (&raw const names.length).read_volatile() } as usize;
        let (dentry, parent) = (names.reached, field!(names.reached, rows.dentry_parent as u64));
        names.is_top = (parent == dentry).into();
        if dentry == goal || parent == dentry || length >= NAMES_SIZE {
            return;
        }
        let name = field!(dentry, rows.dentry_name as u64);
        // SAFETY: the helper checks the address, and a whole name fits after `length`.
        let size = unsafe {
            let to = names.bytes.as_mut_ptr().add(length);
            bpf_probe_read_kernel_str(to.cast(), NAME_SIZE as u32, name as _)
        };
        (names.reached, names.length) = (parent, length as u32 + size.max(1) as u32);
    }
}
