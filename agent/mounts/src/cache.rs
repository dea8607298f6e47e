//! What a watcher holds, however it follows the kernel.

use std::collections::{HashSet, VecDeque};

use crate::counters::Reason;
use crate::probes::{CallId, Returned};
use crate::procfs::Mountinfo;
use crate::{Call, Change, Counters, Error, Table, Update};

/// How many calls are kept for an owner that does not take them: more than one catch-up can meet.
const KEPT_CALLS: usize = 65_536;

#[derive(Debug)]
pub(crate) struct Cache {
    pub(crate) table: Table,
    pub(crate) mountinfo: Mountinfo,
    /// The steps that were applied to the table, and not yet handed out.
    pub(crate) updates: Vec<Update>,
    pub(crate) calls: VecDeque<Call>,
    /// Calls that returned while the table was being fetched, so that their changes may show only
    /// in the next fetch.
    pub(crate) unscanned: Vec<Returned>,
    /// The calls that were blamed for a change, and are not yet among `calls`.
    pub(crate) served: HashSet<CallId>,
    pub(crate) counters: Counters,
    /// Why the table can't be trusted until it has been fetched whole.
    pub(crate) doubt: Option<Reason>,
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
            served: HashSet::new(),
            counters: Counters::default(),
            doubt: None,
        })
    }

    /// Asks for a resync. Of several reasons the first is counted.
    pub(crate) fn distrust(&mut self, reason: Reason) {
        self.doubt.get_or_insert(reason);
    }

    /// Notes that the whole table was fetched.
    pub(crate) fn resynced(&mut self) {
        if let Some(reason) = self.doubt.take() {
            self.counters.resyncs.count(reason);
        }
    }

    /// Whether there is doubt, or news on mountinfo.
    pub(crate) fn is_stale(&mut self) -> Result<bool, Error> {
        if self.mountinfo.take_notice()? {
            self.distrust(Reason::Refresh);
        }
        Ok(self.doubt.is_some())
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
