//! The four ways of following the kernel, and the choice among them.

mod blame;
mod calls;
mod hooks;
mod index;
mod notices;
mod sweep;
mod tracepoints;

use std::os::fd::BorrowedFd;

use self::hooks::Hooks;
use self::notices::Notified;
use self::tracepoints::Scanner;
use crate::cache::Cache;
use crate::counters::Reason;
use crate::fanotify::Fanotify;
use crate::probes::Probes;
use crate::statmount::{Stat, Statmount};
use crate::{ActiveSource, Counters, EbpfError, Error, Options, Source, Table, Update};

/// See [`ActiveSource`].
pub(crate) enum Follower {
    Hooks(Probes, Box<Hooks>),
    Fanotify(Probes, Box<Notified>),
    Tracepoints(Probes, Option<Box<Scanner>>),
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
        let statmount = Statmount::agreeing_with(&cache.table);
        let wanted = match statmount {
            _ if !options.hooks => Err(EbpfError::Disabled),
            None => Err(EbpfError::NoStatmount),
            Some(_) => Ok(()),
        };
        let (probes, hooked) = match Probes::attach(options, wanted) {
            Ok(attached) => attached,
            Err(why) if options.source == Source::Ebpf => return Err(Error::Ebpf(why)),
            Err(why) => return Ok((Self::Mountinfo, ActiveSource::Mountinfo { why })),
        };
        cache.distrust(Reason::Requested);
        if statmount.is_some() {
            // mountinfo lacks the 64-bit ids, so these mounts could not be followed.
            cache.table = Table::default();
        }
        let wants_fanotify = options.fanotify && hooked.is_err() && statmount.is_some();
        Ok(match (hooked, statmount, wants_fanotify.then(Fanotify::open).flatten()) {
            (Ok(()), Some(statmount), _) => {
                (Self::Hooks(probes, Box::new(Hooks::new(statmount))), ActiveSource::Hooks)
            }
            (Err(why), Some(statmount), Some(fanotify)) => {
                let notified = Box::new(Notified::new(fanotify, statmount));
                (Self::Fanotify(probes, notified), ActiveSource::Fanotify { why })
            }
            (hooked, statmount, _) => {
                let why = hooked.err().unwrap_or(EbpfError::NoStatmount);
                let source = ActiveSource::Tracepoints { why, statmount: statmount.is_some() };
                (Self::Tracepoints(probes, statmount.map(Scanner::new).map(Box::new)), source)
            }
        })
    }

    /// Applies at least every operation that finished before this call.
    pub(crate) fn catch_up(&mut self, cache: &mut Cache) -> Result<Progress, Error> {
        match self {
            Self::Hooks(probes, hooks) => hooks.catch_up(probes, cache),
            Self::Fanotify(probes, notified) => notified.catch_up(probes, cache),
            Self::Tracepoints(probes, scanner) => {
                tracepoints::catch_up(probes, scanner.as_deref_mut(), cache)
            }
            Self::Mountinfo => {
                let changes = cache.refresh()?.into_iter();
                cache.updates.extend(changes.map(|change| Update { change, cause: None }));
                Ok(Progress::Settled)
            }
        }
    }

    /// Whether one mount of each filesystem still has the table's options for that filesystem. It
    /// is false where single mounts are not followed.
    pub(crate) fn vouches_for_filesystems(&mut self, table: &Table) -> Result<bool, Error> {
        let (statmount, index) = match self {
            Self::Hooks(_, hooks) => (&mut hooks.statmount, &hooks.index),
            Self::Fanotify(_, notified) => (&mut notified.statmount, &notified.index),
            Self::Tracepoints(..) | Self::Mountinfo => return Ok(false),
        };
        for unique in index.one_per_device() {
            if let Some(Stat { mount, .. }) = statmount.stat(unique)?
                && table.get(mount.id).is_none_or(|it| it.super_options != mount.super_options)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn probes(&self) -> Option<&Probes> {
        match self {
            Self::Hooks(probes, _) | Self::Fanotify(probes, _) | Self::Tracepoints(probes, _) => {
                Some(probes)
            }
            Self::Mountinfo => None,
        }
    }

    /// The descriptors that wake when it has news.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let fanotify = if let Self::Fanotify(_, it) = self { Some(it.descriptor()) } else { None };
        self.probes().into_iter().flat_map(Probes::descriptors).chain(fanotify)
    }

    /// Adds what it counts itself.
    pub(crate) fn count(&self, counters: &mut Counters) {
        if let Some(probes) = self.probes() {
            counters.events += probes.events();
            counters.dropped_events += probes.lost().dropped;
            counters.skipped_calls += probes.lost().skipped;
        }
        counters.statmount_calls += match self {
            Self::Hooks(_, hooks) => hooks.statmount.calls(),
            Self::Fanotify(_, notified) => notified.statmount.calls(),
            Self::Tracepoints(_, Some(scanner)) => scanner.statmount_calls(),
            Self::Tracepoints(_, None) | Self::Mountinfo => 0,
        };
    }
}
