//! Work of kubelet's that does not end.

use std::{fs, path::Path, thread};

use mountwarden_test_node::{Node, json, mount};
use nix::{
    mount::MsFlags,
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};

#[test]
fn a_pod_that_waits_is_told_the_step_with_kubelets_event_and_the_attachments_error() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"attachRequired": true}));
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.kube().attachment(
        &data.dir,
        json!({"attached": false, "attachError": {"message": "out of slots"}}),
    );
    node.kube().create(json!({
        "kind": "Event",
        "metadata": {"name": "db.1"},
        "involvedObject": {"kind": "Pod", "namespace": db.namespace, "name": "db", "uid": db.uid},
        "type": "Warning",
        "reason": "FailedMount",
        "message": "mount failed with password=hunter2 refused",
    }));
    node.kube().pending_claim("unbound", &json!({}));
    node.create_pod(node.kube().pod("early", &["unbound"]));

    // A node's own credentials may not list Events.
    node.guard("observe", &[]);
    node.wait_mention("stuck-volume", "out of slots");
    assert!(node.status()["blindSpots"].to_string().contains("Events"));
    node.stop();

    node.kubeconfig = Some(node.kube().cluster().admin_kubeconfig());
    node.guard("observe", &[]);
    let stuck = node.wait_mention("stuck-volume", "out of slots")["message"].to_string();
    assert!(
        stuck.contains("waits for it to be attached") && stuck.contains("password=*** refused"),
        "{stuck}"
    );
    assert_eq!(node.wait_mention("stuck-volume", "volume unbound")["pod"]["name"], "early");
}

#[test]
fn a_terminating_pods_volume_that_wont_go_names_its_holder() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let _held = fs::File::create(node.target(&db, &data).join("table")).unwrap();
    node.kube().delete("Pod", "db");
    node.set_running(&db, false);
    node.guard("repair", &[]);
    let stuck = node.wait_mention("stuck-teardown", format!("(pid {}) has", std::process::id()));
    assert_eq!(stuck["repair"]["remedy"], "unpublish");
}

#[test]
fn a_volume_that_only_the_node_lists_is_stuck_in_use() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, ghost) = (node.claim("data"), node.claim("ghost"));
    node.lay_out_db(&data);
    node.guard("observe", &[]);
    let list = |volumes: &[_]| {
        let names = Vec::from_iter(volumes.iter().map(|volume| node.unique_name(volume)));
        node.kube().patch_status("Node", node.name(), json!({"volumesInUse": names}))
    };
    list(&[data.clone(), ghost.clone()]);
    assert_eq!(node.wait_finding("stuck-in-use")["handle"], ghost.handle);
    node.wait_kinds(&["stuck-in-use"]);
    list(&[data]);
    node.wait_kinds(&[]);
}

#[test]
fn orphans_wait_for_their_driver_as_one_finding() {
    let Some(mut node) = Node::with_manifests() else { return };
    let scratch = node.inline("scratch", "dir");
    let pods = node.lay_out(["a", "b"].map(|name| node.pod(name, &[&scratch])));
    pods.iter().for_each(|pod| node.delete_pod(pod));
    node.driver.stop();
    node.guard("repair", &[]);
    node.wait_kinds(&["driver-missing", "orphan-mount", "orphan-mount"]);
    node.driver.restart();
    node.wait_clean();
}

#[test]
fn a_node_is_released_once_only_its_daemons_own_volumes_are_left() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.guard("manage", &[]);
    let (db, daemon) = (
        node.run_pod("db", &[&node.ext4_claim("data")]),
        node.run_pod("daemon", &[&node.inline("keys", "dir")]),
    );
    [&db, &daemon].into_iter().for_each(|pod| node.wait_ready(pod));
    let wait = |condition, timeout| {
        node.cli(&["wait", "--node", "--for", condition, "--timeout", timeout])
    };
    assert!(
        wait("released", "50ms").stderr.contains("pod default/db still needs claim default/data")
    );
    assert_eq!(wait("ready", "1s").code, 2);
    node.delete_pod(&db);
    assert_eq!(wait("released", "60s").code, 0);
    assert_eq!(node.root_mounts().len(), 1);
}

#[test]
fn a_pod_that_finished_before_the_agent_came_waits_for_nothing() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.run_pod("done", &[&node.claim("data")]);
    node.kube().patch_status("Pod", "done", json!({"phase": "Succeeded"}));
    node.guard("observe", &[]);
    node.outlast_grace();
    assert_eq!(node.status()["pods"][0]["volumes"], json!([{"name": "data", "state": "released"}]));
    node.wait_kinds(&[]);
}

#[test]
fn an_unmount_that_never_returns_is_named_as_what_holds_up_a_teardown() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (target, fuse, pods) = (node.target(&db, &data), node.path("fuse"), node.root.join("pods"));
    node.guard("observe", &["--mount-events", "ebpf"]);
    let mut daemon = node.fuse(&fuse);
    daemon.signal(Signal::SIGSTOP);
    // In this caller's own namespace, the way to the target leads through the paused filesystem.
    thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount::change(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        nix::mount::mount(Some(&fuse), &pods, None::<&str>, MsFlags::MS_BIND, None::<&str>)
            .unwrap();
        nix::mount::umount(&target)
    });
    node.wait_event_of(&["--kind", "in-flight"]);
    node.kube().delete("Pod", "db");
    node.set_running(&db, false);
    node.wait_mention("stuck-teardown", format!("(pid {}) has not returned", std::process::id()));
}
