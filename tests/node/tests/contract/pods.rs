//! A pod's life, its subPaths, and what its Events say.

use std::{fs, process::Command};

use mountwarden_test_node::{
    Code, Fault, Method::*, Node, Outcome, is_mounted, json, mount, until, write_file,
};
use mountwarden_test_rig::tools;
use nix::mount::{MsFlags, mount};

use crate::support::Extras;

#[test]
fn a_terminating_pod_keeps_its_volumes_until_its_containers_stop_and_is_not_deleted() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.set_running(&db, true);
    node.kube().delete("Pod", "db");
    for _ in ["before a restart", "after it"] {
        node.settle();
        assert_eq!(node.driver.successes(&data.handle), [Stage, Publish]);
        node.start(&[]);
    }
    node.set_running(&db, false);
    node.wait_clean();
    assert!(node.kube().get("Pod", "db").is_some());
    assert_eq!(node.kube().proxy().count("DELETE", ""), 0);
}

#[test]
fn finished_pods_release_their_volumes_and_a_force_deleted_one_once_its_processes_end() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let [done, failed, forced] = ["done", "failed", "forced"].map(|n| node.run_pod(n, &[&data]));
    for pod in [&done, &failed, &forced] {
        node.wait_ready(pod);
        node.set_running(pod, true);
    }
    let events = node.cgroup_root().join(format!("kubepods/pod{}/cgroup.events", forced.uid));
    write_file(&events, "populated 1\n");
    node.delete_pod(&forced);
    let stopped = json!([{"name": "main", "image": "pause", "state": {"terminated": {}}}]);
    for (pod, phase) in [(&done, "Succeeded"), (&failed, "Failed")] {
        let status = json!({"phase": phase, "containerStatuses": stopped});
        node.kube().patch_status("Pod", &pod.name, status);
        node.wait_released(pod);
    }
    node.wait_reason(&forced, "still run");
    assert!(is_mounted(node.target(&forced, &data)));
    write_file(&events, "populated 0\n");
    node.wait_clean();
}

#[test]
fn a_new_pod_with_an_old_name_gets_volumes_of_its_own() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let (data, scratch) = (node.claim("data"), node.inline("scratch", "dir"));
    let old = node.run_pod("db", &[&data, &scratch]);
    node.wait_ready(&old);
    for volume in [&data, &scratch] {
        fs::write(node.target(&old, volume).join("table"), "rows").unwrap();
    }
    node.kube().proxy().outage();
    node.delete_pod(&old);
    let new = node.run_pod("db", &[&data, &scratch]);
    node.kube().proxy().clear();
    node.wait_status("the new pod is ready", |_| node.pod_status(&new)["ready"] == true);
    until("the old pod's directory goes", || !node.pod_dir(&old).exists());
    assert!(node.target(&new, &data).join("table").exists());
    assert_eq!(fs::read_dir(node.target(&new, &scratch)).unwrap().count(), 0);
}

#[test]
fn a_pod_that_comes_before_its_claim_starts_once_that_is_bound() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let db = node.create_pod(node.kube().pod("db", &["data"]));
    node.wait_reason(&db, "does not exist");
    node.kube().pending_claim("data", &json!({}));
    node.wait_reason(&db, "is not bound");
    node.wait_event(&db, "is not bound");
    let attributes = json!({"backing": "dir"});
    let csi = json!({"driver": node.driver.name(), "volumeHandle": "late", "volumeAttributes": attributes});
    node.kube().bind("data", &json!({"csi": csi}));
    node.wait_ready(&db);
    assert_eq!(node.driver.successes("late"), [Stage, Publish]);
}

#[test]
fn not_found_ends_a_teardown_only_where_the_kernel_shows_nothing_mounted() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let refusal = node.driver.inject(Fault::error(Unpublish, Code::NotFound));
    for method in [Unpublish, Unstage] {
        node.driver.inject(Fault::error_after(method, Code::NotFound));
    }
    node.delete_pod(&db);
    node.wait_reason(&db, "still shows a mount");
    assert!(is_mounted(node.target(&db, &data)) && node.driver.calls_of(Unstage).is_empty());
    node.driver.lift(refusal);
    node.wait_clean();
}

#[test]
fn subpath_binds_go_before_their_volume_even_where_stat_fails() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let target = node.target(&db, &data);
    let binds = node.pod_dir(&db).join("volume-subpaths").join(&data.dir).join("main");
    let [dir, file, deleted, dead] = ["0", "1", "2", "3"].map(|index| binds.join(index));
    write_file(target.join("sub/table"), "rows");
    mount::bind(&target.join("sub"), &dir);
    write_file(&file, "");
    mount(Some(&target.join("sub/table")), &file, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .unwrap();
    mount::bind(&target.join("deleted"), &deleted);
    fs::remove_dir(target.join("deleted")).unwrap();
    mount::dead(&dead);
    assert!(fs::metadata(&dead).is_err());

    node.driver.inject(Fault::hang(Unpublish));
    node.delete_pod(&db);
    node.driver.wait_held(Unpublish);
    assert!(is_mounted(&target) && !node.root_mounts().iter().any(|at| at.starts_with(&binds)));
    node.driver.release();
    node.wait_clean();
    let reader = node.run_pod("reader", &[&data]);
    node.wait_ready(&reader);
    assert_eq!(fs::read_to_string(node.target(&reader, &data).join("sub/table")).unwrap(), "rows");
}

#[test]
fn kubectl_describe_gives_each_reason_once() {
    let Some(kubectl) = tools::find("kubectl") else { return };
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let fault = node.driver.inject(Fault::error(Stage, Code::NotFound));
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.driver.wait_ended(Stage, 3);
    node.driver.lift(fault);
    node.wait_ready(&db);
    assert!(is_mounted(node.target(&db, &data)));
    node.driver.inject(Fault::error(Unpublish, Code::Internal));
    node.kube().delete("Pod", "db");
    node.wait_event(&db, "NodeUnpublishVolume");

    let mut describe = Command::new(kubectl);
    describe.args(["describe", "pod", "db", "--namespace", node.namespace(), "--kubeconfig"]);
    describe.arg(node.kube().cluster().admin_kubeconfig()).env("HOME", node.path("home"));
    let shown = Outcome::of(&mut describe).stdout;
    for (reason, message) in [
        ("FailedMount", "vol-data: NodeStageVolume: NotFound: an injected fault"),
        ("FailedUnmount", "NodeUnpublishVolume: Internal: an injected fault"),
    ] {
        let lines = Vec::from_iter(shown.lines().filter(|line| line.contains(message)));
        let [line] = lines[..] else { panic!("{message:?} is not shown once:\n{shown}") };
        assert!(
            ["Warning", reason, "mountwarden"].iter().all(|word| line.contains(word)),
            "{line}"
        );
    }
}
