//! kubelet has its turn first, and keeps the records that it may need.
//!
//! These tests hold the agent to the least time that it must wait, which a slow machine only adds
//! to.

use std::{
    fs,
    os::unix::net::UnixListener,
    time::{Duration, SystemTime},
};

use mountwarden_test_node::{
    Fault, Method, Node, Pod, Volume, is_mounted, json, record_of, until, write_file,
};

use crate::support::{outlast_repairs, repair_states, repair_time};

const GRACE: Duration = Duration::from_secs(2);
const FLAGS: [&str; 2] = ["--grace", "2s"];

/// A pod that was force-deleted, with a volume of a driver that does not stage.
fn force_deleted(node: &mut Node) -> (Pod, Volume) {
    node.change_driver(|driver| driver.no_staging());
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    node.delete_pod(&db);
    (db, data)
}

/// Removes the obstacle, and asserts that the mount outlasts it by a grace and the record by two.
#[track_caller]
fn assert_graces(node: &mut Node, (db, data): (Pod, Volume), lift: impl FnOnce(&mut Node)) {
    let target = node.target(&db, &data);
    outlast_repairs(node);
    assert!(is_mounted(&target));
    let lifted = SystemTime::now();
    lift(node);
    until("the volume is unpublished", || !is_mounted(&target));
    assert!(lifted.elapsed().unwrap() >= GRACE, "kubelet had no turn before the unpublish");
    until("the record is removed", || !record_of(&target).exists());
    assert!(lifted.elapsed().unwrap() >= 2 * GRACE, "kubelet had no turn after the unpublish");
}

#[test]
fn the_grace_starts_when_a_holder_lets_go() {
    let Some(mut node) = Node::with_cluster() else { return };
    let orphan = force_deleted(&mut node);
    let held = fs::File::create(node.target(&orphan.0, &orphan.1).join("table")).unwrap();
    node.guard("repair", &["--grace", "2s", "--probe-interval", "1s"]);
    node.wait_mention("orphan-mount", "a process holds the mount");
    assert_graces(&mut node, orphan, |_| drop(held));
}

#[test]
fn the_grace_starts_when_the_driver_is_back() {
    let Some(mut node) = Node::with_cluster() else { return };
    let orphan = force_deleted(&mut node);
    node.driver.stop();
    node.guard("repair", &FLAGS);
    node.wait_mention("orphan-mount", "is not registered");
    assert_graces(&mut node, orphan, |node| node.driver.restart());
}

#[test]
fn the_grace_starts_when_the_pods_last_process_has_ended() {
    let Some(mut node) = Node::with_cluster() else { return };
    let orphan = force_deleted(&mut node);
    let events = node.cgroup_root().join(format!("kubepods/pod{}/cgroup.events", orphan.0.uid));
    write_file(&events, "populated 1\n");
    node.guard("repair", &FLAGS);
    node.wait_mention("stuck-teardown", "still run");
    assert_graces(&mut node, orphan, |_| write_file(&events, "populated 0\n"));
}

#[test]
fn a_record_stays_and_the_node_is_not_released_while_kubelet_lists_the_volume() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (db, data) = force_deleted(&mut node);
    let (target, name) = (node.target(&db, &data), node.unique_name(&data));
    node.kube().patch_status("Node", node.name(), json!({"volumesInUse": [name]}));
    node.guard("repair", &[]);
    node.wait_mention("orphan-record", "volumesInUse lists the volume");
    node.wait_mention("stuck-in-use", &data.handle);
    outlast_repairs(&node);
    assert!(!is_mounted(&target) && record_of(&target).exists());
    let wait = |timeout| node.cli(&["wait", "--node", "--for", "released", "--timeout", timeout]);
    let waited = wait("1s");
    assert!(waited.code == 1 && format!("{waited:?}").contains("volumesInUse"), "{waited:?}");

    node.kube().patch_status("Node", node.name(), json!({"volumesInUse": []}));
    assert_eq!(wait("60s").code, 0);
    until("the record is removed", || !record_of(&target).exists());
}

#[test]
fn a_record_stays_while_a_live_kubelet_keeps_the_pods_cgroup_even_if_a_person_asks() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = force_deleted(&mut node);
    let cgroup = node.cgroup_root().join(format!("kubepods/pod{}", db.uid));
    write_file(cgroup.join("cgroup.events"), "populated 0\n");
    fs::create_dir(node.root.join("pod-resources")).unwrap();
    let _kubelet = UnixListener::bind(node.root.join("pod-resources/kubelet.sock")).unwrap();
    node.guard("repair", &[]);
    let finding = node.wait_mention("orphan-record", "still keeps that pod's cgroup");
    assert_eq!(node.cli(&["repair", finding["id"].as_str().unwrap()]).code, 1);
    let record = record_of(&node.target(&db, &data));
    assert!(record.exists());
    fs::remove_dir_all(cgroup).unwrap();
    until("the record is removed", || !record.exists());
}

#[test]
fn a_record_is_cleared_where_the_volume_is_listed_for_another_pods_sake() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let [old, new] = node.lay_out(["old", "new"].map(|name| node.pod(name, &[&data])));
    node.kube().patch_status(
        "Node",
        node.name(),
        json!({"volumesInUse": [node.unique_name(&data)]}),
    );
    node.delete_pod(&old);
    node.guard("repair", &[]);
    until("the record is removed", || !record_of(&node.target(&old, &data)).exists());
    assert!(is_mounted(node.target(&new, &data)) && is_mounted(node.stage(&data)));
}

#[test]
fn a_terminating_pods_unpublish_is_repeated_and_its_record_is_left_to_kubelet() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    node.kube().delete("Pod", "db");
    node.guard("repair", &[]);
    outlast_repairs(&node);
    assert!(node.driver.calls_of(Method::Unpublish).is_empty(), "its container still runs");

    node.driver.inject(Fault::pretend(Method::Unpublish).once());
    node.set_running(&db, false);
    until("the volume is unpublished", || !is_mounted(&target));
    outlast_repairs(&node);
    assert_eq!(node.driver.calls_of(Method::Unpublish).len(), 2);
    assert!(record_of(&target).exists() && is_mounted(node.stage(&data)));
}

#[test]
fn a_grace_goes_on_across_a_restart_and_a_record_still_outlasts_the_unpublish() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = force_deleted(&mut node);
    let (target, history) = (node.target(&db, &data), node.state_dir().join("repairs.json"));
    node.guard("repair", &FLAGS);
    let began = || {
        let stored: serde_json::Value = serde_json::from_slice(&fs::read(&history).ok()?).ok()?;
        stored["graces"][0]["began"].as_u64()
    };
    until("the grace is on disk", || began().is_some());
    node.kill();

    // A whole grace of 100 s is longer than this test waits. Of one that began long ago, only the
    // last tenth is left.
    let mut stored: serde_json::Value =
        serde_json::from_slice(&fs::read(&history).unwrap()).unwrap();
    stored["graces"][0]["began"] = (began().unwrap() - 660_000).into();
    fs::write(&history, stored.to_string()).unwrap();
    let restarted = SystemTime::now();
    node.guard("repair", &["--grace", "100s"]);
    until("the volume is unpublished", || !is_mounted(&target));
    let waited = repair_time(&node, "done").duration_since(restarted).unwrap();
    assert!(waited >= Duration::from_secs(10), "{waited:?}");

    let restarted = SystemTime::now();
    node.guard("repair", &FLAGS);
    until("the record is removed", || !record_of(&target).exists());
    assert!(restarted.elapsed().unwrap() >= GRACE);
    assert!(repair_states(&node).contains(&"waiting".into()));
}
