//! Records the replay log. The main loop only copies entries, and a thread encodes them.

use std::{
    io, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use mountwarden_core::{Action, Input, Reconciler, Time};

use crate::{Entry, Event, ReplayError, ReplayLog, log::findings, ring::SegmentRing};

/// How many inputs and actions may wait for the thread. Past that, the log starts afresh.
const BACKLOG: usize = 50_000;

/// This many inputs and actions are gathered before the thread is woken.
const BATCH: usize = 256;

type Reply = Box<dyn FnOnce(Result<ReplayLog, ReplayError>) + Send>;

enum Request {
    /// Entries, with their share of the backlog.
    Append(Vec<Entry>, usize),
    /// The reconciler's state, and whether it follows the earlier entries with no gap.
    Checkpoint(Box<Reconciler>, bool),
    Snapshot(Entry, Reply),
}

/// What the thread tells the main loop.
#[derive(Default)]
struct Gauges {
    backlog: AtomicUsize,
    wants_checkpoint: AtomicBool,
}

/// Keeps a bounded replay log of one reconciler. No method blocks.
pub struct Recorder {
    requests: Sender<Request>,
    gauges: Arc<Gauges>,
    /// The entries that the thread has not been sent, and how many actions they hold.
    gathered: Vec<Entry>,
    actions: usize,
    /// Entries have been dropped, so those after them are of no use without a new checkpoint.
    has_gap: bool,
}

impl Recorder {
    /// Keeps about the last `size` bytes of entries.
    pub fn start(reconciler: &Reconciler, size: usize) -> io::Result<Self> {
        let (gauges, (requests, inbox)) = (Arc::<Gauges>::default(), mpsc::channel());
        let shared = gauges.clone();
        thread::Builder::new()
            .name("tape".into())
            .spawn(move || run(SegmentRing::new(size), &inbox, &shared))?;
        let mut recorder =
            Self { requests, gauges, gathered: Vec::new(), actions: 0, has_gap: true };
        recorder.checkpoint(reconciler);
        Ok(recorder)
    }

    /// Records an input that the reconciler is about to handle.
    pub fn input(&mut self, now: Time, input: &Input) {
        self.has_gap |= self.gauges.backlog.load(Relaxed) + self.gathered.len() > BACKLOG;
        if !self.has_gap {
            self.gathered.push(Entry(now, Event::Input(Box::new(input.clone()))));
        }
    }

    /// Records the actions that a poll has just returned.
    pub fn polled(&mut self, now: Time, actions: &[Action], reconciler: &Reconciler) {
        let backlog = self.gauges.backlog.load(Relaxed);
        self.has_gap |= backlog > BACKLOG;
        if !self.has_gap {
            self.gathered.push(Entry(now, Event::Poll(actions.to_vec())));
            self.actions += actions.len();
            if self.gathered.len() + self.actions >= BATCH {
                self.flush();
            }
            if self.gauges.wants_checkpoint.swap(false, Relaxed) {
                self.checkpoint(reconciler);
            }
        } else if backlog == 0 {
            self.checkpoint(reconciler);
        }
    }

    /// Calls `reply` on the recorder's thread with the log up to now. If that thread has ended,
    /// `reply` is dropped uncalled.
    pub fn snapshot(
        &mut self,
        now: Time,
        reconciler: &Reconciler,
        reply: impl FnOnce(Result<ReplayLog, ReplayError>) + Send + 'static,
    ) {
        if self.has_gap {
            self.checkpoint(reconciler);
        }
        self.flush();
        let last = Entry(now, Event::Findings(findings(reconciler, now)));
        let _ = self.requests.send(Request::Snapshot(last, Box::new(reply)));
    }

    fn flush(&mut self) {
        let weight = self.gathered.len() + mem::take(&mut self.actions);
        self.gauges.backlog.fetch_add(weight, Relaxed);
        let _ = self.requests.send(Request::Append(mem::take(&mut self.gathered), weight));
    }

    /// Copies the reconciler. The cost grows with the node, so a larger node does it less often.
    fn checkpoint(&mut self, reconciler: &Reconciler) {
        self.flush();
        let follows = !mem::take(&mut self.has_gap);
        let _ = self.requests.send(Request::Checkpoint(Box::new(reconciler.clone()), follows));
    }
}

/// Runs until the recorder is dropped. After an error, each snapshot returns that error.
fn run(mut ring: SegmentRing, requests: &Receiver<Request>, gauges: &Gauges) {
    let mut state = Ok(());
    for request in requests {
        match request {
            Request::Append(entries, weight) => {
                let full = state.and_then(|()| ring.push(&entries));
                gauges.wants_checkpoint.fetch_or(full == Ok(true), Relaxed);
                gauges.backlog.fetch_sub(weight, Relaxed);
                state = full.map(drop);
            }
            Request::Checkpoint(live, follows) => {
                state = ring.begin(&live, follows && state.is_ok())
            }
            Request::Snapshot(last, reply) => {
                reply(state.clone().and_then(|()| ring.snapshot(&last)))
            }
        }
    }
}
