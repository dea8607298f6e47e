//! The calls that eBPF reports, for the ways of following that have no hooks.

use mountwarden_ebpf_events::{kind, syscall};

use crate::Error;
use crate::bpf::{BpfPrograms, Record, ReturnedCall, id};
use crate::cache::Cache;
use crate::counters::Reason;

const MOVE_MOUNT_SET_GROUP: u64 = 0x100;
/// The programs keep no more calls in flight than this.
const MAX_IN_FLIGHT: usize = 4096;

/// Collects the calls that have returned, and returns whether there are more.
pub(super) fn collect(
    programs: &mut BpfPrograms,
    cache: &mut Cache,
    calls: &mut Vec<ReturnedCall>,
) -> Result<bool, Error> {
    let batch = programs.drain()?;
    if batch.gap {
        cache.request_resync(Reason::Overflow);
    }
    for record in batch.records {
        let Record::Call(call) = record else { continue };
        if may_change_in_place(&call) {
            cache.request_resync(Reason::Refresh);
        }
        calls.push(*call);
    }
    Ok(batch.more)
}

/// Whether a call may have changed a mount that neither came, went nor moved.
fn may_change_in_place(call: &ReturnedCall) -> bool {
    let (flight, woke) = (&call.wire.flight, call.wire.overlapped != 0);
    let harmless = match flight.actor.syscall {
        // Mostly it prepares a tree that is attached nowhere.
        syscall::MOUNT_SETATTR => !woke,
        syscall::MOVE_MOUNT if flight.flags & MOVE_MOUNT_SET_GROUP != 0 => false,
        _ => woke && matches!(flight.expected_hooks(), kind::ATTACHED | kind::REMOVED),
    };
    call.wire.errno == 0 && (flight.reconfigures() || (flight.actor.inside != 0 && !harmless))
}

/// Keeps the calls that may concern the watcher's owner.
pub(super) fn hand_over(calls: Vec<ReturnedCall>, cache: &mut Cache) {
    for call in calls {
        cache.attributed.remove(&id(&call.wire.flight));
        let wire = &call.wire;
        if wire.flight.actor.inside != 0
            || wire.errno != 0
            || wire.overlapped != 0
            || wire.flight.reconfigures()
        {
            cache.keep_call(call.into());
        }
    }
    // Calls whose return was lost would otherwise stay in the set for ever.
    if cache.attributed.len() > MAX_IN_FLIGHT + cache.unscanned.len() {
        cache.attributed.clear();
    }
}
