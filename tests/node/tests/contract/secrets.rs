//! A secret goes to its driver and nowhere else, even when the driver echoes it.

use std::fs;

use mountwarden_test_node::{
    Code, Fault, Method::*, Node, Value, eventually, free_address, json, metrics, tree, until,
};

use crate::support::{Extras, text};

/// Every secret here has this in it.
const MARK: &str = "Zq7Zq7";

/// All that the agent has shown or written.
fn shown(node: &Node, address: &str) -> String {
    let files = [tree(&node.root), tree(&node.state_dir())].concat();
    let contents = files.iter().filter(|file| file.is_file()).flat_map(fs::read_to_string);
    let commands = [&["status"][..], &["status", "-o", "json"], &["mounts", "-o", "json"]];
    let waits = ["ready", "released"].map(|condition| {
        let pod = format!("{}/db", node.namespace());
        format!("{:?}", node.cli(&["wait", &pod, "--for", condition, "--timeout", "0"]))
    });
    let events = json!(node.kube().list("Event")).to_string();
    (contents.chain(commands.map(|args| format!("{:?}", node.cli(args)))))
        .chain(waits)
        .chain([node.log(), events, metrics(address), format!("{files:?}")])
        .collect()
}

#[test]
fn an_echoed_secret_or_token_shows_nowhere_before_or_after_a_restart() {
    let Some(mut node) = Node::with_cluster() else { return };
    let address = free_address();
    let flags = ["--log=trace", "--grace=1ms", "--resize-interval=200ms", "--http-addr", &address];
    node.csi_driver(json!({"tokenRequests": [{"audience": "vault"}]}));
    node.start(&flags);
    let secret = |name: &str| node.secret(name, &format!("{name} {MARK}\"\n{MARK}"));
    let csi = json!({
        "nodeStageSecretRef": secret("stage"),
        "nodePublishSecretRef": secret("publish"),
        "nodeExpandSecretRef": secret("expand"),
        "volumeAttributes": {"backing": "dir"},
    });
    let spec = json!({"csi": csi, "mountOptions": [format!("password={MARK}")]});
    let data = node.claim_with("data", json!({}), spec);
    let faults = [Stage, Publish, Expand, Unpublish, Unstage, Stats]
        .map(|method| node.driver.inject(Fault::echo_secrets(method)));
    let db = node.run_pod("db", &[&data]);
    let check = |node: &Node, part: &str| {
        until(part, || node.log().contains(part));
        let shown = shown(node, &address);
        let tokens = node.requests(Publish, &data.handle).into_iter().map(|sent| {
            let json = &sent.volume_context["csi.storage.k8s.io/serviceAccount.tokens"];
            let tokens: Value = serde_json::from_str(json).unwrap();
            text(&tokens["vault"]["token"]).rsplit('.').next().unwrap()[..16].to_owned()
        });
        for secret in tokens.chain([MARK.to_owned()]) {
            assert_eq!(shown.lines().find(|line| line.contains(&secret)), None);
        }
    };
    let larger = json!({"spec": {"capacity": {"storage": "2Gi"}}});
    node.kube().patch("PersistentVolume", &data.dir, larger);
    for (fault, method) in faults.into_iter().zip(["Stage", "Publish", "Expand"]) {
        let masked = format!("Node{method}Volume: Internal: access denied with");
        assert!(text(&node.wait_event(&db, &masked)["message"]).contains("***"));
        check(&node, &masked);
        node.driver.lift(fault);
    }
    node.wait_ready(&db);
    node.kube().delete("Pod", "db");
    check(&node, "NodeUnpublishVolume: Internal: access denied with");

    node.start(&flags);
    check(&node, "NodeUnpublishVolume: Internal: [the driver's words are withheld");
    node.driver.lift(faults[3]);
    node.driver.wait_ended(Unstage, 1);
    node.start(&flags);
    node.driver.wait_ended(Unstage, node.driver.calls_of(Unstage).len() + 2);
    check(&node, "NodeUnstageVolume: Internal: [the driver's words are withheld");
    node.driver.clear();
    node.wait_clean();
    assert!(tree(&node.state_dir().join("confided-v1")).is_empty());
}

#[test]
fn a_driver_is_quoted_after_a_restart_about_a_volume_that_had_no_secret_or_is_set_up_anew() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let csi = json!({"nodePublishSecretRef": node.secret("publish", MARK)});
    let (plain, locked) = (node.claim("plain"), node.dir_claim("locked", json!({}), csi));
    let db = node.run_pod("db", &[&plain, &locked]);
    node.wait_ready(&db);
    node.driver.inject(Fault::error(Unpublish, Code::Internal));
    node.start(&[]);
    node.delete_pod(&db);
    let line = |dir: &str| {
        let start = format!("volume {dir}: NodeUnpublishVolume: Internal: ");
        eventually(&start, || Some(node.log().split_once(&start)?.1.split_once('\n')?.0.to_owned()))
    };
    assert_eq!(line(&plain.dir), "an injected fault");
    assert!(line(&locked.dir).contains("withheld"));

    node.driver.clear();
    node.wait_clean();
    node.driver.inject(Fault::error(Stage, Code::Internal));
    node.wait_reason(&node.run_pod("next", &[&locked]), "an injected fault");
}
