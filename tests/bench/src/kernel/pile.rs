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

use mountwarden_test_node::{Outcome, mount, mountwarden};
use mountwarden_test_rig::isolate;

use super::{Bind, storm::expect_exact};
use crate::{
    Options,
    agent::Agent,
    meter,
    report::{at_most, time},
};

/// The pause between two requests for the status.
const ASKING: Duration = Duration::from_secs(5);
const TARGET: &str =
    "root/pods/0a1b2c3d-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

pub(crate) fn run(options: &Options) {
    let doublings = options.count(32_768).ilog2().max(4);
    let [small, large] = [doublings - 3, doublings].map(pile);
    at_most("times the memory, for 8 times the mounts", large.1 / small.1, 8.0);
    at_most("times the CPU of one read of mountinfo", large.0, 2.0);
    at_most("seconds for the slowest answer meanwhile", large.2, 10.0);
}

/// Piles mounts up as propagation does it: each bind doubles them. Returns the agent's CPU in reads
/// of that mountinfo, its memory, and the longest wait for its status.
fn pile(doublings: u32) -> (f64, f64, f64) {
    let scratch = isolate().unwrap();
    let target = Bind::new(scratch.path(), TARGET).target;
    mount::tmpfs(&target);
    let agent = Agent::alone(scratch.path(), "--probe-interval 0");
    let _heartbeat = heartbeat();
    let (guard, dropped) = mpsc::channel::<()>();
    let socket = agent.socket.clone();
    let asker = thread::spawn(move || {
        let mut slowest = Duration::ZERO;
        let mut answered = Instant::now();
        while dropped.recv_timeout(ASKING) == Err(RecvTimeoutError::Timeout) {
            if Outcome::of(mountwarden().arg("status").arg("--socket").arg(&socket)).code == 0 {
                slowest = slowest.max(answered.elapsed() - ASKING);
                answered = Instant::now();
            }
        }
        slowest.max(answered.elapsed().saturating_sub(ASKING))
    });
    let (before, resident) = (agent.cpu(), meter::resident(agent.pid()));
    let began = Instant::now();
    (0..doublings).for_each(|_| mount::bind(&target, &target));
    println!("the binds took {}", time(began.elapsed().as_secs_f64()));
    meter::await_quiet(agent.pid());
    let (cpu, grown) = (agent.cpu() - before, meter::resident(agent.pid()) - resident);
    drop(guard);
    let (slowest, table) = (asker.join().unwrap().as_secs_f64(), agent.ask("mounts"));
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
    (cpu / read, grown, slowest)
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
