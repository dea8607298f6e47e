//! All that holds a repair back.

use std::process::Command;

use mountwarden_test_node::{
    ApiFault, Method, Node, Pod, Rule, Volume, environment, free_address, is_mounted, json,
    metrics, mount, until, write_file,
};

/// Pods that are gone, each with an inline volume that is still mounted.
fn orphans<const N: usize>(node: &mut Node, names: [&str; N]) -> ([Pod; N], Volume) {
    let scratch = node.inline("scratch", "dir");
    let pods = node.lay_out(names.map(|name| node.pod(name, &[&scratch])));
    pods.iter().for_each(|pod| node.delete_pod(pod));
    (pods, scratch)
}

#[track_caller]
fn assert_untouched(node: &Node, before: &[std::path::PathBuf]) {
    let mut now = node.leftovers();
    now.retain(|path| !path.starts_with(node.root.join("pods/marker")));
    assert_eq!(now, before);
    assert!(node.driver.calls_of(Method::Unpublish).is_empty());
}

#[test]
fn with_the_api_server_unreachable_nothing_is_removed() {
    let Some(mut node) = Node::with_cluster() else { return };
    orphans(&mut node, ["gone"]);
    std::fs::create_dir(node.root.join("pods/empty")).unwrap();
    let before = node.leftovers();
    node.kube().proxy().add(Rule::new(ApiFault::Reset));
    node.guard("repair", &[]);
    until("the agent has tried for a while", || node.kube().proxy().requests().len() > 30);
    assert!(!node.status()["problems"].as_array().unwrap().is_empty());
    assert_untouched(&node, &before);

    // The watch is up and says nothing, and only the last check can tell.
    node.kube().proxy().clear();
    node.kube().proxy().add(Rule::new(ApiFault::Status(500)).path("/nodes/"));
    node.wait_mention("orphan-mount", "500");
    node.wait_mention("orphan-record", "500");
    assert_untouched(&node, &before);
    node.kube().proxy().clear();
    node.wait_clean();
}

#[test]
fn with_a_wrong_node_name_nothing_is_removed() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    node.lay_out_db(&data);
    std::fs::create_dir(node.root.join("pods/empty")).unwrap();
    let (before, kube) = (node.leftovers(), node.kube());
    node.kubeconfig = Some(kube.kubeconfig(&mountwarden_test_node::Identity::Admin));
    let [absent, bare, booted] = ["absent", "bare", "booted"].map(|name| node.kube().unique(name));
    node.apply(json!({"kind": "Node", "metadata": {"name": bare}}));
    node.apply(json!({"kind": "Node", "metadata": {"name": booted}, "status": {"nodeInfo": {"bootID": "x"}}}));
    for (name, why) in
        [(absent, "there is no Node"), (bare, "name another node"), (booted, "boot id")]
    {
        node.guard("repair", &["--node-name", &name, "--allow", "unstage"]);
        node.wait_mention("orphan-record", why);
        node.wait_mention("orphan-mount", "correct --node-name");
        assert_untouched(&node, &before);
    }
}

#[test]
fn with_no_view_of_the_hosts_processes_nothing_is_removed() {
    let Some(mut node) = Node::with_manifests() else { return };
    orphans(&mut node, ["gone"]);
    let before = node.leftovers();
    node.guard("repair", &["--cgroup-root", "/nonexistent"]);
    node.wait_mention("orphan-mount", "repair waits to have the driver unpublish it: can't tell");
    node.outlast_grace();
    assert_untouched(&node, &before);

    let agent =
        node.run_command(&["--mode", "repair", "--grace", "300ms", "--mount-events", "mountinfo"]);
    let mut confined = Command::new("unshare");
    confined.args(["--pid", "--fork", "--kill-child", "--mount-proc", "--propagation", "slave"]);
    confined.arg(agent.get_program()).args(agent.get_args());
    confined.envs(environment(&agent));
    node.launch(confined.env_remove("MOUNTWARDEN_CGROUP_ROOT"));
    node.wait_serving();
    node.wait_mention("orphan-mount", "hostPID");
    assert!(node.status()["repairProblem"].as_str().unwrap().contains("hostPID"));
    assert_untouched(&node, &before);
}

