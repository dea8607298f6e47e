//! The system calls that nix lacks, and all of this crate's `unsafe`.

#![expect(unsafe_code, reason = "raw system calls, and records read from bytes")]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null;

use linux_raw_sys::general::{
    __NR_listmount, __NR_statmount, FSMOUNT_CLOEXEC, FSOPEN_CLOEXEC, fsconfig_command, mnt_id_req,
    statmount,
};
use mountwarden_ebpf_events::rows::{Names, Row};
use mountwarden_ebpf_events::{Call, Flight, Losses, Mark, Settings, Watched};
use nix::errno::Errno;
use nix::libc::{self, c_long};

/// A type that is `repr(C)` and made only of integers, with no padding.
///
/// # Safety
///
/// Any bytes must be a valid value, and every byte of a value must be initialized.
pub(crate) unsafe trait Plain: Sized {
    /// Takes a value from the start of `bytes`, and returns it with the rest.
    fn split_from(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (value, rest) = bytes.split_at_checked(size_of::<Self>())?;
        // SAFETY: `value` has the size of `Self`, and any bytes are one.
        Some((unsafe { value.as_ptr().cast::<Self>().read_unaligned() }, rest))
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: the kernel's headers and the events crate lay these out so.
        unsafe impl Plain for $type {}
    )*};
}
plain!(u32, statmount, Call, Flight, Losses, Mark, Names, Row, Settings, Watched);

/// Lets aya copy a type of the events crate, which can't depend on aya.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pod<T>(pub(crate) T);

// SAFETY: `Plain` promises what `aya::Pod` asks for.
unsafe impl<T: Plain + Copy + 'static> aya::Pod for Pod<T> {}

/// Namespace 0 is the calling thread's.
fn request(namespace: u64, mount: u64, param: u64) -> mnt_id_req {
    let size = size_of::<mnt_id_req>() as u32;
    mnt_id_req { size, spare: 0, mnt_id: mount, param, mnt_ns_id: namespace }
}

/// Fills `buffer` with a [`statmount`] and its strings, for a mount of the calling thread's
/// namespace.
pub(crate) fn stat_mount(mount: u64, mask: u32, buffer: &mut [u8]) -> nix::Result<()> {
    let request = request(0, mount, mask.into());
    let (start, size) = (buffer.as_mut_ptr(), buffer.len());
    // SAFETY: the kernel reads `request`, and writes at most `size` bytes at `start`.
    let result =
        unsafe { libc::syscall(__NR_statmount as c_long, &raw const request, start, size, 0) };
    Errno::result(result).map(drop)
}

/// Lists the visible mounts whose ids follow `after`, and returns how many it wrote.
pub(crate) fn list_mounts(namespace: u64, after: u64, ids: &mut [u64]) -> nix::Result<usize> {
    const FROM_THE_ROOT: u64 = u64::MAX;
    let request = request(namespace, FROM_THE_ROOT, after);
    let (start, room) = (ids.as_mut_ptr(), ids.len());
    // SAFETY: the kernel reads `request`, and writes at most `room` ids at `start`.
    let result =
        unsafe { libc::syscall(__NR_listmount as c_long, &raw const request, start, room, 0) };
    Errno::result(result).map(|count| count as usize)
}

/// Mounts a filesystem nowhere: only the descriptor reaches it, and it goes when that is closed.
pub(crate) fn mount_detached(fstype: &CStr) -> nix::Result<OwnedFd> {
    // SAFETY: the kernel reads the string, and returns a new descriptor.
    let context =
        unsafe { owned(libc::syscall(libc::SYS_fsopen, fstype.as_ptr(), FSOPEN_CLOEXEC)) }?;
    let (fd, create) = (context.as_raw_fd(), fsconfig_command::FSCONFIG_CMD_CREATE as u32);
    // SAFETY: this command takes no key and no value.
    let created =
        unsafe { libc::syscall(libc::SYS_fsconfig, fd, create, null::<u8>(), null::<u8>(), 0) };
    Errno::result(created)?;
    // SAFETY: the call takes only integers, and returns a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_fsmount, fd, FSMOUNT_CLOEXEC, 0)) }
}

/// Runs `program` at a tracepoint, on every CPU, until the descriptor is closed.
pub(crate) fn attach_to_tracepoint(id: u64, program: BorrowedFd<'_>) -> nix::Result<OwnedFd> {
    /// The first version of `perf_event_attr`. With no flags, the event starts enabled.
    #[repr(C)]
    struct Attributes {
        kind: u32,
        size: u32,
        config: u64,
        rest: [u64; 6],
    }
    const PERF_TYPE_TRACEPOINT: u32 = 2;
    const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
    const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = libc::_IOW::<u32>(b'$' as u32, 8);

    let size = size_of::<Attributes>() as u32;
    let attributes = Attributes { kind: PERF_TYPE_TRACEPOINT, size, config: id, rest: [0; 6] };
    let (any_process, cpu, no_group) = (-1, 0, -1);
    // SAFETY: the kernel reads `size` bytes of `attributes`, and returns a new descriptor.
    let event = unsafe {
        let (open, attributes) = (libc::SYS_perf_event_open, &raw const attributes);
        owned(libc::syscall(open, attributes, any_process, cpu, no_group, PERF_FLAG_FD_CLOEXEC))
    }?;
    // SAFETY: this request takes a descriptor, by value.
    let set =
        unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    Errno::result(set).map(|_| event)
}

/// Runs a raw tracepoint's program once, in the calling thread, with these arguments.
pub(crate) fn run_program(program: BorrowedFd<'_>, arguments: &[u64]) -> nix::Result<()> {
    /// The part of `bpf_attr` that `BPF_PROG_TEST_RUN` uses.
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        program: RawFd,
        result: u32,
        for_packets: [u64; 4],
        context_size: u32,
        context_out_size: u32,
        context: u64,
        rest: [u64; 2],
    }
    const BPF_PROG_TEST_RUN: c_long = 10;

    let mut attributes = Attributes {
        program: program.as_raw_fd(),
        context_size: size_of_val(arguments) as u32,
        context: arguments.as_ptr() as u64,
        ..Attributes::default()
    };
    let (attributes, size) = (&raw mut attributes, size_of::<Attributes>());
    // SAFETY: the kernel reads `size` bytes of `attributes` and the arguments, and writes `result`.
    let result = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, attributes, size) };
    Errno::result(result).map(drop)
}

/// # Safety
///
/// `result` must come from a call that returns a new descriptor or -1.
unsafe fn owned(result: c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the descriptor is open, and nothing else owns it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
