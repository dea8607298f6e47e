//! Joins each mount call with the changes that it made to the table, as one event.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::{Path, PathBuf},
    process,
    time::Duration,
};

use mountwarden_disk::Cgroups;
use mountwarden_host::Namespace;
use mountwarden_mounts::{Call, Cause, Change, Counters, PendingCall, Syscall, Update, Watcher};
use mountwarden_node::MountChanges;
use mountwarden_trace::{self as trace, Effect, Event, Kind, Timestamp, name};
use nix::{
    errno::Errno,
    time::{ClockId, clock_gettime},
};
use tokio::time::Instant;

use super::{
    budget::Budgets,
    changes::{describe, is_of_filesystem, is_of_setattr, is_side_effect},
    flags,
    requests::{Request, Requests, absolute},
};
use crate::callers::Callers;

/// How long a change waits for its call to return, and a call runs before it is in flight.
const SLOW: Duration = Duration::from_secs(1);
/// How many mounts that the table never showed are remembered for their unmounts.
const SHORT_LIVED: usize = 256;

/// How the commands of container runtimes begin.
const RUNTIMES: [&str; 4] = ["runc", "crun", "containerd", "crio"];

/// Tells one call from every other.
type CallId = (Duration, Option<u32>);

/// Turns mount calls and changes to the table into events of the trace.
pub struct CallJoiner {
    callers: Callers,
    root: PathBuf,
    /// The changes whose calls have not returned yet.
    early: BTreeMap<CallId, (Instant, Cause, Vec<Change>)>,
    reported_in_flight: BTreeSet<CallId>,
    requests: Requests,
    /// The newest comes first.
    short_lived: VecDeque<Event>,
    /// The first process's mount namespace, or 0. An agent in a pod watches another.
    host_namespace: u64,
    keeps_all: bool,
    budgets: Budgets,
    lost: u64,
}

