//! No eviction that can't help, would erase files, or has been tried twice.

use std::fs;

use mountwarden_test_node::{Node, Pod, Volume, json, mount, record_of, until, write_file};

use crate::support::{is_evicted, outlast_repairs, owned, repair_states, start_pod};

const EVICT: [&str; 2] = ["--allow", "evict"];

/// Removes an evicted pod, as kubelet would.
fn finish(node: &Node, pod: &Pod, volume: &Volume) {
    until("the pod is evicted", || is_evicted(node, pod));
    assert!(record_of(&node.target(pod, volume)).exists());
    fs::remove_dir_all(node.pod_dir(pod)).unwrap();
    node.delete_pod(pod);
}

fn reasons(node: &Node) -> Vec<String> {
    node.kube().list("Event").iter().map(|it| it["reason"].as_str().unwrap().into()).collect()
}

#[test]
fn replicas_that_share_a_dead_stage_are_not_evicted() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let pods = node.lay_out(["a", "b"].map(|name| owned(&node, name, "ReplicaSet", &[&data])));
    let (stage, targets) = (node.stage(&data), pods.each_ref().map(|pod| node.target(pod, &data)));
    targets.iter().chain([&stage]).for_each(|path| mount::umount(path));
    let mut daemon = node.fuse(&stage);
    targets.iter().for_each(|target| mount::bind(&stage, target));
    daemon.kill();

    node.guard("repair", &EVICT);
    for pod in &pods {
        node.wait_mention("dead-mount", format!("{} shares the broken global mount", pod.path()));
    }
    outlast_repairs(&node);
    assert!(!pods.iter().any(|pod| is_evicted(&node, pod)));
}

#[test]
fn evictions_of_one_claim_end_after_two_across_restarts_and_none_is_called_a_cure() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let replica = |node: &Node| owned(node, "db-0", "StatefulSet", &[&data]);
    let [mut pod] = node.lay_out([replica(&node)]);
    mount::umount(&node.target(&pod, &data));
    // The replacement is watched for three graces, which must be time enough to make it.
    let flags = ["--allow", "evict", "--grace", "3s"];
    node.guard("repair", &flags);
    for restart in [false, true] {
        finish(&node, &pod, &data);
        if restart {
            node.kill();
        }
        pod = start_pod(&node, replica(&node), &data);
        mount::umount(&node.target(&pod, &data));
    }
    node.guard("repair", &EVICT);
    node.wait_mention("missing-mount", "have been evicted already");
    let events = node.trace(&["--kind", "repair"]);
    let is_relapse = |it: &serde_json::Value| it.to_string().contains("has missing-mount too");
    assert!(events.iter().any(is_relapse), "{events:?}");
    assert!(!events.iter().any(|it| it["call"] == "evict" && it["state"] == "done"), "{events:?}");
    outlast_repairs(&node);
    assert!(!is_evicted(&node, &pod));
}

#[test]
fn an_eviction_is_a_repair_only_once_the_pod_has_gone_and_its_replacement_is_well() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let [old] = node.lay_out([owned(&node, "old", "ReplicaSet", &[&data])]);
    mount::umount(&node.target(&old, &data));
    node.guard("repair", &EVICT);
    until("an Event tells of the eviction", || reasons(&node).contains(&"Evicted".into()));
    node.outlast_grace();
    assert!(!repair_states(&node).contains(&"done".into()));

    start_pod(&node, owned(&node, "new", "ReplicaSet", &[&data]), &data);
    finish(&node, &old, &data);
    let is_done = |it: &serde_json::Value| it["call"] == "evict" && it["state"] == "done";
    until("it is called repaired", || node.trace(&["--kind", "repair"]).iter().any(is_done));
}

#[test]
fn an_outage_trips_the_breaker_before_its_first_pod_is_evicted() {
    let Some(mut node) = Node::with_cluster() else { return };
    let claims: [_; 16] = std::array::from_fn(|n| node.claim(&format!("data-{n}")));
    let pods =
        node.lay_out(claims.each_ref().map(|it| owned(&node, &it.name, "ReplicaSet", &[it])));
    node.guard("repair", &["--allow", "evict", "--grace", "10s"]);
    let targets =
        Vec::from_iter(pods.iter().zip(&claims).map(|(pod, claim)| node.target(pod, claim)));
    // The first three are due before any of the others.
    targets[..3].iter().for_each(|target| mount::umount(target));
    let history = node.state_dir().join("repairs.json");
    until("their graces run", || fs::read_to_string(&history).is_ok_and(|it| it.contains("began")));
    targets[3..].iter().for_each(|target| mount::umount(target));
    node.wait_status("the breaker trips", |status| status["repairProblem"].is_string());
    assert!(!pods.iter().any(|pod| is_evicted(&node, pod)));
}

