//! What people, drivers and the machine do to the node.

use fastrand::Rng;
use mountwarden_core::{Input, Life, Mode};

use super::{
    cast::Plugin,
    drivers::Condition,
    kernel::{Dir, Shows},
    world::{RecordFile, World},
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    CreatePod,
    DeletePod,
    ForceDeletePod,
    FinishPod,
    Annotate,
    /// A process of the host opens a file in a pod's volume, and the pod is force-deleted.
    HoldAndDelete,
    Hold,
    Unkillable,
    /// A pod is force-deleted, and kubelet keeps failing to stop its sandbox.
    StallAndDelete,
    /// A person runs `mountwarden repair` for a finding.
    RepairByHand,
    /// A stage is lost, and a new pod gets a bind of its bare directory and writes there.
    WriteToBareStage,
    Driver(Condition),
    LiftObstacles,
    LoseMount,
    LoseStage,
    /// Every running pod loses its first volume, one after another.
    Outage,
    KillDaemon,
    TearRecord,
    /// A power cut tears both of a volume's records, and its claim can't be read.
    TearBothRecords,
    /// A local volume's disk is mounted after its pods have started.
    MountDiskLate,
    RestartContainer,
    /// A container writes, to the node's own disk if that is what it has.
    Write,
    /// kubelet drops a pod's volume from its memory, and the pod is force-deleted.
    KubeletForgets,
    /// The same for every pod of the volume, and for its stage.
    KubeletForgetsVolume,
    /// kubelet goes on listing a volume as in use, whatever becomes of its pods.
    KubeletLeaksVolume,
    StopKubelet,
    RestartKubelet,
    StopAgent,
    RestartAgent,
    /// The agent's watch falls silent, and does not know it.
    SilenceWatch,
}

use Fault::*;

/// A fault is listed as often as it is to be likely.
#[rustfmt::skip]
const FAULTS: [Fault; 45] = [
    CreatePod, DeletePod, DeletePod, ForceDeletePod, ForceDeletePod, FinishPod, Annotate,
    HoldAndDelete, Hold, Unkillable, Driver(Condition::Away), Driver(Condition::Failing),
    Driver(Condition::Pretending), LiftObstacles, LiftObstacles, LiftObstacles, LoseMount, LoseMount,
    LoseMount, LoseStage, Outage, KillDaemon, KillDaemon, TearRecord, TearRecord, TearBothRecords,
    MountDiskLate, RestartContainer, Write, Write, KubeletForgets, KubeletForgets,
    KubeletForgetsVolume, KubeletForgetsVolume, StopKubelet, RestartKubelet, StopAgent, RestartAgent,
    RestartAgent, SilenceWatch, StallAndDelete, RepairByHand, RepairByHand, WriteToBareStage,
    KubeletLeaksVolume,
];

impl World {
    pub(super) fn inject(&mut self, rng: &mut Rng) {
        let fault = FAULTS[rng.usize(..FAULTS.len())];
        // The newest pods are the likeliest to be alive.
        let pod = self.pods.len() - 1 - (rng.u32(..) as usize % self.pods.len().min(5));
        let volumes = &self.workload_of(pod).volumes;
        let volume = volumes[rng.u32(..) as usize % volumes.len()];
        self.note(format_args!("== {fault:?}, for pod {pod} and volume {volume}"));
        self.tally.events += 1;
        let is_local = !matches!(fault, Driver(_) | KillDaemon | RestartKubelet | Outage);
        let volumes = &self.cast.workloads[self.pods[pod].workload].volumes;
        self.ledger.disturb(self.now, is_local.then_some(volumes));
        self.strike(fault, pod, volume, rng.bool());
    }

