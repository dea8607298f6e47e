//! A node for tests of the real binary: a private mount namespace, a root in kubelet's layout, the
//! dev driver, and pods from manifests or from a real API server.
//!
//! ```no_run
//! use mountwarden_test_node::{Method, Node};
//!
//! let Some(mut node) = Node::with_manifests() else { return }; // or `with_cluster`
//! node.start(&[]);
//! let data = node.claim("data");
//! let db = node.run_pod("db", &[&data]);
//! node.wait_ready(&db);
//! std::fs::write(node.target(&db, &data).join("table"), "rows").unwrap();
//!
//! node.delete_pod(&db);
//! node.wait_clean();
//! assert_eq!(node.driver.successes(&data.handle).last(), Some(&Method::Unstage));
//! ```
//!
//! Paths and records are worked out here with none of the agent's code, so that tests can judge
//! it. Like the rig, these functions block, and panic where others would return an error.

#![forbid(unsafe_code)]

mod beside;
mod commands;
mod http;
mod layout;
pub mod mount;
mod node;
mod objects;
mod runtime;
mod tenants;

pub use commands::{Outcome, environment, mountwarden};
pub use http::{free_address, http_get, metrics};
pub use layout::{record_of, sha256, tree, write_file};
pub use mountwarden_test_cluster::{Fault as ApiFault, Identity, Rule, Sandbox, merged};
pub use mountwarden_test_driver::{Call, Code, DevDriver, Fault, Method};
pub use mountwarden_test_rig::{Process, Signal, eventually, is_mounted, mounts, until};
pub use node::{Node, Source};
pub use objects::{Pod, Volume};
pub use runtime::{Runtime, container_request};
pub use serde_json::{Value, json};
pub use tenants::Container;
