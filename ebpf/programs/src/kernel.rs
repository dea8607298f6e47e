//! Reads the kernel's structs, at the offsets that the loader found in its BTF.
//!
//! A read that faults gives 0, and so does each read through the null pointer that results.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{
    bpf_get_current_cgroup_id, bpf_get_current_task, bpf_ktime_get_ns, bpf_probe_read_kernel,
};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use mountwarden_ebpf_events::{Actor, Settings, Watched};

#[unsafe(no_mangle)]
// SAFETY: `Settings` holds only integers.
pub static SETTINGS: Settings = unsafe { core::mem::zeroed() };

#[map]
static WATCHED: Array<Watched> = Array::with_max_entries(1, 0);

macro_rules! setting {
    ($($field:ident).+) => {
        // SAFETY: this reads a static, volatile because the loader replaces its content.
        u64::from(unsafe { (&raw const $crate::kernel::SETTINGS.$($field).+).read_volatile() })
    };
}

/// The field of the struct at `$address` that [`Settings::layout`] calls `$field`.
macro_rules! field {
    ($address:expr, $($field:ident).+ as $type:ty) => {
        read::<$type>($address + setting!(layout.$($field).+))
    };
}

pub(crate) use {field, setting};

/// Whether mounts are named by their addresses.
#[inline(always)]
pub fn by_address() -> bool {
    setting!(by_address) != 0
}

/// The helper gives zeros for a bad address. A test of its result would double the paths that the
/// verifier has to follow.
#[inline(always)]
pub fn read<T>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the address and writes every byte, and each `T` here is valid for
    // any bytes.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

#[inline(always)]
fn watched() -> Watched {
    WATCHED.get(0).copied().unwrap_or(Watched {
        address: 0,
        mounts: 0,
        pid_level: 0,
        user_level: 0,
    })
}

/// A `struct mnt_namespace`.
#[derive(Clone, Copy)]
pub struct Namespace(pub u64);

impl Namespace {
    /// The watched one, once its watcher has greeted.
    #[inline(always)]
    pub fn watched() -> Option<Self> {
        Some(Self(watched().address)).filter(|namespace| namespace.0 != 0)
    }

    #[inline(always)]
    pub fn is_watched(self) -> bool {
        self.0 != 0 && self.0 == watched().address
    }

    /// A number that differs after each change that wakes the readers of mountinfo.
    #[inline(always)]
    pub fn generation(self) -> u64 {
        field!(self.0, mntns_event as u64)
    }

    /// Publishes how many mounts it has.
    #[inline(always)]
    pub fn take_census(self) {
        if let Some(watched) = WATCHED.get_ptr_mut(0) {
            let mounts = field!(self.0, mntns_nr_mounts as u32);
            // SAFETY: the pointer is to the map's value.
            unsafe { (*watched).mounts = mounts.into() };
        }
    }
}

/// A `struct mount`.
#[derive(Clone, Copy)]
pub struct Mount(pub u64);

impl Mount {
    /// The mount of a `struct path`.
    #[inline(always)]
    pub fn of_path(path: u64) -> Self {
        Self(field!(path, path_mnt as u64).wrapping_sub(setting!(layout.mount_mnt)))
    }

    /// The mount whose `mnt_list` is at `link`.
    #[inline(always)]
    pub fn of_link(link: u64) -> Self {
        Self(link.wrapping_sub(setting!(layout.mount_list)))
    }

    #[inline(always)]
    pub fn namespace(self) -> Namespace {
        Namespace(field!(self.0, mount_ns as u64))
    }

    /// What the watcher knows it by: the id that is never reused, or else its address.
    #[inline(always)]
    pub fn id(self) -> u64 {
        if by_address() { self.0 } else { field!(self.0, mount_id_unique as u64) }
    }

    #[inline(always)]
    pub fn peer_group(self) -> u32 {
        field!(self.0, mount_group_id as u32)
    }
}

/// What follows a `struct list_head`.
#[inline(always)]
pub fn next_link(link: u64) -> u64 {
    read(link)
}

