//! Finds the call behind each change, where no hook has named it.
//!
//! A change shows before its call returns, and one catch-up can meet many calls of one thread. So
//! the changes first go to the calls that named their paths, one each. The rest go to the likeliest
//! call of their thread, or without fanotify of the only process that can have made them.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use mountwarden_ebpf_events::{Flight, kind, syscall};
use nix::libc::{MNT_DETACH, MS_MOVE, MS_REC};

use crate::bpf::{CallId, ReturnedCall, cause, id};
use crate::fanotify::MountEvent;
use crate::{Change, PendingCall, Update};

/// How many of the newest calls are weighed for a change whose path none has named.
const WEIGHED: usize = 256;

/// A call that has succeeded, with its path, or one that is in flight.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    flight: &'a Flight,
    path: Option<&'a Path>,
    /// Whether the table can have changed while it ran.
    may_reach_us: bool,
}

/// What is known of the call behind a change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Hint {
    thread: Option<u32>,
    /// The [`kind`]s of call that can have made it.
    call_kinds: u32,
}

/// Attributes changes to the calls that one catch-up has met, which it holds oldest first.
pub(super) struct Attribution<'a> {
    candidates: Vec<Candidate<'a>>,
    /// The calls that a change was attributed to, in this catch-up or an earlier one.
    used: &'a mut HashSet<CallId>,
}

impl<'a> Attribution<'a> {
    pub(super) fn new(
        calls: &'a [ReturnedCall],
        in_flight: &'a [Flight],
        used: &'a mut HashSet<CallId>,
    ) -> Self {
        let succeeded = calls.iter().filter(|call| call.wire.errno == 0);
        let returned = succeeded.map(|ReturnedCall { wire, path, .. }| Candidate {
            flight: &wire.flight,
            path: Some(path),
            may_reach_us: wire.flight.actor.inside != 0 || wire.overlapped != 0,
        });
        let runs = |flight: &&Flight| calls.iter().all(|call| id(&call.wire.flight) != id(flight));
        let running = in_flight.iter().filter(runs).map(|flight| Candidate {
            flight,
            path: None,
            may_reach_us: true,
        });
        Self { candidates: returned.chain(running).collect(), used }
    }

    /// Sets the cause of each update that has none, if the call can be told. `events` are the
    /// fanotify events behind the first updates.
    pub(super) fn attribute(mut self, updates: &mut [Update], events: &[MountEvent]) {
        let hint = |(at, update): (usize, &Update)| Hint::of(&update.change, events.get(at));
        let hints = Vec::from_iter(updates.iter().enumerate().map(hint));
        for (at, candidate) in self.pair_by_path(updates, &hints) {
            self.assign(candidate, &mut updates[at]);
        }
        let mut pools = HashMap::new();
        for (update, hint) in updates.iter_mut().zip(hints).filter(|it| it.0.cause.is_none()) {
            let (able, is_sole) = pools.entry(hint).or_insert_with(|| {
                let able =
                    Vec::from_iter(self.candidates.iter().copied().filter(|it| hint.fits(it)));
                let is_sole = hint.thread.is_some() || have_one_caller(&able);
                (able, is_sole)
            });
            let target = &update.change.mount().target;
            let found = if *is_sole {
                self.likeliest(able, target)
            } else {
                let near = Vec::from_iter(able.iter().copied().filter(|it| it.is_near(target)));
                self.likeliest(&near, target).filter(|_| have_one_caller(&near))
            };
            if let Some(candidate) = found {
                self.assign(candidate, update);
            }
        }
    }

