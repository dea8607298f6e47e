//! A node of 250 pods and 1,000 volumes, under the floor, the agent and kubelet in turn.

use std::thread::sleep;

use mountwarden_test_rig::mounts;
use nix::mount::{MntFlags, umount2};

use super::{
    floor::Floor,
    guest,
    kubelet::Kubelet,
    stand::Stand,
    trials::{self, Delays, Manager, idle, one_by_one, start_all, stop_all},
};
use crate::{
    Options, kernel, meter,
    report::{Samples, at_most, time},
};

const PHASES: [&str; 2] = ["set-up", "teardown"];

pub(crate) fn run(options: &Options) {
    match options.kubelet().filter(|_| options.guest) {
        Some((runtime, image)) => guest::run_pods(options, runtime, image),
        None => run_on(options, Stand::new()),
    }
}

pub(crate) fn run_inside(options: &Options) {
    run_on(options, Stand::in_guest());
}

fn run_on(options: &Options, stand: Stand) {
    let pods = options.count(250);
    stand.control.create_claims(0..4 * pods);
    let singles = 0..options.count(100);

    // The driver makes each volume on first use, which is no manager's work.
    at_once(&stand, pods, Floor::start(&stand));
    let floor = one_by_one(&stand, &mut Manager::Floor(&mut Floor::start(&stand)), singles.clone());
    let agent = stand.agent(&stand.managing());
    let own = one_by_one(&stand, &mut Manager::Agent(&agent), singles);
    agent.stop();
    for (phase, name) in PHASES.iter().enumerate() {
        let [own, floor] = [&own, &floor].map(|it| &it.done[phase]);
        let [p50, p99, least] = [own.median(), own.percentile(99), floor.median()].map(time);
        println!("one pod's {name}: p50 {p50} and p99 {p99}; the floor's p50 is {least}");
        at_most("ms over the floor", (own.median() - floor.median()) * 1e3, 5.0);
    }

    compare_crowds(options, &stand, pods);
    let boot = full_node(options, &stand, pods);
    match options.kubelet() {
        Some((runtime, image)) => {
            beside_kubelet(
                options,
                &stand,
                Kubelet::start(&stand, runtime, image),
                [&floor, &own],
                boot,
            );
        }
        None => println!("kubelet is left out, since no --runtime is given"),
    }
}

pub(crate) fn run_idle(options: &Options) {
    let (stand, pods) = (Stand::new(), options.count(250));
    stand.control.create_claims(0..4 * pods);
    full_node(options, &stand, pods);
}

pub(crate) fn run_crowd(options: &Options) {
    let (stand, pods) = (Stand::new(), options.count(250));
    stand.control.create_claims(0..4 * pods);
    at_once(&stand, pods, Floor::start(&stand));
    compare_crowds(options, &stand, pods);
}

fn compare_crowds(options: &Options, stand: &Stand, pods: usize) {
    let round = |_| {
        [
            at_once(stand, pods, Floor::start(stand)),
            at_once(stand, pods, stand.agent(&stand.managing())),
        ]
    };
    let rounds = Vec::from_iter((0..options.count(3)).map(round));
    for (phase, name) in PHASES.iter().enumerate() {
        let [floor, own] =
            [0, 1].map(|who| Samples::from_iter(rounds.iter().map(|it| it[who][phase])).median());
        println!("{pods} pods' {name} at once: {}; the floor takes {}", time(own), time(floor));
        at_most("times the floor", own / floor, 1.5);
    }
}

/// Starts and stops all pods, under a manager that lasts just as long.
fn at_once<M>(stand: &Stand, pods: usize, _manager: M) -> [f64; 2] {
    let pods = stand.control.crowd(pods);
    [start_all(stand, &pods), stop_all(stand, &pods)]
}

/// Runs `work` with the table filled up to 10,000 mounts.
fn in_full_table<T>(options: &Options, stand: &Stand, work: impl FnOnce() -> T) -> T {
    kernel::fill(stand.dir(), options.count(10_000));
    let result = work();
    umount2(&stand.dir().join("others"), MntFlags::MNT_DETACH).unwrap();
    result
}

/// Returns the agent's time to boot, with eBPF.
fn full_node(options: &Options, stand: &Stand, pods: usize) -> f64 {
    let (pods, agent) = (stand.control.crowd(pods), stand.agent(&stand.managing()));
    start_all(stand, &pods);
    let observer = stand.agent("");
    // An observer lists the root often in its first minute, and then once in nine.
    sleep(options.seconds(70));
    for (cpu, resident) in
        idle([("manage", agent.pid()), ("observe", observer.pid())], options.seconds(540))
    {
        at_most("percent of a core", cpu, 0.1);
        at_most("MiB", resident, 30.0);
    }
    agent.stop();
    observer.stop();
    let [_, with_ebpf] = in_full_table(options, stand, || {
        let (boot, findmnt) = (trials::boot(stand), trials::findmnt());
        println!("findmnt lists those {} mounts in {}", mounts().len(), time(findmnt));
        at_most("times findmnt, eBPF's loading aside", boot[0] / findmnt, 3.0);
        boot
    });
    let agent = stand.agent(&stand.managing());
    stop_all(stand, &pods);
    agent.stop();
    with_ebpf
}

fn beside_kubelet(
    options: &Options,
    stand: &Stand,
    mut kubelet: Kubelet,
    [floor, own]: [&Delays; 2],
    boot: f64,
) {
    let theirs = one_by_one(stand, &mut Manager::Kubelet(&kubelet), 0..options.count(20));
    for (phase, name) in PHASES.iter().enumerate() {
        let [floor, own, theirs] = [floor, own, &theirs].map(|it| it.called[phase].median());
        println!(
            "to the last CSI call of a {name}: the floor {}, the agent {}, kubelet {}",
            time(floor),
            time(own),
            time(theirs)
        );
        at_most("share of what kubelet adds", (own - floor) / (theirs - floor), 0.05);
    }

    let (pods, observer) = (stand.control.crowd(options.count(250)), stand.agent(""));
    let before = [observer.cpu(), meter::cpu(kubelet.pid())];
    println!("kubelet sets up {} pods' volumes in {}", pods.len(), time(start_all(stand, &pods)));
    kubelet.await_running(stand, pods.len());
    let [own, theirs] =
        [observer.cpu() - before[0], meter::cpu(kubelet.pid()) - before[1]].map(time);
    println!("until all run, it takes {theirs} of CPU, and an observer beside it {own}");
    sleep(options.seconds(60));
    let [theirs, own] = idle(
        [("kubelet", kubelet.pid()), ("observe, beside it", observer.pid())],
        options.seconds(120),
    );
    at_most("percent of a core", own.0, 0.1);
    at_most("MiB", own.1, 30.0);
    println!(
        "  kubelet takes {:.0} times the CPU, and {:.1} times the memory",
        theirs.0 / own.0,
        theirs.1 / own.1
    );
    assert_eq!(observer.ask("status")["findings"].to_string(), "[]");
    observer.stop();

    let restart = in_full_table(options, stand, || kubelet.restart());
    println!(
        "kubelet reconstructs in {}: {:.2} times the agent's boot with eBPF",
        time(restart),
        restart / boot
    );
}
