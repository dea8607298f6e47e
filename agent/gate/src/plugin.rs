//! The thread that answers the runtime.

use std::{
    os::unix::net::UnixStream,
    path::Path,
    sync::{Arc, mpsc::sync_channel},
    thread,
    time::{Duration, Instant},
};

use mountwarden_audit::{BindFault, BindState, RuntimeContainer, VolumeBind};
use mountwarden_core::{Certainty, FindingKind, Location, Observation, PodDetails, PodUid};
use mountwarden_disk::{Disk, KubeletPath, layout::bare_volume_shown_by};
use mountwarden_host::Namespace;
use mountwarden_node::{GateMode, GateStatus, StartDecision, StartResult};
use mountwarden_nri::{
    self as nri, DecodeError,
    api::{Container, PodSandbox},
};
use mountwarden_trace::Escaped;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tokio::sync::{mpsc::Sender, watch};
use tracing::{error, info, warn};

use crate::{
    message::{Answer, Judged, Message, Question},
    spread::Spread,
    wording,
};

/// How long the main loop gets. The runtime gives all of its plugins 2 s, and holds one lock for it.
const LOOP_DEADLINE: Duration = Duration::from_millis(500);
/// How often an absent socket is tried. Containers start unjudged until the gate is back.
const RECONNECT: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The label by which the agent's own pods are known, whichever release they belong to.
const OWN_LABEL: (&str, &str) = ("app.kubernetes.io/name", "mountwarden");

pub(crate) struct Plugin {
    pub(crate) mode: GateMode,
    pub(crate) disk: Arc<Disk>,
    /// Whether any driver is declared to mount nothing.
    pub(crate) has_no_mount_drivers: bool,
    pub(crate) own_pod: Option<PodUid>,
    pub(crate) to_loop: Sender<Message>,
    pub(crate) status: watch::Sender<GateStatus>,
    pub(crate) spread: watch::Sender<Spread>,
    pub(crate) runtime_pid: Option<u32>,
    /// The main loop did not answer the last question in time.
    pub(crate) is_late: bool,
}

impl Plugin {
    /// Serves one connection after another, until the main loop has gone.
    pub(crate) fn run(mut self, socket: &Path) {
        let mut pause = RECONNECT;
        while !self.to_loop.is_closed() {
            let why = match UnixStream::connect(socket) {
                Ok(stream) => {
                    let peer = getsockopt(&stream, PeerCredentials).ok();
                    self.runtime_pid = peer.and_then(|peer| peer.pid().try_into().ok());
                    let Err(error) = nri::serve(&stream, &mut self);
                    // Each registration makes the runtime list its containers, and holds up others.
                    let has_served = self.status.borrow().runtime.is_ok();
                    pause = if has_served { RECONNECT } else { LONGEST_PAUSE.min(pause * 2) };
                    error.to_string()
                }
                Err(error) => {
                    pause = RECONNECT;
                    error.to_string()
                }
            };
            let why = Err(format!("{}: {why}", socket.display()));
            self.status.send_modify(|status| {
                if let (true, Err(why)) = (status.runtime != why, &why) {
                    warn!("containers start without the start gate: {}", Escaped(why));
                }
                status.runtime = why;
            });
            thread::sleep(pause);
        }
    }

    /// Only a pod's own volumes count. A bind of any other path is a host path, even under the root.
    fn describe(&self, pod: &PodSandbox, container: &Container) -> Option<RuntimeContainer> {
        let (uid, layout) = (PodUid::new(&pod.uid).ok()?, self.disk.layout());
        let bind = |mount: &nri::api::Mount| {
            let inside = layout.relative(mount.source())?;
            let role = KubeletPath::of(&inside).filter(|role| role.pod() == Some(&uid))?;
            let source = layout.in_table(inside).components().collect();
            Some(VolumeBind {
                role,
                source,
                destination: mount.destination().components().collect(),
            })
        };
        let binds = Vec::from_iter(container.mounts.iter().filter_map(bind));
        let (name, id) = (container.name.clone(), container.id.clone());
        let first =
            Namespace::id_of(container.pid).ok().map(|namespace| (container.pid, namespace));
        (!binds.is_empty()).then_some(RuntimeContainer { pod: uid, name, id, first, binds })
    }

