//! What the tests of repairs share.

use mountwarden_test_node::{Node, Pod, Value, Volume, json, mount, until};

/// A pod that a controller of this kind will replace.
pub(crate) fn owned(node: &Node, name: &str, kind: &str, volumes: &[&Volume]) -> Value {
    let mut pod = node.pod(name, volumes);
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": kind, "name": "owner", "uid": "1", "controller": true}]);
    pod
}

pub(crate) fn is_evicted(node: &Node, pod: &Pod) -> bool {
    node.kube().get("Pod", &pod.name).unwrap()["metadata"]["deletionTimestamp"].is_string()
}

/// Starts a pod as kubelet would, on a volume that is staged.
pub(crate) fn start_pod(node: &Node, pod: Value, volume: &Volume) -> Pod {
    let pod = node.create_pod(pod);
    node.write_pod_record(&pod, volume);
    mount::bind(&node.stage(volume), &node.target(&pod, volume));
    node.set_running(&pod, true);
    pod
}

/// The states that repairs have been in, in order.
pub(crate) fn repair_states(node: &Node) -> Vec<String> {
    let events = node.trace(&["--kind", "repair"]);
    events.iter().map(|event| event["state"].as_str().unwrap().into()).collect()
}

/// When the last repair event in this state was.
pub(crate) fn repair_time(node: &Node, state: &str) -> std::time::SystemTime {
    until(&format!("a repair is {state}"), || repair_states(node).iter().any(|it| it == state));
    let events = node.trace(&["--kind", "repair"]);
    let event = events.iter().rfind(|event| event["state"] == state).unwrap();
    humantime::parse_rfc3339(event["time"].as_str().unwrap()).unwrap()
}

/// Waits until all that is due now has had its turn. An empty orphan that is made now is cleared
/// only after a whole grace of its own.
pub(crate) fn outlast_repairs(node: &Node) {
    let marker = node.root.join("pods/later");
    std::fs::create_dir(&marker).unwrap();
    until("a later orphan is cleared", || !marker.exists());
}