#[test]
fn a_pod_that_is_gone_keeps_its_volume_while_a_process_of_it_lives() {
    let Some(mut node) = Node::with_manifests() else { return };
    let ([gone], scratch) = orphans(&mut node, ["gone"]);
    let events = node.cgroup_root().join(format!("kubepods/pod{}/cgroup.events", gone.uid));
    write_file(&events, "populated 1\n");
    node.guard("repair", &[]);
    node.wait_mention("stuck-teardown", "still run");
    assert!(is_mounted(node.target(&gone, &scratch)));
    write_file(&events, "populated 0\n");
    node.wait_clean();
}

#[test]
fn repairs_keep_to_their_kinds_drivers_and_namespaces_and_a_pod_can_opt_out() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let mut private = node.pod("private", &[&data]);
    private["metadata"]["annotations"] = json!({"mountwarden/repair": "false"});
    let pods = node.lay_out([node.pod("db", &[&data]), private]);
    let [db, private] = pods.each_ref().map(|pod| node.target(pod, &data));
    [&db, &private].into_iter().for_each(|target| mount::umount(target));
    let driver = node.driver.name().to_owned();
    let limits = [
        ("--repair-kinds", "orphan-record", "missing-mount"),
        ("--repair-drivers", "other", &driver),
        ("--repair-namespaces", "other", "default"),
    ];
    for (flag, other, _) in limits {
        node.guard("repair", &["--allow", "republish", flag, other]);
        node.wait_mention("missing-mount", format!("{flag} leaves it out"));
        node.outlast_grace();
        assert!(!is_mounted(&db));
    }
    let flags =
        limits.iter().flat_map(|(flag, _, own)| [*flag, own]).chain(["--allow", "republish"]);
    node.guard("repair", &Vec::from_iter(flags));
    until("the one is mounted again", || is_mounted(&db));
    node.wait_mention("missing-mount", "opts out");
    assert!(!is_mounted(&private));
}

#[test]
fn unmounts_go_one_at_a_time_and_a_burst_of_them_trips_the_breaker() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (pods, scratch) = orphans(&mut node, ["a", "b", "c", "unmounted"]);
    mount::umount(&node.target(&pods[3], &scratch));
    let address = free_address();
    node.guard("repair", &["--repair-burst", "2", "--http-addr", &address]);
    until("the quick one is cleared", || !node.pod_dir(&pods[3]).exists());
    node.wait_status("the breaker trips", |status| status["repairProblem"].is_string());
    assert!(metrics(&address).contains("mountwarden_repair_breaker_tripped 1"));
    assert_eq!(node.root_mounts().len(), 3);

    node.guard("repair", &["--repair-pace", "1h"]);
    until("one is unmounted", || node.root_mounts().len() == 2);
    node.outlast_grace();
    node.wait_mention("orphan-mount", "waits its turn");
    assert_eq!(node.root_mounts().len(), 2);
}

#[test]
fn a_person_can_try_and_run_one_repair_without_waiting() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, logs) = (node.claim("data"), node.claim("logs"));
    let [db] = node.lay_out([node.pod("db", &[&data, &logs])]);
    [&data, &logs].into_iter().for_each(|volume| mount::umount(&node.target(&db, volume)));
    write_file(node.target(&db, &logs).join("file"), "kept");
    node.guard("observe", &["--grace", "1h"]);
    let id = |kind, volume| {
        node.wait_mention(kind, node.target(&db, volume))["id"].as_str().unwrap().to_owned()
    };
    let (stray, lost, covered) =
        (id("stray-data", &logs), id("missing-mount", &data), id("missing-mount", &logs));
    let run = |args: &[&str]| {
        let outcome = node.cli(&[&["repair"], args].concat());
        (outcome.code, outcome.stdout.split(':').next().unwrap().to_owned())
    };
    assert_eq!(run(&[&lost]), (1, "refused".into()));
    until("the pods are known, and the repair is planned", || {
        run(&[&lost[..10], "--allow", "republish", "--dry-run"]) == (0, "planned".into())
    });
    assert_eq!(run(&[&covered, "--allow", "republish"]), (1, "refused".into()));
    assert_eq!(run(&[&stray]), (1, "refused".into()));
    assert_eq!(run(&["nothing"]).0, 2);
    assert!(!is_mounted(node.target(&db, &data)));
    assert_eq!(run(&[&lost, "--allow", "republish"]), (0, "done".into()));
    assert!(is_mounted(node.target(&db, &data)) && !is_mounted(node.target(&db, &logs)));
}
