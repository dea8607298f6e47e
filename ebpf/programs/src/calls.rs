//! The tracepoints on the entry and return of each system call that can change a mount table.
//!
//! Only the target path is read. Sources and options can hold passwords.

use aya_ebpf::helpers::bpf_probe_read_user_str_bytes;
use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::{map, tracepoint};
use aya_ebpf::maps::{HashMap, PerCpuArray};
use aya_ebpf::programs::TracePointContext;
use aya_log_ebpf::{debug, warn};
use mountwarden_ebpf_events::{Call, Flight, GREETING, PATH_MAX, kind, syscall};

use crate::kernel::{self, Namespace, Task};
use crate::report;

/// The calls that have not returned, by thread.
#[map]
static FLIGHTS: HashMap<u32, Flight> = HashMap::with_max_entries(4096, 0);

/// Room to build a record that is too big for the stack.
#[map]
static SCRATCH: PerCpuArray<CallWithPath> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
struct CallWithPath {
    call: Call,
    path: [u8; PATH_MAX],
}

/// The traced call that the running thread is in.
#[inline(always)]
pub fn current() -> Option<&'static mut Flight> {
    // SAFETY: the pointer is to the map's value, which only this thread changes or removes.
    FLIGHTS.get_ptr_mut(kernel::thread()).map(|flight| unsafe { &mut *flight })
}

#[tracepoint]
fn enter_mount(ctx: TracePointContext) {
    enter(syscall::MOUNT, word(&ctx, 1), word(&ctx, 3));
}

#[tracepoint]
fn enter_umount(ctx: TracePointContext) {
    let flags = int(&ctx, 1);
    if flags != u64::from(GREETING) {
        enter(syscall::UMOUNT, word(&ctx, 0), flags);
    } else if Namespace::watched().is_none() && Task::current().introduce() {
        debug!(&ctx, "watching the mount namespace of thread {}", kernel::thread());
    }
}

#[tracepoint]
fn enter_move_mount(ctx: TracePointContext) {
    enter(syscall::MOVE_MOUNT, word(&ctx, 3), int(&ctx, 4));
}

#[tracepoint]
fn enter_mount_setattr(ctx: TracePointContext) {
    enter(syscall::MOUNT_SETATTR, word(&ctx, 1), int(&ctx, 2));
}

#[tracepoint]
fn enter_fsconfig(ctx: TracePointContext) {
    enter(syscall::FSCONFIG, 0, int(&ctx, 1));
}

#[tracepoint]
fn enter_pivot_root(ctx: TracePointContext) {
    enter(syscall::PIVOT_ROOT, word(&ctx, 0), 0);
}

/// The return of any of the calls.
#[tracepoint]
fn exit_call(ctx: TracePointContext) {
    let Some(flight) = current() else { return };
    let result = word(&ctx, 0).cast_signed();
    finish(flight, if result < 0 { result.unsigned_abs() as u32 } else { 0 });
    if FLIGHTS.remove(kernel::thread()).is_err() {
        warn!(&ctx, "cannot forget the finished call of thread {}", kernel::thread());
    }
}

#[inline(always)]
fn enter(syscall: u32, path: u64, flags: u64) {
    let Some(watched) = Namespace::watched() else { return };
    let actor = Task::current().actor(syscall);
    let generation = watched.generation();
    let flight = Flight { actor, path, flags, subject: 0, generation, hooks: 0, named: 0 };
    if FLIGHTS.insert(kernel::thread(), flight, 0).is_err() {
        report::count_dropped();
    }
}

/// Reports a call that may concern the watched namespace, or that failed anywhere: a driver's
/// failed unmount happens in the driver's own namespace.
#[inline(always)]
fn finish(flight: &Flight, errno: u32) {
    let sets_a_parameter = flight.actor.syscall == syscall::FSCONFIG && !flight.reconfigures();
    let Some(watched) = Namespace::watched() else { return };
    let overlapped = watched.generation() != flight.generation;
    let needed = flight.actor.inside != 0
        || flight.named != 0
        || (errno == 0 && (overlapped || flight.reconfigures()));
    if errno == 0 && (sets_a_parameter || !needed) {
        return;
    }
    let Some(record) = SCRATCH.get_ptr_mut(0) else { return };
    // SAFETY: the pointer is to this CPU's value, and tracepoint programs don't nest.
    let record = unsafe { &mut *record };
    // SAFETY: the helper takes no arguments.
    let time = unsafe { bpf_ktime_get_ns() };
    record.call =
        Call { kind: kind::CALL, errno, overlapped: overlapped.into(), time, flight: *flight };
    // The path is read now, since on entry its page may not have been faulted in.
    // SAFETY: the helper checks the address.
    let path = unsafe { bpf_probe_read_user_str_bytes(flight.path as *const u8, &mut record.path) };
    let length = size_of::<Call>() + (path.map_or(0, <[u8]>::len) & (PATH_MAX - 1));
    // SAFETY: `length` is within the record, which has no padding.
    let bytes = unsafe { core::slice::from_raw_parts((&raw const *record).cast(), length) };
    if needed { report::send::<[u8]>(bytes) } else { report::offer(bytes) }
}

/// The call's argument number `index`, or on return its result.
#[inline(always)]
fn word(ctx: &TracePointContext, index: usize) -> u64 {
    const AFTER_HEADER_AND_NUMBER: usize = 16;
    // SAFETY: the helper checks the address, and any bytes are a `u64`.
    unsafe { ctx.read_at(AFTER_HEADER_AND_NUMBER + 8 * index) }.unwrap_or(0)
}

/// An argument of type `int`, whose register's upper half is undefined.
#[inline(always)]
fn int(ctx: &TracePointContext, index: usize) -> u64 {
    word(ctx, index) & 0xffff_ffff
}
