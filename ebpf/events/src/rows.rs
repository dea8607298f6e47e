//! What the programs that describe mounts are told, and what they answer.
//!
//! They stand in for statmount before Linux 6.13. A mount is named by its address in the kernel.

/// How many names one run of `name_dentries` gives at most.
pub const NAMES_PER_RUN: usize = 16;
/// The longest name in a directory, with its terminator.
pub const NAME_SIZE: usize = 256;
/// A run ends once its names take this many bytes. It is a power of two.
pub const NAMES_SIZE: usize = 512;

/// Byte offsets in the running kernel's structs, named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "each is named after the kernel's field")]
pub struct RowLayout {
    pub task_fs: u32,
    pub fs_root_mnt: u32,
    pub mount_id: u32,
    pub mount_parent: u32,
    pub mount_mountpoint: u32,
    pub mount_root: u32,
    pub mount_sb: u32,
    pub mount_flags: u32,
    /// 0 before Linux 5.12, which has no id mappings.
    pub mount_idmap: u32,
    pub mount_mounts: u32,
    pub mount_child: u32,
    pub mount_master: u32,
    pub mount_devname: u32,
    pub sb_flags: u32,
    pub sb_magic: u32,
    pub sb_type: u32,
    pub sb_subtype: u32,
    pub sb_op: u32,
    pub sop_show_path: u32,
    pub sop_show_devname: u32,
    pub fstype_name: u32,
    pub dentry_parent: u32,
    pub dentry_name: u32,
    pub dentry_hash_pprev: u32,
    pub dentry_inode: u32,
    pub inode_ino: u32,
    pub inode_private: u32,
    pub ns_ops: u32,
    pub nsops_name: u32,
}

/// A `struct mount` and its superblock. Each string ends in a zero, and may be cut short.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// The mount's own address.
    pub address: u64,
    /// The mount that it is attached to, or itself.
    pub parent: u64,
    /// The dentry that it is attached at.
    pub mountpoint: u64,
    /// The dentry that it shows.
    pub root: u64,
    /// The first mount that is attached to it, or 0.
    pub first_child: u64,
    /// The next mount that has its parent, or 0.
    pub next_sibling: u64,
    /// The one before it, or 0.
    pub previous_sibling: u64,
    /// The address of its id mapping. The mounts that have none share one.
    pub idmap: u64,
    /// For a bind of a namespace's file, that namespace's inode number, and else 0.
    pub namespace_inode: u64,
    /// mountinfo's id.
    pub id: u32,
    /// The same of its parent.
    pub parent_id: u32,
    /// The `MNT_*` flags.
    pub flags: u32,
    /// Its peer group.
    pub group: u32,
    /// Its master's peer group, or 0.
    pub master_group: u32,
    /// The superblock's device number, as the kernel keeps it.
    pub device: u32,
    /// The superblock's `SB_*` flags.
    pub sb_flags: u32,
    /// 1 if it was still in the watched namespace after all the rest had been read.
    pub is_watched: u8,
    /// 1 if `root` is the top of its filesystem.
    pub shows_top: u8,
    /// 1 if `root` has been unlinked.
    pub is_deleted: u8,
    /// 1 if its filesystem writes the root or the source in mountinfo itself.
    pub has_own_text: u8,
    /// For a bind of a namespace's file, the type of that namespace.
    pub namespace_type: [u8; 24],
    /// The filesystem's type.
    pub fstype: [u8; 32],
    /// Its subtype, or nothing.
    pub subtype: [u8; 64],
    /// The source that the mount was made with.
    pub source: [u8; 256],
}

/// Some steps of the way from a dentry up to another.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Names {
    /// The dentry that the run got to.
    pub reached: u64,
    /// 1 if that is the top of its filesystem.
    pub is_top: u32,
    /// How many of the bytes are in use.
    pub length: u32,
    /// The name of each dentry before that one, each with its terminator.
    pub bytes: [u8; NAMES_SIZE + NAME_SIZE],
}

const _: () = {
    assert!(size_of::<Row>() == 9 * 8 + 8 * 4 + 24 + 32 + 64 + 256);
    assert!(size_of::<Names>() == 2 * 8 + NAMES_SIZE + NAME_SIZE);
};
