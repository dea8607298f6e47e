//! How others reach the main loop: requests go in, and snapshots come out.

use std::{sync::Arc, time::Duration};

use mountwarden_core::{ObjectRef, Remedy, RepairState, Time};
use mountwarden_mounts::Table;
use mountwarden_node::TrackedFinding;
use mountwarden_pacing::{Pace, Throttle};
use mountwarden_replay::ReplayLog;
use mountwarden_report::Snapshot;
use mountwarden_trace::History;
use tokio::{
    runtime,
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};

/// How long the mount table may take to catch up before readers go on without the main loop.
const LONG_CATCH_UP: Duration = Duration::from_secs(1);

/// The main loop has ended, or is about to.
#[derive(Debug, thiserror::Error)]
#[error("it is stopping")]
pub struct Stopped;

/// What a caller can wait for.
pub enum Condition {
    /// All of this pod's volumes are set up.
    PodReady(ObjectRef),
    /// This pod has no volume left.
    PodReleased(ObjectRef),
    /// Every volume of the node is free.
    NodeReleased,
}

/// A repair that a person asks for.
pub struct RepairRequest {
    /// The finding's id, or the start of it.
    pub id: String,
    /// The opt-in repairs that are allowed this once.
    pub allow: Vec<Remedy>,
    /// Whether only to say what would be done.
    pub dry_run: bool,
}

/// The answer to a [`RepairRequest`].
pub enum RepairAnswer {
    /// No finding has the id.
    NotFound,
    /// Several findings' ids begin so.
    Ambiguous,
    /// The finding has no repair, or the agent is a manager and makes none.
    NoRemedy(Box<TrackedFinding>),
    /// The finding has this repair.
    Decided(Box<TrackedFinding>, Remedy, RepairDecision),
}

/// What becomes of a repair that was asked for.
pub enum RepairDecision {
    /// It is refused for this reason.
    Held(String),
    /// It would run, but this was a dry run.
    Planned,
    /// It runs. The receiver resolves when it has ended, or has taken its last step.
    Started(oneshot::Receiver<RepairState>),
}

pub(crate) type Reply<T> = oneshot::Sender<T>;
/// A snapshot, and a copy of the mount table from the same turn.
pub(crate) type Inspection = (Snapshot, Table);

pub(crate) enum Request {
    Inspect(Reply<Inspection>),
    Bundle(Reply<Inspection>, Reply<Result<ReplayLog, String>>),
    Trace(Reply<History>),
    Repair(RepairRequest, Reply<RepairAnswer>),
    Wait(Wait),
}

/// Any turn may end a wait, and checking that can cost in proportion to the node. So a wait gets 1%
/// of a core, after its first 5 ms.
const CHECKS: Pace =
    Pace::new(100, Duration::ZERO, Duration::from_secs(1)).with_burst(Duration::from_millis(500));

pub(crate) struct Wait {
    pub(crate) condition: Condition,
    pub(crate) asked: Instant,
    pub(crate) deadline: Option<Instant>,
    pub(crate) checks: Throttle,
    pub(crate) reply: Reply<Result<(), String>>,
}

/// What the main loop shows its readers.
pub(crate) enum Published {
    /// It is booting, or is changing its state.
    Nothing,
    Current(Arc<Snapshot>),
    /// It began to bring the mount table up to date at this time, and has changed nothing else.
    CatchingUp(Arc<Snapshot>, Time),
}

impl Published {
    fn current(&self) -> Option<Arc<Snapshot>> {
        if let Self::Current(snapshot) = self { Some(snapshot.clone()) } else { None }
    }
}

/// A handle to a daemon. The loop answers each request after the mount table has caught up.
#[derive(Clone)]
pub struct Handle {
    pub(crate) requests: mpsc::Sender<Request>,
    pub(crate) published: watch::Receiver<Published>,
    /// The runtime of the main loop's thread.
    pub(crate) runtime: runtime::Handle,
}

impl Handle {
    /// Returns the state after the last turn. It sends no request, and waits only for boot. Use it
    /// on the main loop's thread, and [`Self::read`] on any other.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>, Stopped> {
        let mut published = self.published.clone();
        let current = published.wait_for(|it| it.current().is_some()).await;
        current.ok().and_then(|it| it.current()).ok_or(Stopped)
    }

    /// Looks at the state between two turns, on the main loop's thread, so that nothing is copied.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Snapshot) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        let (handle, (reply, answer)) = (self.clone(), oneshot::channel());
        self.runtime.spawn(async move {
            // A caller that has left must not cost the loop a look.
            if let Ok(snapshot) = handle.snapshot().await
                && !reply.is_closed()
            {
                _ = reply.send(look(&snapshot));
            }
        });
        answer.await.map_err(|_| Stopped)
    }

    /// Resolves when the main loop's thread is free to run a task.
    pub async fn ping(&self) -> Result<(), Stopped> {
        self.runtime.spawn(async {}).await.map_err(|_| Stopped)
    }

    /// Resolves once a catch-up of the mount table has held up the main loop's thread for a
    /// second. The kernel walks a whole stack of mounts to name each, so that can take minutes.
    /// The result is the last turn's state, marked as behind.
    pub async fn long_catch_up(&self) -> Snapshot {
        loop {
            if let Published::CatchingUp(snapshot, since) = &*self.published.borrow()
                && snapshot.state.clock.instant(*since).elapsed() >= LONG_CATCH_UP
            {
                return Snapshot { behind_since: Some(*since), ..Snapshot::clone(snapshot) };
            }
            sleep(LONG_CATCH_UP / 4).await;
        }
    }

    /// Returns a snapshot, and a copy of the mount table from the same turn.
    pub async fn inspect(&self) -> Result<Inspection, Stopped> {
        self.request(Request::Inspect).await
    }

    /// As [`Self::inspect`], with the replay log up to that turn or the reason why there is none.
    pub async fn bundle(&self) -> Result<(Inspection, Result<ReplayLog, String>), Stopped> {
        let (log_reply, log) = oneshot::channel();
        let inspection = self.request(|reply| Request::Bundle(reply, log_reply)).await?;
        let log = log.await.unwrap_or_else(|_| Err("the tape's recorder has stopped".into()));
        Ok((inspection, log))
    }

    /// Records the calls that are in flight at this moment, and returns the trace.
    pub async fn trace(&self) -> Result<History, Stopped> {
        self.request(Request::Trace).await
    }

    /// Starts the repair of one finding, if it may run.
    pub async fn repair(&self, request: RepairRequest) -> Result<RepairAnswer, Stopped> {
        self.request(|reply| Request::Repair(request, reply)).await
    }

    /// Returns when the condition holds, or at the time-out with the reason why it does not.
    pub async fn wait(
        &self,
        condition: Condition,
        timeout: Duration,
    ) -> Result<Result<(), String>, Stopped> {
        let asked = Instant::now();
        let (deadline, checks) = (asked.checked_add(timeout), Throttle::new(CHECKS));
        self.request(|reply| Request::Wait(Wait { condition, asked, deadline, checks, reply }))
            .await
    }

    async fn request<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(request(reply)).await.map_err(|_| Stopped)?;
        answer.await.map_err(|_| Stopped)
    }
}
