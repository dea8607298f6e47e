//! Finds the call behind each change, where no hook has named it.
//!
//! A change shows before its call returns, and one catch-up can meet many calls of one thread. So
//! the changes first go to the calls that named their paths, one each. The rest go to the likeliest
//! call of their thread, or without fanotify of the only process that can have made them.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use mountwarden_ebpf_events::{Flight, kind, syscall};
use nix::libc::{MNT_DETACH, MS_MOVE, MS_REC};

use crate::fanotify::Notice;
use crate::probes::{CallId, Returned, cause, id};
use crate::{Change, PendingCall, Update};

/// How many of the newest calls are weighed for a change whose path none has named.
const WEIGHED: usize = 256;

/// A call that has succeeded, with its path, or one that is in flight.
#[derive(Clone, Copy)]
struct Suspect<'a> {
    flight: &'a Flight,
    path: Option<&'a Path>,
    /// Whether the table can have changed while it ran.
    may_reach_us: bool,
}

/// What is known of the call behind a change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Clue {
    thread: Option<u32>,
    /// The [`kind`]s of call that can have made it.
    deeds: u32,
}

/// The calls that one catch-up has met, oldest first.
pub(super) struct Lineup<'a> {
    suspects: Vec<Suspect<'a>>,
    /// The calls that have had a change, in this catch-up or an earlier one.
    served: &'a mut HashSet<CallId>,
}

impl<'a> Lineup<'a> {
    pub(super) fn new(
        calls: &'a [Returned],
        flights: &'a [Flight],
        served: &'a mut HashSet<CallId>,
    ) -> Self {
        let succeeded = calls.iter().filter(|call| call.wire.errno == 0);
        let returned = succeeded.map(|Returned { wire, path }| Suspect {
            flight: &wire.flight,
            path: Some(path),
            may_reach_us: wire.flight.actor.inside != 0 || wire.overlapped != 0,
        });
        let runs = |flight: &&Flight| calls.iter().all(|call| id(&call.wire.flight) != id(flight));
        let running = flights.iter().filter(runs).map(|flight| Suspect {
            flight,
            path: None,
            may_reach_us: true,
        });
        Self { suspects: returned.chain(running).collect(), served }
    }

    /// Gives each update that has no cause the call that made it, if that can be told. `notices` are
    /// those behind the first updates.
    pub(super) fn blame(mut self, updates: &mut [Update], notices: &[Notice]) {
        let clue = |(at, update): (usize, &Update)| Clue::of(&update.change, notices.get(at));
        let clues = Vec::from_iter(updates.iter().enumerate().map(clue));
        for (at, suspect) in self.pair_by_path(updates, &clues) {
            self.convict(suspect, &mut updates[at]);
        }
        let mut pools = HashMap::new();
        for (update, clue) in updates.iter_mut().zip(clues).filter(|it| it.0.cause.is_none()) {
            let (able, is_sole) = pools.entry(clue).or_insert_with(|| {
                let able = Vec::from_iter(self.suspects.iter().copied().filter(|it| clue.fits(it)));
                let is_sole = clue.thread.is_some() || have_one_caller(&able);
                (able, is_sole)
            });
            let target = &update.change.mount().target;
            let found = if *is_sole {
                self.likeliest(able, target)
            } else {
                let near = Vec::from_iter(able.iter().copied().filter(|it| it.is_near(target)));
                self.likeliest(&near, target).filter(|_| have_one_caller(&near))
            };
            found.into_iter().for_each(|suspect| self.convict(suspect, update));
        }
    }

    /// Pairs the changes at each path with the calls that named it, in their order. Where the calls
    /// are more, the oldest made mounts that have gone again.
    fn pair_by_path(&self, updates: &[Update], clues: &[Clue]) -> Vec<(usize, Suspect<'a>)> {
        let mut places: HashMap<&Path, (Vec<_>, HashMap<Clue, Vec<usize>>)> = HashMap::new();
        let open = updates.iter().zip(clues).enumerate().filter(|(_, it)| it.0.cause.is_none());
        for (at, (Update { change, .. }, &clue)) in open {
            let own = Clue { deeds: deeds(change), ..clue };
            places.entry(&change.mount().target).or_default().1.entry(own).or_default().push(at);
        }
        for suspect in self.suspects.iter().filter(|it| !self.served.contains(&id(it.flight))) {
            if let Some((named, _)) = suspect.path.and_then(|path| places.get_mut(path)) {
                named.push(*suspect);
            }
        }
        let mut pairs = Vec::new();
        for (named, groups) in places.into_values() {
            for (clue, changes) in groups {
                let able = Vec::from_iter(named.iter().copied().filter(|it| clue.fits(it)));
                let spare = able.len().saturating_sub(changes.len());
                pairs.extend(changes.into_iter().zip(able.into_iter().skip(spare)));
            }
        }
        pairs
    }

