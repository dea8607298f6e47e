//! Runs the health checks: the probes, and the scans of devices and of other mount namespaces.

use std::{collections::BTreeSet, future::pending, mem, time::Duration};

use mountwarden_audit::{Auditor, MountedVolume, ScanResult};
use mountwarden_core::{AuditReport, Certainty, Input, Mode, Observation, PodUid, Remedy, Update};
use mountwarden_disk::KubeletPath;
use mountwarden_host::HiddenProcesses;
use mountwarden_mounts as mounts;
use mountwarden_node::NodeState;
use mountwarden_pacing::{BackgroundTask, Backoff, Pace, Throttle, cpu_timed};
use tokio::{select, time::Instant};

use crate::{device_events::DeviceEvents, fuse_daemons::FuseDaemons, probe_queue::Probes};

/// The least time between an event and the scan of other namespaces that it requests.
const GATHER: Duration = Duration::from_millis(250);
/// The time between a device's event and the check that it requests. By then the table shows the
/// unmounts that came before an orderly detach.
const DETACH: Duration = Duration::from_secs(1);

pub(crate) struct Health {
    probes: Probes,
    /// They are watched only where a dead mount is healed.
    fuse_daemons: Option<FuseDaemons>,
    /// The first round is still to come, once the pods are known.
    first_round: bool,
    devices: BackgroundTask<(Vec<Observation>, Duration)>,
    device_events: Option<DeviceEvents>,
    /// Paces the checks that those events request, by their CPU time.
    on_device_events: Throttle,
    lost_devices: bool,
    /// A manager has yet to learn whether the filesystems that it has inherited still work.
    awaits_devices: bool,
    namespaces: BackgroundTask<(ScanResult, Duration)>,
    /// Paces the scans that events request, by their CPU time.
    on_events: Throttle,
    recheck: Backoff,
    /// The last scan saw something, which may pass with no event.
    unsettled: bool,
    /// The pods whose mounts have changed since that scan began, if any volume's have.
    overtaken: Option<BTreeSet<PodUid>>,
    scanning: bool,
    hidden_processes: Option<HiddenProcesses>,
}

impl Health {
    pub(crate) fn start(state: &NodeState, probe_timeout: Duration, now: Instant) -> Self {
        let listens = state.is_daemon && !state.probe_interval.is_zero();
        let mut health = Self {
            probes: Probes::new(probe_timeout, state),
            fuse_daemons: state
                .reconciler
                .makes_repair(Remedy::Heal)
                .then(|| FuseDaemons::start(now)),
            first_round: !state.probe_interval.is_zero(),
            devices: BackgroundTask::default(),
            device_events: listens
                .then(|| DeviceEvents::listen(state.mounts.watcher().table().iter())),
            on_device_events: Throttle::new(Pace::SCAN),
            lost_devices: false,
            awaits_devices: listens && state.mode == Mode::Manage,
            namespaces: BackgroundTask::default(),
            on_events: Throttle::new(Pace::SCAN),
            recheck: Backoff::RECHECK,
            unsettled: false,
            overtaken: Some(BTreeSet::new()),
            scanning: false,
            hidden_processes: None,
        };
        if health.awaits_devices {
            health.devices.request(now);
        }
        health.scan_soon(now);
        health
    }

    pub(crate) fn mounts_changed(
        &mut self,
        state: &NodeState,
        auditor: &Auditor,
        updates: &[mounts::Update],
        paths: &[KubeletPath],
        now: Instant,
    ) {
        if let Some(events) = &mut self.device_events {
            events.mounts_changed(auditor, updates);
        }
        if let Some(daemons) = self.fuse_daemons.as_mut().filter(|_| !paths.is_empty()) {
            daemons.mounts_changed(updates, now);
        }
        let results = &mut self.probes.results;
        results.mounts_changed(state.mounts.watcher().table(), auditor, updates);
        let is_probed = |path: &KubeletPath| path.plugin().is_none_or(|it| it.is_storage());
        results.changed |= results.has_observations && paths.iter().any(is_probed);
        let storage = |path: &&KubeletPath| path.plugin().is_some_and(|it| it.is_storage());
        if paths.iter().any(|path| storage(&path)) {
            let pods = paths.iter().filter(storage).filter_map(KubeletPath::pod).cloned();
            self.overtaken.get_or_insert_default().extend(pods);
            if self.lost_devices {
                self.devices.request(now);
            }
            self.scan_soon(now);
        }
    }

    pub(crate) fn on_input(&mut self, input: &Input, now: Instant) {
        match input {
            Input::Desired(Update::Pod(pod))
                if pod.running
                    && pod.volumes.iter().any(|it| it.claim.is_some() || it.spec().is_some()) =>
            {
                self.scan_soon(now)
            }
            Input::Desired(Update::Complete) if mem::take(&mut self.first_round) => self.round(now),
            // A driver's daemons often end and return with it.
            Input::DriverUp(..) | Input::DriverDown(_) if self.fuse_daemons.is_some() => {
                self.probe_remote();
            }
            _ => {}
        }
    }

    /// A scan costs in proportion to the node, so the events of many pods share one.
    fn scan_soon(&mut self, now: Instant) {
        self.scan_at(if self.unsettled { now } else { self.on_events.ready_at(now) + GATHER });
    }

    pub(crate) fn scan_at(&mut self, at: Instant) {
        self.recheck.restart();
        self.namespaces.request(at);
    }

    /// Probes the FUSE and network mounts ahead of the next round.
    pub(crate) fn probe_remote(&mut self) {
        self.probes.remote_round();
    }

