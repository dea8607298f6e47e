//! A CSI volume's mounts go wrong under a pod that runs.

use std::{fs, process::Command};

use mountwarden_test_driver::Options;
use mountwarden_test_node::{Method, Node, is_mounted, json, mount, record_of, until, write_file};
use nix::mount::MsFlags;

#[test]
fn an_unmount_names_its_process_and_what_is_then_written_is_never_covered() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    node.guard("observe", &["--mount-events", "ebpf", "--grace", "1h"]);
    node.wait_ready(&db);
    let mut umount = Command::new("umount").arg(&target).spawn().unwrap();
    assert!(umount.wait().unwrap().success());

    let lost = node.wait_finding("missing-mount");
    assert_eq!(
        (&lost["cause"]["comm"], &lost["cause"]["pid"]),
        (&json!("umount"), &json!(umount.id()))
    );
    assert_eq!(lost["pod"]["name"], "db");
    assert_eq!(lost["claim"], format!("{}/data", node.namespace()));
    assert_eq!(lost["driver"], node.driver.name());
    assert_eq!(lost["repair"]["remedy"], "republish");
    assert!(lost["advice"].as_str().unwrap().contains("Bidirectional"));

    write_file(target.join("table"), "rows");
    node.wait_mention("stray-data", "containers that use it are main");
    node.guard("repair", &["--allow", "republish"]);
    let again = node.wait_mention("missing-mount", "would be covered");
    assert_eq!((&again["id"], &again["cause"]), (&lost["id"], &lost["cause"]));
    assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");

    fs::remove_file(target.join("table")).unwrap();
    until("it is mounted again", || is_mounted(&target));
    node.wait_kinds(&[]);
    until("an Event tells of it", || {
        node.kube().list("Event").iter().any(|it| it["reason"] == "Repaired")
    });
}

#[test]
fn after_a_reboot_a_republish_stages_first_and_only_when_it_is_allowed() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.ext4_claim("data");
    let db = node.lay_out_db(&data);
    let (stage, target) = (node.stage(&data), node.target(&db, &data));
    write_file(target.join("table"), "rows");
    [&target, &stage].into_iter().for_each(|path| mount::umount(path));

    node.guard("repair", &[]);
    node.wait_mention("missing-mount", "--allow republish");
    node.outlast_grace();
    assert_eq!(node.driver.successes(&data.handle), [Method::Stage, Method::Publish]);
    node.guard("repair", &["--allow", "republish"]);
    node.wait_ready(&db);
    assert_eq!(node.driver.successes(&data.handle)[2..], [Method::Stage, Method::Publish]);
    assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");
}

#[test]
fn a_global_mount_that_went_while_the_agent_was_away_is_missed_and_staged_again() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    node.lay_out_db(&data);
    node.guard("observe", &[]);
    until("the stage is remembered", || node.state_dir().join("stages.json").exists());
    node.kill();
    mount::umount(&node.stage(&data));
    node.guard("observe", &[]);
    node.wait_kinds(&["missing-stage"]);
    node.guard("repair", &["--allow", "republish"]);
    until("it is staged again", || is_mounted(node.stage(&data)));
    node.wait_kinds(&[]);
}

#[test]
fn a_bind_of_the_bare_stage_gets_its_last_pod_evicted_once_its_files_are_safe() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let mut owned = node.pod("owned", &[&data]);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "uid": "1", "controller": true});
    owned["metadata"]["ownerReferences"] = json!([owner]);
    let [owned, lone] = node.lay_out([owned, node.pod("lone", &[&data])]);
    let (stage, targets) = (node.stage(&data), [&owned, &lone].map(|pod| node.target(pod, &data)));
    targets.iter().chain([&stage]).for_each(|path| mount::umount(path));
    targets.iter().for_each(|target| mount::bind(&stage, target));
    write_file(targets[0].join("table"), "rows");

    node.guard("repair", &["--allow", "evict"]);
    let ending =
        |name| node.kube().get("Pod", name).unwrap()["metadata"]["deletionTimestamp"].is_string();
    node.wait_mention("wrong-device", "lone shares the broken global mount");
    assert_eq!(
        node.wait_mention("wrong-device", "no controller would replace")["pod"]["name"],
        "lone"
    );
    assert!(!ending("lone") && !ending("owned"));

    // Once it is the stage's only pod, kubelet will stage the volume anew for its replacement.
    mount::umount(&targets[1]);
    node.delete_pod(&lone);
    node.wait_mention("wrong-device", "still holds");
    assert!(!ending("owned"));
    fs::rename(stage.join("table"), node.path("table")).unwrap();
    until("the pod is evicted", || ending("owned"));
}

