//! Follows the kernel through the hooks: each names a mount, and statmount or a program
//! describes it.
//!
//! A hook can be silent, where the compiler inlined its function. Three checks catch that, and
//! each leads to a resync: a successful call must have passed its hook, a wake-up on mountinfo must
//! have an event, and the table must grow and shrink as the kernel's own count does.

use std::collections::{HashMap, HashSet};

use mountwarden_ebpf_events::{Actor, Mark, kind, syscall};

use super::index::Index;
use super::sweep::{Added, Sweep};
use crate::bpf::{BpfPrograms, Record, ReturnedCall, cause, device};
use crate::cache::{Cache, Progress};
use crate::counters::Reason;
use crate::describe::{Describe, UniqueId};
use crate::{Cause, Error, ReportedCalls, Update};

/// The first round is the barrier. The others look for a quiet moment to run the checks in.
const ROUNDS: usize = 3;

pub(crate) struct Hooks {
    pub(super) kernel: Box<dyn Describe>,
    pub(super) index: Index,
    /// Whether the last round had events. A hook may run before the wake-up that it explains.
    had_events: bool,
    /// The threads that are setting a mount's options. Their wake-up comes before their event.
    changing: HashSet<u32>,
    /// Whether options are being set by a call whose return is not traced: a 32-bit program's.
    untraced: bool,
    /// How many of the kernel's mounts the table does not show, being outside our root.
    hidden: Option<u64>,
    reported: ReportedCalls,
    /// The records that were taken from the ring to check the last batch, and are not applied yet.
    ahead: Vec<Record>,
    /// Whether records were dropped among those.
    has_gap_ahead: bool,
}

impl Hooks {
    pub(super) fn new(kernel: Box<dyn Describe>, reported: ReportedCalls) -> Self {
        let (index, changing, ahead, has_gap_ahead) = Default::default();
        Self {
            kernel,
            index,
            had_events: false,
            changing,
            untraced: false,
            hidden: None,
            reported,
            ahead,
            has_gap_ahead,
        }
    }

    pub(super) fn catch_up(
        &mut self,
        programs: &mut BpfPrograms,
        cache: &mut Cache,
    ) -> Result<Progress, Error> {
        for _ in 0..ROUNDS {
            if self.round(programs, cache)? == Progress::Settled {
                return Ok(Progress::Settled);
            }
        }
        Ok(Progress::Behind)
    }

    fn round(&mut self, programs: &mut BpfPrograms, cache: &mut Cache) -> Result<Progress, Error> {
        let woken = cache.mountinfo.take_change_signal()?;
        let mount_count = programs.mount_count()?;
        let expected = self.had_events || !self.changing.is_empty();
        let was_untraced = self.untraced;
        let mut more = self.apply_batch(programs, cache)?;
        if woken && !self.had_events {
            self.kernel.await_late_hooks()?;
            more = self.apply_batch(programs, cache)?;
        }

        if woken && self.untraced {
            cache.request_resync(Reason::Unnamed);
            self.untraced = !was_untraced;
        }
        if woken && !expected && !self.had_events && self.changing.is_empty() {
            cache.request_resync(Reason::Unexplained);
        }
        if !self.had_events && cache.resync_reason.is_none() {
            self.check_count(mount_count, cache);
        }
        if cache.resync_reason.is_some() {
            self.resync(cache)?;
            return Ok(Progress::Behind);
        }
        Ok(if self.had_events || more { Progress::Behind } else { Progress::Settled })
    }

    /// Applies the next batch of records, and returns whether there are more.
    fn apply_batch(
        &mut self,
        programs: &mut BpfPrograms,
        cache: &mut Cache,
    ) -> Result<bool, Error> {
        let more = self.take_records(programs)?;
        if std::mem::take(&mut self.has_gap_ahead) {
            cache.request_resync(Reason::Overflow);
        }
        let records = std::mem::take(&mut self.ahead);
        let added = self.apply(records, cache)?;
        if added.is_empty() {
            return Ok(more);
        }
        self.take_records(programs)?;
        correct_causes(&mut cache.updates, &added, &self.ahead);
        Ok(true)
    }

    /// Moves a batch from the ring to `ahead`, and returns whether there are more.
    fn take_records(&mut self, programs: &mut BpfPrograms) -> Result<bool, Error> {
        let batch = programs.drain()?;
        self.has_gap_ahead |= batch.gap;
        self.ahead.extend(batch.records);
        Ok(batch.more)
    }

