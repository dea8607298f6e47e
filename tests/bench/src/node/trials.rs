//! The trials that each volume manager is put to.

use std::{
    ops::Range,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use mountwarden_proto::control::{
    WaitRequest, control_client::ControlClient, wait_request::Condition,
};
use mountwarden_test_rig::until;
use serde_json::Value;
use tokio::sync::mpsc;

use super::{
    control::{Control, name},
    floor::Floor,
    kubelet::Kubelet,
    stand::Stand,
};
use crate::{
    agent::Agent,
    meter,
    report::{Samples, load, time},
};

pub(super) enum Manager<'a> {
    Floor(&'a mut Floor),
    Agent(&'a Agent),
    Kubelet(&'a Kubelet),
}

/// The delays of single pods. Each pair is for set-up, and for teardown.
#[derive(Default)]
pub(super) struct Delays {
    /// To the last CSI call.
    pub(super) called: [Samples; 2],
    /// To the manager's saying so. kubelet says nothing.
    pub(super) done: [Samples; 2],
}

/// Creates and deletes one pod after another, each with one of these claims.
pub(super) fn one_by_one(stand: &Stand, manager: &mut Manager<'_>, claims: Range<usize>) -> Delays {
    let mut delays = Delays::default();
    for claim in claims {
        let pod = [stand.control.pod(claim..claim + 1)];
        for (phase, last_call) in ["publish", "unstage"].into_iter().enumerate() {
            let mut answer = match manager {
                Manager::Agent(agent) => Some(wait(
                    stand,
                    agent,
                    &pod[0],
                    [Condition::Ready, Condition::Released][phase],
                )),
                _ => None,
            };
            // Unevenly, so that no manager's own timers keep step with it.
            sleep(Duration::from_millis(20 + (claim as u64 * 7) % 23));
            let began = SystemTime::now();
            [Control::create, Control::delete][phase](&stand.control, &pod);
            let done = match manager {
                Manager::Floor(floor) => floor.done.blocking_recv(),
                _ => answer.as_mut().and_then(mpsc::UnboundedReceiver::blocking_recv),
            };
            done.iter().for_each(|done| {
                delays.done[phase].add(done.duration_since(began).unwrap().as_secs_f64())
            });
            delays.called[phase].add(stand.calls.borrow_mut().until(last_call, 1, began));
            if let (Manager::Kubelet(kubelet), 0) = (&manager, phase) {
                kubelet.await_running(stand, 1);
            }
        }
    }
    delays
}

/// Asks the agent, as `mountwarden wait` does, and gives the time of its answer.
fn wait(
    stand: &Stand,
    agent: &Agent,
    pod: &Value,
    condition: Condition,
) -> mpsc::UnboundedReceiver<SystemTime> {
    let (tell, told) = mpsc::unbounded_channel();
    let (namespace, name, socket) =
        (stand.control.namespace.clone(), name(pod).into(), agent.socket.display());
    let request = WaitRequest {
        namespace,
        name,
        condition: condition.into(),
        timeout_millis: 60_000,
        node: false,
    };
    let mut control =
        stand.control.runtime.block_on(ControlClient::connect(format!("unix://{socket}"))).unwrap();
    stand.control.runtime.spawn(async move {
        assert_eq!(control.wait(request).await.unwrap().into_inner().unmet, None);
        tell.send(SystemTime::now()).unwrap();
    });
    told
}

/// The seconds from the first of these pods' creation to the last of their CSI calls.
pub(super) fn start_all(stand: &Stand, pods: &[Value]) -> f64 {
    let began = SystemTime::now();
    stand.control.create(pods);
    stand.calls.borrow_mut().until("publish", volumes(pods), began)
}

/// The same for their deletion.
pub(super) fn stop_all(stand: &Stand, pods: &[Value]) -> f64 {
    let began = SystemTime::now();
    stand.control.delete(pods);
    let took = stand.calls.borrow_mut().until("unstage", volumes(pods), began);
    let staging = stand.root.join("plugins/kubernetes.io/csi/dev.csi.example");
    until("the stages are removed", || staging.read_dir().into_iter().flatten().next().is_none());
    took
}

fn volumes(pods: &[Value]) -> usize {
    pods.iter().map(|pod| pod["spec"]["volumes"].as_array().unwrap().len()).sum()
}

/// Each named process's share of a core in percent, over one period, and its memory after that.
pub(super) fn idle<const N: usize>(
    processes: [(&str, u32); N],
    period: Duration,
) -> [(f64, f64); N] {
    let before = processes.map(|(_, pid)| meter::cpu(pid));
    sleep(period);
    std::array::from_fn(|index| {
        let (name, pid) = processes[index];
        let (cpu, resident) = (load(meter::cpu(pid) - before[index], period), meter::resident(pid));
        println!(
            "idle, {name}: {cpu:.3}% of a core, {resident:.1} MiB resident, {:.1} of them its own, and at most {:.0} so far",
            meter::anonymous(pid),
            meter::peak(pid)
        );
        (cpu, resident)
    })
}

/// The median time that a manager takes to be ready with this root, without eBPF and with it.
pub(super) fn boot(stand: &Stand) -> [f64; 2] {
    let times = ["mountinfo", "ebpf"].map(|events| {
        let once = |_| {
            let agent = stand.agent(&format!("{} --mount-events {events}", stand.managing()));
            let took = agent.boot;
            agent.stop();
            took
        };
        Samples::from_iter((0..5).map(once)).median()
    });
    println!("boot: {} without eBPF, and {} with its loading", time(times[0]), time(times[1]));
    times
}

/// The median time of `findmnt --list`.
pub(super) fn findmnt() -> f64 {
    let once = |_| {
        let began = Instant::now();
        assert!(
            Command::new("findmnt").arg("--list").stdout(Stdio::null()).status().unwrap().success()
        );
        began.elapsed().as_secs_f64()
    };
    Samples::from_iter((0..5).map(once)).median()
}
