//! The watcher: a table, and what keeps it equal to the kernel's.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::counters::Reason;
use crate::doorbell::Doorbell;
use crate::procfs::Mountinfo;
use crate::{ActiveSource, Call, Counters, EbpfError, Error, Options, Source, Table, Update};

/// A live mount table. Its descriptor becomes readable when there is something to catch up with.
#[derive(Debug)]
pub struct Watcher {
    doorbell: Doorbell,
    mountinfo: Mountinfo,
    table: Table,
    source: ActiveSource,
    counters: Counters,
}

impl Watcher {
    /// Starts to watch the calling thread's mount namespace.
    pub fn open(options: Options) -> Result<Self, Error> {
        let why = EbpfError::Disabled;
        if options.source == Source::Ebpf {
            return Err(Error::Ebpf(why));
        }
        let doorbell = Doorbell::new()?;
        let mut mountinfo = Mountinfo::open()?;
        let table = mountinfo.snapshot(&Table::default())?;
        let counters = Counters { mountinfo_reads: mountinfo.reads(), ..Counters::default() };
        Ok(Self { doorbell, mountinfo, table, source: ActiveSource::Mountinfo { why }, counters })
    }

    /// Brings the table up to every mount operation that finished before this call.
    pub fn catch_up(&mut self) -> Result<Vec<Update>, Error> {
        self.doorbell.clear()?;
        if self.mountinfo.take_notice()? { self.reread(Reason::Refresh) } else { Ok(Vec::new()) }
    }

    /// Fetches the whole table again.
    pub fn resync(&mut self) -> Result<Vec<Update>, Error> {
        self.reread(Reason::Requested)
    }

    fn reread(&mut self, reason: Reason) -> Result<Vec<Update>, Error> {
        let newer = self.mountinfo.snapshot(&self.table)?;
        self.counters.resyncs.count(reason);
        self.counters.mountinfo_reads_since_boot += self.mountinfo.reads() - self.counters.mountinfo_reads;
        self.counters.mountinfo_reads = self.mountinfo.reads();
        Ok(self.table.replace(newer).into_iter().map(|change| Update { change, cause: None }).collect())
    }

    /// The table, as of the last catch-up.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// How the kernel is followed.
    pub fn source(&self) -> &ActiveSource {
        &self.source
    }

    /// What keeping the table has cost.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The calls that eBPF saw since this was last asked.
    pub fn take_calls(&mut self) -> Vec<Call> {
        Vec::new()
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
