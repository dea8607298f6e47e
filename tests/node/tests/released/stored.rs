//! A root, a state directory, a trace and two bundles that the released binary wrote.
//!
//! `record` tells how the node came to this state. It is unpacked as a reboot leaves it, with
//! nothing mounted. Its running pods are `db`, `web` and `disk`, and `pending` waits for its
//! volume.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use mountwarden_test_node::{
    Fault, Method, Node, Outcome, Pod, Value, is_mounted, json, mount, mountwarden, record_of,
    sha256, tree, until,
};

use crate::support::{VAR_LIB, node_in_var_lib, sample, tar};

fn unpack(node: &Node, members: &[&str]) {
    // A late call's note is dropped once it is a day old.
    tar(&node.path(""), &sample("node.tar.gz"), &[&["--extract", "--touch"], members].concat());
}

fn unpacked_node(members: &[&str]) -> Option<Node> {
    node_in_var_lib().inspect(|node| unpack(node, members))
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn read_events(path: &Path) -> Vec<Value> {
    let lines = fs::read_to_string(path).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// One of the sample's pods, from its manifest.
fn pod(node: &Node, name: &str) -> Pod {
    let uid = read_json(&node.manifest("Pod", name))["metadata"]["uid"].as_str().unwrap().into();
    Pod { namespace: "default".into(), name: name.into(), uid }
}

fn target(node: &Node, pod_name: &str, volume: &str) -> PathBuf {
    node.pod_dir(&pod(node, pod_name)).join("volumes/kubernetes.io~csi").join(volume).join("mount")
}

fn handles(node: &Node, method: Method) -> BTreeSet<String> {
    node.driver.calls_of(method).into_iter().map(|call| call.request.volume).collect()
}

/// Asserts that `now` has all that `released` has. It may have further keys.
#[track_caller]
fn assert_includes(now: &Value, released: &Value, path: &str) {
    match (now, released) {
        (Value::Object(_), Value::Object(released)) => {
            for (key, value) in released {
                assert_includes(&now[key], value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(now), Value::Array(released)) => {
            assert_eq!(now.len(), released.len(), "the length of {path}");
            for (index, (now, released)) in now.iter().zip(released).enumerate() {
                assert_includes(now, released, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(now, released, "{path}"),
    }
}

#[test]
fn the_root_is_taken_by_its_marker_and_each_volume_is_released_by_its_record() {
    let Some(mut node) = unpacked_node(&["kubelet"]) else { return };
    let (mut published, mut staged) = (BTreeSet::new(), BTreeSet::new());
    for file in tree(&node.root).iter().filter(|file| file.ends_with("vol_data.json")) {
        let handle = read_json(file)["volumeHandle"].as_str().unwrap().to_owned();
        if !file.starts_with(node.root.join("pods")) {
            staged.insert(handle.clone());
        }
        published.insert(handle);
    }
    assert_eq!((published.len(), staged.len()), (7, 5));

    node.guard("manage", &[]);
    node.wait_clean();
    assert_eq!(handles(&node, Method::Unpublish), published);
    assert_eq!(handles(&node, Method::Unstage), staged);
    assert!(node.rescued().is_empty());
}

#[test]
fn the_pods_of_the_whole_node_get_their_volumes_again() {
    let Some(mut node) = unpacked_node(&[]) else { return };
    node.guard("manage", &[]);
    let pods = ["db", "web", "disk", "pending"].map(|name| pod(&node, name));
    pods.iter().for_each(|pod| node.wait_ready(pod));
    node.wait_kinds(&[]);
    assert_eq!(node.status()["problems"], json!([]));
    pods.iter().for_each(|pod| node.delete_pod(pod));
    node.wait_clean();
}

#[test]
fn findings_keep_their_ids_and_starts_and_causes() {
    let Some(mut node) = unpacked_node(&[]) else { return };
    // A cause is kept only until a reboot.
    let file = node.state_dir().join("findings.json");
    let mut stored = read_json(&file);
    stored["boot"] = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into();
    fs::write(file, stored.to_string()).unwrap();
    let released = read_json(&sample("repair.replay.json"))["findings"].as_array().unwrap().clone();
    assert!(released.iter().any(|finding| finding["cause"]["comm"] == "umount"));
    for orphan in released.iter().filter(|finding| finding["kind"] == "orphan-mount") {
        mount::tmpfs(orphan["path"].as_str().unwrap().as_ref());
    }

    node.guard("observe", &[]);
    for before in &released {
        let now =
            node.wait_mention(before["kind"].as_str().unwrap(), before["id"].as_str().unwrap());
        assert_eq!(now["since"], before["since"], "{now}");
        assert_includes(&now["cause"], &before["cause"], "cause");
    }
}

#[test]
fn a_stage_that_was_seen_mounted_is_missed() {
    let Some(mut node) = unpacked_node(&["kubelet", "manifests", "state/stages.json"]) else {
        return;
    };
    mount::tmpfs(&target(&node, "web", "pv-logs"));
    node.guard("observe", &[]);
    node.wait_mention("missing-stage", "vol-logs");
}

#[test]
fn a_folder_of_manifests_whose_filesystem_is_gone_does_not_read_as_empty() {
    let Some(mut node) = Node::with_manifests() else { return };
    unpack(&node, &["state/manifests.json"]);
    mount::tmpfs("/var".as_ref());
    fs::create_dir_all("/var/lib/manifests").unwrap();
    node.guard("manage", &["--manifests", "/var/lib/manifests"]);
    let status = node.wait_status("the folder is a problem", |it| it["problems"][0].is_string());
    assert!(
        status["problems"].to_string().contains(VAR_LIB) && status["ready"] == false,
        "{status}"
    );
}

#[test]
fn a_driver_that_was_given_a_secret_is_not_quoted() {
    let Some(mut node) = unpacked_node(&["kubelet", "state/confided-v1"]) else { return };
    node.driver.inject(Fault::echo_secrets(Method::Unpublish));
    node.guard("manage", &[]);
    let is_quoted = |handle| {
        let failed = node.wait_event_of(&["--kind", "csi", "--failed", "--volume", handle]);
        failed["message"].as_str().unwrap().contains("access denied")
    };
    assert_eq!(["vol-data", "vol-logs"].map(is_quoted), [false, true]);
}

#[test]
fn the_notes_of_calls_name_volumes_that_have_no_record() {
    let Some(mut node) = unpacked_node(&["kubelet", "manifests", "state/calls"]) else { return };
    fs::remove_file(record_of(&target(&node, "pending", "pv-pending"))).unwrap();
    tree(&node.manifests()).iter().for_each(|file| fs::remove_file(file).unwrap());
    node.guard("manage", &[]);
    node.wait_clean();
    assert!(handles(&node, Method::Unpublish).contains("vol-pending"));

    let stages = node.root.join("plugins/kubernetes.io/csi").join(node.driver.name());
    let landed = stages.join(sha256("vol-late")).join("globalmount");
    mount::tmpfs(&landed);
    until("the late stage is undone", || !is_mounted(&landed));
    assert!(handles(&node, Method::Unstage).contains("vol-late"));
}

#[test]
fn the_flight_recorder_keeps_every_event_and_goes_on_after_the_last() {
    let Some(mut node) = unpacked_node(&["state/trace"]) else { return };
    let files = tree(&node.state_dir().join("trace"));
    let released = Vec::from_iter(files.iter().flat_map(|file| read_events(file)));
    node.guard("observe", &[]);
    until("a new event is recorded", || node.trace(&[]).len() > released.len());
    let now = node.trace(&[]);
    let (old, new) = now.split_at(released.len());
    assert_includes(&json!(old), &json!(released), "events");
    assert!(new[0]["seq"].as_u64() > released.last().unwrap()["seq"].as_u64(), "{}", new[0]);
}

#[test]
fn the_trace_opens_whole_in_each_form() {
    let file = sample("trace.jsonl");
    let read = |form| Outcome::of(mountwarden().args(["trace", "-o", form, "--file"]).arg(&file));
    let released = read_events(&file);
    assert_includes(&json!(read("json").json_lines()), &json!(released), "events");
    let perfetto = read("perfetto").json();
    let entries = perfetto["traceEvents"].as_array().unwrap().iter();
    let events = Vec::from_iter(entries.filter(|entry| entry["ph"] != "M").map(|it| &it["args"]));
    assert_includes(&json!(events), &json!(released), "perfetto");
    assert!(read("text").stdout.lines().count() >= released.len());
}

/// Asserts that `replay` reads and decides all that the released binary did.
#[track_caller]
fn assert_reruns_the_same(name: &str) {
    let bundle = sample(&format!("{name}.bundle"));
    let replayed = Outcome::of(mountwarden().arg("replay").arg(bundle).args(["-o", "json"]));
    let (now, mut released) = (replayed.json(), read_json(&sample(&format!("{name}.replay.json"))));
    assert_eq!(now["rerun"], "same", "{}", now["message"]);
    released.as_object_mut().unwrap().remove("message");
    assert_includes(&now, &released, name);
}

#[test]
fn a_managers_bundle_opens_whole_and_its_decisions_are_made_again() {
    assert_reruns_the_same("manage");
}

/// That release started a repair without the checks and graces that it has now. So the rerun agrees
/// up to the first repair, and names that as the difference.
#[test]
fn a_bundle_with_repairs_opens_whole_and_is_decided_the_same_up_to_its_first_repair() {
    let mut replay = mountwarden();
    let replayed =
        Outcome::of(replay.arg("replay").arg(sample("repair.bundle")).args(["-o", "json"]));
    let now: serde_json::Value = serde_json::from_str(&replayed.stdout).unwrap();
    assert_eq!(now["rerun"], "diverged");
    assert!(now["message"].as_str().unwrap().contains("Repair("), "{}", now["message"]);
    assert!(now["decisions"].as_u64() > Some(10), "{now}");
    let mut released = read_json(&sample("repair.replay.json"));
    for differing in ["message", "rerun", "inputs", "decisions"] {
        released.as_object_mut().unwrap().remove(differing);
    }
    assert_includes(&now, &released, "repair");
}
