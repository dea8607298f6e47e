//! Every kind of volume, with every kind of driver.

use std::{fs, os::unix::fs::FileTypeExt};

use mountwarden_test_node::{Method::*, Node, Volume, is_mounted, json, mount, until, write_file};

use crate::support::{Extras, loops_below, read_device, text, write_device};

#[test]
fn a_generic_ephemeral_volume_is_served_only_from_a_claim_that_its_pod_owns() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let claim = node.claim("db-scratch");
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let entry = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
    let volume = Volume { name: "scratch".into(), entry, ..claim };
    let own = |uid: &str| {
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "db", "uid": uid, "controller": true});
        let patch = json!({"metadata": {"ownerReferences": [owner]}});
        node.kube().patch("PersistentVolumeClaim", "db-scratch", patch);
    };
    own("an-earlier-pod");
    let db = node.run_pod("db", &[&volume]);
    node.wait_reason(&db, "was not made for this pod");
    node.wait_event(&db, "was not made for this pod");
    assert_eq!(node.driver.calls(), []);

    own(&db.uid);
    node.wait_ready(&db);
    assert!(is_mounted(node.target(&db, &volume)));
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&volume.handle), [Stage, Publish, Unpublish, Unstage]);
}

#[test]
fn an_inline_volume_is_never_staged_outlasts_a_restart_and_ends_with_its_pod() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"podInfoOnMount": true, "attachRequired": true}));
    node.start(&[]);
    let mut volume = node.inline("scratch", "dir");
    node.secret("inline", "open sesame");
    volume.entry["csi"]["nodePublishSecretRef"] = json!({"name": "inline"});
    let db = node.run_pod("db", &[&volume]);
    node.wait_ready(&db);
    let (handle, file) = (volume.handle_in(&db), node.target(&db, &volume).join("table"));
    fs::write(&file, "rows").unwrap();
    let sent = &node.requests(Publish, &handle)[0];
    assert_eq!(sent.volume_context["csi.storage.k8s.io/ephemeral"], "true");
    assert_eq!(sent.secrets["phrase"], "open sesame");
    assert!(sent.staging.as_os_str().is_empty() && node.kube().volumes_in_use().is_empty());

    node.start(&[]);
    node.wait_ready(&db);
    assert_eq!(fs::read_to_string(&file).unwrap(), "rows");
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&handle), [Publish, Unpublish]);
    assert!(!node.driver.has_volume(&handle));
}

#[test]
fn a_raw_device_is_mapped_held_and_linked_for_each_pod_across_restarts() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let raw = node.block_claim("raw");
    let [a, b] = ["a", "b"].map(|name| node.device_pod(name, &raw));
    let devices = node.root.join("plugins/kubernetes.io/csi/volumeDevices");
    let map = |uid: &str| devices.join(&raw.dir).join("dev").join(uid);
    for pod in [&a, &b] {
        node.wait_ready(pod);
        let link = node.device_link(pod, &raw);
        let published = devices.join("publish").join(&raw.dir).join(&pod.uid);
        assert_eq!(fs::read_link(&link).unwrap(), published);
        assert!(fs::metadata(&link).unwrap().file_type().is_block_device());
        assert!(is_mounted(map(&pod.uid)) && loops_below(&node.root).contains(&map(&pod.uid)));
        assert_eq!(node.pod_status(pod)["volumes"][0]["path"], json!(link));
    }
    let sent = &node.requests(Publish, &raw.handle)[0];
    assert!(sent.block && sent.staging == devices.join("staging").join(&raw.dir));
    write_device(&node.device_link(&a, &raw), b"rows");

    node.kill();
    node.delete_pod(&a);
    node.start(&[]);
    until("the first pod's directory goes", || !node.pod_dir(&a).exists());
    node.wait_ready(&b);
    assert_eq!(loops_below(&node.root), [map(&b.uid)]);
    assert_eq!(mount::ids(&map(&b.uid)).len(), 1);
    assert_eq!(&read_device(&node.device_link(&b, &raw)), b"rows");

    node.delete_pod(&b);
    node.wait_clean();
    until("every loop device goes", || loops_below(&node.path("")).is_empty());
    // A device's stage shows in no mount table, so a restart repeats it, as kubelet's does.
    let mut calls = node.driver.successes(&raw.handle);
    calls.retain(|&method| method != Stage);
    assert_eq!(calls, [Publish, Publish, Unpublish, Unpublish, Unstage]);
}

#[test]
fn drivers_that_stage_nowhere_below_the_path_or_not_at_all_keep_data_and_leave_nothing() {
    for staging in ["off", "below", "nothing"] {
        let Some(mut node) = Node::with_manifests() else { return };
        node.change_driver(|driver| driver.flag(format!("--staging={staging}")));
        node.start(&[]);
        let (data, raw) = (node.claim("data"), node.block_claim("raw"));
        let (db, disk) = (node.run_pod("db", &[&data]), node.device_pod("disk", &raw));
        node.wait_ready(&db);
        node.wait_ready(&disk);
        fs::write(node.target(&db, &data).join("table"), staging).unwrap();
        assert!(!is_mounted(node.stage(&data)));
        let sent = &node.requests(Publish, &data.handle)[0];
        assert_eq!(sent.staging.as_os_str().is_empty(), staging == "off");

        node.start(&[]);
        let reader = node.run_pod("reader", &[&data]);
        node.wait_ready(&reader);
        assert_eq!(fs::read_to_string(node.target(&reader, &data).join("table")).unwrap(), staging);
        assert_eq!(node.status()["findings"], json!([]), "{staging}");
        [db, disk, reader].iter().for_each(|pod| node.delete_pod(pod));
        node.wait_clean();
        let unstaged = node.driver.successes(&data.handle).last() == Some(&Unstage);
        assert_eq!(unstaged, staging != "off");
        assert!(node.rescued().is_empty());
    }
}

