//! One test's share of a cluster, and the verbs on its objects.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};

use crate::{Cluster, Proxy, cluster::write_kubeconfig, merged};

/// Each kind's API version, and whether it is namespaced.
const KINDS: [(&str, &str, bool); 15] = [
    ("CSIDriver", "storage.k8s.io/v1", false),
    ("CSINode", "storage.k8s.io/v1", false),
    ("ClusterRole", "rbac.authorization.k8s.io/v1", false),
    ("ClusterRoleBinding", "rbac.authorization.k8s.io/v1", false),
    ("ConfigMap", "v1", true),
    ("Event", "v1", true),
    ("Lease", "coordination.k8s.io/v1", true),
    ("Namespace", "v1", false),
    ("Node", "v1", false),
    ("PersistentVolume", "v1", false),
    ("PersistentVolumeClaim", "v1", true),
    ("Pod", "v1", true),
    ("Secret", "v1", true),
    ("ServiceAccount", "v1", true),
    ("VolumeAttachment", "storage.k8s.io/v1", false),
];

/// Whose credentials a kubeconfig holds.
#[derive(Clone, Debug)]
pub enum Identity {
    /// May do anything.
    Admin,
    /// The sandbox's node, under the Node authorizer and NodeRestriction. The admin's token
    /// impersonates it, so any node name works without restarting the server.
    Node,
    /// A token, such as [`Sandbox::service_account`] gives.
    Token(String),
    /// A file that holds a token.
    TokenFile(PathBuf),
}

/// A namespace with a `default` service account, a Node, and a proxy.
///
/// Its own verbs act as the admin and bypass the proxy. They take a kind and a name, and supply
/// the API version and the namespace: `kube-node-lease` for a Lease. All sandboxes share the
/// names of cluster-wide objects, CSIDrivers among them: see [`unique`](Self::unique).
pub struct Sandbox {
    cluster: Cluster,
    namespace: String,
    node: String,
    proxy: Proxy,
}

