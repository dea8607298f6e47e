//! Starts etcd and kube-apiserver on loopback, with the authorizers of a real cluster.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use mountwarden_test_rig::{eventually, tools};
use rcgen::KeyPair;
use serde_json::{Value, json};

use crate::{Sandbox, server::Server, wire::Endpoint};

/// Another process may take a free port before the server does.
const TRIES: u32 = 3;
/// The address of the Service `kubernetes`.
pub(crate) const SERVICE: &str = "10.96.0.1";
const NO_CONTROLLERS: &[&str] = &["--disable-admission-plugins=ServiceAccount"];

/// A control plane with no controllers. It ends with its last clone and sandbox, or the process.
#[derive(Clone)]
pub struct Cluster(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) endpoint: Endpoint,
    port: u16,
    pub(crate) token: String,
    pub(crate) dir: PathBuf,
    /// The two servers, and what removes `dir` after them. None if another process has them.
    _servers: Option<([Server; 2], Server)>,
}

impl Cluster {
    /// The variable that names the admin's kubeconfig of a cluster that another process has
    /// started.
    pub const VARIABLE: &str = "MOUNTWARDEN_TEST_CLUSTER";

    /// The cluster that [`Self::VARIABLE`] names, or else the one of this process, which the first
    /// caller starts. Any thread may call it, isolated or not. `None`, after saying so, if a
    /// program is missing.
    pub fn shared() -> Option<&'static Self> {
        static SHARED: OnceLock<Cluster> = OnceLock::new();
        if let Some(kubeconfig) = env::var_os(Self::VARIABLE) {
            return Some(SHARED.get_or_init(|| Self::join(kubeconfig.as_ref())));
        }
        let (etcd, apiserver) = (tools::find("etcd")?, tools::find("kube-apiserver")?);
        Some(SHARED.get_or_init(|| Self::launch(&etcd, &apiserver, NO_CONTROLLERS)))
    }

    /// A cluster for one test alone. It costs seconds of CPU.
    pub fn start() -> Option<Self> {
        Some(Self::launch(&tools::find("etcd")?, &tools::find("kube-apiserver")?, NO_CONTROLLERS))
    }

    /// A cluster for the caller's own controllers and kubelet, which give pods their tokens.
    pub fn for_real_pods() -> Option<Self> {
        Some(Self::launch(&tools::find("etcd")?, &tools::find("kube-apiserver")?, &[]))
    }

    /// Its port on loopback.
    pub(crate) fn port(&self) -> u16 {
        self.0.port
    }

    /// The file of its certificate, which is also for the address of the Service `kubernetes`.
    pub fn certificate(&self) -> PathBuf {
        self.0.dir.join("tls.crt")
    }

    /// A kubeconfig's user, with which the admin impersonates a node.
    pub(crate) fn node_user(&self, node: &str) -> Value {
        let name = format!("system:node:{node}");
        json!({"token": self.0.token, "as": name, "as-groups": ["system:nodes"]})
    }

    /// A new namespace, Node and proxy.
    pub fn sandbox(&self) -> Sandbox {
        Sandbox::new(self.clone())
    }

    /// Any request, as the admin and past every proxy. A `PATCH` is a JSON merge patch.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        match self.0.endpoint.call(&self.0.token, method, path, body) {
            Ok(answer) => answer,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// The admin's kubeconfig, over TLS and past every proxy. kubectl takes this one.
    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.0.dir.join("admin.kubeconfig")
    }

    fn join(admin_kubeconfig: &Path) -> Self {
        let config = fs::read(admin_kubeconfig).expect("the shared cluster has a kubeconfig");
        let config: Value = serde_json::from_slice(&config).expect("the kubeconfig is JSON");
        let text = |at| config.pointer(at).and_then(Value::as_str).expect("it is the admin's");
        let port = text("/clusters/0/cluster/server").rsplit(':').next();
        let port = port.and_then(|port| port.parse().ok()).expect("its server has a port");
        let dir = admin_kubeconfig.with_file_name("");
        let endpoint = Endpoint::new(port, &dir.join("tls.crt"));
        let token = text("/users/0/user/token").into();
        Self(Arc::new(Shared { endpoint, port, token, dir, _servers: None }))
    }

    fn launch(etcd: &Path, apiserver: &Path, more: &[&str]) -> Self {
        let dir = tempfile::Builder::new().prefix("mountwarden-cluster-").tempdir();
        let dir = dir.expect("a temporary directory can be made").keep();
        let sweeper = Server::sweeper(&dir);
        let token = write_credentials(&dir);
        let mut logs = String::new();
        for attempt in 0..TRIES {
            let [store, peer, port] = free_ports();
            let data = dir.join(format!("etcd-{attempt}"));
            let mut servers = [
                Server::start(
                    apiserver,
                    &api_flags(&dir, store, port, more),
                    dir.join("apiserver.log"),
                ),
                Server::start(etcd, &etcd_flags(&data, store, peer), dir.join("etcd.log")),
            ];
            let endpoint = Endpoint::new(port, &dir.join("tls.crt"));
            let answers = |path| matches!(endpoint.call(&token, "GET", path, None), Ok((200, _)));
            let started = eventually("kube-apiserver to be ready", || {
                let ready = answers("/readyz") && answers("/api/v1/namespaces/kube-node-lease");
                (ready || servers.iter_mut().any(Server::exited)).then_some(ready)
            });
            if started {
                let server = format!("https://127.0.0.1:{port}");
                let cluster =
                    json!({"server": server, "certificate-authority": dir.join("tls.crt")});
                write_kubeconfig(&dir.join("admin.kubeconfig"), &cluster, &json!({"token": token}));
                let shared =
                    Shared { endpoint, port, token, dir, _servers: Some((servers, sweeper)) };
                return Self(Arc::new(shared));
            }
            logs = servers.map(|server| server.log_tail()).join("\n\n");
        }
        panic!("the cluster did not start in {TRIES} tries:\n{logs}");
    }
}

