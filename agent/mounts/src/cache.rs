//! The state that a watcher keeps, whichever way it follows the kernel.

use std::collections::{HashSet, VecDeque};

use crate::bpf::{CallId, ReturnedCall};
use crate::counters::Reason;
use crate::procfs::Mountinfo;
use crate::{Call, Change, Counters, Error, Table, Update};

/// How many calls are kept for an owner that does not take them: more than one catch-up can meet.
const KEPT_CALLS: usize = 65_536;

/// How a catch-up ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Whatever happens next will wake the watcher.
    Settled,
    /// There is newer work, which may not wake the watcher.
    Behind,
}

#[derive(Debug)]
pub(crate) struct Cache {
    pub(crate) table: Table,
    pub(crate) mountinfo: Mountinfo,
    /// The steps that were applied to the table, and not yet handed out.
    pub(crate) updates: Vec<Update>,
    pub(crate) calls: VecDeque<Call>,
    /// Calls that returned while the table was being fetched, so that their changes may show only
    /// in the next fetch.
    pub(crate) unscanned: Vec<ReturnedCall>,
    /// The calls that a change was attributed to, and that are not yet among `calls`.
    pub(crate) attributed: HashSet<CallId>,
    pub(crate) counters: Counters,
    /// Why the whole table must be fetched again, if it must.
    pub(crate) resync_reason: Option<Reason>,
}

impl Cache {
    /// Reads the calling thread's mountinfo.
    pub(crate) fn open() -> Result<Self, Error> {
        let mut mountinfo = Mountinfo::open()?;
        Ok(Self {
            table: mountinfo.snapshot(&Table::default())?,
            mountinfo,
            updates: Vec::new(),
            calls: VecDeque::new(),
            unscanned: Vec::new(),
            attributed: HashSet::new(),
            counters: Counters::default(),
            resync_reason: None,
        })
    }

    /// Asks for a resync. If there are several reasons, the first is counted.
    pub(crate) fn request_resync(&mut self, reason: Reason) {
        self.resync_reason.get_or_insert(reason);
    }

    /// Notes that the whole table was fetched.
    pub(crate) fn resynced(&mut self) {
        if let Some(reason) = self.resync_reason.take() {
            self.counters.resyncs.count(reason);
        }
    }

    /// Whether a resync is pending, or mountinfo has signalled a change.
    pub(crate) fn is_stale(&mut self) -> Result<bool, Error> {
        if self.mountinfo.take_change_signal()? {
            self.request_resync(Reason::Refresh);
        }
        Ok(self.resync_reason.is_some())
    }

    /// Reads mountinfo again if the table is stale, and returns what differed.
    pub(crate) fn refresh(&mut self) -> Result<Vec<Change>, Error> {
        if !self.is_stale()? {
            return Ok(Vec::new());
        }
        let newer = self.mountinfo.snapshot(&self.table)?;
        self.resynced();
        Ok(self.table.replace(newer))
    }

    pub(crate) fn keep_call(&mut self, call: Call) {
        if self.calls.len() == KEPT_CALLS {
            self.calls.pop_front();
            self.counters.skipped_calls += 1;
        }
        self.calls.push_back(call);
    }
}
