//! The entry and return of each system call that can change a mount table. The loader attaches to
//! each in one of three ways: at its tracepoints, or at its own function with fentry or kprobes.
//!
//! Sources and options can hold passwords. Whoever prints or stores them must mask those.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_user_str};
use aya_ebpf::macros::{fentry, fexit, kprobe, kretprobe, map, tracepoint};
use aya_ebpf::maps::{HashMap, PerCpuArray};
use aya_ebpf::programs::{
    FEntryContext, FExitContext, ProbeContext, RetProbeContext, TracePointContext,
};
use aya_log_ebpf::{debug, warn};
use mountwarden_ebpf_events::{Call, Details, Flight, GREETING, PATH_MAX, kind, reported, syscall};

use crate::kernel::{self, Namespace, Task, setting};
use crate::report;

const EPERM: u32 = 1;
const FSCONFIG_SET_BINARY: u64 = 2;
const OPEN_TREE_CLONE: u64 = 1;

/// The calls that have not returned, by thread.
#[map]
static FLIGHTS: HashMap<u32, Flight> = HashMap::with_max_entries(4096, 0);

/// Room to build a record that is too big for the stack, for each system call.
#[map]
static SCRATCH: PerCpuArray<CallWithStrings> = PerCpuArray::with_max_entries(syscall::COUNT, 0);

#[repr(C)]
struct CallWithStrings {
    call: Call,
    /// A string that would begin in the second half is left out, with those after it.
    strings: [u8; 2 * PATH_MAX],
    /// How many of those bytes are in use.
    length: usize,
}

/// The traced call that the running thread is in.
#[inline(always)]
pub fn current() -> Option<&'static mut Flight> {
    // SAFETY: the pointer is to the map's value, which only this thread changes or removes.
    FLIGHTS.get_ptr_mut(kernel::thread()).map(|flight| unsafe { &mut *flight })
}

/// The programs of one call.
macro_rules! traced {
    ($call:ident: $tracepoint:ident, $fentry:ident, $fexit:ident, $kprobe:ident) => {
        #[tracepoint]
        fn $tracepoint(ctx: TracePointContext) {
            enter(&ctx, syscall::$call, |at| word(&ctx, at));
        }

        #[fentry]
        fn $fentry(ctx: FEntryContext) {
            let registers = ctx.arg(0);
            enter(&ctx, syscall::$call, |at| kernel::argument(registers, at));
        }

        #[fexit]
        fn $fexit(ctx: FExitContext) {
            exit(&ctx, ctx.arg(1));
        }

        #[kprobe]
        fn $kprobe(ctx: ProbeContext) {
            let registers = kernel::argument(ctx.as_ptr() as u64, 0);
            enter(&ctx, syscall::$call, |at| kernel::argument(registers, at));
        }
    };
}

traced!(MOUNT: enter_mount, before_mount, after_mount, probe_mount);
traced!(UMOUNT: enter_umount, before_umount, after_umount, probe_umount);
traced!(MOVE_MOUNT: enter_move_mount, before_move_mount, after_move_mount, probe_move_mount);
traced!(MOUNT_SETATTR: enter_mount_setattr, before_mount_setattr, after_mount_setattr, probe_mount_setattr);
traced!(FSCONFIG: enter_fsconfig, before_fsconfig, after_fsconfig, probe_fsconfig);
traced!(PIVOT_ROOT: enter_pivot_root, before_pivot_root, after_pivot_root, probe_pivot_root);
traced!(FSOPEN: enter_fsopen, before_fsopen, after_fsopen, probe_fsopen);
traced!(FSPICK: enter_fspick, before_fspick, after_fspick, probe_fspick);
traced!(FSMOUNT: enter_fsmount, before_fsmount, after_fsmount, probe_fsmount);
traced!(OPEN_TREE: enter_open_tree, before_open_tree, after_open_tree, probe_open_tree);

/// The tracepoint on the return of any of the calls.
#[tracepoint]
fn exit_call(ctx: TracePointContext) {
    exit(&ctx, word(&ctx, 0).cast_signed());
}

/// The kretprobe on the return of any of the calls.
#[kretprobe]
fn probe_return(ctx: RetProbeContext) {
    exit(&ctx, kernel::result(ctx.as_ptr() as u64));
}

/// A call's target path, its flags and the rest, from its arguments by their numbers.
#[inline(always)]
fn arguments(syscall: u32, word: impl Fn(usize) -> u64) -> (u64, u64, Details) {
    // The upper half of an `int`'s register is undefined.
    let int = |at| word(at) & 0xffff_ffff;
    let none = Details::default();
    let on_descriptor = Details { descriptor: int(0) + 1, ..none };
    match syscall {
        syscall::MOUNT => {
            (word(1), word(3), Details { source: word(0), name: word(2), options: word(4), ..none })
        }
        syscall::UMOUNT => (word(0), int(1), none),
        syscall::MOVE_MOUNT => (word(3), int(4), Details { source: word(1), ..on_descriptor }),
        syscall::MOUNT_SETATTR => {
            (word(1), int(2), Details { attributes: word(3), ..on_descriptor })
        }
        syscall::FSCONFIG => {
            let options = if int(1) == FSCONFIG_SET_BINARY { 0 } else { word(3) };
            (0, int(1), Details { name: word(2), options, ..on_descriptor })
        }
        syscall::FSOPEN => (0, int(1), Details { name: word(0), ..none }),
        syscall::FSMOUNT => (0, int(1), Details { attributes: int(2), ..on_descriptor }),
        syscall::FSPICK | syscall::OPEN_TREE => (word(1), int(2), on_descriptor),
        _ => (word(0), 0, none),
    }
}

