//! Scans the root again and again beside kubelet, whose writes to it come with no event.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mountwarden_audit::Auditor;
use mountwarden_core::{Found, Input, Mode, Position, Stage, VolumeDir};
use mountwarden_disk::{KubeletPath, MountPoint};
use mountwarden_node::NodeState;
use mountwarden_pacing::{BackgroundTask, Backoff, Pace, Throttle, cpu_timed};
use tokio::time::Instant;

use crate::mounted_stages::MountedStages;

/// How soon after an event the root is scanned, so that a burst costs one scan.
const AFTER_EVENT: Duration = Duration::from_millis(500);
/// How often it is scanned while a running pod lacks a mount, and so may be writing to the disk.
const WHILE_BARE: Duration = Duration::from_secs(2);

/// For each so many directories, one more health round passes without a scan, up to the longest
/// cycle.
const DIRS_PER_ROUND: f64 = 125.0;
const LONGEST_CYCLE: f64 = 19.5;

struct Scanned {
    dirs: BTreeMap<VolumeDir, Found>,
    points: Vec<MountPoint>,
}

pub(crate) struct RootScan {
    /// A manager has none and never scans, since it is the only writer of its root.
    stages: Option<Arc<MountedStages>>,
    /// The stages that the last run saw mounted, until the reconciler has them.
    inherited: Vec<Stage>,
    task: BackgroundTask<(Scanned, Duration)>,
    /// Paces the scans that events request, by their CPU time.
    on_events: Throttle,
    /// Paces the scans that health rounds request, by the size of the root.
    on_rounds: Throttle,
    recheck: Backoff,
}

impl RootScan {
    pub(crate) fn start(state_dir: &Path, state: &NodeState) -> Self {
        let open = || MountedStages::open(state_dir, state.layout.resolved_root(), state.is_daemon);
        let stages = (state.mode != Mode::Manage).then(open).map(Arc::new);
        let longest = state.probe_interval.mul_f64(LONGEST_CYCLE);
        Self {
            inherited: stages.iter().flat_map(|stages| stages.lock().clone()).collect(),
            stages,
            task: BackgroundTask::default(),
            on_events: Throttle::new(Pace::SCAN),
            on_rounds: Throttle::new(Pace::new(1, Duration::ZERO, longest)),
            recheck: Backoff::RECHECK,
        }
    }

    pub(crate) fn round(&mut self, now: Instant) {
        if self.stages.is_some() && self.on_rounds.ready_at(now) <= now {
            self.task.request(now);
        }
    }

    pub(crate) fn mark_dirty(&mut self, now: Instant) {
        if self.stages.is_some() {
            self.task.request(self.on_events.ready_at(now) + AFTER_EVENT);
        }
    }

    pub(crate) fn scan_now(&mut self, now: Instant) {
        if self.stages.is_some() {
            self.task.request(now);
        }
    }

    pub(crate) async fn wake(&mut self) {
        self.task.wake().await;
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.task.is_idle()
    }

    pub(crate) fn poll(
        &mut self,
        state: &NodeState,
        auditor: &mut Auditor,
        now: Instant,
    ) -> Vec<Input> {
        let mut inputs = Vec::from_iter(self.inherited.drain(..).map(Input::StageMounted));
        if let Some((Scanned { dirs, points }, took)) = self.task.take() {
            self.on_events.charge(now, took);
            let rounds = (dirs.len() as f64 / DIRS_PER_ROUND).floor();
            self.on_rounds.charge(now, state.probe_interval.mul_f64(rounds));
            let suspects = suspects(state, &dirs);
            if suspects.iter().any(|dir| dirs.contains_key(dir)) {
                // It may be a teardown in progress, of which nothing must be left to outlast the
                // grace.
                self.recheck.restart();
            }
            let least = (self.on_events.ready_at(now) - now).min(state.grace / 4);
            let again = lacks_a_mount(state, &points).then_some(WHILE_BARE.max(least));
            let again = again.or_else(|| self.recheck.find(|delay| *delay >= least));
            if let Some(delay) = again
                && state.is_daemon
            {
                self.task.request(now + delay);
            }
            auditor.listed(&state.layout, points);
            inputs.extend(suspects.into_iter().map(Input::Suspect));
        }
        if let Some(stored) = self.stages.clone()
            && self.task.is_due(now)
        {
            let (disk, stages) = (state.disk.clone(), mounted_stages(state));
            let mounted = mounted_paths(state);
            self.task.start_blocking(now, move || {
                cpu_timed(|| {
                    // This comes first, while few mounts can be newer than `mounted`.
                    let points = disk.mount_points_given(&mounted);
                    let dirs = BTreeMap::from_iter(disk.scan().volume_dirs);
                    stored.update(stages, |stage| dirs.contains_key(&stage.clone().into()));
                    Scanned { dirs, points }
                })
            });
        }
        inputs
    }
}

/// The directories at which the disk is not as the reconciler has it.
fn suspects(state: &NodeState, on_disk: &BTreeMap<VolumeDir, Found>) -> Vec<VolumeDir> {
    // A pod's own directory is listed only while it has no CSI volume.
    let pods: BTreeSet<_> = on_disk.keys().filter_map(VolumeDir::pod).collect();
    let gone = state.reconciler.dirs().filter(|dir| match dir {
        VolumeDir::Pod(uid) => !pods.contains(uid),
        dir => !on_disk.contains_key(dir),
    });
    let differs = on_disk.iter().filter(|(dir, found)| !state.reconciler.agrees(dir, found));
    gone.chain(differs.map(|(dir, _)| dir)).cloned().collect()
}

/// Where the table has mounts, relative to the root.
fn mounted_paths(NodeState { mounts, layout, .. }: &NodeState) -> HashSet<PathBuf> {
    let targets = mounts.watcher().table().iter().map(|mount| &mount.target);
    targets.filter_map(|path| Some(layout.in_root(path)?.into())).collect()
}

fn mounted_stages(NodeState { reconciler, .. }: &NodeState) -> BTreeSet<Stage> {
    let has = |dir: &VolumeDir, position| reconciler.mounts_at(dir, position).next().is_some();
    let is_staged_below = |dir: &VolumeDir| {
        has(dir, Position::Below)
            && reconciler.volume_at(dir).is_some_and(|id| reconciler.stage_mounts(id))
    };
    let stage = |dir: &VolumeDir| match dir {
        VolumeDir::Stage(stage) if has(dir, Position::At) || is_staged_below(dir) => {
            Some(stage.clone())
        }
        _ => None,
    };
    reconciler.dirs().filter_map(stage).collect()
}

/// Whether a running pod has a volume of outside storage that is not mounted.
fn lacks_a_mount(NodeState { reconciler, .. }: &NodeState, points: &[MountPoint]) -> bool {
    let is_in_use = |path: KubeletPath| {
        let pod = path.pod().and_then(|uid| reconciler.listed_pod(uid));
        path.plugin().is_some_and(|it| it.is_storage()) && pod.is_some_and(|it| reconciler.runs(it))
    };
    let bare = points.iter().filter(|point| !point.mounted);
    reconciler.no_mount_drivers().next().is_none()
        && bare.filter_map(|point| KubeletPath::of(&point.path)).any(is_in_use)
}
