//! `kubectl mountwarden status` on an API server of its own, with 5,000 Nodes.

use std::{process::Command, thread};

use mountwarden_test_cluster::{Cluster, Identity};
use mountwarden_test_node::{Outcome, json};
use mountwarden_test_rig::{binary, tools};

const NODES: usize = 5000;
/// Every so many Nodes, one has no agent.
const BARE: usize = 100;

#[test]
fn a_reader_who_may_not_exec_learns_of_each_finding_and_of_each_node_with_no_agent() {
    let (Some(cluster), Some(kubectl)) = (Cluster::start(), tools::find("kubectl")) else { return };
    let kube = cluster.sandbox();
    let create =
        |path: &str, object| assert_eq!(cluster.request("POST", path, Some(&object)).0, 201);
    let [pods, events] =
        ["pods", "events"].map(|it| format!("/api/v1/namespaces/{}/{it}", kube.namespace()));
    let add = |index: usize| {
        let name = format!("node-{index:04}");
        create("/api/v1/nodes", json!({"metadata": {"name": name, "labels": {"fleet": "yes"}}}));
        if !index.is_multiple_of(BARE) {
            let metadata =
                json!({"name": name, "labels": {"app.kubernetes.io/name": "mountwarden"}});
            let containers = json!([{"name": "mountwarden", "image": "none"}]);
            create(
                &pods,
                json!({"metadata": metadata, "spec": {"nodeName": name, "containers": containers}}),
            );
        }
    };
    thread::scope(|scope| {
        (0..16).for_each(|first| _ = scope.spawn(move || (first..NODES).step_by(16).for_each(add)));
    });
    let facts = json!({"mountwarden/kind": "missing-mount", "mountwarden/severity": "critical"});
    create(
        &events,
        json!({
            "metadata": {"name": "lost", "labels": {"mountwarden/finding": "7"}, "annotations": facts},
            "involvedObject": {"kind": "Pod", "namespace": kube.namespace(), "name": "db"},
            "type": "Warning", "message": "it is not mounted", "source": {"host": "node-4321"},
        }),
    );

    let reads = json!([{"apiGroups": [""], "resources": ["nodes", "pods", "events"], "verbs": ["get", "list"]}]);
    let reader = kube.direct_kubeconfig(&Identity::Token(kube.service_account("reader", reads)));
    let status = |kubeconfig, flags: &[&str]| {
        let mut plugin = Command::new(binary("kubectl-mountwarden"));
        plugin.env_clear().env("PATH", kubectl.parent().unwrap()).env("KUBECONFIG", kubeconfig);
        let home = tempfile::tempdir().unwrap();
        Outcome::of(plugin.env("HOME", home.path()).args(["status", "-l", "fleet=yes"]).args(flags))
    };
    let shown = status(reader, &[]);
    println!("{}", shown.stdout);
    for part in [
        "0 of 5000 nodes answered",
        "45 more nodes have no agent",
        "4950 agents were not asked, since you may not exec",
        "node node-4321: it is not mounted",
    ] {
        assert!(shown.stdout.contains(part), "{part}: {shown:?}");
    }
    assert!(shown.code == 0 && shown.stdout.lines().count() < 30, "{shown:?}");

    // No kubelet is behind these Nodes, so each `exec` fails.
    let asked = status(cluster.admin_kubeconfig(), &["--timeout", "1s", "-o", "json"]);
    let fleet: serde_json::Value = serde_json::from_str(&asked.stdout).unwrap();
    let troubled =
        fleet["nodes"].as_array().unwrap().iter().find(|it| it["node"] == "node-4321").unwrap();
    assert!(troubled["error"].is_string() && troubled["findings"][0]["id"] == "7", "{troubled}");
    assert_eq!((asked.code, &fleet["notAsked"]), (2, &json!("--timeout was over")));
}
