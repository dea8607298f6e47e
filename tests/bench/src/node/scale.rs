//! The same work at one size, and at ten times that.

use std::thread::sleep;

use super::{
    stand::Stand,
    trials::{self, Manager, one_by_one, start_all, stop_all},
};
use crate::{
    Options, meter,
    report::{at_most, time},
};

/// Each figure's name, and by how much it may grow. The work grows ten times, or for one pod not at
/// all.
const FIGURES: [(&str, f64); 6] = [
    ("set-up's CPU", 12.0),
    ("teardown's CPU", 12.0),
    ("memory", 10.0),
    ("boot", 12.0),
    ("a restart's CPU", 12.0),
    ("one more pod's delay", 1.5),
];

pub(crate) fn run(options: &Options) {
    let (stand, pods, singles) = (Stand::new(), options.count(250), options.count(50));
    let spare = 40 * pods..40 * pods + singles;
    stand.control.create_claims(0..spare.end);
    let [small, large] = [pods, 10 * pods].map(|count| {
        let (pods, agent) = (stand.control.crowd(count), stand.agent(&stand.managing()));
        let before = agent.cpu();
        let up = (start_all(&stand, &pods), agent.cpu() - before);
        sleep(options.seconds(35));
        let (resident, peak) = (meter::resident(agent.pid()), meter::peak(agent.pid()));
        let single =
            one_by_one(&stand, &mut Manager::Agent(&agent), spare.clone()).done[0].median();
        agent.stop();
        let [boot, _] = trials::boot(&stand);
        let agent = stand.agent(&stand.managing());
        meter::await_quiet(agent.pid());
        let restart = agent.cpu();
        println!("a restart takes {} of CPU, until every claim is read", time(restart));
        let down = (stop_all(&stand, &pods), agent.cpu() - restart);
        agent.stop();
        let [up_in, up_cpu, down_in, down_cpu, one] =
            [up.0, up.1, down.0, down.1, single].map(time);
        println!(
            "{count} pods: up in {up_in} with {up_cpu} of CPU, down in {down_in} with {down_cpu}"
        );
        println!(
            "  {resident:.0} MiB resident, and {peak:.0} at most; one more pod is ready in {one}"
        );
        [up.1, down.1, resident, boot, restart, single]
    });
    for (index, (name, most)) in FIGURES.into_iter().enumerate() {
        at_most(&format!("growth of {name}"), large[index] / small[index], most);
    }
}
