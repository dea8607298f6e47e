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
use mountwarden_node::NodeState;
use nix::errno::Errno;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use crate::{
    probe_results::ProbeResults,
    probe_worker::{Device, Worker, leave_cgroup},
};

/// How long a probe holds up the next.
const SLOW: Duration = Duration::from_millis(250);

const MAX_OUTSTANDING: usize = 64;

struct Probe {
    pod: PodUid,
    content: Content,
    path: PathBuf,
}

enum Progress {
    Slow(Device),
    Answered(Content, i32, Box<Worker>),
    Hung(Device),
    /// A worker is gone. It has an error unless it was ended for hanging.
    Ended(Device, Option<io::Error>),
}

pub(crate) struct Probes {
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
    progress: (mpsc::UnboundedSender<Progress>, mpsc::UnboundedReceiver<Progress>),
    pub(crate) results: ProbeResults,
    problem: Option<String>,
}

impl Probes {
    pub(crate) fn new(deadline: Duration, state: &NodeState) -> Self {
        let in_pod = Owner::of_pid(std::process::id()).is_some_and(|owner| owner.pod.is_some());
        let hierarchies = state.cgroups.hierarchies().ok().filter(|_| in_pod).unwrap_or_default();
        Self {
            deadline,
            hierarchies: hierarchies.into(),
            round: false,
            queue: VecDeque::new(),
            leading: None,
            outstanding: BTreeSet::new(),
            spare: None,
            tasks: JoinSet::new(),
            progress: mpsc::unbounded_channel(),
            results: ProbeResults::default(),
            problem: None,
        }
    }

    pub(crate) fn round(&mut self) {
        self.round = true;
    }

    pub(crate) async fn wake(&mut self) {
        let Some(progress) = self.progress.1.recv().await else { return };
        let device = match progress {
            Progress::Slow(device) => device,
            Progress::Hung(device) => {
                self.results.changed |= self.results.hung.insert(device);
                self.queue.retain(|probe| probe.content.device != device);
                device
            }
            Progress::Answered(content, errno, worker) => {
                let device = content.device;
                (self.spare, self.problem) = (Some(*worker), None);
                self.outstanding.remove(&device);
                self.results.record(content, Errno::from_raw(errno));
                device
            }
            Progress::Ended(device, error) => {
                self.outstanding.remove(&device);
                self.problem = error.map(|error| format!("probes can't run: {error}"));
                device
            }
        };
        self.leading.take_if(|leading| *leading == device);
    }

    /// Starts the next probe, if it may. Returns all that is wrong, if that has changed.
    pub(crate) fn poll(
        &mut self,
        state: &NodeState,
        auditor: &Auditor,
    ) -> Option<Vec<Observation>> {
        while self.tasks.try_join_next().is_some() {}
        if mem::take(&mut self.round) && self.queue.is_empty() {
            let stuck = |probe: &Probe| self.outstanding.contains(&probe.content.device);
            self.queue = due(state, auditor).filter(|probe| !stuck(probe)).collect();
        }
        while self.leading.is_none() && self.outstanding.len() < MAX_OUTSTANDING {
            let free = |probe: &Probe| !self.outstanding.contains(&probe.content.device);
            let Some(probe) = self.queue.iter().position(free).and_then(|at| self.queue.remove(at))
            else {
                self.spare = None;
                break;
            };
            if may_probe(state, &probe.pod) {
                self.start(probe);
            }
        }
        if !mem::take(&mut self.results.changed) {
            return None;
        }
        let observe = |volume: &MountedVolume| self.results.observe(volume, self.deadline);
        Some(auditor.remote_volumes(state.view()).iter().filter_map(observe).collect())
    }

    fn start(&mut self, probe: Probe) {
        self.leading = Some(probe.content.device);
        self.outstanding.extend(self.leading);
        let (worker, progress) =
            (self.spare.take().map_or_else(Worker::start, Ok), self.progress.0.clone());
        let (deadline, hierarchies) = (self.deadline, self.hierarchies.clone());
        self.tasks.spawn(async move {
            let send = |it| drop(progress.send(it));
            let device = probe.content.device;
            match worker {
                Ok(worker) => send(run(probe, worker, deadline, &hierarchies, &send).await),
                Err(error) => send(Progress::Ended(device, Some(error))),
            }
        });
    }

    /// Whether each probe has its result.
    pub(crate) fn is_settled(&self) -> bool {
        let stalled = self.queue.is_empty() || self.outstanding.len() == MAX_OUTSTANDING;
        !self.round && stalled && self.outstanding.is_subset(&self.results.hung)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let full = (self.outstanding.len() == MAX_OUTSTANDING)
            .then(|| format!("probes wait: {MAX_OUTSTANDING} are stuck"));
        full.or_else(|| self.problem.clone())
    }
}

async fn run(
    Probe { content, path, .. }: Probe,
    mut worker: Worker,
    deadline: Duration,
    hierarchies: &[PathBuf],
    send: &impl Fn(Progress),
) -> Progress {
    let (device, pid) = (content.device, worker.pid());
    let answer = {
        let mut asking = pin!(worker.ask(&path, device));
        match timeout(SLOW.min(deadline), &mut asking).await {
            Ok(answer) => Ok(answer),
            Err(_) => {
                if let Some(pid) = pid {
                    leave_cgroup(pid, hierarchies);
                }
                send(Progress::Slow(device));
                timeout(deadline.saturating_sub(SLOW), asking).await
            }
        }
    };
    match answer {
        Ok(Ok(errno)) => Progress::Answered(content, errno, worker.into()),
        Ok(Err(error)) => Progress::Ended(device, Some(error)),
        Err(_) => {
            send(Progress::Hung(device));
            worker.end().await;
            Progress::Ended(device, None)
        }
    }
}

/// One probe for each directory of each remote filesystem that a pod has.
fn due(state: &NodeState, auditor: &Auditor) -> impl Iterator<Item = Probe> + use<> {
    let probe = |MountedVolume { role, mount, .. }| {
        let pod = role.pod().filter(|uid| may_probe(state, uid))?.clone();
        Some((content(&mount), Probe { pod, content: content(&mount), path: mount.target }))
    };
    BTreeMap::from_iter(auditor.remote_volumes(state.view()).into_iter().filter_map(probe))
        .into_values()
}

/// A probe holds its mount, and would make the unmount of a pod that is ending fail.
fn may_probe(NodeState { reconciler, cgroups, lasting, .. }: &NodeState, uid: &PodUid) -> bool {
    match reconciler.listed_pod(uid) {
        Some(pod) => matches!(pod.life, Life::Active | Life::Static) && reconciler.runs(pod),
        None => !lasting && !reconciler.is_ready() && cgroups.has_processes(uid) != Some(false),
    }
}
