//! An API server in a network of its own, and the claims and pods that are written to it.

use std::{cell::Cell, ops::Range, path::PathBuf, process::Command};

use futures::{StreamExt, stream};
use mountwarden_test_cluster::{Cluster, Identity, Sandbox};
use mountwarden_test_driver::DEFAULT_NAME;
use mountwarden_test_rig::tools;
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::api::Api;

/// How many objects are written at once.
const WRITERS: usize = 32;

pub(super) struct Control {
    pub(super) runtime: Runtime,
    pub(super) admin: Api,
    pub(super) kube: Sandbox,
    /// The node's own credentials, over TLS.
    pub(super) kubeconfig: PathBuf,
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
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self {
            admin: runtime.block_on(Api::new(&kube.cluster().admin_kubeconfig())),
            kubeconfig: kube.direct_kubeconfig(&Identity::Node),
            pods: Cell::new(0),
            runtime,
            kube,
        }
    }

    fn each<F: Future<Output = ()>>(&self, work: impl Iterator<Item = F>) {
        self.runtime.block_on(stream::iter(work).buffer_unordered(WRITERS).count());
    }

    pub(super) fn collection(&self, kind: &str) -> String {
        format!("/api/v1/namespaces/{}/{kind}", self.kube.namespace())
    }

    /// Creates bound claims, each with its number for a name, as have its volume and handle.
    pub(super) fn create_claims(&self, numbers: Range<usize>) {
        self.each(numbers.map(|number| async move {
            let (name, claims) = (claim(number), self.collection("persistentvolumeclaims"));
            let (metadata, modes, size) = (json!({"name": name}), ["ReadWriteOnce"], json!({"storage": "1Gi"}));
            let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
            let made = self.admin.call("POST", &claims, Some(json!({"metadata": metadata, "spec": spec}))).await.unwrap();
            let bound = json!({"namespace": self.kube.namespace(), "name": name, "uid": made["metadata"]["uid"]});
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
        let claims = Vec::from_iter(claims.map(claim));
        let mut pod = self.kube.pod(&name, &Vec::from_iter(claims.iter().map(String::as_str)));
        pod["spec"]["hostNetwork"] = true.into();
        pod["spec"]["containers"][0]["image"] = "localhost/busybox:e2e".into();
        pod["spec"]["containers"][0]["command"] =
            json!(["sh", "-c", "trap exit TERM; sleep 1000d & wait"]);
        pod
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
pub(super) fn claim(number: usize) -> String {
    format!("pvc-0a1b2c3d-0000-4000-8000-{number:012}")
}

pub(super) fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}
