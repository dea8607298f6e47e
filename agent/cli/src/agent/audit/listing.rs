//! Lists the root again and again beside kubelet, whose writes to it come with no event.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use mountwarden_audit::Auditor;
use mountwarden_core::{Found, Input, Mode, Position, Stage, VolumeDir};
use mountwarden_disk::{KubeletPath, MountPoint};

use super::stages::StageMemory;
use crate::{
    agent::{
        Scene,
        chore::{Allowance, Chore, FollowUp, timed},
    },
    args::NodeArgs,
};

/// How soon after news the root is listed, so that a burst costs one listing.
const AFTER_NEWS: Duration = Duration::from_millis(500);
/// How often it is listed while a running pod lacks a mount, and so may be writing to the disk.
const WHILE_BARE: Duration = Duration::from_secs(2);

/// For each so many directories, one more health round passes without a listing, up to the longest
/// cycle.
const SITES_PER_ROUND: usize = 125;
const LONGEST_CYCLE: usize = 20;

struct Listed {
    dirs: BTreeMap<VolumeDir, Found>,
    points: Vec<MountPoint>,
}

pub(super) struct Listing {
    /// `None` for a manager, which is the only writer of its root.
    memory: Option<Arc<StageMemory>>,
    recalled: Vec<Stage>,
    chore: Chore<(Listed, Duration)>,
    allowance: Allowance,
    /// How many more rounds pass without a listing.
    rounds_off: usize,
    follow_up: FollowUp,
}

impl Listing {
    pub(super) fn start(args: &NodeArgs, scene: &Scene) -> Self {
        let open =
            || StageMemory::open(&args.state_dir, scene.layout.resolved_root(), scene.lasting);
        let memory = (scene.mode != Mode::Manage).then(open).map(Arc::new);
        let recalled = memory.iter().flat_map(|memory| memory.stages()).collect();
        Self {
            memory,
            recalled,
            chore: Chore::new(),
            allowance: Allowance::new(),
            rounds_off: 0,
            follow_up: FollowUp::default(),
        }
    }

    pub(super) fn round(&mut self) {
        match self.rounds_off.checked_sub(1) {
            Some(fewer) => self.rounds_off = fewer,
            None => self.memory.iter().for_each(|_| self.chore.ask(Duration::ZERO)),
        }
    }

    pub(super) fn stir(&mut self) {
        self.memory.iter().for_each(|_| self.chore.ask(AFTER_NEWS + self.allowance.delay()));
    }

    pub(super) async fn wake(&mut self) {
        self.chore.wake().await;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.chore.is_idle()
    }

    pub(super) fn poll(&mut self, scene: &Scene, auditor: &mut Auditor) -> Vec<Input> {
        let mut inputs = Vec::from_iter(self.recalled.drain(..).map(Input::StageMounted));
        if let Some((Listed { dirs, points }, took)) = self.chore.take() {
            self.allowance.spend(took);
            self.rounds_off = if scene.lasting {
                (dirs.len() / SITES_PER_ROUND).min(LONGEST_CYCLE - 1)
            } else {
                0
            };
            let suspects = suspects(scene, &dirs);
            if suspects.iter().any(|dir| dirs.contains_key(dir)) {
                // It may be a teardown in progress, of which nothing must be left to outlast the
                // grace.
                self.follow_up.restart();
            }
            let least = self.allowance.delay().min(scene.grace / 4);
            let again = lacks_a_mount(scene, &points).then_some(WHILE_BARE.max(least));
            let again = again.or_else(|| self.follow_up.find(|delay| *delay >= least));
            again.filter(|_| scene.lasting).into_iter().for_each(|delay| self.chore.ask(delay));
            auditor.listed(scene.layout.resolved_root(), points);
            inputs.extend(suspects.into_iter().map(Input::Suspect));
        }
        if let Some(memory) = self.memory.clone().filter(|_| self.chore.is_due()) {
            let (disk, stages) = (scene.disk.clone(), mounted_stages(scene));
            let mounted = mounted_paths(scene);
            self.chore.start_blocking(move || {
                timed(|| {
                    // First, while few mounts can be newer than `mounted`.
                    let points = disk.mount_points_given(&mounted);
                    let dirs = BTreeMap::from_iter(disk.scan().volume_dirs);
                    memory.update(stages, |stage| dirs.contains_key(&stage.clone().into()));
                    Listed { dirs, points }
                })
            });
        }
        inputs
    }
}

/// The directories at which the disk is not as the reconciler has it.
fn suspects(scene: &Scene, on_disk: &BTreeMap<VolumeDir, Found>) -> Vec<VolumeDir> {
    // A pod's directory is a directory only until it has volumes.
    let pods: BTreeSet<_> = on_disk.keys().filter_map(VolumeDir::pod).collect();
    let gone = scene.reconciler.dirs().filter(|dir| match dir {
        VolumeDir::Pod(uid) => !pods.contains(uid),
        dir => !on_disk.contains_key(dir),
    });
    let differs = on_disk.iter().filter(|(dir, found)| !scene.reconciler.agrees(dir, found));
    gone.chain(differs.map(|(dir, _)| dir)).cloned().collect()
}

/// Where the table has mounts, relative to the root.
fn mounted_paths(Scene { kernel, layout, .. }: &Scene) -> HashSet<PathBuf> {
    let targets = kernel.watcher().table().iter().map(|mount| &mount.target);
    targets
        .filter_map(|path| Some(path.strip_prefix(layout.resolved_root()).ok()?.into()))
        .collect()
}

fn mounted_stages(Scene { reconciler, .. }: &Scene) -> BTreeSet<Stage> {
    let has = |dir: &VolumeDir, position| reconciler.mounts_at(dir, position).next().is_some();
    let stage = |dir: &VolumeDir| match dir {
        VolumeDir::Stage(stage) if has(dir, Position::At) || has(dir, Position::Below) => {
            Some(stage.clone())
        }
        _ => None,
    };
    reconciler.dirs().filter_map(stage).collect()
}

fn lacks_a_mount(Scene { reconciler, .. }: &Scene, points: &[MountPoint]) -> bool {
    points
        .iter()
        .filter(|point| !point.mounted)
        .filter_map(|point| KubeletPath::of(&point.path))
        .any(|spot| {
            let pod = spot.pod().and_then(|uid| reconciler.listed_pod(uid));
            let exempt = reconciler.no_mount_drivers().next().is_some();
            !exempt
                && spot.plugin().is_some_and(|it| it.is_storage())
                && pod.is_some_and(|it| reconciler.runs(it))
        })
}
