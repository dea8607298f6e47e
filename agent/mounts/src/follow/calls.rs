//! The calls that eBPF reports, for the ways of following that have no hooks.

use mountwarden_ebpf_events::{kind, syscall};

use crate::Error;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::probes::{Probes, Record, Returned, id};

const MOVE_MOUNT_SET_GROUP: u64 = 0x100;
/// The programs keep no more calls in flight than this.
const MOST_FLIGHTS: usize = 4096;

/// Takes the calls so far, and returns whether there are more.
pub(super) fn collect(
    probes: &mut Probes,
    cache: &mut Cache,
    calls: &mut Vec<Returned>,
) -> Result<bool, Error> {
    let batch = probes.drain()?;
    if batch.gap {
        cache.distrust(Reason::Overflow);
    }
    for record in batch.records {
        let Record::Call(call) = record else { continue };
        if may_change_in_place(&call) {
            cache.distrust(Reason::Refresh);
        }
        calls.push(call);
    }
    Ok(batch.more)
}

/// Whether a call may have changed a mount that neither came, went nor moved.
fn may_change_in_place(call: &Returned) -> bool {
    let (flight, woke) = (&call.wire.flight, call.wire.overlapped != 0);
    let harmless = match flight.actor.syscall {
        // Mostly it prepares a tree that is attached nowhere.
        syscall::MOUNT_SETATTR => !woke,
        syscall::MOVE_MOUNT if flight.flags & MOVE_MOUNT_SET_GROUP != 0 => false,
        _ => woke && matches!(flight.expected_hooks(), kind::ATTACHED | kind::REMOVED),
    };
    call.wire.errno == 0 && (flight.reconfigures() || (flight.actor.inside != 0 && !harmless))
}

/// Keeps those for the watcher's owner that may concern it.
pub(super) fn hand_over(calls: Vec<Returned>, cache: &mut Cache) {
    for call in calls {
        cache.served.remove(&id(&call.wire.flight));
        if call.wire.flight.actor.inside != 0 || call.wire.errno != 0 || call.wire.overlapped != 0 {
            cache.keep_call(call.into());
        }
    }
    // Those whose return was lost would stay for good.
    if cache.served.len() > MOST_FLIGHTS + cache.unscanned.len() {
        cache.served.clear();
    }
}
