//! How soon a copy of the table shows an unmount, and what each event costs in CPU.

use std::{
    path::Path,
    sync::mpsc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use mountwarden_mounts::Watcher;
use mountwarden_test_rig::{isolate, seccomp};

use super::{
    Bind, fill,
    followers::{Floor, Follower, Rereader},
};
use crate::{
    Options,
    agent::Agent,
    meter,
    report::{Samples, at_least, at_most, time},
};

/// The rest between two events, in which a follower falls asleep. So no two share a wake-up.
const REST: Duration = Duration::from_millis(1);
const VOLUME: &str =
    "root/pods/0a1b2c3d-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

struct Delays {
    /// From just before the call, since a quick follower has it before the call returns.
    from_call: Samples,
    from_return: Samples,
    /// The follower's CPU for each event.
    cpu: f64,
}

pub(crate) fn run(options: &Options, samples: usize) {
    compare(options, options.count(samples).max(5), &|work| work());
}

/// The peers keep statmount, so the floor is the same as on a kernel that has it.
pub(crate) fn run_without_statmount(options: &Options) {
    let denied = |work: &mut (dyn FnMut() + Send)| {
        thread::scope(|scope| {
            scope.spawn(|| {
                seccomp::remove(&[seccomp::STATMOUNT, seccomp::LISTMOUNT]);
                work();
            });
        });
    };
    compare(options, options.count(100).max(5), &denied);
}

/// The table alone beside rereading, which needs no floor and so runs on every kernel.
pub(crate) fn run_beside_rereading(options: &Options) {
    let scratch = isolate().unwrap();
    let (bind, samples) = (Bind::new(scratch.path(), "target"), options.count(20).max(5));
    let [small, large] = [100, 10_000].map(|size| {
        fill(scratch.path(), options.count(size));
        let watcher = Watcher::open_lazily(Default::default()).unwrap();
        println!("{} mounts, through {}", watcher.table().len(), watcher.source());
        measure(watcher, &bind, samples)
    });
    let rereading = measure(Rereader::new(), &bind, 5);
    let delay = |it: &Delays| it.from_call.median();
    at_least("times sooner than rereading", delay(&rereading) / delay(&large), 100.0);
    at_least("times less CPU than rereading", rereading.cpu / large.cpu, 100.0);
    at_most("times the smallest table's delay", delay(&large) / delay(&small), 2.0);
    at_most("times the smallest table's CPU", large.cpu / small.cpu, 2.0);
}

/// Runs what measures the agent's side.
type Wrapper<'a> = &'a dyn Fn(&mut (dyn FnMut() + Send));

fn compare(options: &Options, samples: usize, ours: Wrapper<'_>) {
    let scratch = isolate().unwrap();
    let (dir, mut rows) = (scratch.path(), Vec::new());
    let bind = Bind::new(dir, "target");
    for size in [100, 1000, 10_000].map(|size| options.count(size)) {
        fill(dir, size);
        let mut own = None;
        ours(&mut || {
            let watcher = Watcher::open_lazily(Default::default()).unwrap();
            rows.is_empty().then(|| println!("through {}", watcher.source()));
            own = Some(measure(watcher, &bind, samples));
        });
        let floor = measure(Floor::new().expect("the floor needs Linux 6.15"), &bind, samples);
        let row = [own.unwrap(), measure(Rereader::new(), &bind, samples.min(100)), floor];
        for (name, Delays { from_call, from_return, .. }) in
            ["agent", "rereading", "floor"].iter().zip(&row)
        {
            let [p50, p99, after] =
                [from_call.median(), from_call.percentile(99), from_return.median()].map(time);
            println!(
                "{size} mounts, {name}: p50 {p50} and p99 {p99} from the call; p50 {after} from its return"
            );
        }
        rows.push(row);
    }
    let [own, rereading, floor] = &rows[2];
    let p50 = |it: &Delays| it.from_call.median();
    at_least("times sooner than rereading", p50(rereading) / p50(own), 50.0);
    at_most("times the floor's delay", p50(own) / p50(floor), 3.0);
    at_most("p99, in ms", own.from_call.percentile(99) * 1e3, 1.0);
    at_most("times the smallest table's delay", p50(own) / p50(&rows[0][0]), 2.0);

    let [library, rereading, floor] = [own, rereading, floor].map(|it| it.cpu);
    println!(
        "CPU for each event: rereading {}, floor {}, the agent's table alone {}",
        time(rereading),
        time(floor),
        time(library)
    );
    ours(&mut || {
        // Without statmount an event takes longer than the rest, and a burst would share one read.
        let rest = REST.max(Duration::from_secs_f64(3.0 * library));
        for (what, target, most) in
            [("a mount outside the root", "target", 5.0), ("a volume's mount", VOLUME, 10.0)]
        {
            let cpu = whole_agent(dir, &Bind::new(dir, target), rest, 4 * samples);
            println!("the whole agent, tracing {what}: {}", time(cpu));
            at_least("times less than rereading", rereading / cpu, 100.0);
            at_most("times the floor's CPU", cpu / floor, most);
        }
    });
}

fn measure(mut follower: impl Follower, bind: &Bind, samples: usize) -> Delays {
    let (tell, told) = mpsc::channel();
    thread::scope(|scope| {
        let following = scope.spawn(move || {
            let began = meter::own_cpu();
            for _ in 0..2 * samples {
                // A watcher may wake with no change to show, as it does once after its boot.
                let before = follower.count();
                while follower.count() == before {
                    follower.follow();
                }
                tell.send(Instant::now()).unwrap();
            }
            (meter::own_cpu() - began) / (2 * samples) as f64
        });
        let (mut from_call, mut from_return) = <(Samples, Samples)>::default();
        for _ in 0..samples {
            sleep(REST);
            bind.mount();
            // Waiting on the channel at once would charge the follower for waking this thread.
            sleep(REST);
            told.recv().unwrap();
            sleep(REST);
            let called = Instant::now();
            bind.unmount();
            let took = called.elapsed().as_secs_f64();
            sleep(REST);
            let shown = (told.recv().unwrap() - called).as_secs_f64();
            from_call.add(shown);
            from_return.add(shown - took);
        }
        Delays { from_call, from_return, cpu: following.join().unwrap() }
    })
}

/// All of the process's CPU, up to its coming to rest, for each event.
fn whole_agent(dir: &Path, bind: &Bind, rest: Duration, samples: usize) -> f64 {
    let agent = Agent::alone(dir, "--probe-interval 0");
    let began = agent.cpu();
    for _ in 0..samples {
        for call in [Bind::mount, Bind::unmount] {
            call(bind);
            sleep(rest);
        }
    }
    meter::await_quiet(agent.pid());
    let cpu = agent.cpu() - began;
    let traced = agent.command("trace --kind umount").json_lines().len();
    assert!(traced >= samples, "only {traced} of {samples} unmounts were traced");
    agent.stop();
    cpu / (2 * samples) as f64
}
