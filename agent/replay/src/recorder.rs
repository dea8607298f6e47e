//! The main loop's end of the tape. It only copies and sends: a thread of its own does the rest.

use std::{
    io, mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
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
    Restart(Box<Reconciler>),
    Cut(Entry, Reply),
}

/// Keeps a bounded tape of one reconciler. No method waits.
pub struct Recorder {
    orders: Sender<Order>,
    backlog: Arc<AtomicUsize>,
    /// The entries that the thread has not been sent, and how many actions they hold.
    gathered: Vec<Entry>,
    actions: usize,
    /// Entries have been dropped, so those after them are of no use without a new checkpoint.
    torn: bool,
}

impl Recorder {
    /// Keeps the last `size` bytes of entries. `reconciler` must not have heard of a pod yet.
    pub fn start(reconciler: &Reconciler, size: usize) -> io::Result<Self> {
        let (reel, backlog) = (Reel::new(reconciler.clone(), size), Arc::<AtomicUsize>::default());
        let ((orders, inbox), waiting) = (mpsc::channel(), backlog.clone());
        thread::Builder::new().name("tape".into()).spawn(move || wind(reel, &inbox, &waiting))?;
        Ok(Self { orders, backlog, gathered: Vec::new(), actions: 0, torn: false })
    }

    /// The reconciler is about to hear this.
    pub fn input(&mut self, now: Time, input: &Input) {
        self.torn |= self.backlog.load(Relaxed) + self.gathered.len() > BACKLOG;
        if !self.torn {
            self.gathered.push(Entry(now, Event::Input(Box::new(input.clone()))));
        }
    }

    /// The reconciler has just been polled.
    pub fn polled(&mut self, now: Time, actions: &[Action], reconciler: &Reconciler) {
        let backlog = self.backlog.load(Relaxed);
        self.torn |= backlog > BACKLOG;
        if !self.torn {
            self.gathered.push(Entry(now, Event::Poll(actions.to_vec())));
            self.actions += actions.len();
            (self.gathered.len() + self.actions >= BATCH).then(|| self.flush());
        } else if backlog == 0 {
            self.restart(reconciler);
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
            self.restart(reconciler);
        }
        self.flush();
        let last = Entry(now, Event::Findings(findings(reconciler, now)));
        let _ = self.orders.send(Order::Cut(last, Box::new(reply)));
    }

    fn flush(&mut self) {
        let weight = self.gathered.len() + mem::take(&mut self.actions);
        self.backlog.fetch_add(weight, Relaxed);
        let _ = self.orders.send(Order::Append(mem::take(&mut self.gathered), weight));
    }

    /// The one step whose cost grows with the node. It comes once in [`BACKLOG`] events at most.
    fn restart(&mut self, reconciler: &Reconciler) {
        (self.gathered, self.actions, self.torn) = Default::default();
        let _ = self.orders.send(Order::Restart(Box::new(reconciler.clone())));
    }
}

/// Runs until the recorder is dropped. After an error, each cut is answered with that.
fn wind(mut reel: Reel, orders: &Receiver<Order>, backlog: &AtomicUsize) {
    let mut sound = Ok(());
    for order in orders {
        match order {
            Order::Append(entries, weight) => {
                sound = sound.and_then(|()| entries.iter().try_for_each(|entry| reel.push(entry)));
                backlog.fetch_sub(weight, Relaxed);
            }
            Order::Restart(live) => sound = reel.restart(&live),
            Order::Cut(last, reply) => reply(sound.clone().and_then(|()| reel.cut(&last))),
        }
    }
}
