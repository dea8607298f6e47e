//! What keeping the table has cost.

/// Running totals since the watcher was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Reads of mountinfo, those of boot included.
    pub mountinfo_reads: u64,
    /// Reads of mountinfo since [`Watcher::open`](crate::Watcher::open) returned.
    pub mountinfo_reads_since_boot: u64,
    /// Records taken from the ring buffer.
    pub events: u64,
    /// Records that the kernel could not deliver. Each burst of them costs a resync.
    pub dropped_events: u64,
    /// Calls that were not kept for [`Watcher::take_calls`](crate::Watcher::take_calls), for lack
    /// of room. The table does not depend on them.
    pub skipped_calls: u64,
    /// Calls of statmount.
    pub statmount_calls: u64,
    /// How often the whole table was fetched again, and why.
    pub resyncs: Resyncs,
}

/// Fetches of the whole table, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resyncs {
    /// Events were dropped.
    pub overflow: u64,
    /// The kernel announced a change, or counted a mount, that no event explains.
    pub unexplained: u64,
    /// A call succeeded, and the hook that should name its mounts did not run.
    pub unnamed: u64,
    /// The table changed, and neither hooks nor fanotify say where.
    pub refresh: u64,
    /// [`Watcher::resync`](crate::Watcher::resync) was called.
    pub requested: u64,
}

/// Why the whole table must be fetched. See [`Resyncs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Overflow,
    Unexplained,
    Unnamed,
    Refresh,
    Requested,
}

impl Resyncs {
    /// Each count with its reason's name, as for a metric's label.
    pub fn by_reason(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let Self { overflow, unexplained, unnamed, refresh, requested } = *self;
        [
            ("overflow", overflow),
            ("unexplained", unexplained),
            ("unnamed", unnamed),
            ("refresh", refresh),
            ("requested", requested),
        ]
        .into_iter()
    }

    /// The sum over all reasons.
    #[must_use]
    pub fn total(&self) -> u64 {
        self.by_reason().map(|(_, count)| count).sum()
    }

    pub(crate) fn count(&mut self, reason: Reason) {
        *match reason {
            Reason::Overflow => &mut self.overflow,
            Reason::Unexplained => &mut self.unexplained,
            Reason::Unnamed => &mut self.unnamed,
            Reason::Refresh => &mut self.refresh,
            Reason::Requested => &mut self.requested,
        } += 1;
    }
}
