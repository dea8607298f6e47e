//! Leads a guest to a cluster that runs outside it.

use std::fs;

use mountwarden_test_rig::guest::Guest;
use serde_json::json;

use crate::{
    Cluster,
    cluster::{SERVICE, kubeconfig},
};

impl Cluster {
    /// Where a guest has its node's kubeconfig.
    pub const NODE_IN_GUEST: &str = "/etc/kubeconfig";
    /// Where it has the admin's.
    pub const ADMIN_IN_GUEST: &str = "/etc/admin.kubeconfig";

    /// Gives a guest the network 10.96.0.0/24, with this cluster at the address of the Service
    /// `kubernetes`, and both kubeconfigs. `forwards` are more options for [`Guest::network`].
    pub fn serve(&self, guest: Guest, node: &str, forwards: &[String]) -> Guest {
        let api = format!("guestfwd=tcp:{SERVICE}:443-cmd:busybox nc 127.0.0.1 {}", self.port());
        let server =
            json!({"server": format!("https://{SERVICE}"), "certificate-authority": "/etc/ca.crt"});
        (guest.network(&[&["net=10.96.0.0/24".into(), api], forwards].concat().join(",")))
            .file("/etc/ca.crt", fs::read(self.certificate()).expect("the certificate is there"))
            .file(Self::NODE_IN_GUEST, kubeconfig(&server, &self.node_user(node)))
            .file(Self::ADMIN_IN_GUEST, kubeconfig(&server, &json!({"token": self.0.token})))
    }
}
