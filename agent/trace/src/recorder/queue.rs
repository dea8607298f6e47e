//! The latest events, in memory. Its lock is never held across I/O.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::Event;

/// How long anyone waits for the disk to have the newest events.
pub(super) const DISK_PATIENCE: Duration = Duration::from_secs(2);
/// A disk that has taken none of the waiting events for this long is taken to hang.
const STALL: Duration = Duration::from_secs(5);
/// How many events may wait for the disk. Each mount that one changed counts as one more.
const UNSAVED: usize = 16_384;
/// How many events are kept after they are on disk, so that followers need not read the disk.
const SAVED: usize = 256;
/// How many events are handed out at a time.
pub(super) const BATCH: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    events: VecDeque<Arc<Event>>,
    weight: usize,
    /// The `seq` of the last event that has left the queue.
    gone: u64,
    /// The `seq` of the last event on disk, once that has been looked at.
    saved: Option<u64>,
    /// Whether any event of this run is on disk, which fixes the numbers of all.
    anchored: bool,
    problem: Option<String>,
    /// Since when events have waited for the disk with no answer from it.
    waiting_since: Option<Instant>,
    closed: bool,
    /// How many threads wait for a change. Waking none would still take a system call.
    waiting: usize,
}

impl State {
    fn last(&self) -> u64 {
        self.gone + self.events.len() as u64
    }

    fn is_stalled(&self) -> bool {
        self.waiting_since.is_some_and(|since| since.elapsed() > STALL)
    }

    fn trim(&mut self) {
        let is_spare = |state: &Self| state.weight > SAVED && state.saved > Some(state.gone);
        while self.events.len() > 1 && (self.weight > UNSAVED || is_spare(self)) {
            self.weight -= self.events.pop_front().map_or(0, |event| weight(&event));
            self.gone += 1;
        }
    }
}

impl Queue {
    pub(super) fn push(&self, event: Event) {
        self.change(|state| {
            state.waiting_since.get_or_insert_with(Instant::now);
            state.weight += weight(&event);
            state.events.push_back(Arc::new(event));
            state.trim();
        });
    }

    /// The next events after `seq`, with a gap for those that are gone. It waits for one, at most
    /// for `patience`. `None` once the queue is closed and has no more.
    pub(super) fn after(&self, seq: u64, patience: Option<Duration>) -> Option<Vec<Event>> {
        let state = self.wait(patience, |state| state.closed || state.last() > seq);
        let (gone, closed) = (state.gone, state.closed);
        let skipped = usize::try_from(seq.saturating_sub(gone)).unwrap_or(usize::MAX);
        let next: Vec<_> = state.events.iter().skip(skipped).take(BATCH).cloned().collect();
        drop(state);
        let gap = next.first().filter(|_| gone > seq).map(|next| {
            let gap =
                Event::gap(Some(gone - seq), "the flight recorder could not keep these events");
            Event { seq: gone, time: next.time, ..gap }
        });
        let numbered = next.iter().zip(seq.max(gone) + 1..);
        let events = numbered.map(|(event, seq)| Event { seq, ..Event::clone(event) });
        Some(gap.into_iter().chain(events).collect()).filter(|_| !closed || !next.is_empty())
    }

    /// Whether the event after `seq` has left the queue.
    pub(super) fn has_passed(&self, seq: u64) -> bool {
        self.lock().gone > seq
    }

    /// Numbers this run's events after `last`, the last on disk. Returns where writing goes on.
    pub(super) fn follow_on(&self, last: u64) -> u64 {
        self.change(|state| {
            let before = state.saved.unwrap_or(0);
            if !state.anchored {
                state.gone += last.saturating_sub(before);
            }
            *state.saved.insert(last.max(before).min(state.last()))
        })
    }

    pub(super) fn saved(&self, seq: u64) {
        self.change(|state| {
            (state.saved, state.anchored, state.problem) = (Some(seq), true, None);
            state.waiting_since = (seq < state.last()).then(Instant::now);
            state.trim();
        });
    }

    pub(super) fn fail(&self, problem: String) {
        self.change(|state| {
            state.problem = Some(problem);
            state.waiting_since = (state.saved < Some(state.last())).then(Instant::now);
        });
    }

    pub(super) fn problem(&self) -> Option<String> {
        let state = self.lock();
        let stalled = "the flight recorder's disk does not answer, so only the latest events are \
                       kept, in memory";
        state.is_stalled().then(|| stalled.into()).or_else(|| state.problem.clone())
    }

    /// Waits until all events so far are on disk, or can't get there. Returns the last `seq`.
    pub(super) fn settle(&self, patience: Duration) -> u64 {
        let failed = |state: &State| state.problem.is_some() || state.is_stalled();
        let last = self.wait(Some(patience), |s| failed(s) || s.saved.is_some()).last();
        self.wait(Some(patience), |s| failed(s) || s.saved >= Some(last)).last()
    }

    pub(super) fn close(&self) {
        self.change(|state| state.closed = true);
    }

    pub(super) fn is_closed_after(&self, pause: Duration) -> bool {
        self.wait(Some(pause), |state| state.closed).closed
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let (result, waiting) = (change(&mut state), state.waiting);
        drop(state);
        if waiting > 0 {
            self.changed.notify_all();
        }
        result
    }

    fn wait(
        &self,
        limit: Option<Duration>,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let (limit, mut state) = (limit.unwrap_or(Duration::MAX), self.lock());
        state.waiting += 1;
        let woken = self.changed.wait_timeout_while(state, limit, |state| !done(state));
        let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
        state.waiting -= 1;
        state
    }
}

fn weight(event: &Event) -> usize {
    1 + event.changes.len()
}