    /// Pairs the changes at each path with the calls that named it, in their order. Where the calls
    /// are more, the oldest made mounts that have gone again.
    fn pair_by_path(&self, updates: &[Update], hints: &[Hint]) -> Vec<(usize, Candidate<'a>)> {
        let mut places: HashMap<&Path, (Vec<_>, HashMap<Hint, Vec<usize>>)> = HashMap::new();
        let open = updates.iter().zip(hints).enumerate().filter(|(_, it)| it.0.cause.is_none());
        for (at, (Update { change, .. }, &hint)) in open {
            let own = Hint { call_kinds: call_kinds(change), ..hint };
            places.entry(&change.mount().target).or_default().1.entry(own).or_default().push(at);
        }
        for candidate in self.candidates.iter().filter(|it| !self.used.contains(&id(it.flight))) {
            if let Some((named, _)) = candidate.path.and_then(|path| places.get_mut(path)) {
                named.push(*candidate);
            }
        }
        let mut pairs = Vec::new();
        for (named, groups) in places.into_values() {
            for (hint, changes) in groups {
                let able = Vec::from_iter(named.iter().copied().filter(|it| hint.fits(it)));
                let spare = able.len().saturating_sub(changes.len());
                pairs.extend(changes.into_iter().zip(able.into_iter().skip(spare)));
            }
        }
        pairs
    }

    /// Picks the call that most likely changed `target`. A recursive call above it comes first,
    /// then a call with no change yet, the one whose path ends most like it, and one in this
    /// namespace. Among equals, the oldest wins.
    fn likeliest(&self, able: &[Candidate<'a>], target: &Path) -> Option<Candidate<'a>> {
        let rank = |(age, candidate): &(usize, &Candidate<'_>)| {
            let path = candidate.path.unwrap_or(Path::new(""));
            let holds =
                candidate.takes_a_tree() && target.parent().is_some_and(|it| leads_to(path, it));
            let waits = !self.used.contains(&id(candidate.flight));
            let alike = path.iter().rev().zip(target.iter().rev()).take_while(|(a, b)| a == b);
            let (depth, inside) =
                (holds.then_some(path.as_os_str().len()), candidate.flight.actor.inside);
            (depth, waits, alike.count(), inside, waits.then_some(*age))
        };
        let newest = &able[able.len().saturating_sub(WEIGHED)..];
        (0..newest.len()).rev().zip(newest).max_by_key(rank).map(|(_, candidate)| *candidate)
    }

    fn assign(&mut self, candidate: Candidate<'_>, update: &mut Update) {
        update.cause = Some(cause(&candidate.flight.actor));
        self.used.insert(id(candidate.flight));
    }
}

impl Hint {
    fn of(change: &Change, event: Option<&MountEvent>) -> Self {
        // Threads outside the watcher's PID namespace have no number.
        match event.filter(|event| event.thread != 0) {
            Some(&MountEvent { thread, kind, .. }) => {
                let call_kinds = if kind == kind::REMOVED { kind::REMOVED } else { kind::ATTACHED };
                Self { thread: Some(thread), call_kinds }
            }
            None => Self { thread: None, call_kinds: call_kinds(change) },
        }
    }

    fn fits(self, Candidate { flight, .. }: &Candidate<'_>) -> bool {
        self.thread.is_none_or(|thread| thread == flight.actor.tid)
            && self.call_kinds & flight.expected_hooks() != 0
    }
}

impl Candidate<'_> {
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

fn call_kinds(change: &Change) -> u32 {
    match change {
        Change::Added(_) => kind::ATTACHED,
        Change::Removed(_) => kind::REMOVED,
        Change::Changed { old, new } if old.target != new.target => kind::ATTACHED,
        Change::Changed { .. } => kind::CHANGING | kind::FILESYSTEM | kind::PROPAGATION,
    }
}

fn have_one_caller(candidates: &[Candidate<'_>]) -> bool {
    let who =
        |it: &Candidate<'_>| (it.flight.actor.pid, it.flight.actor.comm, it.flight.actor.syscall);
    candidates.windows(2).all(|pair| who(&pair[0]) == who(&pair[1]))
}

/// Whether a call's path, which may be relative, can name `target` or a directory above it.
fn leads_to(path: &Path, target: &Path) -> bool {
    let path = path.strip_prefix(".").unwrap_or(path);
    path.file_name().is_some() && target.ancestors().any(|above| above.ends_with(path))
}

#[cfg(test)]
mod tests;
