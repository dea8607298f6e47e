//! What the start gate adds to a container's creation, on a node with 10,000 mounts.

use std::{
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_node::{Pod, Runtime, container_request, mount};
use mountwarden_test_rig::isolate;

use crate::{
    Options,
    agent::Agent,
    report::{Samples, at_most, time},
};

const VOLUMES: usize = 4;

pub(crate) fn run(options: &Options) {
    let (scratch, count) = (isolate().unwrap(), options.count(10_000) / VOLUMES);
    let (dir, pods) = (scratch.path(), Vec::from_iter((0..count).map(Pod::gone)));
    let volumes = |pod: &Pod| -> [PathBuf; VOLUMES] {
        std::array::from_fn(|it| {
            dir.join(format!("root/pods/{}/volumes/kubernetes.io~nfs/{it}", pod.uid))
        })
    };
    pods.iter().flat_map(volumes).for_each(|path| mount::bind(&dir.join("export"), &path));
    let socket = dir.join("nri.sock");
    let flags = format!("--grace 1h --start-gate refuse --nri-socket {}", socket.display());
    let (agent, mut runtime) = (Agent::alone(dir, &flags), Runtime::start(&socket, &[]));

    // The floor is a request on the same socket that the plugin answers without a look.
    let (mut gate, mut floor) = (Samples::default(), Samples::default());
    for pod in pods.iter().cycle().take(options.count(2000)) {
        let request = container_request(pod, &volumes(pod).each_ref().map(PathBuf::as_path));
        for (samples, is_gate) in [(&mut gate, true), (&mut floor, false)] {
            sleep(Duration::from_millis(2));
            let began = Instant::now();
            match is_gate {
                true => runtime.create(&request).unwrap(),
                false => drop(runtime.call("StateChange", Vec::new()).unwrap()),
            }
            samples.add(began.elapsed().as_secs_f64());
        }
    }
    assert_eq!(agent.ask("status")["startGate"]["doubted"], 0);
    for (name, samples) in [("a container with four volumes", &gate), ("an empty request", &floor)]
    {
        println!("{name}: median {}, p99 {}", time(samples.median()), time(samples.percentile(99)));
    }
    println!("  the median is {:.1} times the empty request's", gate.median() / floor.median());
    at_most("ms at p99", gate.percentile(99) * 1e3, 1.0);
    agent.stop();
}
