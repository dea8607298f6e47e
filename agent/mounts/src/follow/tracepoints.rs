//! Follows the kernel without hooks: a burst of calls costs one fetch of the whole table.

use std::collections::HashMap;

use super::attribution::Attribution;
use super::calls::{collect, hand_over};
use super::index::Index;
use super::sweep::Sweep;
use crate::bpf::BpfPrograms;
use crate::cache::{Cache, Progress};
use crate::statmount::Statmount;
use crate::{Change, Error, Update};

/// Fetches the table with listmount and statmount, whose ids tell a new mount from an old one.
pub(crate) struct Scanner {
    pub(super) statmount: Statmount,
    index: Index,
}

impl Scanner {
    pub(super) fn new(statmount: Statmount) -> Self {
        Self { statmount, index: Index::default() }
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
    programs: &mut BpfPrograms,
    scanner: Option<&mut Scanner>,
    cache: &mut Cache,
) -> Result<Progress, Error> {
    let mut calls = std::mem::take(&mut cache.unscanned);
    let mut more = collect(programs, cache, &mut calls)?;
    let changes = match scanner {
        Some(scanner) => scanner.refresh(cache)?,
        None => cache.refresh()?,
    };
    if !changes.is_empty() {
        // A change shows before its call returns.
        let (in_flight, scanned) = (programs.in_flight(), calls.len());
        let mut updates =
            Vec::from_iter(changes.into_iter().map(|change| Update { change, cause: None }));
        // A call that returns as its path is being read is in the second round.
        for _ in 0..2 {
            more = collect(programs, cache, &mut calls)?;
            Attribution::new(&calls, &in_flight, &mut cache.attributed)
                .attribute(&mut updates, &[]);
        }
        cache.updates.extend(updates);
        cache.unscanned = calls.split_off(scanned);
        more |= !cache.unscanned.is_empty();
    }
    hand_over(calls, cache);
    Ok(if more || cache.resync_reason.is_some() { Progress::Behind } else { Progress::Settled })
}
