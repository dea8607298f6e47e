//! Follows the kernel through fanotify, which names each mount that is attached, detached or moved,
//! and the thread that did it. eBPF adds that thread's call, and the remounts that fanotify omits.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mountwarden_ebpf_events::kind;
use nix::time::{ClockId, clock_gettime};

use super::attribution::Attribution;
use super::calls::{collect, hand_over};
use super::index::Index;
use super::sweep::Sweep;
use crate::bpf::{BpfPrograms, ReturnedCall, id};
use crate::cache::{Cache, Progress};
use crate::counters::Reason;
use crate::fanotify::{Fanotify, MountEvent};
use crate::statmount::Statmount;
use crate::{Change, Error, Update};

/// A call that has run for longer than this is not taken to explain a wake-up, or one that hangs
/// would explain them all.
const RECENT: Duration = Duration::from_millis(250);

pub(crate) struct FanotifyFollower {
    fanotify: Fanotify,
    pub(super) statmount: Statmount,
    pub(super) index: Index,
    /// mountinfo has signalled a change that no event has explained yet. The signal comes first.
    unexplained: bool,
}

impl FanotifyFollower {
    pub(super) fn new(fanotify: Fanotify, statmount: Statmount) -> Self {
        Self { fanotify, statmount, index: Index::default(), unexplained: false }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.fanotify.as_fd()
    }

    pub(super) fn catch_up(
        &mut self,
        programs: &mut BpfPrograms,
        cache: &mut Cache,
    ) -> Result<Progress, Error> {
        // The calls are read first, so that the events of each are among those that are read next.
        let mut calls = mem::take(&mut cache.unscanned);
        let mut more = collect(programs, cache, &mut calls)?;
        let mut events = self.fanotify.read()?;
        self.unexplained |= cache.mountinfo.take_change_signal()?;
        if self.unexplained && events.list.is_empty() && !events.gap && !is_call_running(programs) {
            events = self.fanotify.read()?;
            if events.list.is_empty() {
                cache.request_resync(Reason::Unexplained);
            }
        }
        self.unexplained &= events.list.is_empty();
        if events.gap {
            cache.request_resync(Reason::Overflow);
        }

        let (first, scanned) = (cache.updates.len(), calls.len());
        let origins = self.apply(&events.list, cache)?;
        if cache.resync_reason.is_some() {
            self.resync(cache)?;
        }
        if cache.updates.len() > first {
            let mut in_flight = Vec::new();
            if !is_plain(&events.list, &cache.updates[first..], &calls, cache) {
                // A change shows before its call returns, which it may do at any moment.
                let swept = origins.len() < cache.updates.len() - first;
                let threads = origins.iter().map(|event| event.thread);
                in_flight =
                    if swept { programs.in_flight() } else { programs.in_flight_of(threads) };
                more = collect(programs, cache, &mut calls)?;
            }
            let updates = &mut cache.updates[first..];
            Attribution::new(&calls, &in_flight, &mut cache.attributed)
                .attribute(updates, &origins);
        }
        cache.unscanned = calls.split_off(scanned);
        hand_over(calls, cache);
        let behind =
            more || events.more || !cache.unscanned.is_empty() || cache.resync_reason.is_some();
        Ok(if behind { Progress::Behind } else { Progress::Settled })
    }

    /// Applies the events, and returns the event behind each resulting update.
    fn apply(
        &mut self,
        events: &[MountEvent],
        cache: &mut Cache,
    ) -> Result<Vec<MountEvent>, Error> {
        let first = cache.updates.len();
        let mut sweep = Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new());
        let mut origins = Vec::new();
        let removed = events.iter().filter(|event| event.kind == kind::REMOVED);
        sweep.take_as_gone(removed.map(|event| event.mount));
        for &event in events {
            let mounts = match event.kind {
                kind::ATTACHED => sweep.index().subtree(event.mount),
                _ => vec![event.mount],
            };
            sweep.visit(mounts, None)?;
            // A peer group may have gone with it, which gives its slaves another master.
            let groups = sweep.updates()[first + origins.len()..].iter().filter_map(group_left);
            let slaves = groups.flat_map(|group| sweep.index().slaves_of(group)).collect();
            sweep.visit(slaves, None)?;
            origins.resize(sweep.updates().len() - first, event);
        }
        Ok(origins)
    }

    fn resync(&mut self, cache: &mut Cache) -> Result<(), Error> {
        // The resync covers any change that mountinfo has signalled so far.
        cache.mountinfo.take_change_signal()?;
        Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new()).visit_all()?;
        self.unexplained = false;
        cache.resynced();
        Ok(())
    }
}

/// Whether the batch is one change and the call that named it, so no other call need be found.
fn is_plain(
    events: &[MountEvent],
    updates: &[Update],
    calls: &[ReturnedCall],
    cache: &Cache,
) -> bool {
    let ([event], [update], [ReturnedCall { wire, path, .. }]) = (events, updates, calls) else {
        return false;
    };
    (wire.errno, wire.flight.actor.tid, path) == (0, event.thread, &update.change.mount().target)
        && !cache.attributed.contains(&id(&wire.flight))
}

/// Whether a call has just begun. If it changes the table, its return wakes the watcher.
fn is_call_running(programs: &BpfPrograms) -> bool {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    programs.in_flight().iter().any(|it| Duration::from_nanos(it.actor.began) + RECENT > now)
}

fn group_left(update: &Update) -> Option<u64> {
    let Change::Removed(mount) = &update.change else { return None };
    mount.propagation.shared
}
