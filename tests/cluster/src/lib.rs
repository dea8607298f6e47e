//! A real etcd and kube-apiserver for tests, and a proxy that breaks requests.
//!
//! The tests of one run share a [`Cluster`], and each takes a [`Sandbox`] in it: a namespace,
//! a Node and a [`Proxy`] of its own. No controller runs, so a test binds claims itself.
//!
//! ```no_run
//! use mountwarden_test_cluster::{Fault, Identity, Rule, sandbox};
//!
//! let Some(kube) = sandbox() else { return };
//! kube.bound_claim("data", "dev.csi.example", "vol-1");
//! kube.create(kube.pod("db", &["data"]));
//! kube.proxy().add(Rule::new(Fault::Status(500)).path("persistentvolumeclaims").times(3));
//! let kubeconfig = kube.kubeconfig(&Identity::Node); // for an agent on the node `kube.node()`
//! ```
//!
//! These functions block, and panic where others would return an error.

#![forbid(unsafe_code)]

mod cluster;
mod fixtures;
mod guest;
mod proxy;
mod rule;
mod sandbox;
mod server;
mod wire;

pub use cluster::{Cluster, free_ports};
pub use fixtures::merged;
pub use proxy::{Proxy, Request};
pub use rule::{Fault, Rule};
pub use sandbox::{Identity, Sandbox};
pub use serde_json::{Value, json};

/// A new sandbox in the shared cluster. `None`, after saying so, without etcd and kube-apiserver.
pub fn sandbox() -> Option<Sandbox> {
    Cluster::shared().map(Cluster::sandbox)
}