    /// Notes whether any record concerned the table, and returns the mounts that were added.
    fn apply(&mut self, records: Vec<Record>, cache: &mut Cache) -> Result<Vec<Added>, Error> {
        let records = self.kernel.identify(records)?;
        let mut sweep = Sweep::new(&mut *self.kernel, &mut self.index, cache, removers(&records));
        for record in &records {
            let (mounts, actor) = named_by(record, sweep.index());
            if !mounts.is_empty() {
                sweep.visit(mounts, Some(&cause(actor)))?;
            }
        }
        self.had_events = sweep.looked();
        let added = sweep.added;
        for record in records {
            match record {
                Record::Hook(mark) => self.note_hook(&mark),
                Record::Call(call) => self.note_call(*call, cache),
            }
        }
        Ok(added)
    }

    fn note_hook(&mut self, mark: &Mark) {
        match (mark.kind, mark.actor.syscall) {
            (kind::CHANGING, syscall::NONE) => self.untraced = true,
            (kind::CHANGING, _) => drop(self.changing.insert(mark.actor.thread)),
            _ => {}
        }
    }

    fn note_call(&mut self, call: ReturnedCall, cache: &mut Cache) {
        let (flight, failed) = (call.wire.flight, call.wire.errno != 0);
        let inside = flight.actor.inside != 0;
        self.changing.remove(&flight.actor.thread);
        let unhooked = flight.expected_hooks() & !flight.hooks != 0;
        // No hook covers `mount_setattr`, but mostly it prepares a tree that is attached nowhere.
        let detached = flight.actor.syscall == syscall::MOUNT_SETATTR && call.wire.overlapped == 0;
        if unhooked && !detached && !failed && (inside || flight.reconfigures()) {
            cache.request_resync(Reason::Unnamed);
        }
        let is_asked_for = match self.reported {
            ReportedCalls::Changes => false,
            ReportedCalls::Preparations => {
                flight.reconfigures() || flight.actor.syscall == syscall::MOUNT_SETATTR
            }
            ReportedCalls::All => true,
        };
        if inside || failed || flight.named != 0 || is_asked_for {
            cache.keep_call(call.into());
        }
    }

    /// Compares the table's size with the kernel's count. Call it only in a round without events,
    /// when both are of the same moment.
    fn check_count(&mut self, mount_count: u64, cache: &mut Cache) {
        let hidden = mount_count.wrapping_sub(cache.table.len() as u64);
        if *self.hidden.get_or_insert(hidden) != hidden {
            cache.request_resync(Reason::Unexplained);
        }
    }

    fn resync(&mut self, cache: &mut Cache) -> Result<(), Error> {
        if cache.resync_reason == Some(Reason::Overflow) {
            // The returns of these calls may be among the dropped events.
            self.changing.clear();
        }
        Sweep::new(&mut *self.kernel, &mut self.index, cache, HashMap::new()).visit_all()?;
        cache.resynced();
        self.hidden = None;
        Ok(())
    }
}

/// The mount that a hook has named may be gone, and its address reused, before it is read. The mount
/// that was read is then that of a `later` record, which comes before any record of its removal.
fn correct_causes(updates: &mut [Update], added: &[Added], later: &[Record]) {
    let (mut at_address, mut removed) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
    added.iter().for_each(|it| at_address.entry(it.address).or_default().push(it));
    for record in later {
        let Record::Hook(mark) = record else { continue };
        if mark.kind == kind::REMOVED {
            removed.insert(UniqueId(mark.subject));
        } else if mark.kind == kind::ADDED {
            let read = at_address.get(&mark.subject).into_iter().flatten();
            for it in read.filter(|it| !removed.contains(&it.id)) {
                updates[it.update].cause = Some(cause(&mark.actor));
            }
        }
    }
}

fn removers(records: &[Record]) -> HashMap<UniqueId, Cause> {
    let removal = |record: &Record| match record {
        Record::Hook(mark) if mark.kind == kind::REMOVED => {
            Some((UniqueId(mark.subject), cause(&mark.actor)))
        }
        _ => None,
    };
    records.iter().filter_map(removal).collect()
}

/// The mounts that a record names, and the thread that caused it.
fn named_by<'a>(record: &'a Record, index: &Index) -> (Vec<UniqueId>, &'a Actor) {
    match record {
        Record::Hook(Mark { kind, subject, actor, .. }) => {
            let mounts = match *kind {
                kind::CHANGING if actor.syscall != syscall::NONE => Vec::new(),
                kind::ATTACHED => index.subtree(UniqueId(*subject)),
                kind::FILESYSTEM => index.on_device(device(*subject)).collect(),
                kind::GROUP => index.slaves_of(*subject).collect(),
                _ => vec![UniqueId(*subject)],
            };
            (mounts, actor)
        }
        Record::Call(call) => {
            let flight = &call.wire.flight;
            let mounts = (flight.subject != 0).then_some(UniqueId(flight.subject));
            (Vec::from_iter(mounts), &flight.actor)
        }
    }
}
