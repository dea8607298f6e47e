//! An API server in a network of its own, and the claims and pods that are written to it.

use std::{
    cell::Cell,
    fs,
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
};

use futures::{StreamExt, stream};
use mountwarden_test_cluster::{Cluster, Identity, Sandbox};
use mountwarden_test_driver::DEFAULT_NAME;
use mountwarden_test_rig::{guest::Guest, tools};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::api::Api;

/// How many objects are written at once.
const WRITERS: usize = 32;
/// Where a guest has the names of its namespace and its Node.
const NAMES: &str = "/etc/names";

pub(super) struct Control {
    pub(super) runtime: Runtime,
    pub(super) admin: Api,
    pub(super) namespace: String,
    pub(super) node: String,
    /// The node's own credentials, over TLS.
    pub(super) kubeconfig: PathBuf,
    /// A guest has none: its API server runs outside.
    sandbox: Option<Sandbox>,
    pods: Cell<usize>,
}

impl Control {
    pub(super) fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let busybox = tools::find("busybox").unwrap();
        assert!(
            Command::new(busybox)
                .args(["ip", "link", "set", "lo", "up"])
                .status()
                .unwrap()
                .success()
        );
        let kube = Cluster::start().unwrap().sandbox();
        kube.csi_driver(
            DEFAULT_NAME,
            json!({"attachRequired": false, "volumeLifecycleModes": ["Persistent", "Ephemeral"]}),
        );
        let (admin, own) =
            (kube.cluster().admin_kubeconfig(), kube.direct_kubeconfig(&Identity::Node));
        let control = Self::connect(&admin, own, (kube.namespace(), kube.node()));
        Self { sandbox: Some(kube), ..control }
    }

    /// In a guest, the one that [serves](Self::serve) it.
    pub(super) fn outside() -> Self {
        let names = fs::read_to_string(NAMES).unwrap();
        let (admin, own) = (Cluster::ADMIN_IN_GUEST, Cluster::NODE_IN_GUEST);
        Self::connect(admin.as_ref(), own.into(), names.split_once(' ').unwrap())
    }

    fn connect(admin: &Path, kubeconfig: PathBuf, (namespace, node): (&str, &str)) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self {
            admin: runtime.block_on(Api::new(admin)),
            namespace: namespace.into(),
            node: node.into(),
            sandbox: None,
            pods: Cell::new(0),
            runtime,
            kubeconfig,
        }
    }

    pub(super) fn sandbox(&self) -> &Sandbox {
        self.sandbox.as_ref().expect("this part runs beside its API server")
    }

    /// Makes a guest its node.
    pub(super) fn serve(&self, guest: Guest) -> Guest {
        let guest = guest.file(NAMES, format!("{} {}", self.namespace, self.node));
        self.sandbox().cluster().serve(guest, &self.node, &[])
    }

    fn each<F: Future<Output = ()>>(&self, work: impl Iterator<Item = F>) {
        self.runtime.block_on(stream::iter(work).buffer_unordered(WRITERS).count());
    }

    pub(super) fn collection(&self, kind: &str) -> String {
        format!("/api/v1/namespaces/{}/{kind}", self.namespace)
    }

    /// Creates bound claims, each with its number for a name, as have its volume and handle.
    pub(super) fn create_claims(&self, numbers: Range<usize>) {
        self.each(numbers.map(|number| async move {
            let (name, claims) = (claim(number), self.collection("persistentvolumeclaims"));
            let (metadata, modes, size) = (json!({"name": name}), ["ReadWriteOnce"], json!({"storage": "1Gi"}));
            let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
            let made = self.admin.call("POST", &claims, Some(json!({"metadata": metadata, "spec": spec}))).await.unwrap();
            let bound = json!({"namespace": self.namespace, "name": name, "uid": made["metadata"]["uid"]});
            let csi = json!({"driver": DEFAULT_NAME, "volumeHandle": name, "volumeAttributes": {"backing": "dir"}});
            let spec = json!({"accessModes": modes, "capacity": size, "claimRef": bound, "csi": csi});
            let volume = json!({"metadata": metadata, "spec": spec});
            self.admin.call("POST", "/api/v1/persistentvolumes", Some(volume)).await.unwrap();
            let status = json!({"status": {"phase": "Bound", "capacity": size}});
            self.admin.call("PATCH", &format!("{claims}/{name}/status"), Some(status)).await.unwrap();
        }));
    }

    /// A pod with a new name and these claims, which runs until it is told to stop.
    pub(super) fn pod(&self, claims: Range<usize>) -> Value {
        let name = format!("pod-{}", self.pods.replace(self.pods.get() + 1));
        let (volumes, mounts): (Vec<_>, Vec<_>) = (claims.map(claim))
            .map(|name| {
                let volume = json!({"name": name, "persistentVolumeClaim": {"claimName": name}});
                (volume, json!({"name": name, "mountPath": format!("/mnt/{name}")}))
            })
            .unzip();
        let container = json!({
            "name": "main",
            "image": "localhost/busybox:e2e",
            "command": ["sh", "-c", "trap exit TERM; sleep 1000d & wait"],
            "volumeMounts": mounts,
        });
        let spec = json!({
            "nodeName": self.node,
            "serviceAccountName": "default",
            "hostNetwork": true,
            "containers": [container],
            "volumes": volumes,
        });
        json!({"kind": "Pod", "metadata": {"name": name}, "spec": spec})
    }

    /// So many pods, with four claims each.
    pub(super) fn crowd(&self, count: usize) -> Vec<Value> {
        (0..count).map(|index| self.pod(4 * index..4 * index + 4)).collect()
    }

    pub(super) fn create(&self, pods: &[Value]) {
        self.each(pods.iter().map(|pod| async {
            self.admin.call("POST", &self.collection("pods"), Some(pod.clone())).await.unwrap();
        }));
    }

    /// Deletes them at once, with no grace.
    pub(super) fn delete(&self, pods: &[Value]) {
        self.each(pods.iter().map(|pod| async {
            let path = format!("{}/{}", self.collection("pods"), name(pod));
            self.admin.call("DELETE", &path, Some(json!({"gracePeriodSeconds": 0}))).await.unwrap();
        }));
    }
}

/// As long as a provisioner's names are.
fn claim(number: usize) -> String {
    format!("pvc-0a1b2c3d-0000-4000-8000-{number:012}")
}

pub(super) fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}
