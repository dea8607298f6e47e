//! The main loop's side of the gate.

use std::{io, mem, path::PathBuf, thread, time::Instant};

use mountwarden_audit::{Auditor, BindState, RuntimeContainer, VolumeBind};
use mountwarden_core::AuditReport;
use mountwarden_host::Owner;
use mountwarden_node::{GateMode, GateStatus, NodeState, StartDecision};
use tokio::sync::{mpsc, watch};

use crate::{
    findings::Findings,
    message::{Answer, Judged, Message, Question},
    plugin::Plugin,
    spread::Spread,
};

/// How many messages may wait for the main loop before later ones are dropped.
const BACKLOG: usize = 1024;

/// The gate's settings.
#[derive(Clone)]
pub struct GateConfig {
    /// What it does about a fault.
    pub mode: GateMode,
    /// The runtime's NRI socket. It may appear late, or never.
    pub socket: PathBuf,
}

/// Takes the messages of the gate's thread, and answers its questions.
pub struct Gate {
    inbox: mpsc::Receiver<Message>,
    questions: Vec<Question>,
    findings: Findings,
    status: watch::Receiver<GateStatus>,
    spread: watch::Receiver<Spread>,
}

impl Gate {
    /// Starts the thread. It ends at its next connection after the gate has been dropped.
    pub fn start(state: &NodeState, GateConfig { mode, socket }: GateConfig) -> io::Result<Self> {
        let runtime = Err("it has not connected yet".into());
        let first = GateStatus { mode, runtime, counts: Default::default(), suspicion: None };
        let ((to_loop, inbox), status, spread) =
            (mpsc::channel(BACKLOG), watch::channel(first), watch::channel(Spread::default()));
        let plugin = Plugin {
            mode,
            disk: state.disk.clone(),
            has_no_mount_drivers: state.reconciler.no_mount_drivers().next().is_some(),
            own_pod: Owner::of_pid(std::process::id()).and_then(|owner| owner.pod),
            to_loop,
            status: status.0,
            spread: spread.0,
            runtime_pid: None,
            is_late: false,
        };
        thread::Builder::new().name("start-gate".into()).spawn(move || plugin.run(&socket))?;
        let (questions, findings) = Default::default();
        Ok(Self { inbox, questions, findings, status: status.1, spread: spread.1 })
    }

    /// Waits for the thread's next message. It is cancel safe.
    pub async fn next(&mut self) -> Option<Message> {
        self.inbox.recv().await
    }

    /// Keeps a question for [`Self::answer`].
    pub fn ask(&mut self, question: Question) {
        self.questions.push(question);
    }

    /// Notes a decision, which may be a finding.
    pub fn decided(&mut self, decision: &StartDecision) {
        self.findings.note(decision);
    }

    /// Notes that these containers have been let through.
    pub fn created(&mut self, containers: &[RuntimeContainer]) {
        self.findings.created(containers);
    }

    /// Answers the open questions. Call it when the mount table and the audits have caught up.
    /// `has_root` is false while the root's path leads elsewhere than at boot.
    pub fn answer(&mut self, state: &NodeState, auditor: &Auditor, has_root: bool) {
        for Question { container, mounted, reply } in mem::take(&mut self.questions) {
            let (reconciler, uid) = (&state.reconciler, &container.pod);
            let details = reconciler.listed_pod(uid).map(|pod| &pod.details);
            let judge = |(bind, is_mounted): (&VolumeBind, bool)| {
                let state = match has_root {
                    true => auditor.judge_bind(state.view(), &bind.source, Some(is_mounted)),
                    false => BindState::Unknown("the agent's root is covered or unmounted"),
                };
                let dir = bind.role.volume_name().unwrap_or_default();
                let repair = match &state {
                    BindState::Faulty(it) => reconciler.remedy_at_once(it.kind, &it.volume),
                    _ => None,
                };
                let name = reconciler.volumes_in(uid, dir).next().map(|it| it.name.clone());
                Judged { state, name, repair: repair.map(|remedy| remedy.name()) }
            };
            let _ = reply.try_send(match details {
                Some(details) if details.opts_out || details.opts_out_of_gate => Answer::Exempt,
                _ => Answer::Judged(container.binds.iter().zip(mounted).map(judge).collect()),
            });
        }
    }

    /// Returns the gate's observations, if they have changed.
    pub fn poll(&mut self, state: &NodeState, auditor: &Auditor) -> Option<AuditReport> {
        self.findings.poll(state, auditor)
    }

    /// Returns a function that tells how the gate stands when it is called.
    pub fn status(&self) -> impl Fn() -> GateStatus + Send + Sync + 'static {
        let (status, spread) = (self.status.clone(), self.spread.clone());
        move || {
            let suspicion = spread.borrow().suspicion(Instant::now());
            GateStatus { suspicion, ..status.borrow().clone() }
        }
    }
}
