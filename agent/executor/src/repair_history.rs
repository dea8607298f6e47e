//! Keeps the reconciler's history of repairs in `<state-dir>/repairs.json`, for the next run.

use std::{path::Path, time::Duration};

use mountwarden_core::RepairHistory;
use mountwarden_node::{Event, NodeState, Subscriber};
use mountwarden_state::repairs;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use tracing::warn;

/// How long an eviction waits for its count to be on disk.
const PATIENCE: Duration = Duration::from_secs(5);

/// Writes the history beside the main loop, whenever it has changed.
pub struct RepairHistoryFile {
    latest: watch::Sender<(u64, RepairHistory)>,
    /// The revision that was last written, or that failed to be.
    written: watch::Receiver<u64>,
    problem: watch::Receiver<Option<String>>,
}

/// Lets a step wait until a revision of the history is on disk.
#[derive(Clone)]
pub(crate) struct Saved(watch::Receiver<u64>);

impl RepairHistoryFile {
    /// Also returns what the last run left, if anything.
    pub fn open(state_dir: &Path, root: &Path) -> (Self, Option<RepairHistory>) {
        let (path, root) = (state_dir.join("repairs.json"), root.to_owned());
        let stored = repairs::read(&path, &root).unwrap_or_else(|error| {
            warn!(
                "{path:?} can't be read, so earlier opt-outs and attempts are forgotten: {error}"
            );
            None
        });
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
                report_problem.send_replace(result.err().map(|error| {
                    format!("a restart would forget opt-outs and attempts: {path:?}: {error}")
                }));
                report_written.send_replace(revision);
            }
        });
        (Self { latest, written, problem }, stored)
    }

    /// Follows why the last write failed, if it did.
    pub fn problem(&self) -> watch::Receiver<Option<String>> {
        self.problem.clone()
    }

    pub(crate) fn saved(&self) -> Saved {
        Saved(self.written.clone())
    }
}

impl Subscriber for RepairHistoryFile {
    fn on_event(&mut self, NodeState { reconciler, .. }: &NodeState, event: Event<'_>) {
        let revision = reconciler.history_revision();
        if let Event::Polled(now, _) = event
            && self.latest.borrow().0 != revision
        {
            self.latest.send_replace((revision, reconciler.history(now)));
        }
    }
}

impl Saved {
    /// Resolves when this revision has been written or has failed to be, or the disk is too slow.
    pub(crate) async fn reach(mut self, revision: u64) {
        _ = timeout(PATIENCE, self.0.wait_for(|written| *written >= revision)).await;
    }
}
