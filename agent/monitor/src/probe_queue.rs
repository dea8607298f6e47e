//! Probes of mounted volumes: one after another, and at most one outstanding for a
//! filesystem. One that is slow keeps its worker, and the rest go on with a new one.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io, mem,
    path::PathBuf,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use mountwarden_audit::{Auditor, MountedVolume, is_on_block_device, server_of};
use mountwarden_core::{Content, Life, Mode, Observation};
use mountwarden_disk::{Cgroups, KubeletPath};
use mountwarden_host::Owner;
use mountwarden_node::NodeState;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use crate::{
    probe_calls::{Answer, Device},
    probe_results::{ProbeResults, Stall, probed_content},
    probe_worker::Worker,
};

/// How long a probe holds up the next.
const SLOW: Duration = Duration::from_millis(250);

const MAX_OUTSTANDING: usize = 64;

const HOLDS: &str = "a probe could not clone its mount, which takes CAP_SYS_ADMIN and open_tree, so \
    one that hangs makes that mount's unmount fail; it then shows as the holder mountwarden-prb";

struct Probe {
    role: KubeletPath,
    content: Content,
    path: PathBuf,
    /// It is on a block device, and so can be frozen.
    is_local: bool,
    /// It depends on a server or a daemon.
    is_remote: bool,
}

enum Progress {
    Uncloned,
    Slow(Device),
    Answered(Content, Answer, Option<Box<Worker>>),
    Stalled(Device, Stall),
    /// A worker is gone. It has an error unless it was ended for hanging.
    Ended(Device, Option<io::Error>),
}

pub(crate) struct Probes {
    deadline: Duration,
    /// Where a slow worker is moved to, if the agent is in a pod.
    hierarchies: Arc<[PathBuf]>,
    round: bool,
    /// A round of only the FUSE and network mounts is due. It is `None` if probes are turned off.
    remote_round: Option<bool>,
    queue: VecDeque<Probe>,
    /// The probe that the queue waits for.
    leading: Option<Device>,
    outstanding: BTreeSet<Device>,
    spare: Option<Worker>,
    tasks: JoinSet<()>,
    progress: (mpsc::UnboundedSender<Progress>, mpsc::UnboundedReceiver<Progress>),
    pub(crate) results: ProbeResults,
    problem: Option<String>,
    /// A probe has had to do without a clone.
    holds_mounts: bool,
}

impl Probes {
    pub(crate) fn new(deadline: Duration, state: &NodeState) -> Self {
        let in_pod = Owner::of_pid(std::process::id()).is_some_and(|owner| owner.pod.is_some());
        let hierarchies = state.cgroups.hierarchies().ok().filter(|_| in_pod).unwrap_or_default();
        Self {
            deadline,
            hierarchies: hierarchies.into(),
            round: false,
            remote_round: (!state.probe_interval.is_zero()).then_some(false),
            queue: VecDeque::new(),
            leading: None,
            outstanding: BTreeSet::new(),
            spare: None,
            tasks: JoinSet::new(),
            progress: mpsc::unbounded_channel(),
            results: ProbeResults::default(),
            problem: None,
            holds_mounts: false,
        }
    }

    pub(crate) fn round(&mut self) {
        self.round = true;
    }

    pub(crate) fn remote_round(&mut self) {
        self.remote_round = self.remote_round.and(Some(true));
    }

