//! Each field that kubelet passes, from the objects in a cluster to the driver's journal.

use std::{fs, io::ErrorKind};

use mountwarden_test_node::{Code, Fault, Method::*, Node, Value, json, mount, until, write_file};

use crate::support::{Extras, text};

const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";

fn modes(mode: &str) -> Value {
    json!({"spec": {"accessModes": [mode]}})
}

#[test]
fn stage_and_publish_carry_the_volumes_fields_their_own_secrets_and_the_pods_names() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"podInfoOnMount": true}));
    node.start(&[]);
    let csi = json!({
        "fsType": "ext4",
        "volumeAttributes": {"size": "8Mi", "tier": "gold"},
        "nodeStageSecretRef": node.secret("stage", "for staging"),
        "nodePublishSecretRef": node.secret("publish", "for publishing"),
    });
    let spec = json!({"csi": csi, "mountOptions": ["noatime", "nodev"]});
    let mut data = node.claim_with("data", json!({}), spec);
    data.entry["persistentVolumeClaim"]["readOnly"] = json!(true);
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);

    let [stage, publish] = [Stage, Publish].map(|m| node.requests(m, &data.handle).remove(0));
    for (sent, phrase) in [(&stage, "for staging"), (&publish, "for publishing")] {
        assert_eq!(json!(sent.secrets), json!({"phrase": phrase}));
        assert_eq!(json!([sent.fs_type, sent.mount_flags]), json!(["ext4", ["noatime", "nodev"]]));
        assert_eq!(sent.staging, node.stage(&data));
    }
    assert_eq!(json!(stage.volume_context), csi["volumeAttributes"]);
    let context = json!({
        "size": "8Mi",
        "tier": "gold",
        "csi.storage.k8s.io/ephemeral": "false",
        "csi.storage.k8s.io/pod.name": "db",
        "csi.storage.k8s.io/pod.namespace": node.namespace(),
        "csi.storage.k8s.io/pod.uid": db.uid,
        "csi.storage.k8s.io/serviceAccount.name": "default",
    });
    assert_eq!(json!(publish.volume_context), context);
    assert!(publish.read_only && publish.target == node.target(&db, &data));
    let refused = fs::write(publish.target.join("table"), "rows").unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
}

#[test]
fn a_missing_secret_holds_up_its_call_until_it_is_made_and_teardown_needs_none() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let csi = json!({"nodeStageSecretRef": {"name": "late", "namespace": node.namespace()}});
    let data = node.dir_claim("data", json!({}), csi);
    let db = node.run_pod("db", &[&data]);
    node.wait_event(&db, "late");
    assert_eq!(node.driver.calls(), []);
    node.secret("late", "open sesame");
    node.wait_ready(&db);

    let reads = node.kube().proxy().count("GET", "/secrets/");
    node.delete("Secret", "late");
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.kube().proxy().count("GET", "/secrets/"), reads);
}

#[test]
fn access_modes_are_told_as_finely_as_the_driver_can_hear() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let all = ["ReadWriteOnce", "ReadWriteOncePod", "ReadOnlyMany", "ReadWriteMany"];
    let told = |node: &Node, name: &str| {
        let claim = |mode: &str| format!("{name}-{}", mode.to_lowercase());
        let volumes = all.map(|mode| node.dir_claim(&claim(mode), modes(mode), json!({})));
        node.wait_ready(&node.run_pod(name, &volumes.each_ref()));
        volumes.map(|volume| node.requests(Publish, &volume.handle).remove(0).access_mode)
    };
    let (reader, many) = ("MULTI_NODE_READER_ONLY", "MULTI_NODE_MULTI_WRITER");
    let fine = ["SINGLE_NODE_MULTI_WRITER", "SINGLE_NODE_SINGLE_WRITER", reader, many];
    assert_eq!(told(&node, "fine"), fine);
    node.restart_driver_with(&["none"]);
    assert_eq!(told(&node, "coarse"), ["SINGLE_NODE_WRITER", "SINGLE_NODE_WRITER", reader, many]);
}

