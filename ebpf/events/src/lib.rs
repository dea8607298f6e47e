//! What the kernel programs and their loader share: settings going in, records coming out.
//!
//! Every struct is `repr(C)`, holds only integers and has no padding, so any bytes are a value.

#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod rows;

/// The longest path that the kernel takes, with its terminator.
pub const PATH_MAX: usize = 4096;

/// Flags that no `umount2` accepts. A watcher passes them to show the programs its namespace.
pub const GREETING: u32 = 0x6d77_0000;

/// The traced system calls, as [`Actor::syscall`] numbers them.
#[allow(missing_docs, reason = "each is named after its system call")]
pub mod syscall {
    /// The thread is in no traced call.
    pub const NONE: u32 = 0;
    pub const MOUNT: u32 = 1;
    pub const UMOUNT: u32 = 2;
    pub const MOVE_MOUNT: u32 = 3;
    pub const MOUNT_SETATTR: u32 = 4;
    pub const FSCONFIG: u32 = 5;
    pub const PIVOT_ROOT: u32 = 6;
    /// This one and those after it give a descriptor, and change no table.
    pub const FSOPEN: u32 = 7;
    pub const FSPICK: u32 = 8;
    pub const FSMOUNT: u32 = 9;
    pub const OPEN_TREE: u32 = 10;
    /// One more than the highest.
    pub const COUNT: u32 = 11;
}

/// Which calls are reported besides those that the table depends on, as [`Settings::reported`].
pub mod reported {
    /// Those that fail.
    pub const CHANGES: u32 = 0;
    /// Also those by which the new mount API prepares a change.
    pub const PREPARATIONS: u32 = 1;
    /// Every call.
    pub const ALL: u32 = 2;
}

/// The kinds of record, which is each record's first field. Each is a bit, so that
/// [`Flight::hooks`] can hold a set of them.
pub mod kind {
    /// A [`Call`](super::Call).
    pub const CALL: u32 = 1 << 0;
    /// The mount joins the namespace. Where mounts are named by address, so does what is below it.
    pub const ADDED: u32 = 1 << 1;
    /// The mount leaves the namespace, with what is below it.
    pub const REMOVED: u32 = 1 << 2;
    /// The mount is attached elsewhere, with what is below it.
    pub const ATTACHED: u32 = 1 << 3;
    /// The mount's propagation changes.
    pub const PROPAGATION: u32 = 1 << 4;
    /// The mount's options are about to change. A [`Call`](super::Call) will say when they have.
    pub const CHANGING: u32 = 1 << 5;
    /// A filesystem, in any namespace, was reconfigured. The subject is its device number.
    pub const FILESYSTEM: u32 = 1 << 6;
    /// A peer group, in any namespace, dissolves. The subject is its number.
    pub const GROUP: u32 = 1 << 7;
    /// A [`Call`](super::Call) that is sent only because [`reported`](super::reported) asks for it.
    pub const OTHER_CALL: u32 = 1 << 8;
}

const MS_REMOUNT: u64 = 0x20;
const MS_BIND: u64 = 0x1000;
const MS_PROPAGATION: u64 = 0xf << 17;
const FSCONFIG_CMD_RECONFIGURE: u64 = 7;

/// What the programs are told when they are loaded.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The inode of the watched mount namespace.
    pub mount_namespace: u32,
    /// The inode of the PID namespace whose numbers are reported.
    pub pid_namespace: u32,
    /// 1 if the hooks name mounts by their addresses, for the programs that describe [`rows`].
    pub by_address: u32,
    /// One of [`reported`].
    pub reported: u32,
    /// Where this kernel keeps its fields.
    pub layout: Layout,
}

/// Byte offsets in the running kernel's structs, named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is named after the kernel's field")]
pub struct Layout {
    pub task_leader: u32,
    pub task_parent: u32,
    pub task_comm: u32,
    pub task_pid: u32,
    pub task_nsproxy: u32,
    pub task_cred: u32,
    pub cred_user_ns: u32,
    pub userns_level: u32,
    pub nsproxy_mnt_ns: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_ns: u32,
    pub pidns_inum: u32,
    pub mntns_inum: u32,
    pub mntns_user_ns: u32,
    pub mntns_event: u32,
    pub mntns_nr_mounts: u32,
    pub mount_mnt: u32,
    pub mount_ns: u32,
    pub mount_list: u32,
    pub mount_id_unique: u32,
    pub mount_group_id: u32,
    pub path_mnt: u32,
    pub fs_context_root: u32,
    pub dentry_sb: u32,
    pub sb_dev: u32,
    /// Where `pt_regs` has a system call's first five arguments.
    pub regs_arguments: [u32; 5],
    /// Where it has a function's result.
    pub regs_result: u32,
    pub rows: rows::RowLayout,
}

/// What the programs know of the watched namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Watched {
    /// Its address in the kernel, or 0 before the [`GREETING`].
    pub address: u64,
    /// How many mounts it had when the kernel last finished changing any namespace.
    pub mounts: u64,
    /// How deeply the watcher's PID namespace is nested.
    pub pid_level: u64,
    /// The same for the user namespace that owns the watched namespace.
    pub user_level: u64,
}

/// The records that one CPU did not deliver.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    /// Records that the table depends on.
    pub dropped: u64,
    /// Failed calls in other namespaces, and those of unprivileged callers beyond their budget.
    pub skipped: u64,
}

