//! Runs the probes, and the looks at containers, other namespaces and devices.

mod probes;
mod verdicts;
mod worker;

use std::{collections::BTreeSet, mem, time::Duration};

use mountwarden_audit::{Auditor, MountedVolume, ScanResult};
use mountwarden_core::{AuditReport, Certainty, Input, Mode, Observation, PodUid, Update};
use mountwarden_disk::KubeletPath;
use mountwarden_host::HiddenProcesses;
use mountwarden_mounts as mounts;
use tokio::select;

use self::probes::Probes;
pub(crate) use self::worker::run_as_worker;
use super::{
    Scene,
    chore::{Allowance, Chore, FollowUp, timed},
};
use crate::args::{NodeArgs, period};

#[derive(clap::Args)]
pub(crate) struct HealthFlags {
    /// How long a probe waits for a filesystem before that counts as hung.
    #[arg(long, env = "MOUNTWARDEN_PROBE_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "10s", value_parser = period)]
    probe_timeout: Duration,
}

/// How long after news the other namespaces are looked at, at the least.
const GATHER: Duration = Duration::from_millis(250);

pub(crate) struct Health {
    probes: Probes,
    /// The first round is still to come, once the pods are known.
    first_round: bool,
    devices: Chore<Vec<Observation>>,
    lost_devices: bool,
    outside: Chore<(ScanResult, Duration)>,
    allowance: Allowance,
    follow_up: FollowUp,
    /// The last look outside saw something, which may pass with no event.
    unsettled: bool,
    /// Volumes' mounts have changed since that look began. Holds their pods.
    overtaken: Option<BTreeSet<PodUid>>,
    looking: bool,
    blindness: Option<HiddenProcesses>,
}

impl Health {
    pub(super) fn start(args: &NodeArgs, scene: &Scene, rounds: bool) -> Self {
        let mut health = Self {
            probes: Probes::new(args.health.probe_timeout, scene),
            first_round: rounds,
            devices: Chore::new(),
            lost_devices: false,
            outside: Chore::new(),
            allowance: Allowance::new(),
            follow_up: FollowUp::default(),
            unsettled: false,
            overtaken: Some(BTreeSet::new()),
            looking: false,
            blindness: None,
        };
        health.look_soon();
        health
    }

    /// The mount table has changed so, at these spots.
    pub(super) fn mounts_changed(
        &mut self,
        scene: &Scene,
        updates: &[mounts::Update],
        spots: &[KubeletPath],
    ) {
        let storage = |spot: &&KubeletPath| spot.plugin().is_some_and(|plugin| plugin.is_storage());
        if spots.iter().any(|spot| storage(&spot)) {
            let pods = spots.iter().filter(storage).filter_map(KubeletPath::pod).cloned();
            self.overtaken.get_or_insert_default().extend(pods);
            self.probes.verdicts.mounts_changed(scene, updates);
            self.lost_devices.then(|| self.devices.ask(Duration::ZERO));
            self.look_soon();
        }
    }

    /// The reconciler is about to hear this.
    pub(super) fn hear(&mut self, input: &Input) {
        match input {
            Input::Desired(Update::Pod(pod))
                if pod.running
                    && pod.volumes.iter().any(|it| it.claim.is_some() || it.spec().is_some()) =>
            {
                self.look_soon()
            }
            Input::Desired(Update::Complete) if mem::take(&mut self.first_round) => self.round(),
            _ => {}
        }
    }

    /// A look costs in proportion to the node, so the news of many pods shares one.
    fn look_soon(&mut self) {
        self.follow_up.restart();
        self.outside.ask(if self.unsettled {
            Duration::ZERO
        } else {
            GATHER + self.allowance.delay()
        });
    }

    /// Has the other namespaces looked at now.
    pub(super) fn look(&mut self) {
        self.follow_up.restart();
        self.outside.ask(Duration::ZERO);
    }

    /// Time to look at all that no event tells of.
    pub(super) fn round(&mut self) {
        self.probes.round();
        self.devices.ask(Duration::ZERO);
        self.unsettled.then(|| self.outside.ask(Duration::ZERO));
    }