#[test]
fn a_pod_is_not_evicted_while_its_driver_is_away() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let [db] = node.lay_out([owned(&node, "db", "ReplicaSet", &[&data])]);
    mount::umount(&node.target(&db, &data));
    node.driver.stop();
    node.guard("repair", &EVICT);
    node.wait_mention("missing-mount", "waits to evict the pod: driver");
    outlast_repairs(&node);
    assert!(!is_evicted(&node, &db));
    node.driver.restart();
    until("the pod is evicted", || is_evicted(&node, &db));
}

#[test]
fn a_jobs_pod_and_one_with_scratch_files_are_evicted_only_if_they_say_that_it_is_safe() {
    let Some(mut node) = Node::with_cluster() else { return };
    let kinds = [
        ("job", "Job"),
        ("disk", "ReplicaSet"),
        ("memory", "ReplicaSet"),
        ("nfs", "ReplicaSet"),
        ("empty", "ReplicaSet"),
    ];
    let claims = kinds.map(|(name, kind)| (node.claim(name), kind));
    let pods =
        node.lay_out(claims.each_ref().map(|(it, kind)| owned(&node, &it.name, kind, &[it])));
    let [job, disk, memory, nfs, empty] = &pods;
    // No pod's spec names these volumes. Only its directory does.
    let volume =
        |pod, plugin| node.pod_dir(pod).join(format!("volumes/kubernetes.io~{plugin}/tmp"));
    write_file(volume(disk, "empty-dir").join("deep/cache"), "kept");
    mount::tmpfs(&volume(memory, "empty-dir"));
    write_file(volume(memory, "empty-dir").join("shm"), "kept");
    write_file(volume(nfs, "nfs").join("buried"), "kept");
    mount::tmpfs(&volume(nfs, "nfs"));
    fs::create_dir_all(volume(empty, "empty-dir").join("no/files")).unwrap();
    pods.iter().zip(&claims).for_each(|(pod, (claim, _))| mount::umount(&node.target(pod, claim)));

    node.guard("repair", &EVICT);
    until("the pod that has no files is evicted", || is_evicted(&node, empty));
    for why in ["backoffLimit", "deep/cache", "tmp/shm", "move them first"] {
        node.wait_mention("missing-mount", why);
    }
    assert!(![job, disk, memory, nfs].iter().any(|pod| is_evicted(&node, pod)));

    let safe = json!({"metadata": {"annotations": {"mountwarden/safe-to-evict": "true"}}});
    for pod in [job, disk, nfs] {
        node.kube().patch("Pod", &pod.name, safe.clone());
    }
    until("those that say so are evicted", || is_evicted(&node, job) && is_evicted(&node, disk));
    assert!(!is_evicted(&node, memory) && !is_evicted(&node, nfs));
}

#[test]
fn a_pod_that_kubelet_could_not_tear_down_or_that_has_lost_its_tmpfs_is_not_evicted() {
    let Some(mut node) = Node::with_cluster() else { return };
    let claims = ["torn", "nested", "memory"].map(|name| node.claim(name));
    let mut pods = claims.each_ref().map(|it| owned(&node, &it.name, "ReplicaSet", &[it]));
    let memory = json!({"name": "shm", "emptyDir": {"medium": "Memory"}});
    pods[2]["spec"]["volumes"].as_array_mut().unwrap().push(memory);
    let pods = node.lay_out(pods);
    let [torn, nested, memory] = &pods;
    fs::write(record_of(&node.target(torn, &claims[0])), "").unwrap();
    let share = node.pod_dir(nested).join("volumes/kubernetes.io~nfs/share");
    mount::tmpfs(&share);
    mount::tmpfs(&share.join("inner"));
    fs::create_dir_all(node.pod_dir(memory).join("volumes/kubernetes.io~empty-dir/shm")).unwrap();
    pods.iter().zip(&claims).for_each(|(pod, claim)| mount::umount(&node.target(pod, claim)));

    node.guard("repair", &["--allow", "evict", "--repair-kinds", "missing-mount,orphan-record"]);
    for why in
        ["until its vol_data.json is restored", "mounts are piled", "would be erased with the pod"]
    {
        node.wait_mention("missing-mount", why);
    }
    outlast_repairs(&node);
    assert!(!pods.iter().any(|pod| is_evicted(&node, pod)));
}

#[test]
fn an_opt_out_that_the_watch_has_missed_is_read_from_the_fresh_list() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let [db] = node.lay_out([owned(&node, "db", "ReplicaSet", &[&data])]);
    node.guard("repair", &EVICT);
    outlast_repairs(&node);
    node.kube().proxy().mute_watches();
    node.kube().patch(
        "Pod",
        "db",
        json!({"metadata": {"annotations": {"mountwarden/repair": "false"}}}),
    );
    mount::umount(&node.target(&db, &data));
    node.wait_mention("missing-mount", "opts out");
    outlast_repairs(&node);
    assert!(!is_evicted(&node, &db));
}
