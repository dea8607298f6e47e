//! Pods, claims and drivers, made in the same way for both sources.

use std::{
    fs,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
};

use serde_json::{Value, json};

use crate::{Node, merged, sha256};

/// A pod that has been created.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names are Kubernetes'")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Pod {
    /// One that is gone, and of which a directory tells only the UID.
    pub fn gone(number: usize) -> Self {
        Self { namespace: String::new(), name: String::new(), uid: format!("gone-{number}") }
    }

    /// `NS/POD`, as commands take it.
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// A volume that pods can name.
#[derive(Clone, Debug)]
pub struct Volume {
    /// Its name in a pod's spec, and its claim's.
    pub name: String,
    /// Its directory's name: the PersistentVolume's, or `name` for an inline volume.
    pub dir: String,
    /// Its handle. An inline volume's is empty, since it depends on the pod: see `handle_in`.
    pub handle: String,
    /// Its entry in a pod's `volumes`.
    pub entry: Value,
}

impl Volume {
    /// The handle by which the driver knows it in this pod.
    pub fn handle_in(&self, pod: &Pod) -> String {
        match self.handle.as_str() {
            "" => format!("csi-{}", sha256(&format!("{}{}", pod.uid, self.name))),
            handle => handle.to_owned(),
        }
    }
}

impl Node {
    /// Creates an object, or merges it into the one that exists, and returns it as stored. With
    /// manifests each object has a file, which is replaced by rename, and a new pod gets a new UID.
    #[track_caller]
    pub fn apply(&self, object: Value) -> Value {
        if let Some(kube) = &self.sandbox {
            return kube.apply(object);
        }
        let text = |value: &Value| value.as_str().expect("a kind and a name").to_owned();
        let kind = text(&object["kind"]);
        let file = self.manifest(&kind, &text(&object["metadata"]["name"]));
        let before = match fs::read(&file) {
            Ok(json) => serde_json::from_slice(&json).expect("the manifest is JSON"),
            Err(_) => blank(&kind),
        };
        let (object, draft) = (merged(before, &object), self.path("draft"));
        fs::write(&draft, format!("{object:#}\n")).expect("a manifest can be written");
        fs::rename(draft, file).expect("a manifest can be renamed");
        object
    }

