//! The cluster keeps its promises to the tests that use it.

use std::{
    io::{BufRead, BufReader},
    net::TcpStream,
    path::Path,
    process::{Command, Stdio},
};

use mountwarden_test_cluster::{Cluster, Value};
use mountwarden_test_rig::{isolate, tools, until};

/// Set in the copy of this binary that is to be killed.
const VICTIM: &str = "MOUNTWARDEN_TEST_VICTIM";

#[test]
fn a_killed_test_process_leaves_no_server_and_no_files() {
    if std::env::var_os(VICTIM).is_some() {
        println!("\n{VICTIM}={}", Cluster::shared().unwrap().admin_kubeconfig().display());
        // Its parent holds the other end.
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let Some(_) = tools::find("etcd").and_then(|_| tools::find("kube-apiserver")) else { return };
    let mut victim = Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "a_killed_test_process"])
        .env(VICTIM, "1")
        .env_remove(Cluster::VARIABLE)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines().map(Result::unwrap);
    let file = lines.find_map(|line| Some(line.strip_prefix(VICTIM)?[1..].to_owned())).unwrap();
    let config: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let server = config["clusters"][0]["cluster"]["server"].as_str().unwrap();
    TcpStream::connect(server.strip_prefix("https://").unwrap()).unwrap();

    victim.kill().unwrap();
    victim.wait().unwrap();
    let dir = Path::new(&file).parent().unwrap();
    until("the servers to end", || !any_process_names(dir));
    until("the files to go", || !dir.exists());
}

fn any_process_names(dir: &Path) -> bool {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut lines = processes.flat_map(|one| std::fs::read_to_string(one.path().join("cmdline")));
    lines.any(|line| line.contains(&*dir.to_string_lossy()))
}

#[test]
fn the_cluster_outlives_the_isolated_thread_that_started_it() {
    let started = std::thread::spawn(|| isolate().and_then(|_scratch| Cluster::start()));
    let Some(kube) = started.join().unwrap().map(|cluster| cluster.sandbox()) else { return };
    let volume = kube.bound_claim("data", "dev.csi.example", "vol-1");

    let Some(kubectl) = tools::find("kubectl") else { return };
    let cache = tempfile::tempdir().unwrap();
    let output = Command::new(kubectl)
        .env("KUBECONFIG", kube.cluster().admin_kubeconfig())
        .env("KUBECACHEDIR", cache.path())
        .args(["-n", kube.namespace(), "get", "pvc", "data", "-o"])
        .arg("jsonpath={.status.phase} {.spec.volumeName}")
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("Bound {volume}"), "{output:?}");
}