/// Who did something.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Actor {
    /// The thread, as the initial PID namespace numbers it. It only joins records.
    pub thread: u32,
    /// The process, as [`Settings::pid_namespace`] numbers it, or 0 if it is outside.
    pub pid: u32,
    /// One of [`syscall`].
    pub syscall: u32,
    /// 1 if the thread is in the watched mount namespace.
    pub inside: u32,
    /// Its parent, numbered as `pid` is.
    pub parent: u32,
    /// Its real user id, as the initial user namespace has it.
    pub uid: u32,
    /// The thread, numbered as `pid` is.
    pub tid: u32,
    /// 1 if its user namespace is nested deeper than the one that owns the watched namespace. Its
    /// privileges then reach no mount or filesystem there.
    pub confined: u32,
    /// The inode number of its mount namespace.
    pub mount_namespace: u64,
    /// The id of its cgroup in the unified hierarchy.
    pub cgroup: u64,
    /// When its call began, in nanoseconds of `CLOCK_MONOTONIC`.
    pub began: u64,
    /// The process's name, padded with zeros.
    pub comm: [u8; 16],
    /// The same of its parent.
    pub parent_comm: [u8; 16],
}

/// A hook's report that something changes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    /// One of [`kind`].
    pub kind: u32,
    /// Always 0.
    pub reserved: u32,
    /// The mount's 64-bit id, unless the kind says otherwise. With [`Settings::by_address`] it is
    /// the mount's address, or for a removal the number that the watcher gave it.
    pub subject: u64,
    /// Who changes it.
    pub actor: Actor,
}

/// The arguments of a call that only the trace needs. One that the call lacks is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Details {
    /// The address of the source, in the caller's memory.
    pub source: u64,
    /// That of the filesystem's type, or of `fsconfig`'s key.
    pub name: u64,
    /// That of the options, or of `fsconfig`'s value.
    pub options: u64,
    /// One more than the descriptor that the call works on, as an `int`.
    pub descriptor: u64,
    /// `fsmount`'s attributes, or the address of `mount_setattr`'s.
    pub attributes: u64,
}

/// A traced call, from its entry to its return.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Flight {
    /// Who calls.
    pub actor: Actor,
    /// The address of the target path in the caller's memory, or 0.
    pub path: u64,
    /// The call's flags, or `fsconfig`'s command.
    pub flags: u64,
    /// Its other arguments.
    pub details: Details,
    /// The watched mount whose options the call sets, named as in [`Mark::subject`], or 0.
    pub subject: u64,
    /// The watched namespace's change counter on entry.
    pub generation: u64,
    /// The [`kind`]s of the hooks that ran, whichever namespace they concerned.
    pub hooks: u32,
    /// 1 if one of them named a watched mount.
    pub named: u32,
}

/// A traced call that returned. Its target path, source, name and options follow it, each with a
/// terminator.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// [`kind::CALL`] or [`kind::OTHER_CALL`].
    pub kind: u32,
    /// 0, or the positive error number.
    pub errno: u32,
    /// 1 if the watched namespace changed while the call ran.
    pub overlapped: u32,
    /// What it returned, unless it failed.
    pub result: u32,
    /// The `MOUNT_ATTR_*` flags that it sets, those that it clears, and the propagation that it sets.
    pub attributes: [u64; 3],
    /// When it returned, in nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// What was gathered while it ran.
    pub flight: Flight,
}

impl Flight {
    /// Whether all that the call does is to give a descriptor for later calls.
    #[must_use]
    pub const fn opens(&self) -> bool {
        self.actor.syscall >= syscall::FSOPEN
    }

    /// Whether the call sets the options of a filesystem, which shows in every namespace.
    #[must_use]
    pub const fn reconfigures(&self) -> bool {
        match self.actor.syscall {
            syscall::MOUNT => without_magic(self.flags) & (MS_REMOUNT | MS_BIND) == MS_REMOUNT,
            syscall::FSCONFIG => self.flags == FSCONFIG_CMD_RECONFIGURE,
            _ => false,
        }
    }

    /// The [`kind`]s of the hooks that a call of this sort passes through if it succeeds. For one
    /// that no hook covers, that is all of them.
    #[must_use]
    pub const fn expected_hooks(&self) -> u32 {
        let flags = without_magic(self.flags);
        match self.actor.syscall {
            syscall::MOUNT if self.reconfigures() => kind::CHANGING | kind::FILESYSTEM,
            syscall::MOUNT if flags & MS_REMOUNT != 0 => kind::CHANGING,
            syscall::MOUNT if flags & MS_BIND == 0 && flags & MS_PROPAGATION != 0 => {
                kind::PROPAGATION
            }
            syscall::MOUNT | syscall::MOVE_MOUNT => kind::ATTACHED,
            syscall::UMOUNT => kind::REMOVED,
            syscall::MOUNT_SETATTR => kind::CHANGING,
            syscall::FSCONFIG => kind::FILESYSTEM,
            _ if self.opens() => 0,
            _ => u32::MAX,
        }
    }
}

/// Whether these flags of `mount` ask for a remount.
#[must_use]
pub const fn is_remount(flags: u64) -> bool {
    without_magic(flags) & MS_REMOUNT != 0
}

/// `mount`'s flags without the magic number that old programs put in their upper half.
const fn without_magic(flags: u64) -> u64 {
    if flags & 0xffff_0000 == 0xc0ed_0000 { flags & 0xffff } else { flags }
}

const _: () = {
    assert!(size_of::<Actor>() == 8 * 4 + 3 * 8 + 2 * 16);
    assert!(size_of::<Mark>() == 2 * 8 + size_of::<Actor>());
    assert!(size_of::<Flight>() == 5 * 8 + size_of::<Details>() + size_of::<Actor>());
    assert!(size_of::<Call>() == 6 * 8 + size_of::<Flight>());
};