    pub(crate) async fn wake(&mut self) {
        let Some(progress) = self.progress.1.recv().await else { return };
        let device = match progress {
            Progress::Uncloned => return self.holds_mounts = true,
            Progress::Slow(device) => device,
            Progress::Stalled(device, stall) => {
                self.results.stall(device, stall);
                self.queue.retain(|probe| probe.content.device != device);
                device
            }
            Progress::Answered(content, answer, worker) => {
                let device = content.device;
                (self.spare, self.problem) = (worker.map(|it| *it), None);
                self.outstanding.remove(&device);
                self.results.record(content, answer);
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
        let stuck = |probe: &Probe| self.outstanding.contains(&probe.content.device);
        if mem::take(&mut self.round) && self.queue.is_empty() {
            self.queue = due(state, auditor).filter(|probe| !stuck(probe)).collect();
        }
        // It waits for the last answer, which may be from before the event that asks for this round.
        if self.remote_round == Some(true) && self.queue.is_empty() && self.leading.is_none() {
            self.remote_round = Some(false);
            self.queue = due(state, auditor).filter(|it| it.is_remote && !stuck(it)).collect();
        }
        while self.leading.is_none() && self.outstanding.len() < MAX_OUTSTANDING {
            let free = |probe: &Probe| !self.outstanding.contains(&probe.content.device);
            let Some(probe) = self.queue.iter().position(free).and_then(|at| self.queue.remove(at))
            else {
                self.spare = None;
                break;
            };
            if may_probe(state, &probe.role) {
                self.start(probe);
            }
        }
        if !mem::take(&mut self.results.changed) {
            return None;
        }
        let observe = |volume: &MountedVolume| self.results.observe(state, volume, self.deadline);
        let volumes = auditor.filesystems(state.view());
        let (subpaths, whole): (Vec<_>, Vec<_>) =
            volumes.iter().partition(|it| it.role.plugin().is_none());
        let mut seen = Vec::from_iter(whole.into_iter().filter_map(observe));
        // A subPath gets a finding of its own only while its volume works.
        let failed =
            BTreeSet::from_iter(seen.iter().map(|it| (it.kind, it.pod.clone(), it.server.clone())));
        let of_subpaths = subpaths.into_iter().filter_map(observe);
        seen.extend(
            of_subpaths
                .filter(|it| !failed.contains(&(it.kind, it.pod.clone(), it.server.clone()))),
        );
        self.results.has_observations = !seen.is_empty();
        Some(seen)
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
        !self.round
            && stalled
            && self.outstanding.iter().all(|it| self.results.stalled.contains_key(it))
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = String> {
        let full = (self.outstanding.len() == MAX_OUTSTANDING)
            .then(|| format!("probes wait: {MAX_OUTSTANDING} are stuck"));
        full.or_else(|| self.problem.clone())
            .into_iter()
            .chain(self.holds_mounts.then(|| HOLDS.into()))
    }
}

async fn run(
    Probe { content, path, is_local, .. }: Probe,
    mut worker: Worker,
    deadline: Duration,
    hierarchies: &[PathBuf],
    send: &impl Fn(Progress),
) -> Progress {
    let (device, pid, has_answered) = (content.device, worker.pid(), AtomicBool::new(false));
    let answer = {
        let mut asking = pin!(async {
            if worker.ask(&path, is_local).await? {
                send(Progress::Uncloned);
            }
            let answer = worker.answer().await?;
            has_answered.store(true, Relaxed);
            if is_local {
                worker.thawed().await?;
            }
            Ok(answer)
        });
        match timeout(SLOW.min(deadline), &mut asking).await {
            Ok(answer) => Ok(answer),
            Err(_) => {
                if let Some(pid) = pid {
                    Cgroups::move_to_top(pid, hierarchies);
                }
                send(Progress::Slow(device));
                timeout(deadline.saturating_sub(SLOW), asking).await
            }
        }
    };
    match answer {
        Ok(Ok(answer)) => Progress::Answered(content, answer, Some(worker.into())),
        Ok(Err(error)) => Progress::Ended(device, Some(error)),
        // The kernel lets the worker go when the filesystem is thawed, and no sooner.
        Err(_) if has_answered.load(Relaxed) => {
            send(Progress::Stalled(device, Stall::Frozen));
            worker.end().await;
            Progress::Answered(content, Answer::Absent, None)
        }
        Err(_) => {
            let stall = if worker.awaits_fuse_init() { Stall::Starting } else { Stall::Hung };
            send(Progress::Stalled(device, stall));
            worker.end().await;
            Progress::Ended(device, None)
        }
    }
}

/// One probe for each local filesystem that is in use, and for each directory of a remote one.
fn due(state: &NodeState, auditor: &Auditor) -> impl Iterator<Item = Probe> + use<> {
    let probe = |MountedVolume { role, mount, .. }| {
        let (content, is_remote) = (probed_content(&mount), server_of(&mount).is_some());
        let is_local = !is_remote && is_on_block_device(&mount);
        let probe =
            Probe { role, content: content.clone(), path: mount.target, is_local, is_remote };
        may_probe(state, &probe.role).then_some((content, probe))
    };
    BTreeMap::from_iter(auditor.filesystems(state.view()).into_iter().filter_map(probe))
        .into_values()
}

/// A probe keeps its filesystem open, so none starts on a volume that may be about to go.
fn may_probe(state: &NodeState, role: &KubeletPath) -> bool {
    let NodeState { reconciler, cgroups, is_daemon, .. } = state;
    // A manifest need have no status, so a manager goes by what pods ask for.
    let manages = state.mode == Mode::Manage;
    let Some(uid) = role.pod() else {
        let dir = role.volume_dir().filter(|_| manages);
        return dir
            .and_then(|dir| reconciler.volume_at(&dir))
            .is_some_and(|id| reconciler.is_wanted(id));
    };
    match reconciler.listed_pod(uid) {
        Some(pod) => {
            matches!(pod.life, Life::Active | Life::Static) && (manages || reconciler.runs(pod))
        }
        None => !is_daemon && !reconciler.is_ready() && cgroups.has_processes(uid) != Some(false),
    }
}