    /// Whether kubelet keeps the pod's volumes elsewhere than the agent was told.
    fn is_in_other_root(&self, pod: &PodSandbox, container: &Container) -> bool {
        let is_foreign = |source: &&Path| {
            let bare =
                PodUid::new(&pod.uid).ok().and_then(|uid| bare_volume_shown_by(source, &uid));
            bare.is_some() && self.disk.layout().relative(source).is_none()
        };
        let Some(source) = container.mounts.iter().map(|it| it.source()).find(is_foreign) else {
            return false;
        };
        if self.status.borrow().counts[StartResult::Doubted as usize] == 0 {
            error!(
                "the start gate can't judge {source:?}, which is not under the root; check --root-dir"
            );
        }
        true
    }

    fn is_exempt(&self, pod: &PodSandbox) -> bool {
        let says_no = |key| PodDetails::says_no(pod.annotations.get(key));
        says_no(PodDetails::START_GATE)
            || says_no(PodDetails::REPAIR)
            || pod.labels.get(OWN_LABEL.0).is_some_and(|name| name == OWN_LABEL.1)
            || self.own_pod.as_ref().is_some_and(|own| own.as_str() == pod.uid)
    }

    /// Asks the kernel. The runtime's own mount namespace overrules the agent's, if it has a mount.
    fn is_mounted(&self, bind: &VolumeBind) -> Result<bool, &'static str> {
        let path = self.disk.layout().in_root(&bind.source).unwrap_or_default();
        let for_runtime = || self.disk.is_mounted_for(self.runtime_pid?, &path);
        match self.disk.is_mounted(&path) {
            None => Err("the agent can't find the pod's directory in its root"),
            Some(false) if for_runtime() == Some(true) => {
                Err("the runtime has a mount there that does not reach the agent")
            }
            Some(mounted) => Ok(mounted),
        }
    }

    /// Returns `None` if the pod has opted out.
    fn judge(&mut self, container: &RuntimeContainer) -> Option<Vec<Judged>> {
        let looks = Vec::from_iter(container.binds.iter().map(|bind| self.is_mounted(bind)));
        let mounted = Vec::from_iter(looks.iter().map(|look| look.unwrap_or(true)));
        let (reply, answer) = sync_channel(1);
        // A loop that has missed a deadline is not waited for again until it has read its messages.
        let is_stuck = self.is_late && self.to_loop.capacity() < self.to_loop.max_capacity();
        self.send(Message::Question(Question { container: container.clone(), mounted, reply }));
        let answer = answer.recv_timeout(if is_stuck { Duration::ZERO } else { LOOP_DEADLINE });
        self.is_late = answer.is_err();
        let judged = match answer {
            Ok(Answer::Exempt) => return None,
            Ok(Answer::Judged(judged)) => judged,
            Err(_) => {
                let alone = |(bind, look)| Judged {
                    state: self.judge_alone(bind, look),
                    name: None,
                    repair: None,
                };
                container.binds.iter().zip(looks.iter().copied()).map(alone).collect()
            }
        };
        let with_look = |(judged, look): (Judged, Result<_, _>)| match look {
            Ok(_) => judged,
            Err(why) => Judged { state: BindState::Unknown(why), ..judged },
        };
        Some(judged.into_iter().zip(looks).map(with_look).collect())
    }

    /// Without the main loop, a volume is refused only if its path alone says that it is a mount.
    fn judge_alone(&self, bind: &VolumeBind, look: Result<bool, &str>) -> BindState {
        let must_mount = bind.role.plugin().is_none_or(|plugin| {
            plugin.is_tmpfs()
                || plugin.only_mounts()
                || plugin.is_csi() && !self.has_no_mount_drivers
        });
        if look != Ok(false) || !must_mount {
            return BindState::Unknown("the agent is too busy to look at its mount");
        }
        let (kind, location) = (FindingKind::UnsafeStart, Location::Path(bind.source.clone()));
        BindState::Faulty(Box::new(BindFault {
            kind: FindingKind::MissingMount,
            cause: "is not mounted, so the container would write to the node's disk".into(),
            path: bind.source.clone(),
            volume: Observation::new(kind, location, Certainty::Certain, String::new()),
            is_witnessed: false,
        }))
    }

    /// Counts the faults, and gives the benefit of the doubt if they have spread too far.
    fn weigh(&self, pod: &PodUid, judged: &mut [Judged]) {
        let now = Instant::now();

        for Judged { state, .. } in judged {
            let BindState::Faulty(fault) = state else { continue };
            let was_suspected = self.spread.borrow().suspicion(now).is_some();
            let Observation { server, volume, claim, location, .. } = &fault.volume;
            let cause = (server.clone())
                .or_else(|| Some(volume.as_ref()?.to_string()))
                .or_else(|| Some(claim.as_ref()?.to_string()))
                .unwrap_or_else(|| format!("{location:?}"));
            self.spread.send_modify(|spread| spread.note(now, pod, cause, fault.is_witnessed));
            let Some(suspicion) = self.spread.borrow().suspicion(now) else { continue };
            if !was_suspected {
                error!("{suspicion}");
            }
            if !fault.is_witnessed && self.spread.borrow().misses_many(now) {
                *state = BindState::Unknown(
                    "it seems not to be mounted, like so many others that the agent suspects itself",
                );
            }
        }
    }

    fn decide(&mut self, container: &RuntimeContainer) -> (StartResult, Result<(), String>) {
        let Some(mut judged) = self.judge(container) else { return (StartResult::Exempt, Ok(())) };
        self.weigh(&container.pod, &mut judged);
        let of_bind = |it: &Judged| match (&it.state, self.mode) {
            (BindState::Sound, _) => StartResult::Allowed,
            (BindState::Unknown(_), _) => StartResult::Doubted,
            (BindState::Faulty(_), GateMode::Warn) => StartResult::Warned,
            (BindState::Faulty(_), GateMode::Refuse) => StartResult::Refused,
        };
        let result = judged.iter().map(of_bind).max().unwrap_or(StartResult::Allowed);
        let done = match result {
            StartResult::Allowed | StartResult::Exempt => "",
            StartResult::Doubted => "was allowed in doubt",
            StartResult::Warned => "was started, since the start gate only warns",
            StartResult::Refused => "was refused",
        };
        let worst = container.binds.iter().zip(&judged).filter(|(_, it)| of_bind(it) == result);
        let (mut causes, mut repair) = (Vec::new(), None);
        for (bind, judged) in worst.filter(|_| result != StartResult::Allowed) {
            let cause = wording::volume_and_cause(bind, judged);
            let message = format!("container {} {done}: {cause}", Escaped(&container.name));
            let (pod, source) = (container.pod.clone(), bind.source.clone());
            self.send(Message::Decided(StartDecision { pod, source, result, message }));
            repair = if causes.is_empty() { judged.repair } else { repair.and(judged.repair) };
            causes.push(cause);
        }
        if result == StartResult::Refused {
            return (result, Err(wording::refusal(&container.name, &causes, repair)));
        }

        (result, Ok(()))
    }

    /// The runtime never waits for the loop's queue. The counts are kept apart, and lose nothing.
    fn send(&self, message: Message) {
        let _ = self.to_loop.try_send(message);
    }

    fn count(&self, result: StartResult) {
        self.status.send_modify(|status| status.counts[result as usize] += 1);
    }
}