    pub(crate) fn round(&mut self, now: Instant) {
        self.probes.round();
        self.devices.request(now);
        if self.unsettled {
            self.namespaces.request(now);
        }
    }

    pub(crate) fn poll(
        &mut self,
        state: &NodeState,
        auditor: &mut Auditor,
        now: Instant,
    ) -> Vec<Input> {
        if self.fuse_daemons.as_mut().is_some_and(|daemons| daemons.poll(now)) {
            self.probe_remote();
        }
        let mut accounts =
            Vec::from_iter(self.probes.poll(state, auditor).map(|seen| ("probes", seen)));
        if let Some((mut seen, took)) = self.devices.take() {
            self.on_device_events.charge(now, took);
            // A device may go with an unmount that has come since the request.
            let table = state.mounts.watcher().table();
            seen.retain(|it| it.mount.is_some_and(|id| table.get(id).is_some()));
            (self.lost_devices, self.awaits_devices) = (!seen.is_empty(), false);
            accounts.push(("devices", seen));
        }
        if self.devices.is_due(now) {
            self.device_events.iter_mut().for_each(DeviceEvents::discard_queued);
            let volumes = auditor.volumes_on_devices(state.view());
            self.devices.start_blocking(now, move || cpu_timed(|| lost_devices(&volumes)));
        }
        if let Some((result, took)) = self.namespaces.take() {
            self.on_events.charge(now, took);
            accounts.push(("namespaces", self.conclude(state, auditor, result, now)));
        }
        if self.namespaces.is_due(now) {
            let calls = state.mounts.watcher().pending_calls();
            let (request, took) =
                cpu_timed(|| auditor.scan_request(state.view(), state.clock.now(), calls));
            (self.overtaken, self.scanning) = (None, true);
            self.namespaces.start_blocking(now, move || {
                let (result, scan_took) = cpu_timed(|| request.run());
                (result, took + scan_took)
            });
        }
        let account =
            |(field, observations): (&str, _)| AuditReport { scope: field.into(), observations };
        accounts.into_iter().map(account).map(Input::Observed).collect()
    }

    fn conclude(
        &mut self,
        state: &NodeState,
        auditor: &mut Auditor,
        result: ScanResult,
        now: Instant,
    ) -> Vec<Observation> {
        (self.hidden_processes, self.scanning) = (result.hidden_processes, false);
        let seen = auditor.apply_scan(state.view(), result);
        self.unsettled = !seen.is_empty();
        if let Some(delay) = self.recheck.next().filter(|_| self.unsettled && state.is_daemon) {
            self.namespaces.request(now + delay);
        }
        // A repair's grace starts when the holder lets go, and that comes with no event.
        if state.mode == Mode::Repair && seen.iter().any(|it| it.holds_mount) {
            self.namespaces.request(now + (state.grace / 10).max(GATHER));
        }
        // A container was compared with a mount that the host no longer has.
        let overtaken = |it: &Observation| {
            self.overtaken.iter().zip(&it.pod).any(|(pods, uid)| pods.contains(uid))
        };
        seen.into_iter().filter(|it| it.certainty != Certainty::Certain || !overtaken(it)).collect()
    }

    pub(crate) async fn wake(&mut self) {
        // The kernel queues the events that come while a check is due, so a flood costs no turns.
        let events = self.device_events.as_mut().filter(|_| self.devices.is_idle());
        let device_event = async {
            match events {
                Some(events) => events.next().await,
                None => pending().await,
            }
        };
        let daemon_event = async { Some(self.fuse_daemons.as_mut()?.wake().await) };
        select! {
            Some(has_ended) = daemon_event => if has_ended { self.probes.remote_round() },
            () = device_event => {
                self.devices.request(self.on_device_events.ready_at(Instant::now()) + DETACH);
            }
            () = self.probes.wake() => {}
            () = self.devices.wake() => {}
            () = self.namespaces.wake() => {}
        }
    }

    pub(crate) fn awaits_devices(&self) -> bool {
        self.awaits_devices
    }

    pub(crate) fn is_current(&self) -> bool {
        self.overtaken.is_none() && !self.scanning
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.probes.is_settled() && self.devices.is_idle() && self.namespaces.is_idle()
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let blind =
            self.hidden_processes.map(|why| format!("containers and other namespaces: {why}"));
        blind.into_iter().chain(self.probes.problems()).collect()
    }
}

/// Reads what sysfs says of devices and their filesystems. A stage gets a finding of its own only
/// if no pod has the volume.
fn lost_devices(volumes: &[MountedVolume]) -> Vec<Observation> {
    let of_pods = volumes.iter().filter(|volume| volume.role.pod().is_some());
    let in_pods: BTreeSet<_> =
        of_pods.map(|volume| (volume.mount.device, &volume.mount.root)).collect();
    let is_in_pods = |it: &MountedVolume| {
        it.role.pod().is_none() && in_pods.contains(&(it.mount.device, &it.mount.root))
    };
    let mut sound = BTreeSet::new();
    let lost = |volume: &MountedVolume| {
        // Each raw volume is its own device's node, though all those lie on one filesystem.
        let key = Some(volume.mount.device).filter(|(major, _)| *major != 0);
        if key.is_some_and(|device| sound.contains(&device)) {
            return None;
        }
        let mut seen = volume.lost_device().or_else(|| volume.filesystem_errors());
        match &mut seen {
            None => sound.extend(key),
            // That tells the reconciler not to bind the stage. Its pods have the findings.
            Some(seen) if is_in_pods(volume) => seen.certainty = Certainty::Remark,
            Some(_) => {}
        }
        seen
    };
    volumes.iter().filter_map(lost).collect()
}
