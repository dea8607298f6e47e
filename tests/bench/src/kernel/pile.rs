//! Mounts stacked on one path, more than any machine but a guest should be given.
//!
//! The kernel walks the whole pile to name each mount's path, so even one read of mountinfo grows
//! with the square of it. The agent's CPU is counted in such reads.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use mountwarden_test_node::mount;
use mountwarden_test_rig::isolate;

use super::{Bind, storm::expect_exact};
use crate::{
    Options,
    agent::Agent,
    meter,
    report::{at_most, time},
};

const TARGET: &str =
    "root/pods/0a1b2c3d-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

pub(crate) fn run(options: &Options) {
    let doublings = options.count(32_768).ilog2().max(4);
    let [small, large] = [doublings - 3, doublings].map(pile);
    at_most("times the memory, for 8 times the mounts", large.1 / small.1, 8.0);
    at_most("times the CPU, counted in reads of mountinfo", large.0 / small.0, 2.0);
}

/// Piles mounts up as propagation does it: each bind doubles them. Returns the agent's CPU in reads
/// of that mountinfo, and its memory.
fn pile(doublings: u32) -> (f64, f64) {
    let scratch = isolate().unwrap();
    let target = Bind::new(scratch.path(), TARGET).target;
    mount::tmpfs(&target);
    let agent = Agent::alone(scratch.path(), "--probe-interval 0");
    let _heartbeat = heartbeat();
    let (before, resident) = (agent.cpu(), meter::resident(agent.pid()));
    let began = Instant::now();
    (0..doublings).for_each(|_| mount::bind(&target, &target));
    println!("the binds took {}", time(began.elapsed().as_secs_f64()));
    meter::await_quiet(agent.pid());
    let (cpu, grown) = (agent.cpu() - before, meter::resident(agent.pid()) - resident);
    let table = agent.ask("mounts");
    // Its later looks at the pile would slow the read severalfold, on the guest's one CPU.
    agent.stop();
    let began = meter::own_cpu();
    let kernel = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let read = meter::own_cpu() - began;
    println!(
        "{} mounts on one path: the agent took {} of CPU and {grown:.0} MiB; one read of mountinfo takes {}",
        kernel.lines().filter(|line| line.contains(TARGET)).count(),
        time(cpu),
        time(read)
    );
    expect_exact(&table, kernel.as_bytes());
    (cpu / read, grown)
}

/// Prints a line each minute until it is dropped, since a silent guest counts as hung.
fn heartbeat() -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    thread::spawn(move || {
        while dropped.recv_timeout(Duration::from_secs(60)) == Err(RecvTimeoutError::Timeout) {
            println!("still working");
        }
    });
    guard
}
