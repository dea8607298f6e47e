//! Joins each mount call with the changes that it made to the table, as one event.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_core::mask;
use mountwarden_disk::Cgroups;
use mountwarden_mounts::{Call, Cause, Change, Counters, PendingCall, Syscall, Update, Watcher};
use mountwarden_node::MountChanges;
use mountwarden_trace::{self as trace, Effect, Event, Kind, Timestamp, name};
use nix::{
    errno::Errno,
    time::{ClockId, clock_gettime},
};
use tokio::time::Instant;

use super::{budget::Budgets, flags};
use crate::callers::Callers;

/// How long a change waits for its call to return, and a call runs before it is in flight.
const SLOW: Duration = Duration::from_secs(1);
/// How many of one call's changes are listed.
const LISTED: usize = 1000;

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
            budgets: Budgets::default(),
            lost: 0,
        }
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
        for Update { change, cause, .. } in updates {
            match cause {
                Some(cause) if cause.syscall.is_some() => {
                    let first = || (Instant::now(), cause.clone(), Vec::new());
                    self.early.entry(id(cause)).or_insert_with(first).2.push(change.clone());
                }
                _ => unexplained.push((cause, change)),
            }
        }
        events.extend(calls.iter().filter_map(|call| self.returned(call)));
        for (cause, change) in unexplained {
            events.push(self.changed(cause.as_ref(), std::slice::from_ref(change)));
        }
        let overdue = self.early.extract_if(.., |_, (seen, ..)| seen.elapsed() >= SLOW);
        for (_, (_, cause, changes)) in Vec::from_iter(overdue) {
            events.push(self.changed(Some(&cause), &changes));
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
            let path = call.read_path().unwrap_or_default();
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

    fn returned(&mut self, call: &Call) -> Option<Event> {
        let changes =
            self.early.remove(&id(&call.cause)).map(|(.., changes)| changes).unwrap_or_default();
        // Any user can make calls that fail here, and a namespace for others.
        let is_hosts_root = call.in_namespace && call.cause.uid == 0;
        if changes.is_empty()
            && (self.is_noise(call)
                || !is_hosts_root && !self.budgets.admit(Instant::now(), &call.cause))
        {
            return None;
        }
        let mut event =
            self.call(&call.cause, call.flags, call.in_namespace, &call.path, call.time)?;
        event.errno = Some(call.errno);
        event.error = (call.errno != 0).then(|| format!("{:?}", Errno::from_raw(call.errno)));
        describe(&mut event, &call.path, &changes);
        let moved = event.changes.iter().any(|change| change.effect == Effect::Moved);
        Some(Event { kind: if moved { Kind::Move } else { event.kind }, ..event })
    }

    /// Whether a call that changed nothing here is of no interest. Any container can make these
    /// without end, which would push all else out of the recorder.
    fn is_noise(&self, call: &Call) -> bool {
        if call.path.starts_with(&self.root) {
            false
        } else if call.errno == 0 {
            // The new API prepares a mount that is attached nowhere, in calls that name no path.
            let preparing =
                call.cause.syscall == Some(Syscall::MountSetattr) && !call.path.is_absolute();
            preparing || !call.in_namespace
        } else {
            !call.in_namespace && call.path.is_absolute() || is_runtime_trying(call)
        }
    }

    fn call(
        &mut self,
        cause: &Cause,
        flags: u64,
        inside: bool,
        path: &Path,
        at: Duration,
    ) -> Option<Event> {
        let syscall = cause.syscall?;
        let cwd = || fs::read_link(format!("/proc/{}/cwd", cause.pid?)).ok();
        let path = match path.is_relative() && path != Path::new("") {
            true => cwd().unwrap_or_default().join(path),
            false => path.into(),
        };
        let (target, target_hex) = name(path.components().collect::<PathBuf>());
        Some(Event {
            time: Timestamp::now().before(monotonic().saturating_sub(at)),
            call: Some(syscall.name().into()),
            target: Some(target),
            target_hex,
            flags: flags::names(syscall, flags),
            duration_micros: at.saturating_sub(cause.began).as_micros().try_into().ok(),
            process: Some(trace::Process {
                other_namespace: !inside,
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

/// The event's target becomes the mount that the call named, or else the outermost that it changed.
fn describe(event: &mut Event, named: &Path, changes: &[Change]) {
    let rank = |change: &&Change| {
        let (target, incidental) = (&change.mount().target, effect(change) == Effect::Changed);
        (target != named, incidental, target.as_os_str().len())
    };
    let Some(main) = changes.iter().min_by_key(rank).map(Change::mount) else { return };
    let ((target, target_hex), (source, source_hex)) =
        (name(&main.target), name(mask::source(&main.source)));
    (event.target, event.target_hex, event.source, event.source_hex) =
        (Some(target), target_hex, Some(source), source_hex);
    event.fstype = Some(main.fstype.to_string_lossy().into());
    event.changes = changes.iter().take(LISTED).map(entry).collect();
    event.message =
        (changes.len() > LISTED).then(|| format!("it changed {} mounts in all", changes.len()));
}

fn effect(change: &Change) -> Effect {
    match change {
        Change::Added(_) => Effect::Added,
        Change::Removed(_) => Effect::Removed,
        Change::Changed { old, new } if old.target != new.target => Effect::Moved,
        Change::Changed { .. } => Effect::Changed,
    }
}

fn entry(change: &Change) -> trace::Change {
    let (mount, effect) = (change.mount(), effect(change));
    let (target, target_hex) = name(&mount.target);
    let (from, from_hex) = match change {
        Change::Changed { old, .. } if effect == Effect::Moved => Some(name(&old.target)),
        _ => None,
    }
    .unzip();
    let options = format!("{},{}", mount.options, mount.super_options.to_string_lossy());
    let options = (effect != Effect::Removed).then(|| mask::options(&options));
    let from_hex = from_hex.flatten();
    trace::Change {
        effect,
        id: mount.id,
        target,
        target_hex,
        from,
        from_hex,
        options,
        ..Default::default()
    }
}