fn id(cause: &Cause) -> CallId {
    (cause.began, cause.pid)
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

impl CallJoiner {
    /// Calls under `root` are always recorded, even if they change nothing.
    pub fn new(cgroups: Cgroups, root: &Path) -> Self {
        let (early, reported_in_flight) = Default::default();
        Self {
            callers: Callers::new(cgroups),
            root: root.into(),
            early,
            reported_in_flight,
            requests: Requests::default(),
            short_lived: VecDeque::new(),
            host_namespace: Namespace::id_of(1).unwrap_or(0),
            keeps_all: false,
            budgets: Budgets::default(),
            lost: 0,
        }
    }

    /// Makes an event of every call, in whichever namespace and however many there are.
    #[must_use]
    pub fn keeping_all(self, keeps_all: bool) -> Self {
        Self { keeps_all, ..self }
    }

    /// When a change will have waited long enough.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.early.values().map(|(seen, ..)| *seen + SLOW).chain(self.budgets.due()).min()
    }

    /// Returns the events that are complete. Call it after each catch-up.
    pub fn join(
        &mut self,
        watcher: &Watcher,
        MountChanges { updates, calls }: &MountChanges,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        if !updates.is_empty() || !calls.is_empty() {
            events.extend(self.gap(watcher.counters()));
        }
        if let left_out @ 1.. = self.budgets.renew(Instant::now()) {
            let why = "calls from other namespaces that changed nothing were over their budget";
            events.push(Event::gap(Some(left_out), why));
        }
        let mut unexplained = Vec::new();
        for Update { change, cause, .. } in
            updates.iter().filter(|it| !watcher.only_learnt_options(it))
        {
            match cause {
                Some(cause) if cause.syscall.is_some() => {
                    let first = || (Instant::now(), cause.clone(), Vec::new());
                    self.early.entry(id(cause)).or_insert_with(first).2.push(change.clone());
                }
                _ => unexplained.push((cause.as_ref(), change)),
            }
        }
        events.extend(calls.iter().filter_map(|call| self.returned(call, &mut unexplained)));
        let calls_are_traced = watcher.source().why_not_ebpf().is_none();
        let mut filesystems = BTreeMap::<_, (_, Vec<_>)>::new();
        for (cause, change) in unexplained {
            if is_of_filesystem(change) {
                filesystems
                    .entry(change.mount().device)
                    .or_insert((cause, Vec::new()))
                    .1
                    .push(change.clone());
            } else if !is_side_effect(change, calls_are_traced) {
                events.push(self.changed(cause, std::slice::from_ref(change)));
            }
        }
        events.extend(
            filesystems.into_values().map(|(cause, changes)| self.changed(cause, &changes)),
        );
        let overdue = self.early.extract_if(.., |_, (seen, ..)| seen.elapsed() >= SLOW);
        for (_, (_, cause, changes)) in Vec::from_iter(overdue) {
            if !changes.iter().all(|change| is_side_effect(change, calls_are_traced)) {
                events.push(self.changed(Some(&cause), &changes));
            }
        }
        events
    }

    /// Returns the calls that have been running for a while, each once.
    pub fn in_flight(&mut self, watcher: &Watcher) -> Vec<Event> {
        let (mut calls, now) = (watcher.pending_calls(), monotonic());
        // The kernel can skip the program that would have seen a call return.
        let lives = |pid| Path::new(&format!("/proc/{pid}")).exists();
        calls.retain(|it| {
            now.saturating_sub(it.cause.began) >= SLOW && it.cause.pid.is_none_or(lives)
        });
        let running = calls.iter().map(|call| id(&call.cause)).collect();
        let reported = std::mem::replace(&mut self.reported_in_flight, running);
        let event = |call: &PendingCall| {
            let path = absolute(&call.cause, &call.read_path().unwrap_or_default());
            let event = self.call(&call.cause, call.flags, call.in_namespace, &path, now)?;
            Some(Event { kind: Kind::InFlight, time: Timestamp::now(), ..event })
        };
        calls.iter().filter(|call| !reported.contains(&id(&call.cause))).filter_map(event).collect()
    }

    fn gap(&mut self, counters: Counters) -> Option<Event> {
        let lost = counters.dropped_events + counters.skipped_calls;
        let new = lost - std::mem::replace(&mut self.lost, lost);
        (new > 0).then(|| Event::gap(Some(new), "mount events came faster than they were read"))
    }

    fn returned(
        &mut self,
        call: &Call,
        uncaused: &mut Vec<(Option<&Cause>, &Change)>,
    ) -> Option<Event> {
        let syscall = call.cause.syscall?;
        let mut changes =
            self.early.remove(&id(&call.cause)).map(|(.., changes)| changes).unwrap_or_default();
        // Anybody can make a call fail, so its budget is spent before its arguments are masked.
        if call.errno != 0 && changes.is_empty() && !self.admit(call, self.is_routine_failure(call))
        {
            return None;
        }
        let request = self.requests.follow(call, syscall);
        let is_here = self.is_here(&call.cause, call.in_namespace);
        if syscall == Syscall::MountSetattr && call.errno == 0 && is_here {
            // No hook names the mounts that this call changes.
            let is_its = |(cause, change): &mut (Option<_>, &Change)| {
                cause.is_none() && is_of_setattr(change, &request.target, call.flags)
            };
            changes.extend(uncaused.extract_if(.., is_its).map(|(_, change)| change.clone()));
        }
        if call.errno == 0
            && changes.is_empty()
            && !self.admit(call, self.is_routine_success(call, &request))
        {
            return None;
        }
        let mut event =
            self.call(&call.cause, call.flags, call.in_namespace, &request.target, call.time)?;
        event.errno = Some(call.errno);
        event.error = (call.errno != 0).then(|| format!("{:?}", Errno::from_raw(call.errno)));
        (event.descriptor, event.opened) = (call.arguments.descriptor, call.opened);
        let is_named = is_here || changes.iter().any(|it| it.mount().target == request.target);
        describe(&mut event, if is_named { &request.target } else { Path::new("") }, &changes);
        let missed_the_table = changes.is_empty() && call.errno == 0 && !request.only_prepares;
        request.describe(&mut event);
        if missed_the_table {
            self.pair_short_lived(&mut event);
        }
        let moved = event.changes.iter().any(|change| change.effect == Effect::Moved);
        Some(Event { kind: if moved { Kind::Move } else { event.kind }, ..event })
    }

    /// Gives the unmount of a mount that the table never showed the source and type of that mount.
    fn pair_short_lived(&mut self, event: &mut Event) {
        let namespace = |event: &Event| event.process.as_ref().map(|it| it.mount_namespace);
        let is_its_mount =
            |it: &Event| it.target == event.target && namespace(it) == namespace(event);
        if event.kind == Kind::Mount && event.target.as_ref().is_some_and(|it| !it.is_empty()) {
            self.short_lived.truncate(SHORT_LIVED - 1);
            self.short_lived.push_front(event.clone());
        } else if event.kind == Kind::Umount
            && let Some(at) = self.short_lived.iter().position(is_its_mount)
            && let Some(mount) = self.short_lived.remove(at)
        {
            (event.source, event.source_hex, event.fstype) =
                (mount.source, mount.source_hex, mount.fstype);
        }
    }

    /// Whether the caller's paths are those of the table: it is in the watched namespace or the host's.
    fn is_here(&self, cause: &Cause, inside: bool) -> bool {
        inside || cause.mount_namespace == self.host_namespace
    }

    /// Whether a failed call says nothing about this node's volumes.
    fn is_routine_failure(&self, call: &Call) -> bool {
        let is_own_probe =
            call.cause.pid == Some(process::id()) && call.cause.syscall == Some(Syscall::OpenTree);
        let is_elsewhere = !call.in_namespace && call.path.is_absolute();
        is_own_probe
            || !call.path.starts_with(&self.root) && (is_elsewhere || is_runtime_trying(call))
    }

    /// The same for a call that succeeded, and changed nothing in the table.
    fn is_routine_success(&self, call: &Call, request: &Request) -> bool {
        // A mount that is attached nowhere may be prepared through a descriptor that is unknown.
        let may_prepare =
            call.cause.syscall == Some(Syscall::MountSetattr) && !request.target.is_absolute();
        request.only_prepares
            || !call.path.starts_with(&self.root) && (may_prepare || !call.in_namespace)
    }

    /// Whether a call that changed nothing here is to be an event. Any container can make these
    /// without end, which would push all else out of the recorder.
    fn admit(&mut self, call: &Call, is_noise: bool) -> bool {
        // Any user can make calls that fail here, and a namespace for others.
        let is_hosts_root = call.in_namespace && call.cause.uid == 0;
        self.keeps_all
            || !is_noise && (is_hosts_root || self.budgets.admit(Instant::now(), &call.cause))
    }

    fn call(
        &mut self,
        cause: &Cause,
        flags: u64,
        inside: bool,
        path: &Path,
        at: Duration,
    ) -> Option<Event> {
        let (syscall, (target, target_hex)) = (cause.syscall?, name(path));
        Some(Event {
            time: Timestamp::now().before(monotonic().saturating_sub(at)),
            call: Some(syscall.name().into()),
            target: Some(target),
            target_hex,
            flags: flags::names(syscall, flags),
            duration_micros: at.saturating_sub(cause.began).as_micros().try_into().ok(),
            process: Some(trace::Process {
                other_namespace: !self.is_here(cause, inside),
                ..self.callers.describe(cause)
            }),
            ..Event::new(flags::kind(syscall, flags))
        })
    }

    /// Makes the event for changes whose call was not seen to return.
    fn changed(&mut self, cause: Option<&Cause>, changes: &[Change]) -> Event {
        let mut event = Event { errno: Some(0), ..Event::new(Kind::Remount) };
        event.process = cause.map(|cause| self.callers.describe(cause));
        describe(&mut event, Path::new(""), changes);
        event.kind = match event.changes.first().map(|change| change.effect) {
            Some(Effect::Added) => Kind::Mount,
            Some(Effect::Removed) => Kind::Umount,
            Some(Effect::Moved) => Kind::Move,
            _ => Kind::Remount,
        };
        event
    }
}

/// A container runtime learns what to mask and unmount by trying. It fails so for each container
/// and each exec probe.
fn is_runtime_trying(call: &Call) -> bool {
    let comm = call.cause.comm.as_encoded_bytes();
    RUNTIMES.iter().any(|name| comm.starts_with(name.as_bytes()))
        && matches!(Errno::from_raw(call.errno), Errno::ENOENT | Errno::ENOTDIR | Errno::EINVAL)
}
