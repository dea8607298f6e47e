//! Probes of FUSE and network mounts: one after another, and at most one outstanding for a
//! filesystem. One that is slow keeps its worker, and the rest go on with a new one.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io, mem,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use mountwarden_audit::{Auditor, MountedVolume};
use mountwarden_core::{Content, Life, Observation, PodUid};
use mountwarden_host::{Owner, content};
use nix::errno::Errno;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use super::{
    verdicts::{Device, Verdicts},
    worker::{Worker, set_free},
};
use crate::agent::Scene;

/// How long a probe holds up the next.
const BRISK: Duration = Duration::from_millis(250);
/// How many may be outstanding in all.
const MOST: usize = 64;

struct Probe {
    pod: PodUid,
    content: Content,
    path: PathBuf,
}

enum News {
    Slow(Device),
    Answered(Content, i32, Box<Worker>),
    Hung(Device),
    /// A worker is gone, and why, if that is not for having hung.
    Ended(Device, Option<io::Error>),
}

pub(super) struct Probes {
    deadline: Duration,
    /// Where a slow worker is moved to, if the agent is in a pod.
    hierarchies: Arc<[PathBuf]>,
    round: bool,
    queue: VecDeque<Probe>,
    /// The probe that the queue waits for.
    leading: Option<Device>,
    outstanding: BTreeSet<Device>,
    spare: Option<Worker>,
    tasks: JoinSet<()>,
    news: (mpsc::UnboundedSender<News>, mpsc::UnboundedReceiver<News>),
    pub(super) verdicts: Verdicts,
    problem: Option<String>,
}

impl Probes {
    pub(super) fn new(deadline: Duration, scene: &Scene) -> Self {
        let in_pod = Owner::of_pid(std::process::id()).is_some_and(|owner| owner.pod.is_some());
        let hierarchies = scene.cgroups.hierarchies().ok().filter(|_| in_pod).unwrap_or_default();
        Self {
            deadline,
            hierarchies: hierarchies.into(),
            round: false,
            queue: VecDeque::new(),
            leading: None,
            outstanding: BTreeSet::new(),
            spare: None,
            tasks: JoinSet::new(),
            news: mpsc::unbounded_channel(),
            verdicts: Verdicts::default(),
            problem: None,
        }
    }

    pub(super) fn round(&mut self) {
        self.round = true;
    }

    pub(super) async fn wake(&mut self) {
        let Some(news) = self.news.1.recv().await else { return };
        let device = match news {
            News::Slow(device) => device,
            News::Hung(device) => {
                self.verdicts.changed |= self.verdicts.hung.insert(device);
                self.queue.retain(|probe| probe.content.device != device);
                device
            }
            News::Answered(content, errno, worker) => {
                let device = content.device;
                (self.spare, self.problem) = (Some(*worker), None);
                self.outstanding.remove(&device);
                self.verdicts.take_in(content, Errno::from_raw(errno));
                device
            }
            News::Ended(device, error) => {
                self.outstanding.remove(&device);
                self.problem = error.map(|error| format!("probes can't run: {error}"));
                device
            }
        };
        self.leading.take_if(|leading| *leading == device);
    }

    /// Starts the next probe, if it may. Returns all that is wrong, if that has changed.
    pub(super) fn poll(&mut self, scene: &Scene, auditor: &Auditor) -> Option<Vec<Observation>> {
        while self.tasks.try_join_next().is_some() {}
        if mem::take(&mut self.round) && self.queue.is_empty() {
            let stuck = |probe: &Probe| self.outstanding.contains(&probe.content.device);
            self.queue = due(scene, auditor).filter(|probe| !stuck(probe)).collect();
        }
        while self.leading.is_none() && self.outstanding.len() < MOST {
            let free = |probe: &Probe| !self.outstanding.contains(&probe.content.device);
            let Some(probe) = self.queue.iter().position(free).and_then(|at| self.queue.remove(at))
            else {
                self.spare = None;
                break;
            };
            may_probe(scene, &probe.pod).then(|| self.start(probe));
        }
        let observe = |volume: &MountedVolume| self.verdicts.observe(volume, self.deadline);
        let seen = self
            .verdicts
            .changed
            .then(|| auditor.remote_volumes(scene.facts()).iter().filter_map(observe).collect());
        self.verdicts.changed = false;
        seen
    }

    fn start(&mut self, probe: Probe) {
        self.leading = Some(probe.content.device);
        self.outstanding.extend(self.leading);
        let (worker, news) =
            (self.spare.take().map_or_else(Worker::start, Ok), self.news.0.clone());
        let (deadline, hierarchies) = (self.deadline, self.hierarchies.clone());
        self.tasks.spawn(async move {
            let tell = |it| drop(news.send(it));
            let device = probe.content.device;
            match worker {
                Ok(worker) => tell(run(probe, worker, deadline, &hierarchies, &tell).await),
                Err(error) => tell(News::Ended(device, Some(error))),
            }
        });
    }

    /// Whether each probe has its verdict.
    pub(super) fn is_settled(&self) -> bool {
        let stalled = self.queue.is_empty() || self.outstanding.len() == MOST;
        !self.round && stalled && self.outstanding.is_subset(&self.verdicts.hung)
    }

    pub(super) fn problem(&self) -> Option<String> {
        let full =
            (self.outstanding.len() == MOST).then(|| format!("probes wait: {MOST} are stuck"));
        full.or_else(|| self.problem.clone())
    }
}

async fn run(
    Probe { content, path, .. }: Probe,
    mut worker: Worker,
    deadline: Duration,
    hierarchies: &[PathBuf],
    tell: &impl Fn(News),
) -> News {
    let (device, pid) = (content.device, worker.pid());
    let answer = {
        let mut asking = pin!(worker.ask(&path, device));
        match timeout(BRISK.min(deadline), &mut asking).await {
            Ok(answer) => Ok(answer),
            Err(_) => {
                pid.into_iter().for_each(|pid| set_free(pid, hierarchies));
                tell(News::Slow(device));
                timeout(deadline.saturating_sub(BRISK), asking).await
            }
        }
    };
    match answer {
        Ok(Ok(errno)) => News::Answered(content, errno, worker.into()),
        Ok(Err(error)) => News::Ended(device, Some(error)),
        Err(_) => {
            tell(News::Hung(device));
            worker.end().await;
            News::Ended(device, None)
        }
    }
}

/// One probe for each directory of each remote filesystem that a pod has.
fn due(scene: &Scene, auditor: &Auditor) -> impl Iterator<Item = Probe> + use<> {
    let probe = |MountedVolume { role: spot, mount, .. }| {
        let pod = spot.pod().filter(|uid| may_probe(scene, uid))?.clone();
        Some((content(&mount), Probe { pod, content: content(&mount), path: mount.target }))
    };
    BTreeMap::from_iter(auditor.remote_volumes(scene.facts()).into_iter().filter_map(probe))
        .into_values()
}

/// A probe holds its mount, and would make the unmount of a pod that is ending fail.
fn may_probe(Scene { reconciler, cgroups, lasting, .. }: &Scene, uid: &PodUid) -> bool {
    match reconciler.listed_pod(uid) {
        Some(pod) => matches!(pod.life, Life::Active | Life::Static) && reconciler.runs(pod),
        None => !lasting && !reconciler.is_ready() && cgroups.has_processes(uid) != Some(false),
    }
}
