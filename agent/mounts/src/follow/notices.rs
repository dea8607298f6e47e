//! Follows the kernel through fanotify, which names each mount that comes, goes or moves, and the
//! thread that did it. eBPF adds that thread's call, and tells of the remounts that fanotify leaves out.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mountwarden_ebpf_events::kind;
use nix::time::{ClockId, clock_gettime};

use super::Progress;
use super::blame::Lineup;
use super::calls::{collect, hand_over};
use super::index::Index;
use super::sweep::Sweep;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::fanotify::{Fanotify, Notice};
use crate::probes::{Probes, Returned, id};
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
}

impl Notified {
    pub(super) fn new(fanotify: Fanotify, statmount: Statmount) -> Self {
        Self { fanotify, statmount, index: Index::default(), unexplained: false }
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
        if cache.doubt.is_some() {
            self.resync(cache)?;
        }
        if cache.updates.len() > first {
            let mut flights = Vec::new();
            if !is_plain(&notices.list, &cache.updates[first..], &calls, cache) {
                // A change shows before its call returns, which it may do at any moment.
                let swept = origins.len() < cache.updates.len() - first;
                let threads = origins.iter().map(|notice| notice.thread);
                flights = if swept { probes.flights() } else { probes.flights_of(threads) };
                more = collect(probes, cache, &mut calls)?;
            }
            let updates = &mut cache.updates[first..];
            Lineup::new(&calls, &flights, &mut cache.served).blame(updates, &origins);
        }
        cache.unscanned = calls.split_off(scanned);
        hand_over(calls, cache);
        let behind = more || notices.more || !cache.unscanned.is_empty() || cache.doubt.is_some();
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

    fn resync(&mut self, cache: &mut Cache) -> Result<(), Error> {
        // What it sweeps up may have been announced already.
        cache.mountinfo.take_notice()?;
        Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new()).visit_all()?;
        self.unexplained = false;
        cache.resynced();
        Ok(())
    }
}

/// Whether all the news is one change, and the call that named it. Then no other need be looked for.
fn is_plain(notices: &[Notice], updates: &[Update], calls: &[Returned], cache: &Cache) -> bool {
    let ([notice], [update], [Returned { wire, path }]) = (notices, updates, calls) else {
        return false;
    };
    (wire.errno, wire.flight.actor.tid, path) == (0, notice.thread, &update.change.mount().target)
        && !cache.served.contains(&id(&wire.flight))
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