    /// Deletes an object at once, as `--force` does.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        match &self.sandbox {
            Some(kube) => kube.force_delete(kind, name),
            None => fs::remove_file(self.manifest(kind, name)).expect("the manifest exists"),
        }
    }

    /// The file that holds an object, with manifests.
    pub fn manifest(&self, kind: &str, name: &str) -> PathBuf {
        self.manifests().join(format!("{}-{name}.json", kind.to_lowercase()))
    }

    /// Replaces the driver's CSIDriver with one of this spec. `attachRequired` defaults to false.
    #[track_caller]
    pub fn csi_driver(&self, spec: Value) {
        let name = self.driver.name();
        if self.sandbox.is_some() {
            self.delete("CSIDriver", name);
        }
        let usual =
            json!({"attachRequired": false, "volumeLifecycleModes": ["Persistent", "Ephemeral"]});
        let spec = merged(usual, &spec);
        self.apply(json!({"kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}));
    }

    /// Creates a bound claim on a plain directory, which is fast.
    #[track_caller]
    pub fn claim(&self, name: &str) -> Volume {
        self.claim_with(name, json!({}), json!({"csi": {"volumeAttributes": {"backing": "dir"}}}))
    }

    /// Creates a bound claim on a loop device with ext4.
    #[track_caller]
    pub fn ext4_claim(&self, name: &str) -> Volume {
        self.claim_with(name, json!({}), json!({"csi": {"fsType": "ext4"}}))
    }

    /// Creates a bound claim with the handle `vol-<name>`. `claim` is merged into the whole claim,
    /// and `volume` into its PersistentVolume's spec.
    #[track_caller]
    pub fn claim_with(&self, name: &str, claim: Value, volume: Value) -> Volume {
        let csi = json!({"driver": self.driver.name(), "volumeHandle": format!("vol-{name}")});
        let spec = merged(json!({"csi": csi}), &volume);
        let handle = spec["csi"]["volumeHandle"].as_str().unwrap_or_default().to_owned();
        let dir = match &self.sandbox {
            Some(kube) => {
                kube.pending_claim(name, &claim);
                kube.bind(name, &spec)
            }
            None => self.write_claim(name, &claim, &spec),
        };
        let entry = json!({"name": name, "persistentVolumeClaim": {"claimName": name}});
        Volume { name: name.into(), dir, handle, entry }
    }

    fn write_claim(&self, name: &str, patch: &Value, spec: &Value) -> String {
        let volume = format!("pv-{name}");
        let asked = json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
            "volumeName": volume,
        });
        let claim =
            json!({"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": asked});
        let claim = merged(claim, patch);
        let fitting = json!({
            "accessModes": claim["spec"]["accessModes"],
            "volumeMode": claim["spec"]["volumeMode"],
            "capacity": claim["spec"]["resources"]["requests"],
        });
        let spec = merged(fitting, spec);
        self.apply(json!({"kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}));
        self.apply(claim);
        volume
    }

    /// An inline volume, with the dev driver's `backing` of `dir` or `loop`.
    pub fn inline(&self, name: &str, backing: &str) -> Volume {
        let csi = json!({"driver": self.driver.name(), "volumeAttributes": {"backing": backing}});
        let entry = json!({"name": name, "csi": csi});
        Volume { name: name.into(), dir: name.into(), handle: String::new(), entry }
    }

    /// A pod, not yet created, whose container `main` mounts each volume.
    pub fn pod(&self, name: &str, volumes: &[&Volume]) -> Value {
        let mount = |volume: &&Volume| json!({"name": volume.name, "mountPath": format!("/mnt/{}", volume.name)});
        let mounts = Vec::from_iter(volumes.iter().map(mount));
        json!({
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "nodeName": self.name(),
                "serviceAccountName": "default",
                "containers": [{"name": "main", "image": "pause", "volumeMounts": mounts}],
                "volumes": Vec::from_iter(volumes.iter().map(|volume| &volume.entry)),
            },
        })
    }

    /// Creates a pod from its object.
    #[track_caller]
    pub fn create_pod(&self, pod: Value) -> Pod {
        let stored = self.apply(pod);
        let text = |key| stored["metadata"][key].as_str().expect("a name and a UID").to_owned();
        Pod { namespace: self.namespace().into(), name: text("name"), uid: text("uid") }
    }

    /// Creates a pod that mounts each volume.
    #[track_caller]
    pub fn run_pod(&self, name: &str, volumes: &[&Volume]) -> Pod {
        self.create_pod(self.pod(name, volumes))
    }

    /// Deletes a pod at once.
    #[track_caller]
    pub fn delete_pod(&self, pod: &Pod) {
        self.delete("Pod", &pod.name);
    }

    /// Sets, as kubelet would, whether a pod's container runs.
    #[track_caller]
    pub fn set_running(&self, pod: &Pod, running: bool) {
        if let Some(kube) = &self.sandbox {
            return kube.set_running(&pod.name, running);
        }
        let state = if running { json!({"running": {}}) } else { json!({"terminated": {}}) };
        let status =
            json!({"phase": "Running", "containerStatuses": [{"name": "main", "state": state}]});
        self.apply(json!({"kind": "Pod", "metadata": {"name": pod.name}, "status": status}));
    }
}

/// What the API server would fill in.
fn blank(kind: &str) -> Value {
    static PODS: AtomicU64 = AtomicU64::new(1);
    match kind {
        "CSIDriver" | "VolumeAttachment" => json!({"apiVersion": "storage.k8s.io/v1"}),
        "Pod" => {
            let serial = PODS.fetch_add(1, Ordering::Relaxed);
            let uid = format!("{:08x}-0000-4000-8000-{serial:012x}", std::process::id());
            json!({"apiVersion": "v1", "metadata": {"uid": uid}})
        }
        _ => json!({"apiVersion": "v1"}),
    }
}