#[test]
fn a_claim_named_twice_is_published_once() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let mut again = Volume { name: "again".into(), ..data.clone() };
    again.entry["name"] = json!("again");
    let db = node.run_pod("db", &[&data, &again]);
    node.wait_ready(&db);
    let status = node.pod_status(&db);
    for volume in [&status["volumes"][0], &status["volumes"][1]] {
        assert_eq!(volume["state"], "mounted");
        assert_eq!(volume["path"], json!(node.target(&db, &data)));
    }
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Unpublish, Unstage]);
}

#[test]
fn two_volumes_with_one_handle_share_a_stage_until_the_last_has_gone() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let [one, two] =
        ["one", "two"].map(|name| node.dir_claim(name, json!({}), json!({"volumeHandle": "same"})));
    let (both, other) = (node.run_pod("both", &[&one, &two]), node.run_pod("other", &[&two]));
    node.wait_ready(&both);
    node.wait_ready(&other);
    fs::write(node.target(&both, &one).join("table"), "rows").unwrap();
    assert!(node.target(&both, &two).join("table").exists());
    node.delete_pod(&both);
    node.wait_released(&both);
    node.settle();
    assert!(node.stage(&one).join("table").exists());
    node.delete_pod(&other);
    node.wait_clean();
    let calls = [Stage, Publish, Publish, Publish, Unpublish, Unpublish, Unpublish, Unstage];
    assert_eq!(node.driver.successes("same"), calls);
    assert!(node.driver.calls().iter().all(|call| !call.overlapped));
}

#[test]
fn a_volume_staged_at_the_legacy_path_serves_its_twin_and_is_unstaged_there() {
    let Some(mut node) = Node::with_manifests() else { return };
    let [old, new] =
        ["old", "new"].map(|name| node.dir_claim(name, json!({}), json!({"volumeHandle": "same"})));
    let first = node.run_pod("first", &[&old]);
    node.start(&[]);
    node.wait_ready(&first);
    fs::write(node.target(&first, &old).join("table"), "rows").unwrap();
    node.kill();
    let (stage, legacy) = (node.stage(&old), node.legacy_stage(&old));
    node.write_stage_record(&legacy, &old);
    mount::bind(&stage, &legacy);
    mount::umount(&stage);
    fs::remove_dir(&stage).unwrap();
    fs::remove_file(stage.with_file_name("vol_data.json")).unwrap();
    fs::remove_dir(stage.parent().unwrap()).unwrap();

    node.start(&[]);
    let second = node.run_pod("second", &[&new]);
    node.wait_ready(&second);
    node.delete_pod(&first);
    node.wait_released(&first);
    node.settle();
    assert!(is_mounted(&legacy) && node.target(&second, &new).join("table").exists());
    node.delete_pod(&second);
    node.wait_clean();
    assert!(node.requests(Unstage, "same").iter().any(|request| request.staging == legacy));
}

#[test]
fn volumes_of_other_plugins_are_listed_left_alone_and_block_nothing() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let ceph = json!({"csi": null, "cephfs": {"monitors": ["files.example"]}});
    let share = node.claim_with("share", json!({}), ceph);
    let entry = json!({"name": "cache", "emptyDir": {}});
    let cache = Volume { name: "cache".into(), dir: "cache".into(), handle: String::new(), entry };
    let db = node.run_pod("db", &[&cache, &share, &data]);
    node.wait_ready(&db);
    let volumes = node.pod_status(&db)["volumes"].as_array().cloned().unwrap();
    let mut states = Vec::from_iter(volumes.iter().map(|v| (text(&v["name"]), text(&v["state"]))));
    states.sort();
    assert_eq!(states, [("cache", "unmanaged"), ("data", "mounted"), ("share", "unmanaged")]);

    let cached = node.pod_dir(&db).join("volumes/kubernetes.io~empty-dir/cache/file");
    let shared = node.pod_dir(&db).join("volumes/kubernetes.io~cephfs").join(&share.dir);
    let bind = node.pod_dir(&db).join("volume-subpaths").join(&share.dir).join("main/1");
    write_file(&cached, "kept");
    mount::tmpfs(&shared);
    mount::bind(&shared.join("sub"), &bind);
    node.start(&[]);
    node.delete_pod(&db);
    node.wait_released(&db);
    until("the claim is unstaged", || node.driver.successes(&data.handle).contains(&Unstage));
    node.settle();
    assert_eq!(fs::read_to_string(cached).unwrap(), "kept");
    assert!(is_mounted(shared) && is_mounted(bind));
}
