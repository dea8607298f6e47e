//! A password that the agent was never given shows nowhere, whoever quotes it.

use std::{fs, process::Command};

use mountwarden_test_node::{Fault, Method, Node, Pod, json, tree, until};

use crate::support::Extras;

/// Every password here has this in it.
const MARK: &str = "Zq7Zq7";
const QUOTED: [&str; 2] = ["username=bob%Zq7Zq7a", "//bob:Zq7Zq7b@host/share"];
const MASKED: [&str; 2] = ["username=bob%***", "//bob:***@host/share"];

/// Asserts that each of `places` has the masked text, and that no place has a password.
fn assert_masked(node: &Node, pod: &Pod, places: &[&str]) {
    let has_both = |text: &str| MASKED.iter().all(|masked| text.contains(masked));
    until(&format!("{places:?} have the masked text"), || {
        let shown = shown(node, pod);
        for (place, text) in &shown {
            assert_eq!(text.lines().find(|line| line.contains(MARK)), None, "in {place}");
        }
        places.iter().all(|wanted| shown.iter().any(|(at, text)| at == wanted && has_both(text)))
    });
}

/// All that the agent has shown or written, by its place.
fn shown(node: &Node, pod: &Pod) -> Vec<(&'static str, String)> {
    let lossy = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    let print = |args: &[&str]| format!("{:?}", node.cli(args));
    let bundle = node.path("bundle");
    assert_eq!(node.cli(&["bundle", bundle.to_str().unwrap()]).code, 0);
    let unpacked = Command::new("gzip").arg("-dc").stdin(fs::File::open(bundle).unwrap()).output();
    let mut events = node.kube().list("Event");
    events.retain(|event| event["reportingComponent"] == "mountwarden");
    vec![
        ("log", node.log()),
        ("status", print(&["status", "-o", "json"])),
        ("explain", print(&["explain", &pod.path()])),
        ("trace", print(&["trace", "-o", "json"])),
        ("Events", json!(events).to_string()),
        ("bundle", lossy(unpacked.unwrap().stdout)),
        ("state", tree(&node.state_dir()).into_iter().flat_map(fs::read).map(lossy).collect()),
    ]
}

#[test]
fn a_drivers_error_about_a_volume_that_kubelet_set_up_is_masked_everywhere() {
    let Some(mut node) = Node::with_cluster() else { return };
    let spec = json!({"csi": {"volumeAttributes": {"backing": "dir"}}, "mountOptions": QUOTED});
    let data = node.claim_with("data", json!({}), spec);
    let db = node.lay_out_db(&data);
    node.delete_pod(&db);
    node.driver.inject(Fault::echo_secrets(Method::Unpublish));
    node.kubeconfig = Some(node.kube().cluster().admin_kubeconfig());
    node.guard("repair", &[]);
    assert_masked(&node, &db, &["log", "status", "trace", "bundle", "state"]);
}

#[test]
fn a_drivers_error_in_a_set_up_is_masked_in_the_pods_event() {
    let Some(mut node) = Node::with_cluster() else { return };
    let spec = json!({"csi": {"volumeAttributes": {"backing": "dir"}}, "mountOptions": QUOTED});
    let data = node.claim_with("data", json!({}), spec);
    node.driver.inject(Fault::echo_secrets(Method::Stage));
    node.guard("manage", &[]);
    let db = node.run_pod("db", &[&data]);
    node.wait_event(&db, "access denied");
    assert_masked(&node, &db, &["Events", "log", "status", "explain", "trace", "bundle"]);
}

#[test]
fn an_attachments_error_and_kubelets_event_are_masked_in_every_mode() {
    for mode in ["manage", "observe"] {
        let Some(mut node) = Node::with_cluster() else { return };
        node.csi_driver(json!({"attachRequired": true}));
        let data = node.claim("data");
        let db = node.run_pod("db", &[&data]);
        let message = format!("mount {} -o {} failed", QUOTED[1], QUOTED[0]);
        let status = json!({"attached": false, "attachError": {"message": message}});
        node.kube().attachment(&data.dir, status);
        let listed = json!([{"name": node.unique_name(&data), "devicePath": ""}]);
        node.kube().patch_status("Node", node.name(), json!({"volumesAttached": listed}));
        node.kube().create(json!({
            "kind": "Event",
            "metadata": {"name": "db.1"},
            "involvedObject": {"kind": "Pod", "namespace": db.namespace, "name": "db", "uid": db.uid},
            "type": "Warning",
            "reason": "FailedMount",
            "message": format!("kubelet says: {message}"),
        }));
        node.kubeconfig = Some(node.kube().cluster().admin_kubeconfig());
        node.guard(mode, &[]);
        if mode == "observe" {
            node.wait_mention("stuck-volume", "kubelet says");
        }
        assert_masked(&node, &db, &["status", "bundle"]);
    }
}
