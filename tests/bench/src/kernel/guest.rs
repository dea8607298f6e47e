//! What is measured in a guest: the hooks and fentry, which not every machine allows, and a pile of
//! mounts that no machine should be given. Emulation slows all alike, so only the ratios count.

use std::{fs, thread, time::Instant};

use mountwarden_test_node::mount;
use mountwarden_test_rig::{
    binary,
    guest::{Guest, Kernel},
    isolate,
};

use super::{Bind, events, storm::differences, tax};
use crate::{
    Options,
    agent::Agent,
    meter,
    report::{at_most, time},
};

const TARGET: &str =
    "root/pods/0a1b2c3d-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

pub(crate) fn run(options: &Options) {
    let guest = Guest::new(Kernel::Latest).cpus(2).memory_mib(4096);
    let guest = guest.binary(binary("mountwarden")).binary(binary("mountwarden-bench"));
    let script = format!("mountwarden-bench in-guest --shrink {}", options.shrink);
    assert_eq!(guest.boot(&script).unwrap().wait().unwrap(), 0);
}

pub(crate) fn run_inside(options: &Options) {
    let apart = |part: &(dyn Fn() + Sync)| thread::scope(|scope| _ = scope.spawn(part));
    apart(&|| tax::run_with_each_probe(options));
    apart(&|| events::run(options, 20));
    apart(&|| {
        let doublings = options.count(32_768).ilog2().max(4);
        let [small, large] = [doublings - 3, doublings].map(pile);
        at_most("times the memory, for 8 times the mounts", large.1 / small.1, 8.0);
        at_most("times the CPU, counted in reads of mountinfo", large.0 / small.0, 2.0);
    });
}

/// Piles mounts on one volume's path as propagation does it: each bind doubles them. Returns the
/// agent's CPU in reads of that mountinfo, and its memory.
fn pile(doublings: u32) -> (f64, f64) {
    let scratch = isolate().unwrap();
    let target = Bind::new(scratch.path(), TARGET).target;
    let agent = Agent::alone(scratch.path(), "--probe-interval 0");
    let (before, resident) = (agent.cpu(), meter::resident(agent.pid()));
    (0..doublings).for_each(|_| mount::bind(&target, &target));
    meter::await_quiet(agent.pid());
    let (cpu, grown) = (agent.cpu() - before, meter::resident(agent.pid()) - resident);
    let began = Instant::now();
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let read = began.elapsed().as_secs_f64();
    let count = table.lines().filter(|line| line.contains(TARGET)).count();
    println!(
        "{count} mounts on one path: the agent took {} of CPU and {grown:.0} MiB; one read of mountinfo takes {}",
        time(cpu),
        time(read)
    );
    at_most("mounts that the table has wrong", differences(&agent) as f64, 0.0);
    agent.stop();
    (cpu / read, grown)
}
