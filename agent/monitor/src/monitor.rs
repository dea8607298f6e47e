//! Decides which audits and probes each event calls for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, mem,
    path::Path,
    time::Duration,
};

use mountwarden_audit::{Auditor, MountedVolume, RuntimeContainer};
use mountwarden_core::{
    Action, CauseKind, Input, Mode, Outcome, PodUid, Remedy, RepairEvent, RepairState, Update,
};
use mountwarden_disk::KubeletPath;
use mountwarden_node::{Event, NodeState, StartResult, Subscriber};
use mountwarden_pacing::{Pace, Throttle};
use tokio::{select, time::Instant};

use crate::{api_server::ApiReads, health::Health, root_scan::RootScan};

/// Audits get 1% of a core after their first 10 ms, and never wait for longer than 250 ms.
const AUDIT_PACE: Pace =
    Pace::new(100, Duration::ZERO, Duration::from_millis(250)).with_burst(Duration::from_secs(1));

/// Looks for the faults that the reconciler's stores don't show.
pub struct Monitor {
    auditor: Auditor,
    audits: Throttle,
    root_scan: RootScan,
    api: ApiReads,
    health: Health,
    /// The pods whose cgroups are to be read, and whether each had processes when it was last read.
    uncounted: BTreeSet<PodUid>,
    counted: BTreeMap<PodUid, bool>,
}

impl Subscriber for Monitor {
    fn on_event(&mut self, state: &NodeState, event: Event<'_>) {
        let now = Instant::now();
        match event {
            Event::Mounts(changes) => {
                let paths = self.auditor.mounts_changed(state.view(), &changes.updates);
                if state.mode != Mode::Manage && !paths.is_empty() {
                    self.uncounted.extend(paths.iter().filter_map(KubeletPath::pod).cloned());
                    self.root_scan.mark_dirty(now);
                }
                self.health.mounts_changed(state, &self.auditor, &changes.updates, &paths, now);
            }
            Event::Input(_, input) => {
                self.on_input(state, input, now);
                self.health.on_input(input, now);
            }
            // This starts the lookup that explains a new stuck or orphan finding.
            Event::Raised(raised) => match raised.finding.kind.cause() {
                CauseKind::InKubeletEvents => self.api.read_events(state, now),
                CauseKind::Holder => self.scan_namespaces(now),
                _ => {}
            },
            // The pod has a sandbox, and its mount may have recovered since the last probe.
            Event::Start(decision) if decision.result != StartResult::Doubted => {
                self.uncounted.insert(decision.pod.clone());
                self.root_scan.mark_dirty(now);
                self.health.probe_remote();
            }
            Event::Round => {
                self.auditor.forget_ended_containers(state.view());
                self.audit_round(state, now);
                self.health.round(now);
            }
            // A pod waits for the next repair, and that for what these show.
            Event::Polled(_, actions) if actions.iter().any(has_changed_a_volume) => {
                self.root_scan.scan_now(now);
                self.health.probe_remote();
                self.scan_namespaces(now);
            }
            Event::Exchanged(..) | Event::ControllerCalled(_) => {}
            Event::Polled(..) | Event::Worsened(_) | Event::Cleared(_) | Event::Start(_) => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.auditor.is_behind().then(|| self.audits.ready_at(Instant::now()))
    }
}

fn has_changed_a_volume(action: &Action) -> bool {
    let Action::Repair(RepairEvent { remedy, state, .. }) = action else { return false };
    matches!(remedy, Remedy::Republish | Remedy::Heal | Remedy::Rescue)
        && matches!(state, RepairState::Applied | RepairState::Done)
}

impl Monitor {
    /// Call it when the state has the mount table and the records, and no pods yet.
    pub fn start(state: &NodeState, state_dir: &Path, probe_timeout: Duration) -> Self {
        let now = Instant::now();
        let mut monitor = Self {
            auditor: Auditor::new(state.view()),
            audits: Throttle::new(AUDIT_PACE),
            root_scan: RootScan::start(state_dir, state),
            api: ApiReads::default(),
            health: Health::start(state, probe_timeout, now),
            uncounted: BTreeSet::new(),
            counted: BTreeMap::new(),
        };
        monitor.audit_round(state, now);
        monitor
    }

    fn on_input(&mut self, state: &NodeState, input: &Input, now: Instant) {
        match input {
            Input::Desired(Update::Pod(pod)) => {
                self.auditor.pod_changed(&pod.info.uid);
                if state.mode != Mode::Manage {
                    self.uncounted.insert(pod.info.uid.clone());
                }
            }
            Input::Desired(Update::PodGone(uid)) => {
                self.auditor.pod_changed(uid);
                self.counted.remove(uid);
                self.auditor.pod_gone(uid);
                self.root_scan.mark_dirty(now);
            }
            Input::Desired(Update::Complete | Update::Incomplete(_)) => {
                self.auditor.list_changed(state.view());
                self.api.read_node(state, now);
            }
            Input::Processes(uid, _) => self.auditor.pod_changed(uid),
            Input::Finished(dir, Outcome::Inspected(_)) if let Some(uid) = dir.pod() => {
                self.auditor.pod_changed(uid);
            }
            _ => {}
        }
    }

