//! The chart's admission policy and hooks, with Helm and an API server.

use std::{fs, path::Path, process::Command};

use mountwarden_test_node::{Outcome, json, mountwarden, until};
use mountwarden_test_rig::tools;

#[test]
fn an_agent_may_write_only_for_its_own_node_and_its_condition_is_taken_off_again() {
    let (Some(cluster), Some(kubectl), Some(helm)) =
        (mountwarden_test_cluster::Cluster::start(), tools::find("kubectl"), tools::find("helm"))
    else {
        return;
    };
    let (kube, dir) = (cluster.sandbox(), tempfile::tempdir().unwrap());
    let run = |program: &Path, args: &[&str]| {
        let mut command = Command::new(program);
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy"));
        command.env("HOME", dir.path()).env("KUBECONFIG", cluster.admin_kubeconfig());
        Outcome::of(command.args(["--namespace", kube.namespace()]).args(args))
    };
    let installed = run(
        &helm,
        &[
            "install",
            "mountwarden",
            "chart",
            "--set",
            "nodeCondition=true,networkPolicy.enabled=true",
        ],
    );
    assert_eq!(installed.code, 0, "{installed:?}");
    assert!(run(&helm, &["get", "hooks", "mountwarden"]).stdout.contains("post-delete"));
    kube.create(json!({"kind": "Node", "metadata": {"name": "other"}}));
    let spec = json!({"nodeName": kube.node(), "serviceAccountName": "mountwarden", "containers": [{"name": "it", "image": "none"}]});
    kube.create(json!({"kind": "Pod", "metadata": {"name": "agent"}, "spec": spec}));
    // kubectl reads what it is about to patch, which the agent does not.
    let account = format!("--serviceaccount={}:mountwarden", kube.namespace());
    run(&kubectl, &["create", "clusterrole", "kubectl", "--verb=get", "--resource=nodes/status"]);
    run(&kubectl, &["create", "clusterrolebinding", "kubectl", "--clusterrole=kubectl", &account]);
    let token = run(
        &kubectl,
        &["create", "token", "mountwarden", "--bound-object-kind=Pod", "--bound-object-name=agent"],
    );
    let as_agent =
        |args: &[&str]| run(&kubectl, &[&["--token", token.stdout.trim()], args].concat());

    let set = |node: &str, condition: &str| {
        let patch = json!({"status": {"conditions": [{"type": condition, "status": "True"}]}});
        as_agent(&["patch", "node", node, "--subresource=status", "--patch", &patch.to_string()])
    };
    until("the policy holds", || {
        let refusal = set("other", "VolumeProblem").stderr;
        eprint!("{refusal}");
        refusal.contains("only to its own Node")
    });
    assert_eq!(set(kube.node(), "VolumeProblem").stderr, "");
    assert!(set(kube.node(), "Broken").stderr.contains("no other condition"));
    let write_event = |host: &str| {
        let (file, object) = (
            dir.path().join("event"),
            json!({"kind": "Pod", "namespace": kube.namespace(), "name": "db"}),
        );
        let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": host}, "involvedObject": object, "source": {"host": host}});
        fs::write(&file, event.to_string()).unwrap();
        as_agent(&["create", "--filename", file.to_str().unwrap()]).code
    };
    assert_eq!([kube.node(), "other"].map(write_event), [0, 1]);

    let upgrade =
        run(&helm, &["upgrade", "mountwarden", "chart", "--dry-run=server", "--reset-values"]);
    assert!(upgrade.stdout.contains("post-upgrade"), "{upgrade:?}");
    let removed = Outcome::of(
        mountwarden().args(["remove-conditions", "--kubeconfig"]).arg(cluster.admin_kubeconfig()),
    );
    assert_eq!(removed.code, 0, "{removed:?}");
    assert!(!json!(kube.list("Node")).to_string().contains(r#""type":"VolumeProblem""#));
}
