//! The ring buffer, and the count of what does not get into it.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray, RingBuf};
use mountwarden_ebpf_events::Losses;

/// The loader sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[map]
static LOSSES: PerCpuArray<Losses> = PerCpuArray::with_max_entries(1, 0);

/// How many failed calls of unprivileged callers are reported in each period of nanoseconds.
const BUDGET: u64 = 4096;
const PERIOD: u64 = 10_000_000_000;

/// The number of the current period, and how many of those calls it has had.
#[map]
static SPENT: Array<[u64; 2]> = Array::with_max_entries(1, 0);

/// Whether a failed call of an unprivileged caller may be reported. If not, it is counted. CPUs that
/// race here let a few more through.
#[inline(always)]
pub fn admit_unprivileged(now: u64) -> bool {
    let Some(spent) = SPENT.get_ptr_mut(0) else { return false };
    // SAFETY: the pointer is to the map's value.
    let [period, calls] = unsafe { &mut *spent };
    if *period < now / PERIOD {
        (*period, *calls) = (now / PERIOD, 0);
    }
    *calls += 1;
    let is_admitted = *calls <= BUDGET;
    if !is_admitted {
        count(|losses| losses.skipped += 1);
    }
    is_admitted
}

/// Sends a record that the table depends on.
#[inline(always)]
pub fn send<T: ?Sized>(record: &T) {
    if EVENTS.output::<T>(record, 0).is_err() {
        count_dropped();
    }
}

/// Sends a record only while half the ring is free, so that it never crowds out a needed one.
#[inline(always)]
pub fn offer(record: &[u8]) {
    let roomy = EVENTS.query(BPF_RB_AVAIL_DATA.into()) < EVENTS.query(BPF_RB_RING_SIZE.into()) / 2;
    if !roomy || EVENTS.output::<[u8]>(record, 0).is_err() {
        count(|losses| losses.skipped += 1);
    }
}

/// Tells the watcher that it has missed something.
#[inline(always)]
pub fn count_dropped() {
    count(|losses| losses.dropped += 1);
}

#[inline(always)]
fn count(add: impl FnOnce(&mut Losses)) {
    if let Some(losses) = LOSSES.get_ptr_mut(0) {
        // SAFETY: the pointer is to this CPU's value.
        add(unsafe { &mut *losses });
    }
}
