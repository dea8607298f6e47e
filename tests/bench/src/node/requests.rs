//! What one agent asks of the API server, counted by a proxy, and what 5,000 would.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_cluster::{Identity, Request};
use mountwarden_test_rig::until;

use super::stand::Stand;
use crate::{Options, meter};

const NODES: f64 = 5000.0;

pub(crate) fn run(options: &Options) {
    let (stand, count) = (Stand::new(), options.count(30));
    stand.control.create_claims(0..count);
    let (proxy, file) =
        (stand.control.sandbox().proxy(), stand.control.sandbox().kubeconfig(&Identity::Node));
    let since = |mark: usize| proxy.requests().split_off(mark);
    for (mode, flags) in [("observe", String::new()), ("manage", stand.managing())] {
        println!("{mode}, with {count} pods of one claim each");
        let agent = stand.agent_with(&file, &flags);
        let counted = |work: &dyn Fn()| {
            let mark = proxy.requests().len();
            work();
            meter::await_quiet(agent.pid());
            since(mark).len() as f64
        };
        counted(&|| {});
        let pods = Vec::from_iter((0..count).map(|claim| stand.control.pod(claim..claim + 1)));
        let start =
            counted(&|| pods.chunks(1).for_each(|pod| stand.control.create(pod))) / count as f64;
        println!(
            "  {start:.2} requests for each pod started: {:.0} a second at 100 pods a second",
            start * 100.0
        );

        let period = options.seconds(60);
        let idle = counted(&|| sleep(period));
        println!(
            "  {idle} while idle for {period:?}: {:.0} a second from {NODES} nodes",
            idle * NODES / period.as_secs_f64()
        );

        for outage in [options.seconds(5), options.seconds(60)] {
            let mark = proxy.requests().len();
            proxy.outage();
            sleep(outage);
            let (tries, back) = (since(mark).len(), Instant::now());
            proxy.clear();
            let watches = || since(mark + tries).into_iter().filter(Request::is_watch).count();
            until("both watches are open again", || watches() >= 2);
            let (delay, again) = (back.elapsed(), since(mark + tries));
            let lists = again.iter().filter(|it| !it.is_watch()).count();
            println!(
                "  {tries} attempts in an outage of {outage:?}, then {lists} reads and {} watches within {delay:.1?}",
                watches()
            );
            // A watch must last a while before the backoff starts afresh.
            sleep(options.seconds(21).max(Duration::from_millis(100)));
        }
        agent.stop();

        let mark = proxy.requests().len();
        let agent = stand.agent_with(&file, &flags);
        meter::await_quiet(agent.pid());
        let restart = since(mark).len();
        println!(
            "  {restart} for a restart: {:.0} if {NODES} nodes restart",
            restart as f64 * NODES
        );
        let mark = proxy.requests().len();
        stand.control.delete(&pods);
        meter::await_quiet(agent.pid());
        println!("  {} for the pods' deletion", since(mark).len());
    }
}