#[test]
fn a_pod_is_not_evicted_while_files_lie_beneath_one_of_its_mounts() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, logs) = (node.claim("data"), node.claim("logs"));
    let mut db = node.pod("db", &[&data, &logs]);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "uid": "1", "controller": true});
    db["metadata"]["ownerReferences"] = json!([owner]);
    let [db] = node.lay_out([db]);
    [&data, &logs].into_iter().for_each(|volume| mount::umount(&node.target(&db, volume)));
    write_file(node.target(&db, &logs).join("buried"), "lines");
    mount::bind(&node.stage(&logs), &node.target(&db, &logs));

    node.guard("repair", &["--allow", "evict"]);
    node.wait_mention("stray-data", "buried");
    node.wait_mention("missing-mount", "move them first");
    assert!(node.kube().get("Pod", "db").unwrap()["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn an_empty_record_is_restored_only_where_its_content_is_known() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, scratch) = (node.claim("data"), node.inline("scratch", "dir"));
    let [db, gone] = node.lay_out([node.pod("db", &[&data]), node.pod("gone", &[&scratch])]);
    let records = [node.target(&db, &data), node.target(&gone, &scratch)].map(|it| record_of(&it));
    let whole = fs::read_to_string(&records[0]).unwrap();
    records.iter().for_each(|record| fs::write(record, "").unwrap());
    node.kube().delete("Pod", "db");
    node.delete_pod(&gone);

    node.guard("repair", &[]);
    until("the record is back", || fs::read_to_string(&records[0]).unwrap() == whole);
    assert!(node.wait_mention("bad-record", &records[1])["repair"].is_null());
    node.outlast_grace();
    assert_eq!(fs::read(&records[1]).unwrap(), b"");
    assert!(is_mounted(node.target(&gone, &scratch)) && is_mounted(node.target(&db, &data)));
}

#[test]
fn a_filesystem_that_turns_read_only_is_a_finding_only_under_a_pod_that_writes() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.ext4_claim("data");
    let mut reader = node.pod("reader", &[&data]);
    reader["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    node.lay_out([node.pod("writer", &[&data]), reader]);
    node.guard("observe", &[]);
    node.outlast_grace();
    node.wait_kinds(&[]);
    mount::change(&node.stage(&data), MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY);
    assert_eq!(node.wait_finding("read-only")["pod"]["name"], "writer");
    node.wait_kinds(&["read-only"]);
}

#[test]
fn a_pile_that_doubles_is_one_finding_and_the_limit_is_seen_coming() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    // The real limit is the whole machine's.
    let (limit, none) = (node.path("mount-max"), None::<&str>);
    write_file(&limit, "1000\n");
    nix::mount::mount(Some(&limit), "/proc/sys/fs/mount-max", none, MsFlags::MS_BIND, none)
        .unwrap();
    node.guard("observe", &["--mount-events", "ebpf"]);
    node.wait_ready(&db);
    node.wait_kinds(&[]);

    let target = node.target(&db, &data);
    mount::change(&target, MsFlags::MS_PRIVATE);
    mount::change(&target, MsFlags::MS_SHARED);
    (0..8).for_each(|_| mount::bind(&target, &target));
    let pile = node.wait_mention("stacked-mount", "256 deep");
    assert_eq!(pile["cause"]["pid"], std::process::id());
    node.wait_mention("mount-limit", "fs.mount-max is 1000");
    node.wait_kinds(&["mount-limit", "stacked-mount"]);
}

#[test]
fn what_kubelet_unmounts_for_a_pod_whose_processes_have_ended_is_no_loss() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let [ended, live] = node.lay_out(["ended", "live"].map(|name| node.pod(name, &[&data])));
    for (pod, populated) in [(&ended, 0), (&live, 1)] {
        let events = node.cgroup_root().join(format!("kubepods/pod{}/cgroup.events", pod.uid));
        write_file(events, format!("populated {populated}\n"));
    }
    node.guard("observe", &["--grace", "1h"]);
    node.wait_ready(&ended);
    [&ended, &live].into_iter().for_each(|pod| mount::umount(&node.target(pod, &data)));
    node.wait_mention("missing-mount", &live.uid);
    assert_eq!(node.findings().len(), 1);
}

#[test]
fn layouts_that_only_look_odd_are_no_findings() {
    for odd in [Options::staging_below, Options::staging_mounts_nothing, Options::no_staging] {
        let Some(mut node) = Node::with_manifests() else { return };
        node.driver.stop();
        mount::bind(&node.root, &node.root);
        node.change_driver(odd);
        let data = node.claim("data");
        let mut twice = data.clone();
        (twice.name, twice.entry["name"]) = ("again".into(), "again".into());
        node.lay_out([node.pod("db", &[&data, &twice])]);
        fs::create_dir_all(node.stage(&node.claim("lingering"))).unwrap();
        node.guard("repair", &["--allow", "republish,unstage,evict"]);
        node.outlast_grace();
        assert_eq!(json!(node.findings()), json!([]));
        assert_eq!(node.check(&["--manifests", node.manifests().to_str().unwrap()]).code, 0);
    }
}
