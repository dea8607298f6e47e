//! The pods and volumes of these runs.

use mountwarden_test_driver::DEFAULT_NAME;
use serde_json::{Value, json};

use crate::machine::{Machine, NODE, until};

fn object(version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": "default"}})
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

pub(crate) fn basics() -> [Value; 3] {
    let driver =
        json!({"attachRequired": false, "volumeLifecycleModes": ["Persistent", "Ephemeral"]});
    [
        with(object("storage.k8s.io/v1", "CSIDriver", DEFAULT_NAME), "spec", driver),
        with(object("v1", "ConfigMap", "settings"), "data", json!({"file": "content"})),
        with(object("v1", "Secret", "keys"), "stringData", json!({"file": "content"})),
    ]
}

/// A claim and its volume, both of this name. `backing` is `dir`, `loop` or `fuse`.
pub(crate) fn claim(name: &str, backing: &str) -> [Value; 2] {
    let (size, modes) = (json!({"storage": "16Mi"}), ["ReadWriteOnce"]);
    let attributes = json!({"backing": backing, "size": "16Mi"});
    let csi = json!({"driver": DEFAULT_NAME, "volumeHandle": name, "volumeAttributes": attributes});
    let asked = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
    [
        with(
            object("v1", "PersistentVolume", name),
            "spec",
            json!({"accessModes": modes, "capacity": size, "csi": csi}),
        ),
        with(object("v1", "PersistentVolumeClaim", name), "spec", asked),
    ]
}

pub(crate) fn claimed(name: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": name}})
}

pub(crate) fn inline() -> Value {
    json!({"name": "inline", "csi": {"driver": DEFAULT_NAME, "volumeAttributes": {"backing": "dir"}}})
}

/// A pod that runs until it is told to stop, with each volume under `/mnt`.
pub(crate) fn pod(name: &str, volumes: &[Value]) -> Value {
    let mount = |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/mnt/{}", volume["name"].as_str().unwrap())});
    let container = json!({
        "name": "main",
        "image": "localhost/busybox:e2e",
        "command": ["sh", "-c", "trap exit TERM; sleep 1000d & wait"],
        "volumeMounts": Vec::from_iter(volumes.iter().map(mount)),
    });
    let spec = json!({"nodeName": NODE, "hostNetwork": true, "containers": [container], "volumes": volumes});
    with(object("v1", "Pod", name), "spec", spec)
}

/// A privileged pod that unmounts a path of the node's, as a careless clean-up script does.
pub(crate) fn janitor(path: &str) -> Value {
    let root = "/var/lib/kubelet";
    let mut pod = pod("janitor", &[json!({"name": "root", "hostPath": {"path": root}})]);
    let container = &mut pod["spec"]["containers"][0];
    container["command"][2] =
        format!("sleep 5; umount {path}; trap exit TERM; sleep 1000d & wait").into();
    container["securityContext"] = json!({"privileged": true});
    container["volumeMounts"] =
        json!([{"name": "root", "mountPath": root, "mountPropagation": "Bidirectional"}]);
    pod
}

/// A Job whose pod ends by itself.
pub(crate) fn job(name: &str, volumes: &[Value]) -> Value {
    let mut spec = pod(name, volumes)["spec"].take();
    (spec["restartPolicy"], spec["containers"][0]["command"]) =
        ("Never".into(), json!(["sleep", "5"]));
    with(object("batch/v1", "Job", name), "spec", json!({"template": {"spec": spec}}))
}

/// A Deployment whose pods have the label `app` with its name.
pub(crate) fn deployment(name: &str, replicas: usize, volumes: &[Value]) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod(name, volumes)["spec"]});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    with(object("apps/v1", "Deployment", name), "spec", spec)
}

impl Machine {
    pub(crate) fn pod(&self, name: &str) -> Option<Value> {
        self.get(&format!("/api/v1/namespaces/default/pods/{name}"))
    }

    pub(crate) fn is_running(&self, name: &str) -> bool {
        self.pod(name).is_some_and(|pod| pod["status"]["containerStatuses"][0]["ready"] == true)
    }

    /// Runs a pod with one CSI volume, and returns that volume's directory under the pod's.
    pub(crate) fn run_pod(&self, name: &str, volume: Value) -> String {
        let dir = volume["name"].as_str().unwrap().to_owned();
        if volume.get("csi").is_none() {
            self.apply(&claim(&dir, "dir"));
        }
        self.apply(&[pod(name, &[volume])]);
        until(&format!("{name} runs"), || self.is_running(name));
        self.volume_dir(&self.pod(name).unwrap(), &dir)
    }

    pub(crate) fn volume_dir(&self, pod: &Value, dir: &str) -> String {
        let uid = pod["metadata"]["uid"].as_str().unwrap();
        format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{dir}")
    }

    pub(crate) fn delete_pod(&self, name: &str) {
        self.kubectl(&format!("delete pod {name} --timeout 10m"));
    }

    /// Kills the processes of the pod that has this volume directory, as a reboot would.
    pub(crate) fn kill_processes(&self, dir: &str) {
        let uid = dir.split('/').nth(5).unwrap();
        self.sh(&format!(
            "echo 1 >$(find /sys/fs/cgroup -name \"*pod$(echo {uid} | tr - _).slice\")/cgroup.kill; sleep 2"
        ));
    }
}
