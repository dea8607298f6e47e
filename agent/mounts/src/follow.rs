//! The ways of following the kernel, and the choice among them.

mod attribution;
mod calls;
mod fanotify;
mod hooks;
mod index;
mod sweep;
mod tracepoints;

use std::os::fd::BorrowedFd;

use self::fanotify::FanotifyFollower;
use self::hooks::Hooks;
use self::tracepoints::Scanner;
use crate::bpf::{BpfPrograms, Naming};
use crate::cache::{Cache, Progress};
use crate::counters::Reason;
use crate::describe::{Describe, Stat};
use crate::fanotify::Fanotify;
use crate::rows::Rows;
use crate::statmount::Statmount;
use crate::{ActiveSource, Call, Counters, EbpfError, Error, Options, Source, Table, Update};

/// See [`ActiveSource`].
pub(crate) enum Follower {
    Hooks(BpfPrograms, Box<Hooks>),
    Fanotify(BpfPrograms, Box<FanotifyFollower>),
    Tracepoints(BpfPrograms, Option<Box<Scanner>>),
    Mountinfo,
}

impl Follower {
    /// Takes the best way that the options and the kernel allow. With eBPF, the table is then
    /// fetched once more, so that each change is either in it or among the events.
    pub(crate) fn start(
        options: &Options,
        is_lazy: bool,
        cache: &mut Cache,
    ) -> Result<(Self, ActiveSource), Error> {
        if options.source == Source::Mountinfo {
            return Ok((Self::Mountinfo, ActiveSource::Mountinfo { why: EbpfError::Disabled }));
        }
        let statmount = Statmount::agreeing_with(&cache.table);
        let wanted = match statmount {
            _ if !options.hooks => Err(EbpfError::Disabled),
            Some(_) => Ok(Naming::ById),
            None if is_lazy => Ok(Naming::ByAddress),
            None => Err(EbpfError::NoStatmount),
        };
        let (mut programs, mut hooked) = match BpfPrograms::attach(options, wanted) {
            Ok(attached) => attached,
            Err(why) if options.source == Source::Ebpf => return Err(Error::Ebpf(why)),
            Err(why) => return Ok((Self::Mountinfo, ActiveSource::Mountinfo { why })),
        };
        cache.request_resync(Reason::Requested);
        if hooked == Ok(Naming::ByAddress) {
            match rows(&mut programs) {
                Ok(rows) => {
                    cache.table = Table::default();
                    let hooks = Box::new(Hooks::new(Box::new(rows), options.reported));
                    return Ok((Self::Hooks(programs, hooks), ActiveSource::HooksAlone));
                }
                Err(why) => hooked = Err(why),
            }
            programs.unhook();
        }
        if statmount.is_some() {
            // mountinfo lacks the 64-bit ids, so these mounts could not be followed.
            cache.table = Table::default();
        }
        let wants_fanotify = options.fanotify && hooked.is_err() && statmount.is_some();
        Ok(match (hooked, statmount, wants_fanotify.then(Fanotify::open).flatten()) {
            (Ok(_), Some(statmount), _) => {
                let hooks = Box::new(Hooks::new(Box::new(statmount), options.reported));
                (Self::Hooks(programs, hooks), ActiveSource::Hooks)
            }
            (Err(why), Some(statmount), Some(fanotify)) => {
                let follower = Box::new(FanotifyFollower::new(fanotify, statmount));
                (Self::Fanotify(programs, follower), ActiveSource::Fanotify { why })
            }
            (hooked, statmount, _) => {
                let why = hooked.err().unwrap_or(EbpfError::NoStatmount);
                let source = ActiveSource::Tracepoints { why, statmount: statmount.is_some() };
                (Self::Tracepoints(programs, statmount.map(Scanner::new).map(Box::new)), source)
            }
        })
    }

    /// Applies at least every operation that finished before this call.
    pub(crate) fn catch_up(&mut self, cache: &mut Cache) -> Result<Progress, Error> {
        match self {
            Self::Hooks(programs, hooks) => hooks.catch_up(programs, cache),
            Self::Fanotify(programs, follower) => follower.catch_up(programs, cache),
            Self::Tracepoints(programs, scanner) => {
                tracepoints::catch_up(programs, scanner.as_deref_mut(), cache)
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
    pub(crate) fn filesystems_are_unchanged(&mut self, table: &Table) -> Result<bool, Error> {
        let (kernel, index): (&mut dyn Describe, _) = match self {
            Self::Hooks(_, hooks) => (&mut *hooks.kernel, &hooks.index),
            Self::Fanotify(_, follower) => (&mut follower.statmount, &follower.index),
            Self::Tracepoints(..) | Self::Mountinfo => return Ok(false),
        };
        for unique in index.one_per_device() {
            if let Some(Stat { mount, .. }) = kernel.stat(unique)?
                && table.get(mount.id).is_none_or(|it| it.super_options != mount.super_options)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes the calls that were reported only because the options ask for them.
    pub(crate) fn take_other_calls(&mut self) -> Vec<Call> {
        match self {
            Self::Hooks(programs, _)
            | Self::Fanotify(programs, _)
            | Self::Tracepoints(programs, _) => programs.take_other_calls(),
            Self::Mountinfo => Vec::new(),
        }
    }

    pub(crate) fn programs(&self) -> Option<&BpfPrograms> {
        match self {
            Self::Hooks(programs, _)
            | Self::Fanotify(programs, _)
            | Self::Tracepoints(programs, _) => Some(programs),
            Self::Mountinfo => None,
        }
    }

    /// The descriptors that become readable when there are events.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let fanotify = if let Self::Fanotify(_, it) = self { Some(it.descriptor()) } else { None };
        self.programs().into_iter().flat_map(BpfPrograms::descriptors).chain(fanotify)
    }

    /// Adds the follower's own counts to `counters`.
    pub(crate) fn count(&self, counters: &mut Counters) {
        if let Some(programs) = self.programs() {
            counters.events += programs.events();
            counters.dropped_events += programs.lost().dropped;
            counters.skipped_calls += programs.lost().skipped;
        }
        match self {
            Self::Hooks(_, hooks) => hooks.kernel.count(counters),
            Self::Fanotify(_, follower) => follower.statmount.count(counters),
            Self::Tracepoints(_, Some(scanner)) => scanner.statmount.count(counters),
            Self::Tracepoints(_, None) | Self::Mountinfo => {}
        }
    }
}

fn rows(programs: &mut BpfPrograms) -> Result<Rows, EbpfError> {
    let refused = |cause| EbpfError::Refused { action: "describe mounts with eBPF".into(), cause };
    let rows = Rows::agreeing_with_mountinfo(programs.mount_reader()?);
    let rows = rows.map_err(|error| refused(error.to_string()))?;
    rows.ok_or_else(|| refused("what the programs read differs from mountinfo".into()))
}
