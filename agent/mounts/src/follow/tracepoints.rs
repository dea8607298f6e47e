//! Follows the kernel without hooks: a burst of calls costs one fetch of the whole table.
//!
//! Nothing here says which call made which change, so a cause is given only where the path, or the
//! lack of any other candidate, tells.

use std::collections::HashMap;
use std::path::Path;

use mountwarden_ebpf_events::{Flight, kind};

use super::Progress;
use super::calls::{collect, hand_over};
use super::index::Index;
use super::sweep::Sweep;
use crate::cache::Cache;
use crate::probes::{Probes, Returned, cause};
use crate::statmount::Statmount;
use crate::{Cause, Change, Error, PendingCall, Update};

/// Fetches the table with listmount and statmount, whose ids tell a new mount from an old one.
pub(crate) struct Scanner {
    statmount: Statmount,
    index: Index,
}

impl Scanner {
    pub(super) fn new(statmount: Statmount) -> Self {
        Self { statmount, index: Index::default() }
    }

    pub(super) fn statmount_calls(&self) -> u64 {
        self.statmount.calls()
    }

    /// As [`Cache::refresh`].
    fn refresh(&mut self, cache: &mut Cache) -> Result<Vec<Change>, Error> {
        if !cache.is_stale()? {
            return Ok(Vec::new());
        }
        let earlier = cache.updates.len();
        Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new()).visit_all()?;
        cache.resynced();
        Ok(cache.updates.drain(earlier..).map(|update| update.change).collect())
    }
}

pub(super) fn catch_up(
    probes: &mut Probes,
    scanner: Option<&mut Scanner>,
    cache: &mut Cache,
) -> Result<Progress, Error> {
    let mut calls = std::mem::take(&mut cache.unscanned);
    let mut more = collect(probes, cache, &mut calls)?;
    let changes = match scanner {
        Some(scanner) => scanner.refresh(cache)?,
        None => cache.refresh()?,
    };
    if !changes.is_empty() {
        // A change shows before its call returns.
        let (flights, scanned) = (probes.flights(), calls.len());
        let mut updates =
            Vec::from_iter(changes.into_iter().map(|change| Update { change, cause: None }));
        // A call that returns as its path is being read is in the second round.
        for _ in 0..2 {
            more = collect(probes, cache, &mut calls)?;
            blame(&mut updates, &calls, &flights);
        }
        cache.updates.extend(updates);
        cache.unscanned = calls.split_off(scanned);
        more |= !cache.unscanned.is_empty();
    }
    hand_over(calls, cache);
    Ok(if more || cache.doubt.is_some() { Progress::Behind } else { Progress::Settled })
}

/// Gives each update that has no cause the call that must have made it, if that can be told.
pub(super) fn blame(updates: &mut [Update], calls: &[Returned], flights: &[Flight]) {
    let mut by_path: HashMap<&Path, Vec<&Flight>> = HashMap::new();
    for call in calls.iter().rev().filter(|call| call.wire.errno == 0) {
        by_path.entry(&call.path).or_default().push(&call.wire.flight);
    }
    for update in updates.iter_mut().filter(|update| update.cause.is_none()) {
        let named = by_path.get(&*update.change.mount().target).map(Vec::as_slice);
        update.cause = suspect(&update.change, named.unwrap_or_default(), calls, flights);
    }
}

/// `named` are the calls that named the mount's own path, newest first.
fn suspect(
    change: &Change,
    named: &[&Flight],
    calls: &[Returned],
    flights: &[Flight],
) -> Option<Cause> {
    let able = |flight: &&Flight| {
        flight.expected_hooks()
            & match change {
                Change::Added(_) => kind::ATTACHED,
                Change::Removed(_) => kind::REMOVED,
                Change::Changed { old, new } if old.target != new.target => kind::ATTACHED,
                Change::Changed { .. } => kind::CHANGING | kind::FILESYSTEM | kind::PROPAGATION,
            }
            != 0
    };
    let succeeded = || calls.iter().filter(|call| call.wire.errno == 0);
    let target: &Path = &change.mount().target;
    if let Some(flight) = named.iter().copied().find(able) {
        return Some(cause(&flight.actor));
    }
    sole(succeeded().map(|call| &call.wire.flight).chain(flights).filter(able)).or_else(|| {
        let near =
            |call: &&Returned| call.wire.flight.actor.inside != 0 || call.wire.overlapped != 0;
        let returned = succeeded().filter(near).filter(|call| leads_to(&call.path, target));
        let pending = flights.iter().filter(able).filter(|&&flight| {
            PendingCall::from(flight).read_path().is_some_and(|path| leads_to(&path, target))
        });
        sole(returned.map(|call| &call.wire.flight).filter(able).chain(pending))
    })
}

/// The caller, if all these calls have the same.
fn sole<'a>(flights: impl Iterator<Item = &'a Flight>) -> Option<Cause> {
    let mut causes = flights.map(|flight| cause(&flight.actor));
    let who = |cause: &Cause| (cause.pid, cause.comm.clone(), cause.syscall);
    causes.next().filter(|first| causes.all(|other| who(&other) == who(first)))
}

/// Whether a call's path, which may be relative, can name `target` or a directory above it.
fn leads_to(path: &Path, target: &Path) -> bool {
    let path = path.strip_prefix(".").unwrap_or(path);
    path.file_name().is_some() && target.ancestors().any(|above| above.ends_with(path))
}
