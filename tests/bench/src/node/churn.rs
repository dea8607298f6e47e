//! An hour of pods coming and going, under a manager with an observer beside it.

use std::{
    collections::VecDeque,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_driver::DEFAULT_NAME;
use serde_json::json;

use super::stand::Stand;
use crate::{
    Options, meter,
    report::{Samples, at_most},
};

const LIVING: usize = 50;
const PACE: Duration = Duration::from_millis(500);
/// Each gauge, and how much it may grow from the second quarter of the run to the last.
type Gauge = (&'static str, fn(u32) -> f64, f64);
const GAUGES: [Gauge; 3] = [
    ("MiB", meter::resident, 1.0),
    ("descriptors", meter::descriptors, 2.0),
    ("threads", meter::threads, 2.0),
];

pub(crate) fn run(options: &Options) {
    let stand = Stand::new();
    stand.create_claims(0..2 * LIVING);
    let agents = [("manage", stand.agent(&stand.managing())), ("observe", stand.agent(""))];
    let (period, began, mut living, mut started) =
        (options.seconds(3600), Instant::now(), VecDeque::new(), 0);
    let mut quarters: [[[Samples; 3]; 2]; 4] = Default::default();
    while let Some(quarter) =
        quarters.get_mut((4.0 * began.elapsed().div_duration_f64(period)) as usize)
    {
        let claim = started % (2 * LIVING);
        let mut pod = stand.pod(claim..claim + 1);
        // An inline volume has a handle that was never seen before.
        let inline = json!({"name": "inline", "csi": {"driver": DEFAULT_NAME, "volumeAttributes": {"backing": "dir"}}});
        pod["spec"]["volumes"].as_array_mut().unwrap().push(inline);
        pod["spec"]["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "inline", "mountPath": "/inline"}));
        stand.create(std::slice::from_ref(&pod));
        living.push_back(pod);
        stand.delete(&Vec::from_iter(living.drain(..living.len().saturating_sub(LIVING))));
        started += 1;
        sleep(PACE);
        for ((_, agent), gauges) in agents.iter().zip(quarter) {
            GAUGES
                .iter()
                .zip(gauges)
                .for_each(|((_, read, _), samples)| samples.add(read(agent.pid())));
        }
    }
    let published = agents[0].1.log().matches("NodePublishVolume answered OK").count();
    println!("{started} pods in {period:?}, and {published} volumes published");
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