    fn strike(&mut self, fault: Fault, pod: usize, volume: usize, either: bool) {
        let (target, stage) = (Dir::Target { pod, volume }, Dir::Stage(volume));
        let life = self.pods[pod].life;
        match fault {
            CreatePod => self.create_pod(self.pods[pod].workload),
            DeletePod => self.pods[pod].life = life.map(|_| Life::Terminating),
            ForceDeletePod => self.pods[pod].life = None,
            FinishPod if life == Some(Life::Active) => self.pods[pod].life = Some(Life::Finished),
            Annotate => self.pods[pod].opts_out |= life.is_some(),
            HoldAndDelete => {
                self.strike(Hold, pod, volume, either);
                self.strike(ForceDeletePod, pod, volume, either);
            }
            Hold => self.held.extend(self.kernel.top(target).map(|_| target)),
            Unkillable => self.pods[pod].unkillable = true,
            StallAndDelete if self.pods[pod].has_cgroup && life == Some(Life::Active) => {
                (self.pods[pod].life, self.pods[pod].stalled) = (None, true);
            }
            RepairByHand => {
                let mut repairable = self.findings();
                repairable.retain(|it| it.repair.as_ref().is_some_and(|it| !it.remedy.is_opt_in()));
                let chosen = if either { repairable.first() } else { repairable.last() };
                if let Some(finding) = chosen.filter(|_| self.cast.config.mode == Mode::Repair) {
                    self.tell(Input::Repair(finding.kind, finding.location.clone()));
                }
            }
            WriteToBareStage => {
                self.kernel.unmount(stage);
                self.create_pod(self.pods[pod].workload);
                while self.run_kubelet() {}
                self.write(self.pods.len() - 1);
                self.strike(DeletePod, pod, volume, either);
            }
            Driver(condition) => {
                if let Some(driver) = self.cast.driver_of(volume) {
                    self.drivers[driver] = condition;
                }
            }
            LiftObstacles => self.lift_obstacles(),
            LoseMount => self.kernel.unmount(target),
            LoseStage => self.kernel.unmount(stage),
            Outage => {
                let running = self.pods.iter_mut().filter(|pod| pod.runs());
                running.zip(0..).for_each(|(pod, n)| pod.relapse = Some(self.now + 1 + n * 15_000));
            }
            KillDaemon => {
                if let Shows::Filesystem(device) = self.kernel.shown(target) {
                    self.dead.insert(device);
                }
            }
            TearRecord => self.tear(if either { target } else { stage }),
            TearBothRecords => {
                self.tear(target);
                self.tear(stage);
                self.unreadable_claims.insert(volume);
                self.strike(RestartAgent, pod, volume, either);
            }
            MountDiskLate if self.cast.volumes[volume].plugin == Plugin::Local => {
                if self.kernel.top(Dir::Host(volume)).is_none() {
                    self.last_device += 1;
                    self.kernel.mount(Dir::Host(volume), self.last_device);
                }
            }
            RestartContainer if self.pods[pod].runs() && life == Some(Life::Active) => {
                self.start_container(pod);
            }
            Write => {
                if either {
                    self.strike(RestartContainer, pod, volume, either);
                }
                self.write(pod);
            }
            KubeletForgets => {
                self.kubelet.actual.remove(&target);
                self.pods[pod].life = None;
            }
            KubeletForgetsVolume => {
                self.kubelet.actual.retain(|dir, _| dir.volume() != volume);
                for pod in Vec::from_iter(self.users_of(volume)) {
                    (self.pods[pod].life, self.pods[pod].replaced) = (None, true);
                }
            }
            KubeletLeaksVolume if !self.kubelet.stopped && self.in_use.contains(&volume) => {
                self.kubelet.leaked.insert(volume);
            }
            StopKubelet => self.kubelet.stop(),
            RestartKubelet => self.restart_kubelet(),
            StopAgent => self.agent = None,
            RestartAgent => {
                self.tally.restarts += 1;
                self.boot_agent();
            }
            SilenceWatch => {
                if let Some(agent) = &mut self.agent {
                    agent.watch_silent = true;
                }
            }
            FinishPod | StallAndDelete | MountDiskLate | RestartContainer | KubeletLeaksVolume => {}
        }
    }

    fn restart_kubelet(&mut self) {
        self.tally.restarts += 1;
        self.ledger.kubelet_started(self.now);
        self.start_kubelet();
    }

    fn tear(&mut self, dir: Dir) {
        if let Some(directory) =
            self.disk.get_mut(&dir).filter(|it| it.record != RecordFile::Missing)
        {
            directory.record = RecordFile::Torn;
        }
    }

    fn write(&mut self, pod: usize) {
        for shows in self.pods[pod].container.iter().flatten() {
            if let Shows::Bare(dir) = shows
                && let Some(directory) = self.disk.get_mut(dir)
            {
                directory.files = true;
            }
        }
    }

    /// Strikes the pods whose time has come. Returns whether there were any.
    pub(super) fn relapse(&mut self) -> bool {
        let is_due = |pod: &usize| self.pods[*pod].relapse.is_some_and(|at| at <= self.now);
        let Some(pod) = (0..self.pods.len()).find(is_due) else { return false };
        self.note(format_args!("pod {pod} loses a mount"));
        self.pods[pod].relapse = None;
        self.ledger.disturb(self.now, Some(&self.cast.workloads[self.pods[pod].workload].volumes));
        self.kernel.unmount(Dir::Target { pod, volume: self.workload_of(pod).volumes[0] });
        true
    }

    /// Ends all that holds kubelet or the agent up. What has been broken stays broken.
    pub(super) fn lift_obstacles(&mut self) {
        self.note(format_args!("== the obstacles go"));
        self.ledger.disturb(self.now, None);
        self.held.clear();
        self.unreadable_claims.clear();
        self.drivers.fill(Condition::Well);
        for pod in &mut self.pods {
            (pod.unkillable, pod.stalled) = (false, false);
        }
        if self.kubelet.stopped {
            self.restart_kubelet();
        }
        match &mut self.agent {
            Some(agent) => agent.watch_silent = false,
            None => self.boot_agent(),
        }
    }
}
