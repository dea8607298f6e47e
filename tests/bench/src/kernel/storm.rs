//! Mounts and unmounts from every core, as fast as the kernel takes them.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use mountwarden_mounts::mountinfo;
use mountwarden_test_rig::isolate;
use serde_json::Value;

use super::Bind;
use crate::{Options, agent::Agent, meter, report::at_most};

/// Each core mounts this many, and then unmounts them. It stops wherever it is.
const SPREAD: usize = 100;

pub(crate) fn run(options: &Options) {
    for flags in ["", "--ring-kib 4"] {
        let scratch = isolate().unwrap();
        // A health round would mend the table, and hide what the events had left wrong.
        let agent = Agent::alone(
            scratch.path(),
            &format!("--mount-events ebpf --probe-interval 0 --trace-mib 1024 {flags}"),
        );
        let (period, before) = (options.seconds(60), agent.cpu());
        let calls = storm(scratch.path(), period);
        let cpu = agent.cpu() - before;
        meter::await_quiet(agent.pid());
        let counters = agent.ask("status")["counters"].take();
        let gaps = agent.command("trace --kind gap").json_lines();
        let untraced: u64 = gaps.iter().filter_map(|gap| gap["lost"].as_u64()).sum();
        println!(
            "{}: {calls} calls in {period:?}, which took the agent {cpu:.1} s of CPU and at most {:.0} MiB; {counters}",
            if flags.is_empty() { "the default buffer" } else { flags },
            meter::peak(agent.pid()),
        );
        if flags.is_empty() {
            at_most(
                "events that the kernel dropped",
                counters["droppedEvents"].as_f64().unwrap(),
                0.0,
            );
            at_most("events that the trace lost", untraced as f64, 0.0);
        }
        let kernel = fs::read("/proc/thread-self/mountinfo").unwrap();
        expect_exact(&agent.ask("mounts"), &kernel);
        agent.stop();
    }
}

/// Returns how many calls it made.
fn storm(dir: &Path, period: Duration) -> usize {
    let began = Instant::now();
    let blow = |core| {
        let binds = Vec::from_iter(
            (0..SPREAD).map(|index| Bind::new(dir, &format!("storm/{core}/{index}"))),
        );
        let steps = [Bind::mount, Bind::unmount]
            .into_iter()
            .flat_map(|call| binds.iter().map(move |bind| (call, bind)));
        steps
            .cycle()
            .take_while(|_| began.elapsed() < period)
            .map(|(call, bind)| call(bind))
            .count()
    };
    thread::scope(|scope| {
        let cores = Vec::from_iter((0..meter::cores()).map(|core| scope.spawn(move || blow(core))));
        cores.into_iter().map(|core| core.join().unwrap()).sum()
    })
}

/// Reports in how many mounts the agent's table and the kernel's mountinfo differ.
pub(super) fn expect_exact(table: &Value, kernel: &[u8]) {
    let kernel = mountinfo::parse(kernel).unwrap();
    let kernel = BTreeSet::from_iter(kernel.into_iter().map(|it| (it.id, it.parent_id, it.target)));
    let cached = table.as_array().unwrap().iter().map(|it| {
        let id = |key| it[key].as_u64().unwrap();
        (id("id"), id("parentId"), PathBuf::from(it["target"].as_str().unwrap()))
    });
    let wrong = kernel.symmetric_difference(&cached.collect()).count();
    at_most("mounts that the table has wrong", wrong as f64, 0.0);
}