#[inline(always)]
fn enter(ctx: &impl EbpfContext, syscall: u32, word: impl Fn(usize) -> u64) {
    let (path, flags, details) = arguments(syscall, word);
    let greets = syscall == syscall::UMOUNT && flags == u64::from(GREETING);
    match Namespace::watched() {
        Some(watched) if !greets => {
            let (actor, generation) = (Task::current().actor(syscall), watched.generation());
            let (subject, hooks, named) = (0, 0, 0);
            let flight = Flight { actor, path, flags, details, subject, generation, hooks, named };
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
    finish(flight, result);
    if FLIGHTS.remove(kernel::thread()).is_err() {
        warn!(ctx, "cannot forget the finished call of thread {}", kernel::thread());
    }
}

/// Reports a call that may concern the watched namespace, one that the settings ask for, or one
/// that failed anywhere: a driver's failed unmount happens in the driver's own namespace.
#[inline(always)]
fn finish(flight: &Flight, result: i64) {
    let Some(watched) = Namespace::watched() else { return };
    let errno = if result < 0 { result.unsigned_abs() as u32 } else { 0 };
    let only_prepares =
        flight.opens() || flight.actor.syscall == syscall::FSCONFIG && !flight.reconfigures();
    // Anybody can make such calls without end, and they change nothing that is watched.
    let is_refused = errno == EPERM || errno != 0 && flight.actor.uid != 0;
    let is_unprivileged = (flight.actor.confined != 0 || is_refused) && flight.named == 0;
    let overlapped = watched.generation() != flight.generation;
    let is_needed = !only_prepares
        && !is_unprivileged
        && (flight.actor.inside != 0
            || flight.named != 0
            || errno == 0 && (overlapped || flight.reconfigures()));
    let is_wanted = errno != 0
        || match setting!(reported) as u32 {
            reported::CHANGES => false,
            reported::PREPARATIONS => {
                // Without this flag the call is like `open`, and takes no privilege.
                let only_looks = flight.actor.syscall == syscall::OPEN_TREE
                    && flight.flags & OPEN_TREE_CLONE == 0;
                !is_unprivileged
                    && !only_looks
                    && (only_prepares || flight.actor.syscall == syscall::MOUNT_SETATTR)
            }
            _ => true,
        };
    if !is_needed
        && (!is_wanted || is_unprivileged && !report::admit_unprivileged(flight.actor.began))
    {
        return;
    }
    let Some(record) = SCRATCH.get_ptr_mut(flight.actor.syscall) else { return };
    // SAFETY: the pointer is to this CPU's value for this call, and no program nests in itself.
    let record = unsafe { &mut *record };
    let call = &mut record.call;
    call.kind =
        if is_needed || errno != 0 && !flight.opens() { kind::CALL } else { kind::OTHER_CALL };
    (call.errno, call.overlapped, call.result) = (errno, overlapped.into(), result as u32);
    // SAFETY: the helper takes no arguments.
    (call.time, call.flight) = (unsafe { bpf_ktime_get_ns() }, *flight);
    let bytes = record.read_arguments(flight);
    if is_needed { report::send::<[u8]>(bytes) } else { report::offer(bytes) }
}

impl CallWithStrings {
    /// Reads what the call's arguments point to, and returns the whole record. On entry, their
    /// pages may not have been faulted in.
    #[inline(always)]
    fn read_arguments(&mut self, flight: &Flight) -> &[u8] {
        let Details { source, name, options, attributes, .. } = flight.details;
        self.call.attributes = [attributes, 0, 0];
        if flight.actor.syscall == syscall::MOUNT_SETATTR {
            // SAFETY: the helper checks the address, and any bytes are integers.
            let read = unsafe { bpf_probe_read_user(attributes as *const [u64; 3]) };
            self.call.attributes = read.unwrap_or_default();
        }
        self.length = 0;
        for address in [flight.path, source, name, options] {
            // The verifier would follow each value of a sum that stayed in a register.
            // SAFETY: this reads a field of the map's value.
            let length = unsafe { (&raw const self.length).read_volatile() };
            if length > PATH_MAX {
                break;
            }
            // SAFETY: the helper checks the address, and a whole string fits after `length`.
            let size = unsafe {
                let to = self.strings.as_mut_ptr().add(length);
                *to = 0;
                bpf_probe_read_user_str(to.cast(), PATH_MAX as u32, address as _)
            };
            self.length = length + size.max(1) as usize;
        }
        // SAFETY: as above.
        let length = unsafe { (&raw const self.length).read_volatile() }.min(2 * PATH_MAX);
        // SAFETY: that many bytes are within the record, which has no padding.
        unsafe {
            core::slice::from_raw_parts((&raw const *self).cast(), size_of::<Call>() + length)
        }
    }
}

/// The call's argument number `index`, or on return its result.
#[inline(always)]
fn word(ctx: &TracePointContext, index: usize) -> u64 {
    const AFTER_HEADER_AND_NUMBER: usize = 16;
    kernel::read(ctx.as_ptr() as u64 + (AFTER_HEADER_AND_NUMBER + 8 * index) as u64)
}
