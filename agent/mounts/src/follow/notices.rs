//! Follows the kernel through fanotify, which names each mount that comes, goes or moves, and the
//! thread that did it. eBPF adds that thread's call, and tells of the remounts that fanotify leaves out.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use mountwarden_ebpf_events::{Flight, kind};
use nix::time::{ClockId, clock_gettime};

use super::Progress;
use super::calls::{collect, hand_over};
use super::index::Index;
use super::sweep::Sweep;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::fanotify::{Fanotify, Notice};
use crate::probes::{Probes, Returned, cause};
use crate::statmount::Statmount;
use crate::{Change, Error, Update};

/// A call that has run for longer than this is not taken to explain a wake-up, or one that hangs
/// would explain them all.
const RECENT: Duration = Duration::from_millis(250);

pub(crate) struct Notified {
    fanotify: Fanotify,
    pub(super) statmount: Statmount,
    pub(super) index: Index,
    /// mountinfo has woken, and no notice has explained that yet. The wake-up comes first.
    unexplained: bool,
    /// When each thread began the call in flight that has had its changes.
    claimed: HashMap<u32, u64>,
}

impl Notified {
    pub(super) fn new(fanotify: Fanotify, statmount: Statmount) -> Self {
        let (index, claimed) = Default::default();
        Self { fanotify, statmount, index, unexplained: false, claimed }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.fanotify.as_fd()
    }

    pub(super) fn catch_up(
        &mut self,
        probes: &mut Probes,
        cache: &mut Cache,
    ) -> Result<Progress, Error> {
        // The calls come first, so that each one's notices are among those that are read next.
        let mut calls = mem::take(&mut cache.unscanned);
        let mut more = collect(probes, cache, &mut calls)?;
        let mut notices = self.fanotify.read()?;
        self.unexplained |= cache.mountinfo.take_notice()?;
        if self.unexplained && notices.list.is_empty() && !notices.gap && !is_call_running(probes) {
            notices = self.fanotify.read()?;
            notices.list.is_empty().then(|| cache.distrust(Reason::Unexplained));
        }
        self.unexplained &= notices.list.is_empty();
        notices.gap.then(|| cache.distrust(Reason::Overflow));

        let (first, scanned) = (cache.updates.len(), calls.len());
        let origins = self.apply(&notices.list, cache)?;
        self.blame(cache.updates[first..].iter_mut().zip(&origins), &calls, &[]);
        if cache.updates[first..].iter().any(|update| update.cause.is_none()) {
            // A change shows before its call returns, which it may do at any moment.
            let flights = probes.flights_of(origins.iter().map(|notice| notice.thread));
            more = collect(probes, cache, &mut calls)?;
            self.blame(cache.updates[first..].iter_mut().zip(&origins), &calls, &flights);
            // Threads outside the watcher's PID namespace have no number, so only paths tell.
            if origins.iter().any(|notice| notice.thread == 0) {
                super::tracepoints::blame(&mut cache.updates[first..], &calls, &flights);
            }
        }
        if cache.doubt.is_some() {
            self.resync(cache, &calls)?;
        }
        cache.unscanned = calls.split_off(scanned);
        calls.iter().for_each(|call| _ = self.claimed.remove(&call.wire.flight.actor.tid));
        hand_over(calls, cache);
        let behind = more || notices.more || !cache.unscanned.is_empty();
        Ok(if behind { Progress::Behind } else { Progress::Settled })
    }

    /// Returns the notice behind each update that it makes.
    fn apply(&mut self, notices: &[Notice], cache: &mut Cache) -> Result<Vec<Notice>, Error> {
        let first = cache.updates.len();
        let mut sweep = Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new());
        let mut origins = Vec::new();
        let removed = notices.iter().filter(|notice| notice.kind == kind::REMOVED);
        sweep.take_as_gone(removed.map(|notice| notice.mount));
        for &notice in notices {
            let mounts = match notice.kind {
                kind::ATTACHED => sweep.index().subtree(notice.mount),
                _ => vec![notice.mount],
            };
            sweep.visit(mounts, None)?;
            // A peer group may have gone with it, which gives its slaves another master.
            let groups = sweep.updates()[first + origins.len()..].iter().filter_map(group_left);
            let slaves = groups.flat_map(|group| sweep.index().slaves_of(group)).collect();
            sweep.visit(slaves, None)?;
            origins.resize(sweep.updates().len() - first, notice);
        }
        Ok(origins)
    }

    /// Finds each update's call among its thread's: the one that named its path, or else the last.
    fn blame<'a>(
        &mut self,
        updates: impl Iterator<Item = (&'a mut Update, &'a Notice)>,
        calls: &[Returned],
        flights: &[Flight],
    ) {
        let mut candidates: HashMap<(u32, u32, Option<&Path>), &Flight> = HashMap::new();
        let is_new = |it: &Flight| self.claimed.get(&it.actor.tid) != Some(&it.actor.began);
        let key = |flight: &Flight, path| (flight.actor.tid, flight.expected_hooks(), path);
        candidates.extend(flights.iter().map(|flight| (key(flight, None), flight)));
        for call in calls.iter().filter(|it| it.wire.errno == 0 && is_new(&it.wire.flight)) {
            let flight = &call.wire.flight;
            candidates.extend([None, Some(&*call.path)].map(|path| (key(flight, path), flight)));
        }
        let running: HashSet<_> = flights.iter().map(|flight| flight.actor.began).collect();
        for (update, notice) in updates.filter(|(update, _)| update.cause.is_none()) {
            let deed = if notice.kind == kind::REMOVED { kind::REMOVED } else { kind::ATTACHED };
            let paths = [Some(&*update.change.mount().target), None];
            let found = paths.iter().find_map(|&path| candidates.get(&(notice.thread, deed, path)));
            if let Some(Flight { actor, .. }) = found.filter(|_| notice.thread != 0) {
                update.cause = Some(cause(actor));
                running.contains(&actor.began).then(|| self.claimed.insert(actor.tid, actor.began));
            }
        }
    }

    fn resync(&mut self, cache: &mut Cache, calls: &[Returned]) -> Result<(), Error> {
        let first = cache.updates.len();
        // What it sweeps up may have been announced already.
        cache.mountinfo.take_notice()?;
        Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new()).visit_all()?;
        super::tracepoints::blame(&mut cache.updates[first..], calls, &[]);
        (self.unexplained, self.claimed) = Default::default();
        cache.resynced();
        Ok(())
    }
}

/// Whether a call has just begun. If it changes the table, its return wakes the watcher.
fn is_call_running(probes: &Probes) -> bool {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    probes.flights().iter().any(|it| Duration::from_nanos(it.actor.began) + RECENT > now)
}

fn group_left(update: &Update) -> Option<u64> {
    let Change::Removed(mount) = &update.change else { return None };
    mount.propagation.shared
}