#[test]
fn a_read_write_once_pod_volume_goes_to_a_second_pod_only_after_the_first_has_let_go() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let data = node.dir_claim("data", modes("ReadWriteOncePod"), json!({}));
    let first = node.run_pod("first", &[&data]);
    node.wait_ready(&first);
    let second = node.run_pod("second", &[&data]);
    node.wait_reason(&second, "ReadWriteOncePod");
    node.wait_event(&second, "ReadWriteOncePod");
    node.start(&[]);
    node.wait_ready(&first);
    node.wait_reason(&second, "ReadWriteOncePod");
    node.delete_pod(&first);
    node.wait_ready(&second);
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Unpublish, Publish]);
}

#[test]
fn a_token_is_bound_to_its_pod_and_audience_and_is_reused_by_republishing() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"tokenRequests": [{"audience": "vault"}], "requiresRepublish": true}));
    node.start(&["--republish-interval=100ms"]);
    let db = node.run_pod("db", &[&node.claim("data")]);
    let sent = node.driver.wait_ended(Publish, 3).remove(2).request;
    let tokens: Value = serde_json::from_str(&sent.volume_context[TOKENS]).unwrap();
    assert!(!text(&tokens["vault"]["expirationTimestamp"]).is_empty() && sent.secrets.is_empty());

    let review = json!({"spec": {"token": tokens["vault"]["token"], "audiences": ["vault"]}});
    let path = "/apis/authentication.k8s.io/v1/tokenreviews";
    let (_, verdict) = node.kube().cluster().request("POST", path, Some(&review));
    let bound_to = &verdict["status"]["user"]["extra"]["authentication.kubernetes.io/pod-uid"];
    assert_eq!(bound_to, &json!([db.uid]));
    let requests = node.kube().proxy().requests().into_iter();
    assert_eq!(requests.filter(|r| r.mentions("/token") && r.status == Some(201)).count(), 1);
}

#[test]
fn republishing_brings_a_rotated_secret_and_one_that_fails_takes_nothing_away() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"requiresRepublish": true}));
    node.start(&["--republish-interval=100ms"]);
    let csi = json!({"nodePublishSecretRef": node.secret("login", "the first")});
    let data = node.dir_claim("data", json!({}), csi);
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let target = node.target(&db, &data);
    fs::write(target.join("table"), "rows").unwrap();
    let ids = mount::ids(&target);

    node.driver.inject(Fault::error(Publish, Code::Internal));
    node.wait_event(&db, "an injected fault");
    let status = node.pod_status(&db);
    assert_eq!((&status["ready"], text(&status["volumes"][0]["state"])), (&json!(true), "mounted"));
    assert!(target.with_file_name("vol_data.json").exists());
    node.secret("login", "the second");
    node.driver.clear();
    until("the new secret is published", || {
        let last = node.driver.wait_ended(Publish, 1).pop().unwrap();
        last.code == Some(Code::Ok) && last.request.secrets["phrase"] == "the second"
    });
    assert_eq!(mount::ids(&target), ids);
    assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");
    assert_eq!((node.driver.calls_of(Stage).len(), node.driver.calls_of(Unpublish).len()), (1, 0));
    node.delete_pod(&db);
    node.wait_clean();
}

/// The agent is shown a stand-in for selinuxfs, so this reaches the driver, and not the kernel.
#[test]
fn an_selinux_context_is_sent_only_on_a_node_that_has_selinux() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"seLinuxMount": true}));
    mount::tmpfs("/sys/fs".as_ref());
    let flags = |node: &mut Node, name: &str| {
        node.start(&[]);
        let data = node.dir_claim(name, modes("ReadWriteOncePod"), json!({}));
        let spec = json!({"securityContext": {"seLinuxOptions": {"level": "s0:c1,c2"}}});
        let pod = node.pod_with(name, &[&data], spec);
        node.wait_ready(&pod);
        let record = node.target(&pod, &data).with_file_name("vol_data.json");
        let record: Value = serde_json::from_slice(&fs::read(record).unwrap()).unwrap();
        let [stage, publish] =
            [Stage, Publish].map(|method| node.requests(method, &data.handle).remove(0));
        assert_eq!(stage.mount_flags, publish.mount_flags);
        json!([publish.mount_flags, record["seLinuxMountContext"]])
    };
    assert_eq!(flags(&mut node, "off"), json!([[], null]));
    write_file("/sys/fs/selinux/enforce", "1");
    let label = "system_u:object_r:container_file_t:s0:c1,c2";
    assert_eq!(flags(&mut node, "on"), json!([[format!("context=\"{label}\"")], label]));
}
