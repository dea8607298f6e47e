//! A set-up or teardown that is stuck, and what the finding says of its cause.

use std::os::unix::net::UnixListener;

use super::*;

fn finish(node: &Node, pod: &Pod) {
    node.set_running(pod, false);
    node.apply(
        json!({"kind": "Pod", "metadata": {"name": pod.name}, "status": {"phase": "Succeeded"}}),
    );
}

/// Starts an observer beside a pod for whose volume kubelet has reported this error.
fn observe_failed_mount(node: &mut Node, volume: &Volume, error: &str) {
    let db = node.run_pod("db", &[volume]);
    node.apply(json!({
        "kind": "Event",
        "metadata": {"name": "db.1"},
        "involvedObject": {"kind": "Pod", "namespace": db.namespace, "name": "db", "uid": db.uid},
        "type": "Warning",
        "reason": "FailedMount",
        "message": error,
    }));
    node.kubeconfig = Some(node.kube().cluster().admin_kubeconfig());
    node.guard("observe", &[]);
}

#[test]
fn a_mount_inside_an_empty_dir_is_named_once_its_pod_has_ended_and_after_it_has_gone() {
    let Some(mut node) = Node::with_manifests() else { return };
    let pod = node.run_pod("launcher", &[]);
    node.set_running(&pod, true);
    let inside = node.pod_dir(&pod).join("volumes/kubernetes.io~empty-dir/hotplug/disk");
    mount::bind(&node.path("volume"), &inside);
    node.guard("repair", &[]);
    assert_calm(&node);
    finish(&node, &pod);
    assert_eq!(node.wait_finding("stuck-teardown")["path"], inside.to_str().unwrap());
    node.delete_pod(&pod);
    assert_eq!(node.wait_finding("orphan-mount")["path"], inside.to_str().unwrap());
    node.wait_mention("orphan-record", format!("still mounted at {}", inside.display()));
    mount::umount(&inside);
    mountwarden_test_node::until("the directory is cleared", || !node.pod_dir(&pod).exists());
}

#[test]
fn a_bind_of_a_stage_outside_the_root_is_named_once_it_outlives_the_stage() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = on_disk(&node, 16, "mkfs.ext4 -q {}", "rw");
    let outside = node.path("containerized-mounter");
    mount::bind(&node.stage(&data), &outside);
    node.guard("observe", &[]);
    assert_calm(&node);
    node.delete_pod(&db);
    [node.target(&db, &data), node.stage(&data)].iter().for_each(|path| mount::umount(path));
    assert_eq!(node.wait_mention("pinned-mount", &outside)["handle"], "vol-data");
}

#[test]
fn a_stuck_teardown_names_a_subpath_bind_and_a_driver_that_may_have_left_the_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let subpath = node.pod_dir(&db).join("volume-subpaths").join(&data.dir).join("main/0");
    let _daemon = node.fuse(&subpath);
    node.set_mood(nix::libc::ENOENT);
    finish(&node, &db);
    node.guard("observe", &[]);
    node.wait_mention("stuck-teardown", &subpath);
    node.wait_mention("stuck-teardown", "NodeUnpublishVolume with OK");
}

#[test]
fn a_driver_that_misses_a_staging_path_which_the_host_has_is_said_not_to_see_it() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let stage = node.stage(&data);
    node.write_stage_record(&stage, &data);
    let error = format!("MountDevice failed: stat {}: no such file or directory", stage.display());
    observe_failed_mount(&mut node, &data, &error);
    node.wait_mention("stuck-volume", "the driver can't see the host's path");
}

#[test]
fn a_stuck_volume_names_the_multipath_device_that_has_claimed_its_disk() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, elsewhere) = (node.claim("data"), node.path("elsewhere"));
    mount_disk(&node, &elsewhere, 16, "mkfs.ext4 -q {}", "rw");
    let disk = device_at(&elsewhere);
    // Device-mapper takes a kernel module, so its entry in sysfs is laid out by hand.
    run(&format!(
        "cd /sys/class/block/{disk}; mount -t tmpfs none holders
         mkdir -p holders/dm-0/dm; echo mpatha >holders/dm-0/dm/name"
    ));
    let error = format!("MountDevice failed: /dev/{disk} already mounted or mount point busy.");
    observe_failed_mount(&mut node, &data, &error);
    node.wait_mention("stuck-volume", format!("{disk} is held by dm-0 (mpatha)"));
}

#[test]
fn status_says_why_a_driver_that_runs_is_not_registered() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.guard("observe", &[]);
    let socket = node.root.join("plugins_registry/broken.sock");
    fs::create_dir_all(socket.parent().unwrap()).unwrap();
    drop(UnixListener::bind(&socket).unwrap());
    node.wait_status("the socket is named", |status| {
        status["blindSpots"].to_string().contains("broken.sock can't be registered")
    });
}

#[test]
fn a_holder_in_another_namespace_holds_the_repair_as_it_does_for_an_agent_in_a_pod() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let script = format!("cd {}; echo started; exec sleep 1000", node.target(&db, &data).display());
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation", "unchanged", "sh", "-ec", &script]);
    let holder = mountwarden_test_node::Process::spawn(&mut command, &node.path("holder.log"));
    mountwarden_test_node::until("the holder is in place", || holder.log().contains("started"));
    node.delete_pod(&db);
    node.guard("observe", &[]);
    node.wait_mention("orphan-mount", "a process holds the mount");
}