/// The device number of the filesystem that a `struct fs_context` reconfigures.
#[inline(always)]
pub fn device_of_context(context: u64) -> u32 {
    let root = field!(context, fs_context_root as u64);
    let superblock = field!(root, dentry_sb as u64);
    field!(superblock, sb_dev as u32)
}

/// A system call's argument number `index`, from its `struct pt_regs`. A function has its first
/// argument in the same register.
#[inline(always)]
pub fn argument(registers: u64, index: usize) -> u64 {
    // SAFETY: this reads a static, volatile because the loader replaces its content.
    let offset = unsafe { (&raw const SETTINGS.layout.regs_arguments[index]).read_volatile() };
    read(registers + u64::from(offset))
}

/// A function's result, from the `struct pt_regs` of its return.
#[inline(always)]
pub fn result(registers: u64) -> i64 {
    field!(registers, regs_result as i64)
}

/// The running thread's id in the initial PID namespace.
#[inline(always)]
pub fn thread() -> u32 {
    bpf_get_current_pid_tgid() as u32
}

/// A `struct task_struct`.
#[derive(Clone, Copy)]
pub struct Task(u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { bpf_get_current_task() })
    }

    /// Describes it, as being in `syscall`.
    #[inline(always)]
    pub fn actor(self, syscall: u32) -> Actor {
        let leader = Self(field!(self.0, task_leader as u64));
        let parent = Self(field!(field!(leader.0, task_parent as u64), task_leader as u64));
        // SAFETY: these helpers take no arguments.
        let (cgroup, began) = unsafe { (bpf_get_current_cgroup_id(), bpf_ktime_get_ns()) };
        Actor {
            thread: thread(),
            pid: leader.pid_at(watched().pid_level),
            syscall,
            inside: self.namespace().is_watched().into(),
            parent: parent.pid_at(watched().pid_level),
            uid: bpf_get_current_uid_gid() as u32,
            tid: self.pid_at(watched().pid_level),
            confined: (self.user_level() > watched().user_level).into(),
            mount_namespace: field!(self.namespace().0, mntns_inum as u32).into(),
            cgroup,
            began,
            comm: field!(leader.0, task_comm as [u8; 16]),
            parent_comm: field!(parent.0, task_comm as [u8; 16]),
        }
    }

    /// Starts watching this task's namespaces, if they are those that the settings name.
    #[inline(always)]
    pub fn introduce(self) -> bool {
        let namespace = self.namespace();
        let pid_level = field!(field!(self.0, task_pid as u64), pid_level as u32).into();
        let inode = field!(namespace.0, mntns_inum as u32);
        if u64::from(inode) != setting!(mount_namespace) || self.pid_at(pid_level) == 0 {
            return false;
        }
        let user_level =
            field!(field!(namespace.0, mntns_user_ns as u64), userns_level as u32).into();
        let Some(watched) = WATCHED.get_ptr_mut(0) else { return false };
        // SAFETY: the pointer is to the map's value.
        unsafe { *watched = Watched { address: namespace.0, mounts: 0, pid_level, user_level } };
        namespace.take_census();
        true
    }

    #[inline(always)]
    fn namespace(self) -> Namespace {
        let proxy = field!(self.0, task_nsproxy as u64);
        Namespace(field!(proxy, nsproxy_mnt_ns as u64))
    }

    /// How deeply its user namespace is nested.
    #[inline(always)]
    fn user_level(self) -> u64 {
        let namespace = field!(field!(self.0, task_cred as u64), cred_user_ns as u64);
        field!(namespace, userns_level as u32).into()
    }

    /// Its number in the watcher's PID namespace, which is nested `level` deep, or 0.
    #[inline(always)]
    fn pid_at(self, level: u64) -> u32 {
        let pid = field!(self.0, task_pid as u64);
        if u64::from(field!(pid, pid_level as u32)) < level {
            return 0;
        }
        let number = pid + setting!(layout.pid_numbers) + level * setting!(layout.upid_size);
        let inode = field!(field!(number, upid_ns as u64), pidns_inum as u32);
        if u64::from(inode) == setting!(pid_namespace) { field!(number, upid_nr as u32) } else { 0 }
    }
}