impl nri::Plugin for Plugin {
    fn synchronized(&mut self, runtime: String, containers: &[(&PodSandbox, &Container)]) {
        info!("{} asks the start gate before it creates a container", Escaped(&runtime));
        self.status.send_modify(|status| status.runtime = Ok(runtime));
        let running = containers.iter().filter(|(_, container)| !container.has_stopped());
        self.send(Message::Containers(
            running.filter_map(|(pod, it)| self.describe(pod, it)).collect(),
        ));
    }

    fn create_container(&mut self, pod: &PodSandbox, container: &Container) -> Result<(), String> {
        let described = self.describe(pod, container);
        let (result, answer) = match &described {
            _ if self.is_exempt(pod) => (StartResult::Exempt, Ok(())),
            Some(container) => self.decide(container),
            None if self.is_in_other_root(pod, container) => (StartResult::Doubted, Ok(())),
            None => (StartResult::Allowed, Ok(())),
        };
        if let Some(container) = described.filter(|_| answer.is_ok()) {
            self.send(Message::Containers(vec![container]));
        }
        self.count(result);
        answer
    }

    fn undecodable(&mut self, error: &DecodeError) {
        warn!("a container was allowed, since the runtime's request can't be read: {error}");
        self.count(StartResult::Doubted);
    }
}