    fn audit_round(&mut self, state: &NodeState, now: Instant) {
        let most = fs::read_to_string("/proc/sys/fs/mount-max").ok();
        self.auditor.set_mount_max(most.and_then(|most| most.trim().parse().ok()));
        self.root_scan.round(now);
        self.api.read_events(state, now);
    }

    /// Takes the runtime's account of containers, and audits those that already run.
    pub fn containers_created(&mut self, containers: Vec<RuntimeContainer>) {
        if containers.iter().any(|container| container.first.is_some()) {
            self.health.scan_at(Instant::now());
        }
        containers.into_iter().for_each(|container| self.auditor.container_created(container));
    }

    /// Has the next poll audit all that has changed, whatever the pace.
    pub fn hurry(&mut self) {
        self.audits = Throttle::new(AUDIT_PACE);
    }

    /// The index of the mounts that the audits go by.
    pub fn auditor(&self) -> &Auditor {
        &self.auditor
    }

    /// Requests a scan of the containers and the other mount namespaces, with no delay.
    pub fn scan_namespaces(&mut self, now: Instant) {
        self.health.scan_at(now);
    }

    /// Whether the other namespaces have been scanned since a volume's mounts last changed.
    pub fn has_scanned_namespaces(&self) -> bool {
        self.health.is_current()
    }

    /// Whether a manager has yet to read the state of the devices that it has inherited. A pod that
    /// came before then could be given a filesystem that has failed.
    pub fn awaits_devices(&self) -> bool {
        self.health.awaits_devices()
    }

    /// Keeps reading the Node's `volumesInUse` for a caller that has waited since `asked`.
    pub fn watch_node(&mut self, state: &NodeState, asked: Instant) {
        self.api.watch_node(state, asked, Instant::now());
    }

    /// Returns `Ok` if the reconciler's copy of the Node is no older than `asked`, and else why
    /// not.
    pub fn has_read_node(&self, state: &NodeState, asked: Instant) -> Result<(), String> {
        self.api.has_read_node(state, asked)
    }

    /// Every mount of a volume that is storage from outside its pod.
    pub fn mounted_volumes(&self, state: &NodeState) -> Vec<MountedVolume> {
        self.auditor.volumes(state.view())
    }

    /// Reads whether each changed pod has processes. kubelet unmounts an ended pod's volumes before
    /// its status says so, so this is read in the same turn as the unmount.
    pub fn count_processes(&mut self, state: &NodeState) -> Vec<Input> {
        let count = |uid: PodUid| {
            state.reconciler.listed_pod(&uid)?;
            let gone = self.counted.contains_key(&uid).then_some(false);
            let live = state.cgroups.has_processes(&uid).or(gone)?;
            (self.counted.insert(uid.clone(), live) != Some(live))
                .then_some(Input::Processes(uid, live))
        };
        mem::take(&mut self.uncounted).into_iter().filter_map(count).collect()
    }

    /// Starts the audits that are due, and returns what the finished ones saw.
    pub fn poll_audits(&mut self, state: &NodeState) -> Vec<Input> {
        let now = Instant::now();
        let mut inputs = self.root_scan.poll(state, &mut self.auditor, now);
        inputs.extend(self.api.poll(state, now));
        let began = Instant::now();
        if self.auditor.is_behind() && self.audits.ready_at(began) <= began {
            inputs.extend(self.auditor.audit(state.view()).into_iter().map(Input::Observed));
            self.audits.charge(Instant::now(), began.elapsed());
        }
        inputs
    }

    /// Starts the health checks that are due, and returns what the finished ones saw.
    pub fn poll_health(&mut self, state: &NodeState) -> Vec<Input> {
        self.health.poll(state, &mut self.auditor, Instant::now())
    }

    /// Resolves when background work has ended or is due. It is cancel safe.
    pub async fn wake(&mut self) {
        select! {
            () = self.root_scan.wake() => {}
            () = self.api.wake() => {}
            () = self.health.wake() => {}
        }
    }

    /// What it can't look at, and why.
    pub fn blind_spots(&self) -> Vec<String> {
        [self.api.problems(), self.health.problems()].concat()
    }

    /// Whether all requested work is done.
    pub fn is_settled(&self) -> bool {
        let audited = !self.auditor.is_behind() && self.root_scan.is_idle();
        audited && self.api.is_idle() && self.health.is_settled()
    }
}