pub(crate) fn write_kubeconfig(path: &Path, cluster: &Value, user: &Value) {
    fs::write(path, kubeconfig(cluster, user)).expect("the kubeconfig can be written");
}

pub(crate) fn kubeconfig(cluster: &Value, user: &Value) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    format!("{config:#}")
}

/// Returns the admin's token.
fn write_credentials(dir: &Path) -> String {
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1", SERVICE].map(str::to_owned))
        .expect("ring works");
    let [accounts, random] = [(); 2].map(|()| KeyPair::generate().expect("ring works"));
    let token = String::from_iter(random.public_key_raw().iter().map(|byte| format!("{byte:02x}")));
    for (name, content) in [
        ("tls.crt", tls.cert.pem()),
        ("tls.key", tls.signing_key.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
    ] {
        fs::write(dir.join(name), content).expect("the credentials can be written");
    }
    token
}

/// Ports on loopback that were free just now.
pub fn free_ports<const N: usize>() -> [u16; N] {
    let held = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port"));
    held.map(|listener| listener.local_addr().expect("it is bound").port())
}

fn etcd_flags(data: &Path, port: u16, peer: u16) -> [String; 8] {
    [
        format!("--data-dir={}", data.display()),
        format!("--listen-client-urls=http://127.0.0.1:{port}"),
        format!("--advertise-client-urls=http://127.0.0.1:{port}"),
        format!("--listen-peer-urls=http://127.0.0.1:{peer}"),
        format!("--initial-advertise-peer-urls=http://127.0.0.1:{peer}"),
        format!("--initial-cluster=default=http://127.0.0.1:{peer}"),
        "--unsafe-no-fsync".to_owned(),
        "--log-level=warn".to_owned(),
    ]
}

fn api_flags(dir: &Path, etcd: u16, port: u16, more: &[&str]) -> Vec<String> {
    let files = [
        ("tls-cert-file", "tls.crt"),
        ("tls-private-key-file", "tls.key"),
        ("token-auth-file", "tokens.csv"),
        ("service-account-key-file", "accounts.pub"),
        ("service-account-signing-key-file", "accounts.key"),
    ];
    let fixed = [
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
    ];
    (files.iter().map(|(flag, file)| format!("--{flag}={}", dir.join(file).display())))
        .chain(fixed.iter().chain(more).map(|&flag| flag.to_owned()))
        .chain([format!("--etcd-servers=http://127.0.0.1:{etcd}"), format!("--secure-port={port}")])
        .collect()
}
