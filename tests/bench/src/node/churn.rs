//! An hour of pods coming and going, under a manager with an observer beside it.
//!
//! The node is a guest, so that the hour's mounts and probes are not this machine's.

use std::{
    collections::VecDeque,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_driver::DEFAULT_NAME;
use serde_json::{Value, json};

use super::{control::Control, guest, stand::Stand};
use crate::{
    Options, meter,
    report::{Samples, at_most},
};

const SECONDS: u64 = 3600;
const LIVING: usize = 50;
const PACE: Duration = Duration::from_millis(500);
const READY: &str = "the agents are ready";
/// Each gauge, and how much it may grow from the second quarter of the run to the last.
type Gauge = (&'static str, fn(u32) -> f64, f64);
const GAUGES: [Gauge; 4] = [
    ("MiB", meter::resident, 1.0),
    ("MiB that are no file's", meter::anonymous, 1.0),
    ("descriptors", meter::descriptors, 2.0),
    ("threads", meter::threads, 2.0),
];

pub(crate) fn run(options: &Options) {
    let control = Control::new();
    control.create_claims(0..2 * LIVING);
    let mut node = guest::boot(options, &control, "in-churn");
    node.wait_for(READY).unwrap();
    let (began, mut living, mut started) = (Instant::now(), VecDeque::new(), 0);
    while began.elapsed() < options.seconds(SECONDS) {
        let pod = pod(&control, started % (2 * LIVING));
        control.create(std::slice::from_ref(&pod));
        living.push_back(pod);
        control.delete(&Vec::from_iter(living.drain(..living.len().saturating_sub(LIVING))));
        started += 1;
        sleep(PACE);
    }
    println!("{started} pods in {:?}, with two volumes each", options.seconds(SECONDS));
    assert_eq!(node.wait().unwrap(), 0);
}

/// A pod with that claim and an inline volume, whose handle was never seen before.
fn pod(control: &Control, claim: usize) -> Value {
    let mut pod = control.pod(claim..claim + 1);
    let csi = json!({"driver": DEFAULT_NAME, "volumeAttributes": {"backing": "dir"}});
    pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "inline", "csi": csi}));
    let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "inline", "mountPath": "/inline"}));
    pod
}

pub(crate) fn run_inside(options: &Options) {
    let stand = Stand::in_guest();
    let agents = [("manage", stand.agent(&stand.managing())), ("observe", stand.agent(""))];
    println!("{READY}");

    let mut quarters: [[[Samples; GAUGES.len()]; 2]; 4] = Default::default();
    for quarter in &mut quarters {
        let began = Instant::now();
        while began.elapsed() < options.seconds(SECONDS / 4) {
            sleep(PACE);
            for ((_, agent), gauges) in agents.iter().zip(&mut *quarter) {
                for ((_, read, _), samples) in GAUGES.iter().zip(gauges) {
                    samples.add(read(agent.pid()));
                }
            }
        }
    }
    let published = agents[0].1.log().matches("NodePublishVolume answered OK").count();
    assert!(published > 0, "no pod reached the manager");
    println!("{published} volumes published");
    for (who, (mode, agent)) in agents.iter().enumerate() {
        println!(
            "{mode}: {:.1} s of CPU, and the findings {}",
            agent.cpu(),
            agent.ask("status")["findings"]
        );
        for (index, (name, _, most)) in GAUGES.iter().enumerate() {
            let medians = quarters.each_ref().map(|quarter| quarter[who][index].median());
            println!("  median {name} in each quarter: {medians:.1?}");
            at_most(&format!("{name} gained since the second"), medians[3] - medians[1], *most);
        }
    }
}
