//! The main loop's end of the tape. It only copies and sends: a thread of its own does the rest.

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

use crate::{Entry, Event, Tape, TapeError, reel::Reel, tape::findings};

/// How many inputs and actions may wait for the thread. Past that, the tape starts afresh.
const BACKLOG: usize = 50_000;

/// So many are gathered before the thread is woken.
const BATCH: usize = 256;

type Reply = Box<dyn FnOnce(Result<Tape, TapeError>) + Send>;

enum Order {
    /// With its share of the backlog.
    Append(Vec<Entry>, usize),
    /// With whether it follows on the entries before it.
    Checkpoint(Box<Reconciler>, bool),
    Cut(Entry, Reply),
}

/// What the thread tells the main loop.
#[derive(Default)]
struct Gauges {
    backlog: AtomicUsize,
    wants_checkpoint: AtomicBool,
}

/// Keeps a bounded tape of one reconciler. No method waits.
pub struct Recorder {
    orders: Sender<Order>,
    gauges: Arc<Gauges>,
    /// The entries that the thread has not been sent, and how many actions they hold.
    gathered: Vec<Entry>,
    actions: usize,
    /// Entries have been dropped, so those after them are of no use without a new checkpoint.
    torn: bool,
}

impl Recorder {
    /// Keeps about the last `size` bytes of entries.
    pub fn start(reconciler: &Reconciler, size: usize) -> io::Result<Self> {
        let (gauges, (orders, inbox)) = (Arc::<Gauges>::default(), mpsc::channel());
        let shared = gauges.clone();
        thread::Builder::new()
            .name("tape".into())
            .spawn(move || wind(Reel::new(size), &inbox, &shared))?;
        let mut recorder = Self { orders, gauges, gathered: Vec::new(), actions: 0, torn: true };
        recorder.checkpoint(reconciler);
        Ok(recorder)
    }

    /// The reconciler is about to hear this.
    pub fn input(&mut self, now: Time, input: &Input) {
        self.torn |= self.gauges.backlog.load(Relaxed) + self.gathered.len() > BACKLOG;
        if !self.torn {
            self.gathered.push(Entry(now, Event::Input(Box::new(input.clone()))));
        }
    }

    /// The reconciler has just been polled.
    pub fn polled(&mut self, now: Time, actions: &[Action], reconciler: &Reconciler) {
        let backlog = self.gauges.backlog.load(Relaxed);
        self.torn |= backlog > BACKLOG;
        if !self.torn {
            self.gathered.push(Entry(now, Event::Poll(actions.to_vec())));
            self.actions += actions.len();
            (self.gathered.len() + self.actions >= BATCH).then(|| self.flush());
            if self.gauges.wants_checkpoint.swap(false, Relaxed) {
                self.checkpoint(reconciler);
            }
        } else if backlog == 0 {
            self.checkpoint(reconciler);
        }
    }

    /// Has `reply` called, on another thread, with the tape up to now. It is dropped uncalled if
    /// that thread has ended.
    pub fn cut(
        &mut self,
        now: Time,
        reconciler: &Reconciler,
        reply: impl FnOnce(Result<Tape, TapeError>) + Send + 'static,
    ) {
        if self.torn {
            self.checkpoint(reconciler);
        }
        self.flush();
        let last = Entry(now, Event::Findings(findings(reconciler, now)));
        let _ = self.orders.send(Order::Cut(last, Box::new(reply)));
    }

    fn flush(&mut self) {
        let weight = self.gathered.len() + mem::take(&mut self.actions);
        self.gauges.backlog.fetch_add(weight, Relaxed);
        let _ = self.orders.send(Order::Append(mem::take(&mut self.gathered), weight));
    }

    /// The one step whose cost grows with the node. It comes the more rarely for that.
    fn checkpoint(&mut self, reconciler: &Reconciler) {
        self.flush();
        let follows = !mem::take(&mut self.torn);
        let _ = self.orders.send(Order::Checkpoint(Box::new(reconciler.clone()), follows));
    }
}

/// Runs until the recorder is dropped. After an error, each cut is answered with that.
fn wind(mut reel: Reel, orders: &Receiver<Order>, gauges: &Gauges) {
    let mut sound = Ok(());
    for order in orders {
        match order {
            Order::Append(entries, weight) => {
                let full = sound.and_then(|()| reel.push(&entries));
                gauges.wants_checkpoint.fetch_or(full == Ok(true), Relaxed);
                gauges.backlog.fetch_sub(weight, Relaxed);
                sound = full.map(drop);
            }
            Order::Checkpoint(live, follows) => sound = reel.begin(&live, follows && sound.is_ok()),
            Order::Cut(last, reply) => reply(sound.clone().and_then(|()| reel.cut(&last))),
        }
    }
}
