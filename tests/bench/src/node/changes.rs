//! Whether the cost of a change follows the change, and not the size of the node or of its pod.

use std::{thread::sleep, time::Duration};

use mountwarden_test_node::{mount, mountwarden};
use mountwarden_test_rig::Process;

use super::{
    stand::Stand,
    trials::{start_all, stop_all},
};
use crate::{
    Options,
    agent::Agent,
    meter,
    report::{at_most, time},
};

const EVENTS: u32 = 200;

pub(crate) fn run(options: &Options) {
    let (stand, pods, volumes) = (Stand::new(), options.count(25), options.count(410));
    stand.control.create_claims(0..10 * volumes);

    let [small, large] = [pods, 10 * pods].map(|count| {
        let (pods, manager) = (stand.control.crowd(count), stand.agent(&stand.managing()));
        start_all(&stand, &pods);
        let cost = event(&stand, &manager);
        println!("a mount in a driver's own directory, beside {count} pods: {}", time(cost));
        stop_all(&stand, &pods);
        manager.stop();
        cost
    });
    at_most("its growth", large / small, 1.5);

    let [alone, waited] = beside_a_wait(&stand, 10 * pods);
    println!("the same, with the pods gone and their mounts left: {}", time(alone));
    println!("and while `wait --node` waits for those: {}", time(waited));
    at_most("times as much for the wait", waited / alone, 1.5);

    let [small, large] = [volumes, 10 * volumes].map(|count| {
        let cost = one_pod(&stand, count);
        println!("one pod with {count} volumes, up and down: {} of CPU", time(cost));
        cost
    });
    at_most("its growth", large / small, 12.0);
}

/// The agent's CPU for each mount and unmount under `plugins/<driver>`.
fn event(stand: &Stand, agent: &Agent) -> f64 {
    let at = stand.root.join("plugins/dev.csi.example/cache");
    meter::await_quiet(agent.pid());
    let before = agent.cpu();
    for change in [mount::tmpfs, mount::umount].repeat(EVENTS as usize / 2) {
        change(&at);
        sleep(Duration::from_millis(5));
    }
    (agent.cpu() - before) / f64::from(EVENTS)
}

/// An observer's CPU for such an event, without a wait for the node and with one.
fn beside_a_wait(stand: &Stand, count: usize) -> [f64; 2] {
    let (pods, manager) = (stand.control.crowd(count), stand.agent(&stand.managing()));
    start_all(stand, &pods);
    manager.stop();
    stand.control.delete(&pods);
    let observer = stand.agent("");
    let alone = event(stand, &observer);
    let mut wait = mountwarden();
    wait.args(["wait", "--node", "--for", "released", "--timeout", "1h", "--socket"]);
    let mut waiting = Process::spawn(wait.arg(&observer.socket), &stand.dir().join("wait.log"));
    sleep(Duration::from_secs(1));
    let waited = event(stand, &observer);
    assert_eq!(waiting.exited(), None);
    observer.stop();
    let (began, manager) = (std::time::SystemTime::now(), stand.agent(&stand.managing()));
    stand.calls.borrow_mut().until("unstage", 4 * count, began);
    meter::await_quiet(manager.pid());
    manager.stop();
    [alone, waited]
}

/// A manager's CPU to set one pod up and tear it down.
fn one_pod(stand: &Stand, volumes: usize) -> f64 {
    let (pod, manager) = ([stand.control.pod(0..volumes)], stand.agent(&stand.managing()));
    let before = manager.cpu();
    start_all(stand, &pod);
    stop_all(stand, &pod);
    let cost = manager.cpu() - before;
    manager.stop();
    cost
}