    /// A call on a tree that holds `target` comes first, then one that has had no change, the one
    /// whose path ends most like it, and one in this namespace. Of equals, the oldest is next in turn.
    fn likeliest(&self, able: &[Suspect<'a>], target: &Path) -> Option<Suspect<'a>> {
        let rank = |(age, suspect): &(usize, &Suspect<'_>)| {
            let path = suspect.path.unwrap_or(Path::new(""));
            let holds =
                suspect.takes_a_tree() && target.parent().is_some_and(|it| leads_to(path, it));
            let waits = !self.served.contains(&id(suspect.flight));
            let alike = path.iter().rev().zip(target.iter().rev()).take_while(|(a, b)| a == b);
            let (depth, inside) =
                (holds.then_some(path.as_os_str().len()), suspect.flight.actor.inside);
            (depth, waits, alike.count(), inside, waits.then_some(*age))
        };
        let newest = &able[able.len().saturating_sub(WEIGHED)..];
        (0..newest.len()).rev().zip(newest).max_by_key(rank).map(|(_, suspect)| *suspect)
    }

    fn convict(&mut self, suspect: Suspect<'_>, update: &mut Update) {
        update.cause = Some(cause(&suspect.flight.actor));
        self.served.insert(id(suspect.flight));
    }
}

impl Clue {
    fn of(change: &Change, notice: Option<&Notice>) -> Self {
        // Threads outside the watcher's PID namespace have no number.
        match notice.filter(|notice| notice.thread != 0) {
            Some(&Notice { thread, kind, .. }) => {
                let deeds = if kind == kind::REMOVED { kind::REMOVED } else { kind::ATTACHED };
                Self { thread: Some(thread), deeds }
            }
            None => Self { thread: None, deeds: deeds(change) },
        }
    }

    fn fits(self, Suspect { flight, .. }: &Suspect<'_>) -> bool {
        self.thread.is_none_or(|thread| thread == flight.actor.tid)
            && self.deeds & flight.expected_hooks() != 0
    }
}

impl Suspect<'_> {
    /// Whether it can change mounts below the one that it names.
    fn takes_a_tree(self) -> bool {
        match self.flight.actor.syscall {
            syscall::MOUNT => self.flight.flags & (MS_REC | MS_MOVE) != 0,
            syscall::UMOUNT => self.flight.flags & MNT_DETACH as u64 != 0,
            _ => true,
        }
    }

    fn is_near(self, target: &Path) -> bool {
        match self.path {
            Some(path) => self.may_reach_us && leads_to(path, target),
            None => {
                PendingCall::from(*self.flight).read_path().is_some_and(|it| leads_to(&it, target))
            }
        }
    }
}

fn deeds(change: &Change) -> u32 {
    match change {
        Change::Added(_) => kind::ATTACHED,
        Change::Removed(_) => kind::REMOVED,
        Change::Changed { old, new } if old.target != new.target => kind::ATTACHED,
        Change::Changed { .. } => kind::CHANGING | kind::FILESYSTEM | kind::PROPAGATION,
    }
}

fn have_one_caller(suspects: &[Suspect<'_>]) -> bool {
    let who =
        |it: &Suspect<'_>| (it.flight.actor.pid, it.flight.actor.comm, it.flight.actor.syscall);
    suspects.windows(2).all(|pair| who(&pair[0]) == who(&pair[1]))
}

/// Whether a call's path, which may be relative, can name `target` or a directory above it.
fn leads_to(path: &Path, target: &Path) -> bool {
    let path = path.strip_prefix(".").unwrap_or(path);
    path.file_name().is_some() && target.ancestors().any(|above| above.ends_with(path))
}

#[cfg(test)]
mod tests;
