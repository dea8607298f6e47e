//! The three ways of following the kernel, and the choice among them.

mod hooks;
mod index;
mod tracepoints;

use self::hooks::Hooks;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::probes::Probes;
use crate::statmount::Statmount;
use crate::{ActiveSource, Counters, EbpfError, Error, Options, Source, Update};

/// See [`ActiveSource`].
pub(crate) enum Follower {
    Hooks(Probes, Box<Hooks>),
    Tracepoints(Probes),
    Mountinfo,
}

/// How a catch-up ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Whatever happens next will wake the watcher.
    Settled,
    /// There is newer work, which may not.
    Behind,
}

impl Follower {
    /// Takes the best way that the options and the kernel allow. With eBPF, the table is then
    /// fetched once more, so that each change is either in it or among the events.
    pub(crate) fn start(
        options: &Options,
        cache: &mut Cache,
    ) -> Result<(Self, ActiveSource), Error> {
        if options.source == Source::Mountinfo {
            return Ok((Self::Mountinfo, ActiveSource::Mountinfo { why: EbpfError::Disabled }));
        }
        let statmount = if options.hooks {
            Statmount::agreeing_with(&cache.table).ok_or(EbpfError::NoStatmount)
        } else {
            Err(EbpfError::Disabled)
        };
        let wanted = statmount.as_ref().map(drop).map_err(EbpfError::clone);
        let (probes, hooked) = match Probes::attach(options.ring_bytes, wanted) {
            Ok(attached) => attached,
            Err(why) if options.source == Source::Ebpf => return Err(Error::Ebpf(why)),
            Err(why) => return Ok((Self::Mountinfo, ActiveSource::Mountinfo { why })),
        };
        cache.distrust(Reason::Requested);
        Ok(match hooked.and(statmount) {
            Ok(statmount) => {
                cache.table = crate::Table::default();
                (Self::Hooks(probes, Box::new(Hooks::new(statmount))), ActiveSource::Hooks)
            }
            Err(why) => (Self::Tracepoints(probes), ActiveSource::Tracepoints { why }),
        })
    }

    /// Applies at least every operation that finished before this call.
    pub(crate) fn catch_up(&mut self, cache: &mut Cache) -> Result<Progress, Error> {
        match self {
            Self::Hooks(probes, hooks) => hooks.catch_up(probes, cache),
            Self::Tracepoints(probes) => tracepoints::catch_up(probes, cache),
            Self::Mountinfo => {
                let changes = cache.refresh()?.into_iter();
                cache.updates.extend(changes.map(|change| Update { change, cause: None }));
                Ok(Progress::Settled)
            }
        }
    }

    pub(crate) fn probes(&self) -> Option<&Probes> {
        match self {
            Self::Hooks(probes, _) | Self::Tracepoints(probes) => Some(probes),
            Self::Mountinfo => None,
        }
    }

    /// Adds what it counts itself.
    pub(crate) fn count(&self, counters: &mut Counters) {
        if let Some(probes) = self.probes() {
            counters.events += probes.events();
            counters.dropped_events += probes.lost().dropped;
            counters.skipped_calls += probes.lost().skipped;
        }
        if let Self::Hooks(_, hooks) = self {
            counters.statmount_calls += hooks.statmount_calls();
        }
    }
}
