//! What the main loop publishes after each turn.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use mountwarden_core::{Time, VolumeId};
use mountwarden_csi::{Driver, RegistrationFailures, Usage};
use mountwarden_node::{GateStatus, MountStats, NodeState, TrackedFinding};
use mountwarden_provisioner::Report;
use mountwarden_trace::History;
use tokio::sync::watch;

use crate::{counters::Counters, findings::Origins};

/// The agent's state at the end of one turn.
///
/// All that grows with the node is shared with the loop, so making a snapshot is cheap. Readers pay
/// for what they compute from it. One that is held into the next turn makes the loop copy its
/// state.
#[derive(Clone)]
pub struct Snapshot {
    /// The reconciler and the settings.
    pub state: NodeState<MountStats>,
    /// When findings began, and who caused them.
    pub origins: Arc<Origins>,
    /// What has happened since the start.
    pub counters: Arc<Counters>,
    /// The registered drivers.
    pub drivers: Vec<Driver>,
    /// The sockets whose drivers could not be registered. These change between turns.
    pub registration_failures: RegistrationFailures,
    /// The last reading of each published volume.
    pub usage: Arc<BTreeMap<VolumeId, Usage>>,
    /// What the loop itself knows to be wrong with its inputs.
    pub loop_problems: Vec<String>,
    /// Why the root's path no longer leads to the root, if so.
    pub root_problem: Option<String>,
    /// Tells how the start gate stands, unless it is off. That changes between turns.
    pub gate: Option<Arc<dyn Fn() -> GateStatus + Send + Sync>>,
    /// What the monitor can't look at.
    pub monitor_blind_spots: Vec<String>,
    /// The trace, if one is kept.
    pub trace: Option<History>,
    /// Why the history of repairs can't be saved, if one is kept.
    pub repair_history_problem: Option<watch::Receiver<Option<String>>>,
    /// When the loop began to read the mount table, if a reader has given up waiting for that.
    pub behind_since: Option<Time>,
}

impl Snapshot {
    /// The time at which findings are judged. It stands still while the loop is behind, or a state
    /// that has long passed would seem to outlast the grace.
    pub(crate) fn now(&self) -> Time {
        self.behind_since.unwrap_or_else(|| self.state.clock.now())
    }

    /// Says for how long the loop has been behind the kernel, if it is.
    pub fn behind_problem(&self) -> Option<String> {
        let seconds = self.state.clock.instant(self.behind_since?).elapsed().as_secs();
        Some(format!(
            "the agent has been reading the mount table for {seconds} s, and knows nothing newer; \
             thousands of mounts may be stacked on one path"
        ))
    }

    /// Every finding, with the gravest first and the oldest of each kind first.
    pub fn findings(&self) -> Vec<TrackedFinding> {
        let mut found = self.state.reconciler.findings(self.now());
        found.sort_by_key(|it| (Reverse(it.severity), it.kind, it.since));
        found.into_iter().map(|finding| self.origins.track(&self.state, finding)).collect()
    }

    /// What is wrong with the agent's inputs. The source's problems change between turns.
    pub fn problems(&self) -> Vec<String> {
        let own =
            Vec::from_iter(self.behind_problem().into_iter().chain(self.root_problem.clone()));
        let gate = Vec::from_iter(self.gate_status().and_then(|gate| gate.suspicion));
        let of_claims = self.provisioning().problems.clone();
        [own, gate, self.state.source.problems(), self.loop_problems.clone(), of_claims].concat()
    }

    /// It is empty for an agent that has no provisioner.
    pub(crate) fn provisioning(&self) -> Arc<Report> {
        self.state.provisioner.as_ref().map(|it| it.report()).unwrap_or_default()
    }

    pub(crate) fn gate_status(&self) -> Option<GateStatus> {
        self.gate.as_ref().map(|status| status())
    }

    /// Whether the first list of pods has been complete, the root is in sight, and the loop is not
    /// behind the kernel.
    pub fn is_ready(&self) -> bool {
        self.state.reconciler.is_ready()
            && self.root_problem.is_none()
            && self.behind_since.is_none()
    }

    /// What the agent can't look at or can't save. None of it holds a pod up.
    pub fn blind_spots(&self) -> Vec<String> {
        let trace = self.trace.as_ref().and_then(History::problem);
        let repairs = self.repair_history_problem.as_ref().and_then(|it| it.borrow().clone());
        let unregistered = self.registration_failures.all().into_iter().map(|(socket, why)| {
            format!("the driver at {} can't be registered: {why}", socket.display())
        });
        let hung = mountwarden_state::is_hung().then(|| {
            "the state directory does not answer, so the agent goes on without it, and a restart \
             would lose history"
                .into()
        });
        let gate = self.gate_status().and_then(|gate| gate.runtime.err());
        let gate = gate.map(|why| format!("containers start without the start gate: {why}"));
        let others = gate.into_iter().chain(hung).chain(trace).chain(repairs).chain(unregistered);
        self.monitor_blind_spots.iter().cloned().chain(others).collect()
    }
}
