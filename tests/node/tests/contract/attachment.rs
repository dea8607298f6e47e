//! What a manager writes of its node: `volumesInUse` and the CSINode.

use std::fs;

use mountwarden_test_node::{
    ApiFault, Fault, Method::*, Node, Rule, Value, is_mounted, json, until,
};

use crate::support::Extras;

fn csi_node(node: &Node) -> Value {
    node.kube().get("CSINode", node.name()).unwrap_or_default()
}

fn attached(device: &str) -> Value {
    json!({"attached": true, "attachmentMetadata": {"device": device}})
}

#[test]
fn a_volume_is_staged_only_once_it_is_listed_in_use_and_attached() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"attachRequired": true}));
    node.start(&[]);
    let (kube, early, late) = (node.kube(), node.claim("early"), node.claim("late"));
    kube.attachment(&early.dir, attached("/dev/early"));
    kube.attachment(&late.dir, json!({"attached": false, "attachError": {"message": "no slot"}}));
    kube.proxy().add(Rule::new(ApiFault::Status(500)).method("PATCH").path("/status"));
    let db = node.run_pod("db", &[&early, &late]);
    until("the write is tried again", || kube.proxy().count("PATCH", "/status") > 3);
    assert_eq!(node.driver.calls(), []);

    kube.proxy().clear();
    node.wait_reason(&db, "no slot");
    node.driver.wait_ended(Publish, 1);
    assert_eq!(kube.volumes_in_use(), [node.unique_name(&early), node.unique_name(&late)]);
    assert_eq!(node.requests(Stage, &late.handle), []);
    kube.attachment(&late.dir, attached("/dev/late"));
    node.wait_ready(&db);
    for (volume, method) in [(&early, Stage), (&early, Publish), (&late, Stage), (&late, Publish)] {
        let context = node.requests(method, &volume.handle).remove(0).publish_context;
        assert_eq!(json!(context), json!({"device": format!("/dev/{}", volume.name)}));
    }

    // One that was never attached is let go with no call.
    let never = node.claim("never");
    let waits = node.run_pod("waits", &[&never]);
    until("it is listed", || kube.volumes_in_use().len() == 3);
    node.delete_pod(&waits);
    until("it is withdrawn", || kube.volumes_in_use().len() == 2);
    assert_eq!(node.driver.successes(&never.handle), []);
}

#[test]
fn a_volume_is_withdrawn_only_once_the_kernel_shows_it_gone_across_restarts_too() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"attachRequired": true}));
    node.start(&[]);
    let data = node.claim("data");
    node.kube().attachment(&data.dir, attached("/dev/data"));
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.driver.inject(Fault::pretend(Unstage));
    node.delete_pod(&db);
    for loses_state in [false, true, false] {
        node.driver.wait_ended(Unstage, node.driver.calls_of(Unstage).len() + 2);
        assert!(is_mounted(node.stage(&data)) && !node.pod_dir(&db).exists());
        assert_eq!(node.kube().volumes_in_use(), [node.unique_name(&data)]);
        node.kill();
        if loses_state {
            fs::rename(node.state_dir(), node.path("lost")).unwrap();
        }
        node.start(&[]);
    }
    assert_eq!(node.kube().proxy().count("PATCH", "/status"), 1);

    // This time the agent dies between the unstage and the withdrawal.
    node.kube().proxy().add(Rule::new(ApiFault::Reset).method("PATCH"));
    node.driver.clear();
    node.wait_clean();
    node.kill();
    node.kube().proxy().clear();
    assert_eq!(node.kube().volumes_in_use().len(), 1);
    node.start(&[]);
    until("the volume is withdrawn", || node.kube().volumes_in_use().is_empty());
}

#[test]
fn a_driver_is_in_the_csi_node_for_as_long_as_its_registration_socket_stays() {
    let Some(mut node) = Node::with_cluster() else { return };
    let zone = "topology.example/zone";
    node.change_driver(|driver| driver.node_id("i-7").topology(zone, "a").max_volumes(9));
    node.start(&[]);
    let name = node.driver.name().to_owned();
    let entry =
        json!({"name": name, "nodeID": "i-7", "topologyKeys": [zone], "allocatable": {"count": 9}});
    until("the driver is entered", || csi_node(&node)["spec"]["drivers"] == json!([entry]));
    let metadata = node.kube().get("Node", node.name()).unwrap()["metadata"].take();
    let ids = &metadata["annotations"]["csi.volume.kubernetes.io/nodeid"];
    assert_eq!(
        json!([metadata["labels"][zone], ids]),
        json!(["a", format!(r#"{{"{name}":"i-7"}}"#)])
    );

    let (before, endpoint) = (csi_node(&node), node.driver.endpoint());
    let go_down = |node: &Node| {
        fs::rename(&endpoint, node.path("away.sock")).unwrap();
        node.wait_status("the driver is down", |status| status["drivers"] == json!([]));
    };
    go_down(&node);
    fs::rename(node.path("away.sock"), &endpoint).unwrap();
    node.settle();
    node.start(&[]);
    node.settle();
    assert_eq!(csi_node(&node), before);

    go_down(&node);
    fs::remove_file(node.driver.registration_socket()).unwrap();
    until("the driver is taken out", || csi_node(&node)["spec"]["drivers"][0].is_null());
    assert_eq!(node.kube().get("Node", node.name()).unwrap()["metadata"]["labels"][zone], "a");
}

#[test]
fn an_observer_writes_nothing_of_the_node_and_tells_no_registrar_anything() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.csi_driver(json!({"attachRequired": true}));
    let stale = "kubernetes.io/csi/other.example^stale";
    node.kube().patch_status("Node", node.name(), json!({"volumesInUse": [stale]}));
    node.start(&["--mode=observe", "--grace=100ms"]);
    let data = node.claim("data");
    node.kube().attachment(&data.dir, attached("/dev/data"));
    node.run_pod("db", &[&data]);
    node.wait_finding("stuck-volume");
    assert_eq!(node.status()["drivers"], json!([node.driver.name()]));
    node.driver.stop();
    node.wait_status("the driver is down", |status| status["drivers"] == json!([]));
    node.stop();

    let mut writes = node.kube().proxy().requests();
    writes.retain(|request| request.method != "GET" && !request.mentions("/events"));
    assert_eq!((writes, node.driver.calls()), (vec![], vec![]));
    assert!(csi_node(&node).is_null() && node.driver.calls_of(RegistrationStatus).is_empty());
    assert_eq!(node.kube().volumes_in_use(), [stale]);
}
