//! The entry and return of each system call that can change a mount table. Each has two programs, of
//! which the loader takes one: for its tracepoint, and for its own function.
//!
//! Only the target path is read. Sources and options can hold passwords.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_probe_read_user_str_bytes;
use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::{fentry, fexit, map, tracepoint};
use aya_ebpf::maps::{HashMap, PerCpuArray};
use aya_ebpf::programs::{FEntryContext, FExitContext, TracePointContext};
use aya_log_ebpf::{debug, warn};
use mountwarden_ebpf_events::{Call, Flight, GREETING, PATH_MAX, kind, syscall};

use crate::kernel::{self, Namespace, Task};
use crate::report;

const EPERM: u32 = 1;

/// The calls that have not returned, by thread.
#[map]
static FLIGHTS: HashMap<u32, Flight> = HashMap::with_max_entries(4096, 0);

/// Room to build a record that is too big for the stack, for each system call.
#[map]
static SCRATCH: PerCpuArray<CallWithPath> = PerCpuArray::with_max_entries(syscall::COUNT, 0);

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

/// A call's programs, with the arguments that hold its target path and its flags.
macro_rules! traced {
    ($call:ident, $path:expr, $flags:expr; $tracepoint:ident, $fentry:ident, $fexit:ident) => {
        #[tracepoint]
        fn $tracepoint(ctx: TracePointContext) {
            let word = |at| word(&ctx, at);
            enter(&ctx, syscall::$call, $path.map_or(0, word), $flags.map_or(0, word));
        }

        #[fentry]
        fn $fentry(ctx: FEntryContext) {
            let word = |at| kernel::argument(ctx.arg(0), at);
            enter(&ctx, syscall::$call, $path.map_or(0, word), $flags.map_or(0, word));
        }

        #[fexit]
        fn $fexit(ctx: FExitContext) {
            exit(&ctx, ctx.arg(1));
        }
    };
}

traced!(MOUNT, Some(1), Some(3); enter_mount, before_mount, after_mount);
traced!(UMOUNT, Some(0), Some(1); enter_umount, before_umount, after_umount);
traced!(MOVE_MOUNT, Some(3), Some(4); enter_move_mount, before_move_mount, after_move_mount);
traced!(MOUNT_SETATTR, Some(1), Some(2); enter_mount_setattr, before_mount_setattr, after_mount_setattr);
traced!(FSCONFIG, None, Some(1); enter_fsconfig, before_fsconfig, after_fsconfig);
traced!(PIVOT_ROOT, Some(0), None; enter_pivot_root, before_pivot_root, after_pivot_root);

/// The tracepoint on the return of any of the calls.
#[tracepoint]
fn exit_call(ctx: TracePointContext) {
    exit(&ctx, word(&ctx, 0).cast_signed());
}

#[inline(always)]
fn enter(ctx: &impl EbpfContext, syscall: u32, path: u64, flags: u64) {
    // All but `mount` take an `int`, whose register's upper half is undefined.
    let flags = if syscall == syscall::MOUNT { flags } else { flags & 0xffff_ffff };
    let greets = syscall == syscall::UMOUNT && flags == u64::from(GREETING);
    match Namespace::watched() {
        Some(watched) if !greets => {
            let (actor, generation) = (Task::current().actor(syscall), watched.generation());
            let flight = Flight { actor, path, flags, subject: 0, generation, hooks: 0, named: 0 };
            if FLIGHTS.insert(kernel::thread(), flight, 0).is_err() {
                report::count_dropped();
            }
        }
        None if greets && Task::current().introduce() => {
            debug!(ctx, "watching the mount namespace of thread {}", kernel::thread());
        }
        _ => {}
    }
}

#[inline(always)]
fn exit(ctx: &impl EbpfContext, result: i64) {
    let Some(flight) = current() else { return };
    finish(flight, if result < 0 { result.unsigned_abs() as u32 } else { 0 });
    if FLIGHTS.remove(kernel::thread()).is_err() {
        warn!(ctx, "cannot forget the finished call of thread {}", kernel::thread());
    }
}

/// Reports a call that may concern the watched namespace, or that failed anywhere: a driver's
/// failed unmount happens in the driver's own namespace.
#[inline(always)]
fn finish(flight: &Flight, errno: u32) {
    let sets_a_parameter = flight.actor.syscall == syscall::FSCONFIG && !flight.reconfigures();
    let Some(watched) = Namespace::watched() else { return };
    // Anybody can make such calls without end, and they change nothing that is watched.
    let is_unprivileged = (flight.actor.confined != 0 || errno == EPERM) && flight.named == 0;
    if is_unprivileged && (errno == 0 || !report::admit_unprivileged(flight.actor.began)) {
        return;
    }
    let overlapped = watched.generation() != flight.generation;
    let needed = flight.actor.inside != 0
        || flight.named != 0
        || (errno == 0 && (overlapped || flight.reconfigures()));
    if errno == 0 && (sets_a_parameter || !needed) {
        return;
    }
    let Some(record) = SCRATCH.get_ptr_mut(flight.actor.syscall) else { return };
    // SAFETY: the pointer is to this CPU's value for this call, and no program nests in itself.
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
    if needed && !is_unprivileged { report::send::<[u8]>(bytes) } else { report::offer(bytes) }
}

/// The call's argument number `index`, or on return its result.
#[inline(always)]
fn word(ctx: &TracePointContext, index: usize) -> u64 {
    const AFTER_HEADER_AND_NUMBER: usize = 16;
    // SAFETY: the helper checks the address, and any bytes are a `u64`.
    unsafe { ctx.read_at(AFTER_HEADER_AND_NUMBER + 8 * index) }.unwrap_or(0)
}
