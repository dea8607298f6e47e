//! Keeps the reconciler's history of repairs in `<state-dir>/repairs.json`, for the next run.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use mountwarden_core::{
    FindingKind, Input, Location, ObjectRef, PodUid, RepairHistory, VolumeDir, VolumeId, Workload,
};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use tracing::warn;

use super::{Scene, keepsake, verifier::boot_id};

const VERSION: u32 = 1;
/// How long an eviction waits for its count to be on disk.
const PATIENCE: Duration = Duration::from_secs(5);

/// Each time is in milliseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stored {
    version: u32,
    /// Agents of different roots may be given one state directory.
    root: PathBuf,
    /// A grace that began in another boot says nothing of this boot's kubelet.
    boot_id: String,
    opt_outs: Vec<OptOut>,
    graces: Vec<Grace>,
    failures: Vec<Failure>,
    evictions: Vec<Eviction>,
    paced: Vec<Paced>,
}

#[derive(Serialize, Deserialize)]
struct OptOut {
    pod: PodUid,
    volumes: BTreeSet<VolumeId>,
}

#[derive(Serialize, Deserialize)]
struct Grace {
    kind: FindingKind,
    location: Location,
    began: u64,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    kind: FindingKind,
    location: Location,
    count: u32,
    last: u64,
    reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Eviction {
    /// The controller's kind, or nothing for a claim.
    controller: Option<String>,
    object: ObjectRef,
    pods: BTreeSet<PodUid>,
    last_fault: u64,
}

#[derive(Serialize, Deserialize)]
struct Paced {
    subject: VolumeDir,
    at: u64,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Stored {
    fn new(root: &Path, history: RepairHistory) -> Self {
        let RepairHistory { opt_outs, graces, failures, evictions, paced } = history;
        let now = now();
        let date = |age| u64::try_from(now.saturating_sub(age).as_millis()).unwrap_or(u64::MAX);
        let eviction = |(workload, (pods, age))| {
            let (controller, object) = match workload {
                Workload::Claim(claim) => (None, claim),
                Workload::Controller(kind, name) => (Some(kind), name),
            };
            Eviction { controller, object, pods, last_fault: date(age) }
        };
        let failure = |((kind, location), (count, age, reason))| Failure {
            kind,
            location,
            count,
            last: date(age),
            reason,
        };
        let grace = |((kind, location), age)| Grace { kind, location, began: date(age) };
        Self {
            version: VERSION,
            root: root.into(),
            boot_id: boot_id(),
            opt_outs: opt_outs.into_iter().map(|(pod, volumes)| OptOut { pod, volumes }).collect(),
            graces: graces.into_iter().map(grace).collect(),
            failures: failures.into_iter().map(failure).collect(),
            evictions: evictions.into_iter().map(eviction).collect(),
            paced: paced
                .into_iter()
                .map(|(subject, age)| Paced { subject, at: date(age) })
                .collect(),
        }
    }

    fn into_history(self) -> RepairHistory {
        let now = now();
        let age = |date| now.saturating_sub(Duration::from_millis(date));
        let eviction = |it: Eviction| {
            let workload = match it.controller {
                None => Workload::Claim(it.object),
                Some(kind) => Workload::Controller(kind, it.object),
            };
            (workload, (it.pods, age(it.last_fault)))
        };
        let failure = |it: Failure| ((it.kind, it.location), (it.count, age(it.last), it.reason));
        let same_boot = self.boot_id == boot_id();
        let graces = self.graces.into_iter().filter(|_| same_boot);
        RepairHistory {
            opt_outs: self.opt_outs.into_iter().map(|it| (it.pod, it.volumes)).collect(),
            graces: graces.map(|it| ((it.kind, it.location), age(it.began))).collect(),
            failures: self.failures.into_iter().map(failure).collect(),
            evictions: self.evictions.into_iter().map(eviction).collect(),
            paced: self.paced.into_iter().map(|it| (it.subject, age(it.at))).collect(),
        }
    }
}

/// The revision that was last written, and why that failed if it did.
type Written = (u64, Option<String>);

/// Writes the history beside the main loop, whenever it has changed.
pub(super) struct HistoryFile {
    latest: watch::Sender<(u64, RepairHistory)>,
    written: watch::Receiver<Written>,
}

/// Lets a step wait until a revision of the history is on disk.
#[derive(Clone)]
pub(super) struct Saved(watch::Receiver<Written>);

impl HistoryFile {
    /// Also returns what the last run left, if anything.
    pub(super) fn open(state_dir: &Path, root: &Path) -> (Self, Option<Input>) {
        let (path, root) = (state_dir.join("repairs.json"), root.to_owned());
        let stored = keepsake::read::<Stored>(&path).unwrap_or_else(|error| {
            warn!(
                "{path:?} can't be read, so earlier opt-outs and attempts are forgotten: {error}"
            );
            None
        });
        let stored = stored.filter(|stored| stored.version == VERSION && stored.root == root);
        let (latest, mut wanted) = watch::channel((0, RepairHistory::default()));
        let (report, written) = watch::channel((0, None));
        tokio::spawn(async move {
            while wanted.changed().await.is_ok() {
                let (revision, history) = wanted.borrow_and_update().clone();
                let (stored, to) = (Stored::new(&root, history), path.clone());
                let Ok(result) = spawn_blocking(move || keepsake::write(&to, &stored)).await else {
                    return;
                };
                let problem = result.err().map(|error| {
                    format!("a restart would forget opt-outs and attempts: {path:?}: {error}")
                });
                report.send_replace((revision, problem));
            }
        });
        (Self { latest, written }, stored.map(|stored| Input::History(stored.into_history())))
    }

    /// Starts a write if the history has changed.
    pub(super) fn update(&self, Scene { reconciler, clock, .. }: &Scene) {
        let revision = reconciler.history_revision();
        if self.latest.borrow().0 != revision {
            self.latest.send_replace((revision, reconciler.history(clock.now())));
        }
    }

    pub(super) fn saved(&self) -> Saved {
        Saved(self.written.clone())
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.written.borrow().1.clone()
    }
}

impl Saved {
    /// Resolves when this revision has been written or has failed to be, or the disk is too slow.
    pub(super) async fn reach(mut self, revision: u64) {
        _ = timeout(PATIENCE, self.0.wait_for(|(written, _)| *written >= revision)).await;
    }
}
