//! What several of these tests ask of a node.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use mountwarden_test_driver::Request;
use mountwarden_test_node::{Method, Node, Pod, Value, Volume, eventually, json, merged};

pub(crate) trait Extras {
    /// A claim on a plain directory, with `csi` merged into its volume's `spec.csi`.
    fn dir_claim(&self, name: &str, claim: Value, csi: Value) -> Volume;
    /// A claim on a raw device of 4 MiB.
    fn block_claim(&self, name: &str) -> Volume;
    /// Creates a pod whose container has the volume as a device.
    fn device_pod(&self, name: &str, volume: &Volume) -> Pod;
    /// The link through which a pod has a device.
    fn device_link(&self, pod: &Pod, volume: &Volume) -> PathBuf;
    /// Creates a pod with `spec` merged into its own.
    fn pod_with(&self, name: &str, volumes: &[&Volume], spec: Value) -> Pod;
    /// Creates a Secret with one key, `phrase`, and returns a reference to it.
    fn secret(&self, name: &str, phrase: &str) -> Value;
    /// The requests of one method for one volume.
    fn requests(&self, method: Method, handle: &str) -> Vec<Request>;
    /// Waits for an Event on a pod that mentions `part`.
    fn wait_event(&self, pod: &Pod, part: &str) -> Value;
    /// Restarts the driver with these capabilities, and waits until the running agent has met it.
    fn restart_driver_with(&mut self, capabilities: &[&str]);
    /// Waits for the status to list a problem that mentions `part`.
    fn wait_problem(&self, part: &str);
    /// Has a new pod come and go, so that the agent has acted on all that happened before.
    fn settle(&self);
}

impl Extras for Node {
    fn dir_claim(&self, name: &str, claim: Value, csi: Value) -> Volume {
        let csi = merged(json!({"volumeAttributes": {"backing": "dir"}}), &csi);
        self.claim_with(name, claim, json!({"csi": csi}))
    }

    fn block_claim(&self, name: &str) -> Volume {
        let spec = json!({"volumeMode": "Block", "resources": {"requests": {"storage": "4Mi"}}});
        let csi = json!({"volumeAttributes": {"size": "4Mi"}});
        self.claim_with(name, json!({"spec": spec}), json!({"csi": csi}))
    }

    fn device_pod(&self, name: &str, volume: &Volume) -> Pod {
        let devices = json!([{"name": volume.name, "devicePath": "/dev/raw"}]);
        let container = json!({"name": "main", "image": "pause", "volumeDevices": devices});
        self.pod_with(name, &[volume], json!({"containers": [container]}))
    }

    fn device_link(&self, pod: &Pod, volume: &Volume) -> PathBuf {
        self.pod_dir(pod).join("volumeDevices/kubernetes.io~csi").join(&volume.dir)
    }

    fn pod_with(&self, name: &str, volumes: &[&Volume], spec: Value) -> Pod {
        self.create_pod(merged(self.pod(name, volumes), &json!({"spec": spec})))
    }

    fn secret(&self, name: &str, phrase: &str) -> Value {
        let data = json!({"phrase": phrase});
        self.apply(json!({"kind": "Secret", "metadata": {"name": name}, "stringData": data}));
        json!({"name": name, "namespace": self.namespace()})
    }

    fn requests(&self, method: Method, handle: &str) -> Vec<Request> {
        let requests = self.driver.calls_of(method).into_iter().map(|call| call.request);
        requests.filter(|request| request.volume == handle).collect()
    }

    #[track_caller]
    fn wait_event(&self, pod: &Pod, part: &str) -> Value {
        eventually(&format!("an Event about {part:?}"), || {
            self.kube().list("Event").into_iter().find(|event| {
                event["involvedObject"]["uid"] == pod.uid && text(&event["message"]).contains(part)
            })
        })
    }

    fn restart_driver_with(&mut self, capabilities: &[&str]) {
        let before = self.driver.calls_of(Method::RegistrationStatus).len();
        self.change_driver(|driver| driver.capabilities(capabilities));
        self.driver.wait_ended(Method::RegistrationStatus, before + 1);
    }

    #[track_caller]
    fn wait_problem(&self, part: &str) {
        self.wait_status(part, |status| status["problems"].to_string().contains(part));
    }

    #[track_caller]
    fn settle(&self) {
        let marker = self.run_pod("marker", &[&self.inline("marker", "dir")]);
        self.wait_ready(&marker);
        self.delete_pod(&marker);
        self.wait_released(&marker);
        self.wait_status("the marker is gone", |_| self.pod_status(&marker).is_null());
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The loop devices whose backing file lies below `dir`.
pub(crate) fn loops_below(dir: &Path) -> Vec<PathBuf> {
    let devices = fs::read_dir("/sys/block").unwrap().flatten();
    let files = devices.flat_map(|one| fs::read_to_string(one.path().join("loop/backing_file")));
    files.map(|file| PathBuf::from(file.trim_end())).filter(|file| file.starts_with(dir)).collect()
}

pub(crate) fn write_device(device: &Path, content: &[u8]) {
    let mut device = fs::File::options().write(true).open(device).unwrap();
    device.write_all(content).and_then(|()| device.sync_all()).unwrap();
}

pub(crate) fn read_device<const N: usize>(device: &Path) -> [u8; N] {
    let mut content = [0; N];
    fs::File::open(device).and_then(|mut device| device.read_exact(&mut content)).unwrap();
    content
}