    /// Called in each turn of the loop. It starts what is due, and returns what has been learnt.
    pub(super) fn poll(&mut self, scene: &Scene, auditor: &mut Auditor) -> Vec<Input> {
        let mut accounts =
            Vec::from_iter(self.probes.poll(scene, auditor).map(|seen| ("probes", seen)));
        if let Some(seen) = self.devices.take() {
            self.lost_devices = !seen.is_empty();
            accounts.push(("devices", seen));
        }
        if self.devices.is_due() {
            let volumes = auditor.volumes_on_devices(scene.facts());
            self.devices.start_blocking(move || lost_devices(&volumes));
        }
        if let Some((sighting, took)) = self.outside.take() {
            self.allowance.spend(took);
            accounts.push(("namespaces", self.conclude(scene, auditor, sighting)));
        }
        if self.outside.is_due() {
            let calls = scene.kernel.watcher().pending_calls();
            let (brief, took) =
                timed(|| auditor.scan_request(scene.facts(), scene.clock.now(), calls));
            self.allowance.spend(took);
            (self.overtaken, self.looking) = (None, true);
            self.outside.start_blocking(move || timed(|| brief.run()));
        }
        let account =
            |(field, observations): (&str, _)| AuditReport { scope: field.into(), observations };
        accounts.into_iter().map(account).map(Input::Observed).collect()
    }

    fn conclude(
        &mut self,
        scene: &Scene,
        auditor: &mut Auditor,
        sighting: ScanResult,
    ) -> Vec<Observation> {
        (self.blindness, self.looking) = (sighting.hidden_processes, false);
        let seen = auditor.apply_scan(scene.facts(), sighting);
        self.unsettled = !seen.is_empty();
        if let Some(delay) = self.follow_up.next().filter(|_| self.unsettled && scene.lasting) {
            self.outside.ask(delay);
        }
        // A repair's grace starts when the holder lets go, and no event tells of that.
        if scene.mode == Mode::Repair && seen.iter().any(|it| it.holds_mount) {
            self.outside.ask((scene.grace / 10).max(GATHER));
        }
        // A container was compared with a mount that the host no longer has.
        let overtaken = |it: &Observation| {
            self.overtaken.iter().zip(&it.pod).any(|(pods, uid)| pods.contains(uid))
        };
        seen.into_iter().filter(|it| it.certainty != Certainty::Certain || !overtaken(it)).collect()
    }

    /// Resolves when there is something to poll for. It may be cancelled at any point.
    pub(super) async fn due(&mut self) {
        select! {
            () = self.probes.wake() => {}
            () = self.devices.wake() => {}
            () = self.outside.wake() => {}
        }
    }

    /// Whether the other namespaces have been looked at since a volume's mounts last changed.
    pub(crate) fn is_current(&self) -> bool {
        self.overtaken.is_none() && !self.looking
    }

    /// Whether all that was asked for has been answered.
    pub(super) fn is_settled(&self) -> bool {
        self.probes.is_settled() && self.devices.is_idle() && self.outside.is_idle()
    }

    /// What it is unable to look at, and why.
    pub(super) fn problems(&self) -> Vec<String> {
        let blind = self.blindness.map(|why| format!("containers and other namespaces: {why}"));
        blind.into_iter().chain(self.probes.problem()).collect()
    }
}

/// A stage gets a finding of its own only if no pod has the volume.
fn lost_devices(volumes: &[MountedVolume]) -> Vec<Observation> {
    let of_pods = volumes.iter().filter(|volume| volume.role.pod().is_some());
    let in_pods: BTreeSet<_> =
        of_pods.map(|volume| (volume.mount.device, &volume.mount.root)).collect();
    let told = |it: &&MountedVolume| {
        it.role.pod().is_some() || !in_pods.contains(&(it.mount.device, &it.mount.root))
    };
    let mut sound = BTreeSet::new();
    let lost = |volume: &MountedVolume| {
        // Each raw volume is its own device's node, though all those lie on one filesystem.
        let key = Some(volume.mount.device).filter(|(major, _)| *major != 0);
        if key.is_some_and(|device| sound.contains(&device)) {
            return None;
        }
        volume.lost_device().or_else(|| {
            sound.extend(key);
            None
        })
    };
    volumes.iter().filter(told).filter_map(lost).collect()
}
