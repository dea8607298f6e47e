//! What a running agent adds to other programs' system calls.
//!
//! Rounds with and without it alternate, and each figure is the median of the rounds' ratios.

use std::{
    hint::{black_box, spin_loop},
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use mountwarden_test_node::Outcome;
use mountwarden_test_rig::{Process, isolate, tools, until};
use nix::{mount::MsFlags, unistd::getppid};

use super::Bind;
use crate::{
    Options,
    agent::Agent,
    report::{Samples, at_most, time},
};

/// One thing that is timed, the most that may be added to it in percent, and how to time it.
type Subject<'a> = (&'a str, Option<f64>, &'a dyn Fn() -> f64);

pub(crate) fn run(options: &Options) {
    let scratch = isolate().unwrap();
    let (dir, count) = (scratch.path(), options.count(400));
    let (bind, socket) = (Bind::new(dir, "target"), dir.join("redis.sock"));
    let mut server = on_core(0, "redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket);
    let _server = Process::spawn(&mut server, &dir.join("redis.log"));
    until("Redis listens", || socket.exists());
    let tmpfs = || {
        nix::mount::mount(
            Some("none"),
            &bind.target,
            Some("tmpfs"),
            MsFlags::empty(),
            None::<&str>,
        )
        .unwrap();
    };
    let program = || {
        let mut command = Command::new("mount");
        assert!(
            command.arg("--bind").args([&bind.source, &bind.target]).status().unwrap().success()
        );
    };
    let subjects: [Subject<'_>; 5] = [
        ("the mount program", Some(5.0), &|| each_mount(&bind, count / 4, program)),
        ("the mount call, for a tmpfs", Some(5.0), &|| each_mount(&bind, count, tmpfs)),
        ("the mount call, for a bind", Some(5.0), &|| each_mount(&bind, count, || bind.mount())),
        ("getppid", None, &|| unrelated_call(options)),
        ("a request to Redis", Some(1.0), &|| request(&socket, options.count(150_000))),
    ];
    compare(dir, options.count(21), &subjects);
}

/// Runs where the clock counts instructions. The least of many batches is one with no interrupt.
pub(crate) fn count_instructions() {
    const CALLS: u32 = 1000;
    let batch = |_| {
        let began = Instant::now();
        (0..CALLS).for_each(|_| _ = black_box(getppid()));
        began.elapsed() / CALLS
    };
    let count = || (0..200).map(batch).min().unwrap().as_nanos() as f64;
    let (scratch, alone) = (isolate().unwrap(), count());
    println!("getppid takes {alone} instructions with no agent");
    let [_, auto] = ["tracepoints", "auto"].map(|probes| {
        let agent =
            Agent::alone(scratch.path(), &format!("--mount-events ebpf --call-probes {probes}"));
        let added = count() - alone;
        println!("--call-probes {probes} adds {added}");
        agent.stop();
        added
    });
    at_most("instructions added with auto", auto, 0.0);
}

fn compare(dir: &Path, rounds: usize, subjects: &[Subject<'_>]) {
    let measure = || Vec::from_iter(subjects.iter().map(|(.., measure)| measure()));
    let round = |_| {
        let (without, agent) = (measure(), Agent::alone(dir, "--mount-events ebpf"));
        let with = measure();
        agent.stop();
        (without, with)
    };
    let rounds = Vec::from_iter((0..rounds).map(round));
    for (index, (name, target, _)) in subjects.iter().enumerate() {
        let over = |figure: fn(f64, f64) -> f64| {
            Samples::from_iter(
                rounds.iter().map(|(without, with)| figure(without[index], with[index])),
            )
        };
        let percent = over(|without, with| 100.0 * (with / without - 1.0));
        let [alone, added] = [over(|without, _| without), over(|without, with| with - without)]
            .map(|it| time(it.median()));
        let [low, high] = [25, 75].map(|quartile| percent.percentile(quartile));
        println!(
            "{name}: {alone} with no agent, which adds {added}; the middle half of the rounds gave {low:.1}% to {high:.1}%"
        );
        target.iter().for_each(|&target| at_most("percent added", percent.median(), target));
    }
}

/// The median time that `mount` takes, with the agent asleep at each start.
fn each_mount(bind: &Bind, count: usize, mount: impl Fn()) -> f64 {
    let once = |_| {
        let resting = Instant::now();
        while resting.elapsed() < Duration::from_micros(500) {
            spin_loop();
        }
        let began = Instant::now();
        mount();
        let took = began.elapsed().as_secs_f64();
        bind.unmount();
        took
    };
    Samples::from_iter((0..count.max(1)).map(once)).median()
}

fn unrelated_call(options: &Options) -> f64 {
    let count = options.count(10_000);
    let batch = |_| {
        let began = Instant::now();
        (0..count).for_each(|_| _ = black_box(getppid()));
        began.elapsed().as_secs_f64() / count as f64
    };
    Samples::from_iter((0..50).map(batch)).median()
}

/// The time for each GET, with 50 clients keeping the server busy.
fn request(socket: &Path, count: usize) -> f64 {
    let mut load = on_core(1, "redis-benchmark");
    load.args(["-t", "get", "--csv", "-n", &count.to_string(), "-s"]).arg(socket);
    let began = Instant::now();
    let outcome = Outcome::of(&mut load);
    assert_eq!(outcome.code, 0, "{outcome:?}");
    let rate =
        outcome.stdout.lines().last().and_then(|line| line.split('"').nth(3)?.parse::<f64>().ok());
    rate.filter(|rate| rate.is_finite())
        .map_or(began.elapsed().as_secs_f64() / count as f64, f64::recip)
}

fn on_core(core: usize, program: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &core.to_string()]).arg(tools::find(program).unwrap());
    command
}
