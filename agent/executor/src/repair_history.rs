//! Keeps the reconciler's history of repairs in `<state-dir>/repairs.json`, for the next run.

use std::{
    future::pending,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use mountwarden_core::RepairHistory;
use mountwarden_node::{Event, NodeState, Subscriber};
use mountwarden_state::repairs;
use tokio::{
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};
use tracing::warn;

/// How long an eviction waits for its count to be on disk.
const PATIENCE: Duration = Duration::from_secs(5);

/// Writes the history beside the main loop, whenever it has changed.
pub struct RepairHistoryFile {
    latest: watch::Sender<(u64, RepairHistory)>,
    /// The revision that was last written, or that failed to be.
    written: watch::Receiver<u64>,
    problem: watch::Receiver<Option<String>>,
    late: JoinSet<RepairHistory>,
    is_read: Arc<AtomicBool>,
}

/// Lets a step wait until a revision of the history is on disk.
#[derive(Clone)]
pub(crate) struct Saved {
    written: watch::Receiver<u64>,
    is_read: Arc<AtomicBool>,
}

impl RepairHistoryFile {
    /// Also returns what the last run left, if anything. If the state directory hangs, that comes
    /// from [`Self::read_late`], and until then no repair runs and the file is not replaced.
    pub fn open(state_dir: &Path, root: &Path) -> (Self, Option<RepairHistory>) {
        let (path, root) = (state_dir.join("repairs.json"), root.to_owned());
        let (stored, mut late) = (read(&path, &root), JoinSet::new());
        if stored.is_err() {
            late.spawn(read_when_back(path.clone(), root.clone()));
        }
        let is_read = Arc::new(AtomicBool::new(stored.is_ok()));
        let (latest, mut wanted) = watch::channel((0, RepairHistory::default()));
        let (report_written, written) = watch::channel(0);
        let (report_problem, problem) = watch::channel(None);
        tokio::spawn(async move {
            while wanted.changed().await.is_ok() {
                let (revision, history) = wanted.borrow_and_update().clone();
                let (file, root) = (path.clone(), root.clone());
                let write = move || repairs::write(&file, &root, history);
                let Ok(result) = spawn_blocking(write).await else {
                    return;
                };
                let has_failed = result.is_err();
                report_problem.send_replace(result.err().map(|error| {
                    format!("a restart would forget opt-outs and attempts: {path:?}: {error}")
                }));
                report_written.send_replace(revision);
                // A write that has failed is repeated, at once if there is something newer.
                if has_failed {
                    _ = timeout(PATIENCE, wanted.changed()).await;
                    wanted.mark_changed();
                }
            }
        });
        (Self { latest, written, problem, late, is_read }, stored.ok().flatten())
    }

    /// Resolves with the last run's history, if [`Self::open`] had to go on without it. The caller
    /// must give it to the reconciler at once. It is cancel safe.
    pub async fn read_late(&mut self) -> RepairHistory {
        let Some(Ok(history)) = self.late.join_next().await else { return pending().await };
        self.is_read.store(true, Relaxed);
        history
    }

    /// Follows why the last write failed, if it did.
    pub fn problem(&self) -> watch::Receiver<Option<String>> {
        self.problem.clone()
    }

    pub(crate) fn saved(&self) -> Saved {
        Saved { written: self.written.clone(), is_read: self.is_read.clone() }
    }
}

impl Subscriber for RepairHistoryFile {
    fn on_event(&mut self, NodeState { reconciler, .. }: &NodeState, event: Event<'_>) {
        let revision = reconciler.history_revision();
        if let Event::Polled(now, _) = event
            && self.latest.borrow().0 != revision
            && self.is_read.load(Relaxed)
        {
            self.latest.send_replace((revision, reconciler.history(now)));
        }
    }
}

/// Fails only if the state directory hangs.
fn read(path: &Path, root: &Path) -> io::Result<Option<RepairHistory>> {
    repairs::read(path, root).or_else(|error| {
        if error.kind() == ErrorKind::TimedOut {
            return Err(error);
        }
        warn!("{path:?} can't be read, so earlier opt-outs and attempts are forgotten: {error}");
        Ok(None)
    })
}

async fn read_when_back(path: PathBuf, root: PathBuf) -> RepairHistory {
    loop {
        sleep(Duration::from_secs(1)).await;
        let (path, root) = (path.clone(), root.clone());
        if let Ok(Ok(stored)) = spawn_blocking(move || read(&path, &root)).await {
            return stored.unwrap_or_default();
        }
    }
}

impl Saved {
    /// Whether the last run's opt-outs and attempts are known, or known to be lost.
    pub(crate) fn is_read(&self) -> bool {
        self.is_read.load(Relaxed)
    }

    /// Resolves when this revision has been written or has failed to be, or the disk is too slow.
    pub(crate) async fn reach(mut self, revision: u64) {
        _ = timeout(PATIENCE, self.written.wait_for(|written| *written >= revision)).await;
    }
}
