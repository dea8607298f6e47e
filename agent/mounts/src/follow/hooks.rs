//! Follows the kernel through the hooks: each names a mount, and statmount describes it.
//!
//! A hook can be silent, where the compiler inlined its function. Three checks catch that, and
//! each leads to a resync: a successful call must have passed its hook, a wake-up on mountinfo must
//! have an event, and the table must grow and shrink as the kernel's own count does.

use std::collections::{HashMap, HashSet};

use mountwarden_ebpf_events::{Actor, Mark, kind, syscall};

use super::Progress;
use super::index::Index;
use super::sweep::Sweep;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::probes::{Probes, Record, Returned, cause};
use crate::statmount::{Statmount, Unique};
use crate::{Cause, Error};

/// The first round is the barrier. The others look for a quiet moment to run the checks in.
const ROUNDS: usize = 3;

#[derive(Debug)]
pub(crate) struct Hooks {
    pub(super) statmount: Statmount,
    pub(super) index: Index,
    /// Whether the last round had events. A hook runs before the wake-up that it explains.
    had_events: bool,
    /// The threads that are setting a mount's options. Their wake-up comes before their event.
    changing: HashSet<u32>,
    /// Whether options are being set by a call whose return is not traced: a 32-bit program's.
    untraced: bool,
    /// How many of the kernel's mounts the table does not show, being outside our root.
    hidden: Option<u64>,
}

impl Hooks {
    pub(super) fn new(statmount: Statmount) -> Self {
        let (index, changing) = Default::default();
        Self { statmount, index, had_events: false, changing, untraced: false, hidden: None }
    }

    pub(super) fn catch_up(
        &mut self,
        probes: &mut Probes,
        cache: &mut Cache,
    ) -> Result<Progress, Error> {
        for _ in 0..ROUNDS {
            if self.round(probes, cache)? == Progress::Settled {
                return Ok(Progress::Settled);
            }
        }
        Ok(Progress::Behind)
    }

    fn round(&mut self, probes: &mut Probes, cache: &mut Cache) -> Result<Progress, Error> {
        let woken = cache.mountinfo.take_notice()?;
        let (census, batch) = (probes.census()?, probes.drain()?);
        if batch.gap {
            cache.distrust(Reason::Overflow);
        }
        let expected = self.had_events || !self.changing.is_empty();
        let was_untraced = self.untraced;
        self.had_events = self.apply(batch.records, cache)?;

        if woken && self.untraced {
            cache.distrust(Reason::Unnamed);
            self.untraced = !was_untraced;
        }
        if woken && !expected && !self.had_events && self.changing.is_empty() {
            cache.distrust(Reason::Unexplained);
        }
        if !self.had_events && cache.doubt.is_none() {
            self.audit(census, cache);
        }
        if cache.doubt.is_some() {
            self.resync(cache)?;
            return Ok(Progress::Behind);
        }
        Ok(if self.had_events || batch.more { Progress::Behind } else { Progress::Settled })
    }

    /// Returns whether any record concerned the table.
    fn apply(&mut self, records: Vec<Record>, cache: &mut Cache) -> Result<bool, Error> {
        let mut sweep = Sweep::new(&mut self.statmount, &mut self.index, cache, removers(&records));
        for record in &records {
            let (mounts, actor) = named_by(record, sweep.index());
            if !mounts.is_empty() {
                sweep.visit(mounts, Some(&cause(actor)))?;
            }
        }
        let looked = sweep.looked();
        for record in records {
            match record {
                Record::Mark(mark) => self.note_mark(&mark),
                Record::Call(call) => self.note_call(call, cache),
            }
        }
        Ok(looked)
    }

    fn note_mark(&mut self, mark: &Mark) {
        match (mark.kind, mark.actor.syscall) {
            (kind::CHANGING, syscall::NONE) => self.untraced = true,
            (kind::CHANGING, _) => drop(self.changing.insert(mark.actor.thread)),
            _ => {}
        }
    }

    fn note_call(&mut self, call: Returned, cache: &mut Cache) {
        let (flight, failed) = (call.wire.flight, call.wire.errno != 0);
        let inside = flight.actor.inside != 0;
        self.changing.remove(&flight.actor.thread);
        let unhooked = flight.expected_hooks() & !flight.hooks != 0;
        // No hook covers `mount_setattr`, but mostly it prepares a tree that is attached nowhere.
        let detached = flight.actor.syscall == syscall::MOUNT_SETATTR && call.wire.overlapped == 0;
        if unhooked && !detached && !failed && (inside || flight.reconfigures()) {
            cache.distrust(Reason::Unnamed);
        }
        if inside || failed || flight.named != 0 {
            cache.keep_call(call.into());
        }
    }

    /// Sound only in a round without events: then the census and the table are of one moment.
    fn audit(&mut self, census: u64, cache: &mut Cache) {
        let hidden = census.wrapping_sub(cache.table.len() as u64);
        if *self.hidden.get_or_insert(hidden) != hidden {
            cache.distrust(Reason::Unexplained);
        }
    }

    fn resync(&mut self, cache: &mut Cache) -> Result<(), Error> {
        if cache.doubt == Some(Reason::Overflow) {
            // Their returns may be among what was dropped.
            self.changing.clear();
        }
        Sweep::new(&mut self.statmount, &mut self.index, cache, HashMap::new()).visit_all()?;
        cache.resynced();
        self.hidden = None;
        Ok(())
    }
}

fn removers(records: &[Record]) -> HashMap<Unique, Cause> {
    let removal = |record: &Record| match record {
        Record::Mark(mark) if mark.kind == kind::REMOVED => {
            Some((Unique(mark.subject), cause(&mark.actor)))
        }
        _ => None,
    };
    records.iter().filter_map(removal).collect()
}

/// The mounts that a record says to look at, and who is behind it.
fn named_by<'a>(record: &'a Record, index: &Index) -> (Vec<Unique>, &'a Actor) {
    match record {
        Record::Mark(Mark { kind, subject, actor, .. }) => {
            let mounts = match *kind {
                kind::CHANGING if actor.syscall != syscall::NONE => Vec::new(),
                kind::ATTACHED => index.subtree(Unique(*subject)),
                kind::FILESYSTEM => index.on_device(device(*subject)).collect(),
                kind::GROUP => index.slaves_of(*subject).collect(),
                _ => vec![Unique(*subject)],
            };
            (mounts, actor)
        }
        Record::Call(call) => {
            let flight = &call.wire.flight;
            let mounts = (flight.subject != 0).then_some(Unique(flight.subject));
            (Vec::from_iter(mounts), &flight.actor)
        }
    }
}

/// Splits a `dev_t` as the kernel keeps it, which differs from userspace's.
fn device(number: u64) -> (u32, u32) {
    ((number >> 20) as u32, (number & 0xf_ffff) as u32)
}
