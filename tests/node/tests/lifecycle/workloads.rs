//! Workloads give pods, and what is no Kubernetes object is skipped.

use mountwarden_test_node::{Node, Value};

use crate::folder::{CLASS, Folder};

const CLAIM_SPEC: &str = "{storageClassName: dev, resources: {requests: {storage: 8Mi}}}";
const CONTAINERS: &str =
    "containers: [{name: main, volumeMounts: [{name: data, mountPath: /pod-data}]}]";

fn workload(kind: &str, name: &str, fields: &str) -> String {
    let version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
    let volumes = format!(
        "volumes: [{{name: data, ephemeral: {{volumeClaimTemplate: {{spec: {CLAIM_SPEC}}}}}}}]"
    );
    format!(
        "apiVersion: {version}\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n  template: {{spec: {{{CONTAINERS}, {volumes}}}}}\n  {fields}\n"
    )
}

fn names(status: &Value, list: &str) -> Vec<String> {
    status[list].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

#[test]
fn each_workload_gives_its_pods_and_a_stateful_set_keeps_its_claims() {
    let Some(mut node) = Node::with_manifests() else { return };
    let set = |replicas: u8| {
        let claims =
            format!("volumeClaimTemplates: [{{metadata: {{name: data}}, spec: {CLAIM_SPEC}}}]");
        workload("StatefulSet", "set", &format!("replicas: {replicas}\n  {claims}"))
    };
    let others = [
        workload("Deployment", "web", "replicas: 2"),
        workload("DaemonSet", "each", ""),
        workload("Job", "once", "parallelism: 3\n  completions: 1"),
        workload("Job", "later", "suspend: true"),
    ];
    node.write("class.yaml", CLASS);
    node.write("others.yaml", &others.join("---\n"));
    let deleting =
        "  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}\n";
    node.write("set.yaml", &(set(2) + deleting));
    node.start(&["--delete-volumes"]);
    let pods = ["each-0", "once-0", "set-0", "set-1", "web-0", "web-1"];
    assert_eq!(names(&node.status(), "pods"), pods);
    for pod in pods {
        assert_eq!(node.sh(pod, &format!("ls /pod-data; echo {pod} >/pod-data/name")), "");
    }

    node.write("others.yaml", &others[0].replace("replicas", "replica"));
    node.wait_status("the slip is named", |it| {
        it["problems"].to_string().contains("did you mean replicas?")
    });
    assert_eq!(node.sh("web-1", "cat /pod-data/name"), "web-1");
    node.remove("others.yaml");
    node.write("set.yaml", &set(1));
    node.wait_claim("data-set-1", "released", "retains it");
    node.wait_status("the ephemeral volumes are deleted", |it| {
        names(it, "claims") == ["default/data-set-0", "default/data-set-1"]
    });
    node.write("set.yaml", &set(2));
    assert_eq!((node.sh("set-1", "cat /pod-data/name"), node.volume_count()), ("set-1".into(), 2));
    node.remove("set.yaml");
    node.wait_clean();
}

#[test]
fn a_workload_beside_its_own_pods_gives_no_more_and_other_files_hold_nothing_up() {
    let Some(mut node) = Node::with_manifests() else { return };
    let owner = "ownerReferences: [{kind: ReplicaSet, name: web-5d9c, controller: true}]";
    let pod = format!(
        "kind: Pod\nmetadata: {{name: web-5d9c-x7, {owner}}}\nspec: {{containers: [{{name: main}}]}}\n"
    );
    node.write("dump.yaml", &format!("{}---\n{pod}", workload("Deployment", "web", "")));
    let skipped = [
        ("Chart.yaml", "apiVersion: v2\nname: driver\nversion: 1.0.0\n"),
        ("kustomization.yaml", "resources:\n  - dump.yaml\n"),
        ("patch.json", r#"[{"op": "remove", "path": "/spec/replicas"}]"#),
        ("service.yaml", "apiVersion: v1\nkind: Service\nmetadata: {name: web}\n"),
        ("values.yaml", "kind: Deployment\nimage: {tag: latest}\nvolumes: []\n"),
    ];
    skipped.iter().for_each(|(file, text)| node.write(file, text));
    node.start(&[]);
    let status = node.status();
    assert_eq!(names(&status, "pods"), ["web-5d9c-x7"]);
    for (index, (file, _)) in skipped.iter().enumerate() {
        assert!(status["skipped"][index].as_str().unwrap().contains(file), "{status}");
    }

    for (text, problem) in [
        ("apiVersion: v1\n", "kind: it is missing"),
        ("image: x\n", "no Kubernetes object any more"),
        (
            "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\n",
            "a pod needs a container",
        ),
        (&*workload("Deployment", "web", "replicas: 2000000000"), "over 10000 objects"),
    ] {
        node.write("dump.yaml", text);
        let status = node.wait_status(problem, |it| it["problems"].to_string().contains(problem));
        assert_eq!(names(&status, "pods"), ["web-5d9c-x7"]);
    }
}
