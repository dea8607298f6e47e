//! The agent, and the process that works for it, are killed in the middle of a heal.

use std::{thread::sleep, time::Duration};

use super::*;

/// Kills the agent, and its helpers too unless they are to go on alone.
fn kill_agent(node: &mut Node, with_helpers: bool) {
    let agent = node.agent().pid();
    node.agent().signal(Signal::SIGSTOP);
    let threads = fs::read_dir(format!("/proc/{agent}/task")).unwrap().flatten();
    let children = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    // A stopped agent reaps no child, so these ids can't have passed to others.
    for pid in children.collect::<String>().split_whitespace().filter(|_| with_helpers) {
        let _ = kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL);
    }
    node.kill();
}

#[test]
fn a_successor_finishes_the_heal_and_no_pod_stays_frozen_or_writes_astray() {
    seccomp::refuse_mounting_beneath();
    let Some((mut node, data)) = node_with_fuse() else { return };
    let pods = node.lay_out(["one", "two"].map(|name| node.pod(name, &[&data])));
    let containers = pods.each_ref().map(|pod| writer(&node, pod, &data));
    let kills = std::env::var("MOUNTWARDEN_TEST_HEAL_KILLS").map_or(12, |it| it.parse().unwrap());
    let (journal, mut random) = (node.state_dir().join("heals.json"), fastrand::Rng::with_seed(1));
    let freezers =
        pods.each_ref().map(|pod| node.cgroup_root().join(format!("pod{}/cgroup.freeze", pod.uid)));
    let is_frozen = || freezers.iter().any(|it| fs::read_to_string(it).unwrap().trim() == "1");
    let (mut entered, mut frozen) = (0, 0);
    node.guard("repair", &HEAL);
    for round in 0..kills {
        wait_writing(&node, &pods, &data);
        let old = mounts_in(&containers[1], "/mnt/data");
        kill_daemons(&node);
        // In turn: while a pod is frozen, while a container is being entered, and anywhere before.
        let began = std::time::Instant::now();
        let has_come = || match round % 3 {
            0 => is_frozen(),
            1 => journal.exists(),
            _ => true,
        };
        while !has_come() && mounts_in(&containers[1], "/mnt/data") == old {
            assert!(began.elapsed() < mountwarden_test_rig::PATIENCE, "no heal began");
            sleep(Duration::from_micros(100));
        }
        sleep(Duration::from_micros(random.u64(..[1, 20_000, 900_000][round % 3])));
        kill_agent(&mut node, round % 4 != 3);
        entered += usize::from(journal.exists());
        frozen += usize::from(is_frozen());
        node.guard("repair", &HEAL);
        until("the containers have the host's mount", || {
            let [one, two] =
                containers.each_ref().map(|it| fs::read(it.path("/mnt/data/one")).is_ok());
            one && two && !journal.exists()
        });
        assert!(!is_frozen());
    }
    wait_writing(&node, &pods, &data);
    assert!(containers.iter().all(|it| mounts_in(it, "/mnt/data").len() == 1));
    println!(
        "of {kills} kills, {entered} came while a container was entered, and {frozen} left it frozen"
    );
}
