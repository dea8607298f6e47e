//! `heal` and `rescue`, with a real FUSE daemon and real namespaces and cgroups.

mod containers;
mod kills;
mod refusals;

use std::{fs, path::Path};

use mountwarden_test_node::{
    Container, Method, Node, Pod, Signal, Volume, eventually, json, until,
};
use mountwarden_test_rig::{seccomp, tools};
use nix::{sys::signal::kill, unistd::Pid};

use crate::support::run;

/// No round of probes comes in time, so each death must be noticed without one.
const HEAL: [&str; 8] =
    ["--allow", "heal", "--grace", "1h", "--heal-after", "100ms", "--probe-interval", "1h"];

/// A node, and a claim that the dev driver serves through bindfs.
fn node_with_fuse() -> Option<(Node, Volume)> {
    let node = tools::find("bindfs").and_then(|_| Node::with_manifests())?;
    let csi = json!({"csi": {"volumeAttributes": {"backing": "fuse"}}});
    let data = node.claim_with("data", json!({}), csi);
    Some((node, data))
}

/// Kills each daemon that this node's driver has started.
fn kill_daemons(node: &Node) {
    let driver = node.driver.pid().unwrap().to_string();
    let daemons = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let [pid, "(bindfs)", _, parent, ..] = Vec::from_iter(stat.split(' '))[..] else {
            return None;
        };
        pid.parse().ok().filter(|_| parent == driver)
    });
    daemons.for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
}

/// The container's line of mountinfo for each mount at or below a path.
fn mounts_in(container: &Container, path: &str) -> Vec<String> {
    let table = fs::read_to_string(format!("/proc/{}/mountinfo", container.pid())).unwrap();
    let is_there = |line: &&str| Path::new(line.split(' ').nth(4).unwrap()).starts_with(path);
    table.lines().filter(is_there).map(Into::into).collect()
}

/// A container that writes to its volume again and again, by its absolute path. Whatever lands on
/// the directory under that mount shows in `<pod>-root` beside the root.
fn writer(node: &Node, pod: &Pod, data: &Volume) -> Container {
    let (root, target) = (node.path(format!("{}-root", pod.name)), node.target(pod, data));
    fs::create_dir_all(root.join("data")).unwrap();
    let (root, target, name) = (root.display(), target.display(), &pod.name);
    node.container(pod, "slave", &format!(
        "mount --bind {root} /mnt; mount --bind {target} /mnt/data; mount --make-rprivate /
         umount {target} {stage}
         (set +e; while sleep 0.002; do for it in 1 2 3 4 5 6 7 8; do echo . >>/mnt/data/{name}; done; done) 2>/dev/null & true",
        stage = node.stage(data).display()
    ))
}

/// Waits until the host sees a new write of each pod's, and checks that none has gone astray.
#[track_caller]
fn wait_writing(node: &Node, pods: &[Pod], data: &Volume) {
    for pod in pods {
        let length = || fs::read(node.target(pod, data).join(&pod.name)).ok().map(|it| it.len());
        let before = eventually("the host has the volume", length);
        until(&format!("{} writes again", pod.name), || length() > Some(before));
        let stray = fs::read_dir(node.path(format!("{}-root/data", pod.name))).unwrap();
        assert_eq!(stray.count(), 0, "a write landed in the container's root");
    }
}

fn heals_again_and_again(times: usize) {
    let Some((mut node, data)) = node_with_fuse() else { return };
    let pods = node.lay_out(["one", "two"].map(|name| node.pod(name, &[&data])));
    let containers = pods.each_ref().map(|pod| writer(&node, pod, &data));
    node.guard("repair", &HEAL);
    wait_writing(&node, &pods, &data);
    let count =
        || (node.root_mounts().len(), containers.each_ref().map(|it| mounts_in(it, "/").len()));
    let before = count();
    for _ in 0..times {
        let old = mounts_in(&containers[0], "/mnt/data");
        kill_daemons(&node);
        until("the container has a new mount", || mounts_in(&containers[0], "/mnt/data") != old);
        wait_writing(&node, &pods, &data);
        until("the heal is done", || {
            let events = node.trace(&["--kind", "repair"]);
            let count = |states: &[&str]| {
                events.iter().filter(|it| states.iter().any(|state| it["state"] == *state)).count()
            };
            count(&["started"]) == count(&["done", "failed"])
        });
        assert_eq!(count(), before);
    }
    node.wait_kinds(&[]);
    assert!(
        [Method::Unpublish, Method::Unstage].iter().all(|&it| node.driver.calls_of(it).is_empty())
    );
}

fn heals() -> usize {
    std::env::var("MOUNTWARDEN_TEST_HEALS").map_or(20, |count| count.parse().unwrap())
}

#[test]
fn replicas_get_their_volume_back_each_time_its_daemon_dies_and_no_mount_piles_up() {
    heals_again_and_again(heals());
}

#[test]
fn the_same_holds_where_the_kernel_cannot_mount_beneath_and_the_pod_is_frozen() {
    seccomp::refuse_mounting_beneath();
    heals_again_and_again(heals() / 4);
}

#[test]
fn a_dead_mount_stays_while_its_driver_is_away_and_is_healed_when_that_returns() {
    let Some((mut node, data)) = node_with_fuse() else { return };
    let pods = [node.lay_out_db(&data)];
    let _container = writer(&node, &pods[0], &data);
    node.guard("repair", &HEAL);
    wait_writing(&node, &pods, &data);
    node.driver.stop();
    node.wait_mention("dead-mount", "is not registered");
    assert_eq!(node.root_mounts().len(), 2);
    node.driver.restart();
    wait_writing(&node, &pods, &data);
}