fn serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Sandbox {
    pub(crate) fn new(cluster: Cluster) -> Self {
        // The server picks the name, since other processes may have sandboxes there too.
        let unnamed = json!({"metadata": {"generateName": "test-"}});
        let (_, created) = cluster.request("POST", "/api/v1/namespaces", Some(&unnamed));
        let namespace = created["metadata"]["name"].as_str().map(str::to_owned);
        let namespace = namespace.unwrap_or_else(|| panic!("no namespace was made: {created}"));
        let node = namespace.replace("test-", "node-");
        let proxy = Proxy::start(cluster.0.endpoint.clone());
        let sandbox = Self { cluster, namespace, node, proxy };
        sandbox.create(json!({"kind": "ServiceAccount", "metadata": {"name": "default"}}));
        sandbox.create_node();
        sandbox
    }

    /// The cluster that it is in.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Its namespace's name.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Its Node's name.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The proxy that its kubeconfigs lead through.
    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// `name` with a prefix that no other sandbox uses.
    pub fn unique(&self, name: &str) -> String {
        format!("{}-{name}", self.namespace)
    }

    /// Writes a kubeconfig that leads through the proxy.
    pub fn kubeconfig(&self, identity: &Identity) -> PathBuf {
        self.write_kubeconfig(&json!({"server": self.proxy.url()}), identity)
    }

    /// Writes one that leads straight to the server, over TLS.
    pub fn direct_kubeconfig(&self, identity: &Identity) -> PathBuf {
        let (server, authority) =
            (format!("https://127.0.0.1:{}", self.cluster.port()), self.cluster.certificate());
        self.write_kubeconfig(
            &json!({"server": server, "certificate-authority": authority}),
            identity,
        )
    }

    fn write_kubeconfig(&self, server: &Value, identity: &Identity) -> PathBuf {
        let admin = &self.cluster.0.token;
        let user = match identity {
            Identity::Admin => json!({"token": admin}),
            Identity::Node => self.cluster.node_user(&self.node),
            Identity::Token(token) => json!({"token": token}),
            Identity::TokenFile(file) => json!({"tokenFile": file}),
        };
        let path = self.cluster.0.dir.join(self.unique(&format!("{}.kubeconfig", serial())));
        write_kubeconfig(&path, server, &user);
        path
    }

    /// Creates an object, with its `status` if it has one, and returns it as stored.
    #[track_caller]
    pub fn create(&self, object: Value) -> Value {
        let (kind, name) = kind_and_name(&object);
        let (collection, version) = self.collection(kind);
        let typed = merged(object.clone(), &json!({"apiVersion": version}));
        let created = self.must("POST", &collection, Some(&typed));
        object.get("status").map_or(created, |status| self.patch_status(kind, name, status.clone()))
    }

    /// Creates an object, or merges it into the one that exists.
    #[track_caller]
    pub fn apply(&self, object: Value) -> Value {
        let (kind, name) = kind_and_name(&object);
        if self.get(kind, name).is_none() {
            return self.create(object);
        }
        let patched = self.patch(kind, name, object.clone());
        object.get("status").map_or(patched, |status| self.patch_status(kind, name, status.clone()))
    }

    /// An object, if it exists.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Option<Value> {
        match self.cluster.request("GET", &self.path(kind, name), None) {
            (200, object) => Some(object),
            (404, _) => None,
            (status, answer) => panic!("getting {kind} {name}: {status} {}", answer["message"]),
        }
    }

    /// All objects of a kind: in the sandbox, if the kind is namespaced.
    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let list = self.must("GET", &self.collection(kind).0, None);
        list["items"].as_array().cloned().unwrap_or_default()
    }

    /// Applies a JSON merge patch.
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.must("PATCH", &self.path(kind, name), Some(&patch))
    }

    /// Merges `status` into an object's status.
    #[track_caller]
    pub fn patch_status(&self, kind: &str, name: &str, status: Value) -> Value {
        let path = self.path(kind, name) + "/status";
        self.must("PATCH", &path, Some(&json!({"status": status})))
    }

    /// Deletes gracefully. With no kubelet or controller to finish the job, a pod, claim or
    /// volume stays, with a deletion timestamp.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        self.must("DELETE", &self.path(kind, name), None);
    }

    /// Deletes at once, finalizers or not.
    #[track_caller]
    pub fn force_delete(&self, kind: &str, name: &str) {
        self.must("DELETE", &self.path(kind, name), Some(&json!({"gracePeriodSeconds": 0})));
        if self.get(kind, name).is_some() {
            self.patch(kind, name, json!({"metadata": {"finalizers": null}}));
        }
    }

    /// An object's URL, for [`Cluster::request`].
    #[track_caller]
    pub fn path(&self, kind: &str, name: &str) -> String {
        format!("{}/{name}", self.collection(kind).0)
    }

    #[track_caller]
    pub(crate) fn must(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (status, answer) = self.cluster.request(method, path, body);
        assert!(status < 300, "{method} {path}: {status} {}", answer["message"]);
        answer
    }

    /// The URL of a kind's collection, and its API version.
    #[track_caller]
    fn collection(&self, kind: &str) -> (String, &'static str) {
        let Some((_, version, namespaced)) = KINDS.into_iter().find(|known| known.0 == kind) else {
            panic!("the sandbox does not know the kind {kind}");
        };
        let root = if version == "v1" { "api" } else { "apis" };
        let scope = match kind {
            "Lease" => "namespaces/kube-node-lease/".to_owned(),
            _ if namespaced => format!("namespaces/{}/", self.namespace),
            _ => String::new(),
        };
        (format!("/{root}/{version}/{scope}{}s", kind.to_lowercase()), version)
    }
}

#[track_caller]
fn kind_and_name(object: &Value) -> (&str, &str) {
    let both = object["kind"].as_str().zip(object["metadata"]["name"].as_str());
    both.expect("an object has a kind and a name")
}
