//! The watcher: a table, and what keeps it equal to the kernel's.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::{fmt, mem};

use crate::bpf::BpfPrograms;
use crate::cache::{Cache, Progress};
use crate::counters::Reason;
use crate::follow::Follower;
use crate::poller::Poller;
use crate::{
    ActiveSource, Call, Change, Counters, Error, Mount, Options, PendingCall, Resyncs, Table,
    Update,
};

/// A live mount table.
///
/// Its descriptor becomes readable when there may be something to catch up with. It suits any
/// poller, edge-triggered ones included: forget the readiness, and then call [`Self::catch_up`].
pub struct Watcher {
    poller: Poller,
    cache: Cache,
    follower: Follower,
    source: ActiveSource,
    boot_reads: u64,
}

impl Watcher {
    /// Starts to watch the calling thread's mount namespace. The watcher may be sent to any
    /// thread in that namespace. It mounts nothing there, and touches no volume.
    ///
    /// # Errors
    ///
    /// Fails if mountinfo can't be read, or if [`Source::Ebpf`](crate::Source::Ebpf) is asked for
    /// and can't be had.
    pub fn open(options: Options) -> Result<Self, Error> {
        Self::start(options, false)
    }

    /// As [`Self::open`], and follows kernels before Linux 6.13 without a read of mountinfo for
    /// each change. Only that file has a filesystem's own options there, such as `size=64k`. So for
    /// a new filesystem, [`Mount::super_options`] has no more than `rw`
    /// or `ro` and the other common flags, until the next [`Self::resync`] adds the rest.
    ///
    /// # Errors
    ///
    /// As for [`Self::open`].
    pub fn open_lazily(options: Options) -> Result<Self, Error> {
        Self::start(options, true)
    }

    fn start(options: Options, is_lazy: bool) -> Result<Self, Error> {
        let poller = Poller::new()?;
        let mut cache = Cache::open()?;
        let (follower, source) = Follower::start(&options, is_lazy, &mut cache)?;
        for descriptor in follower.descriptors() {
            poller.listen(descriptor)?;
        }
        let mut watcher = Self { poller, cache, follower, source, boot_reads: 0 };
        watcher.catch_up()?;
        watcher.boot_reads = watcher.counters().mountinfo_reads;
        watcher.cache.counters.resyncs = Resyncs::default();
        Ok(watcher)
    }

    /// Brings the table up to every mount operation that finished before this call, and returns
    /// what changed. It never waits for events, and is cheap when there are none.
    ///
    /// A mount that came and went between two calls is not reported; [`Self::take_calls`] has its
    /// calls.
    ///
    /// # Errors
    ///
    /// Fails if the kernel won't describe its table, as it may not to a thread in another
    /// namespace. Nothing is lost: the next call fetches the whole table,
    /// and returns the changes of both.
    pub fn catch_up(&mut self) -> Result<Vec<Update>, Error> {
        self.poller.clear()?;
        let progress = self.follower.catch_up(&mut self.cache);
        self.follower.take_other_calls().into_iter().for_each(|call| self.cache.keep_call(call));
        if progress.inspect_err(|_| self.cache.request_resync(Reason::Unexplained))?
            == Progress::Behind
        {
            self.poller.wake()?;
        }
        Ok(mem::take(&mut self.cache.updates))
    }

    /// Catches up, and fetches the whole table too. That also finds what the kernel never
    /// announces, such as a renamed parent folder or a filesystem that made itself read-only.
    ///
    /// # Errors
    ///
    /// As for [`Self::catch_up`].
    pub fn resync(&mut self) -> Result<Vec<Update>, Error> {
        self.cache.request_resync(Reason::Requested);
        self.catch_up()
    }

    /// Catches up, and also finds a filesystem whose options changed unannounced, as when it made
    /// itself read-only. With the hooks or fanotify, that costs one look for each filesystem.
    /// Without, it is a [`Self::resync`].
    ///
    /// # Errors
    ///
    /// As for [`Self::catch_up`].
    pub fn check_filesystems(&mut self) -> Result<Vec<Update>, Error> {
        if self.follower.filesystems_are_unchanged(&self.cache.table)? {
            self.catch_up()
        } else {
            self.resync()
        }
    }

    /// Whether nothing changed in the kernel, and the table has only learnt a filesystem's options.
    /// See [`Self::open_lazily`].
    #[must_use]
    pub fn only_learnt_options(&self, update: &Update) -> bool {
        let Update { change: Change::Changed { old, new }, cause: None } = update else {
            return false;
        };
        self.source == ActiveSource::HooksAlone
            && old.filesystem_options().next().is_none()
            && new
                .super_options
                .as_encoded_bytes()
                .starts_with(old.super_options.as_encoded_bytes())
            && *old == Mount { super_options: old.super_options.clone(), ..new.clone() }
    }

    /// The table, as of the last catch-up.
    #[must_use]
    pub fn table(&self) -> &Table {
        &self.cache.table
    }

    /// How the kernel is followed, and why not in a better way.
    #[must_use]
    pub fn source(&self) -> &ActiveSource {
        &self.source
    }

    /// What keeping the table has cost.
    #[must_use]
    pub fn counters(&self) -> Counters {
        let mut counters = self.cache.counters;
        counters.mountinfo_reads = self.cache.mountinfo.reads();
        self.follower.count(&mut counters);
        counters.mountinfo_reads_since_boot = counters.mountinfo_reads - self.boot_reads;
        counters
    }

    /// Takes the calls that catching up has met, oldest first. [`Options::reported`] says which.
    /// The newest 65,536 are kept. Without eBPF there are none.
    pub fn take_calls(&mut self) -> Vec<Call> {
        let mut calls = Vec::from(mem::take(&mut self.cache.calls));
        calls.sort_by_key(|call| call.time);
        calls
    }

    /// Up to 256 of the calls, in any namespace, that have not returned. Without eBPF there are
    /// none.
    #[must_use]
    pub fn pending_calls(&self) -> Vec<PendingCall> {
        self.follower
            .programs()
            .into_iter()
            .flat_map(BpfPrograms::in_flight)
            .map(Into::into)
            .collect()
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher")
            .field("source", &self.source)
            .field("mounts", &self.table().len())
            .field("counters", &self.counters())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
