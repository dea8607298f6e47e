//! What the tests of repairs share.

use std::{path::PathBuf, process::Command};

use mountwarden_test_node::{Node, Outcome, Pod, Runtime, Value, Volume, json, mount, until};

/// Runs a shell script, and returns what it prints.
#[track_caller]
pub(crate) fn run(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Starts an agent whose start gate refuses, and a runtime that asks it.
#[track_caller]
pub(crate) fn gated(node: &mut Node, mode: &str, flags: &[&str]) -> Runtime {
    let socket = node.path("nri.sock");
    let gate = ["--start-gate", "refuse", "--nri-socket", socket.to_str().unwrap()];
    node.guard(mode, &[&gate, flags].concat());
    node.wait_status("the agent is ready", |status| status["ready"] == true);
    // The gate allows in doubt if the main loop misses its half second, so that loop is put before
    // the other tests. Only real root may do so.
    Outcome::of(Command::new("renice").args(["-n", "-15", "-p", &node.agent().pid().to_string()]));
    Runtime::start(&socket, &[])
}

/// Where kubelet binds the subPath of the container `main`'s mount with this index.
pub(crate) fn subpath(node: &Node, pod: &Pod, volume: &Volume, index: usize) -> PathBuf {
    node.pod_dir(pod).join(format!("volume-subpaths/{}/main/{index}", volume.dir))
}

/// A running pod with one claim of a plugin that is not CSI. Returns the pod's mount point too, which
/// is made and not mounted.
pub(crate) fn with_plugin(
    node: &Node,
    name: &str,
    plugin: &str,
    mut spec: Value,
) -> (Pod, PathBuf) {
    spec["csi"] = Value::Null;
    let volume = node.claim_with(name, json!({}), spec);
    let pod = node.run_pod(name, &[&volume]);
    node.set_running(&pod, true);
    let target = node.pod_dir(&pod).join("volumes").join(plugin).join(&volume.dir);
    std::fs::create_dir_all(&target).unwrap();
    (pod, target)
}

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
