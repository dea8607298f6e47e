//! Findings in the log, the metrics and the Node, and the files that deploy all this.

use std::{fs, path::Path, process::Command};

use mountwarden_test_node::{
    ApiFault, Node, Outcome, Rule, Value, eventually, free_address, json, metrics, mount,
    mountwarden, until,
};
use mountwarden_test_rig::tools;

fn file(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)).unwrap()
}

#[test]
fn a_finding_is_a_line_of_json_a_metric_and_a_condition_beside_kubelets_own() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    node.kube().patch_status(
        "Node",
        node.name(),
        json!({"conditions": [{"type": "Ready", "status": "True"}]}),
    );
    fs::write(node.path("agent.log"), "").unwrap();
    let address = free_address();
    node.guard("observe", &["--log-format", "json", "--node-condition", "--http-addr", &address]);
    let condition = |kind: &str| {
        let conditions =
            node.kube().get("Node", node.name()).unwrap()["status"]["conditions"].take();
        conditions
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["type"] == kind)
            .map(|it| it["status"].clone())
    };
    until("the Node is well", || condition("VolumeProblem") == Some(json!("False")));

    mount::umount(&node.target(&db, &data));
    until("the Node has a problem", || condition("VolumeProblem") == Some(json!("True")));
    assert_eq!(condition("Ready"), Some(json!("True")));
    let line = eventually("the finding is logged", || {
        let lines = Vec::from_iter(
            node.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
        );
        lines.into_iter().find(|line| line["event"] == "raised")
    });
    assert_eq!(line["finding"]["id"], node.wait_finding("missing-mount")["id"]);
    let served = metrics(&address);
    assert!(served.contains(r#"mountwarden_findings{kind="missing-mount",severity="critical"} 1"#));
    assert!(!served.contains(&db.uid) && !served.contains(&data.handle));
}

#[test]
fn the_runbook_has_every_kind_and_the_docs_alerts_and_dashboard_every_name_right() {
    let Some(mut node) = Node::with_manifests() else { return };
    let address = free_address();
    let socket = node.path("nri.sock").display().to_string();
    node.guard(
        "observe",
        &["--http-addr", &address, "--start-gate", "warn", "--nri-socket", &socket],
    );
    let (served, runbook, manual) =
        (metrics(&address), file("docs/findings.md"), file("docs/cli.md"));
    let kinds = served.lines().filter_map(|line| line.strip_prefix("mountwarden_findings{kind=\""));
    let kinds = Vec::from_iter(kinds.map(|rest| rest.split('"').next().unwrap()));
    assert!(kinds.len() >= 22);
    kinds.iter().for_each(|kind| assert!(runbook.contains(&format!("\n### {kind}\n")), "{kind}"));

    let queries =
        file("deploy/chart/files/alerts.yaml") + &file("deploy/chart/files/dashboard.json");
    let words = queries.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter_map(|word| word.strip_prefix("mountwarden_")) {
        // A gauge of no series is not served.
        let is_served = served.contains(&format!("# TYPE mountwarden_{name} "))
            || ["unreachable_mounts", "finding_info"].contains(&name);
        assert!(is_served && manual.contains(&format!("`{name}`")), "{name}");
    }
    let help = Outcome::of(mountwarden().args(["run", "-h"])).stdout;
    let flags = help
        .lines()
        .filter_map(|line| line.trim().split(' ').next().filter(|it| it.starts_with("--")));
    flags.for_each(|flag| assert!(manual.contains(&format!("`{flag}")), "{flag}"));
}

#[test]
fn the_api_server_takes_each_manifest_and_an_observer_may_write_only_events_and_read_no_secret() {
    let (Some(node), Some(kubectl)) = (Node::with_cluster(), tools::find("kubectl")) else {
        return;
    };
    let run = |args: &str| {
        let mut command = Command::new(&kubectl);
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/manifests"));
        command
            .env("HOME", node.path(""))
            .arg("--kubeconfig")
            .arg(node.kube().cluster().admin_kubeconfig());
        Outcome::of(command.args(args.split(' ')))
    };
    let verbs = |profile: &str| {
        let applied = run(&format!("apply --filename {profile}.yaml"));
        assert_eq!(applied.code, 0, "{applied:?}");
        run("get clusterrole mountwarden --output json").json()["rules"].to_string()
    };
    for profile in ["observe", "observe-confined"] {
        let mut rules: Vec<serde_json::Value> = serde_json::from_str(&verbs(profile)).unwrap();
        rules.retain(|rule| rule["resources"] != json!(["events"]));
        let rules = json!(rules).to_string();
        assert!(
            ["create", "patch", "update", "delete", "secrets"].iter().all(|it| !rules.contains(it))
        );
    }
    for profile in ["repair", "protect", "manage-rbac"] {
        assert!(["secrets", "token", "eviction"].iter().all(|it| !verbs(profile).contains(it)));
    }
}

#[test]
fn a_finding_is_one_warning_on_its_pod_or_claim_and_a_series_with_their_names_until_it_clears() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, address) = (node.claim("data"), free_address());
    let db = node.lay_out_db(&data);
    let (target, flags) =
        (node.target(&db, &data), ["--events", "--http-addr", &address, "--mount-events", "ebpf"]);
    let events = |node: &Node, reason: &str| {
        Vec::from_iter(node.kube().list("Event").into_iter().filter(|it| it["reason"] == reason))
    };
    node.guard("observe", &flags);
    node.wait_ready(&db);
    crate::support::run(&format!("umount {}", target.display()));
    until("the pod has a Warning", || !events(&node, "MissingMount").is_empty());
    let series = format!(
        r#"finding_info{{kind="missing-mount",namespace="{}",persistentvolumeclaim="data",pod="db",severity="critical"}} 1"#,
        node.namespace()
    );
    assert!(metrics(&address).contains(&series));

    until("the finding is saved", || {
        std::fs::read_to_string(node.state_dir().join("findings.json"))
            .is_ok_and(|it| it.contains("umount"))
    });
    node.guard("observe", &flags);
    node.wait_finding("missing-mount");
    node.outlast_grace();
    mount::bind(&node.stage(&data), &target);
    until("the pod has a Normal Event", || {
        events(&node, "MissingMountCleared").iter().any(|it| it["type"] == "Normal")
    });
    let [warning] = &events(&node, "MissingMount")[..] else {
        panic!("a restart repeated the Warning")
    };
    assert_eq!(
        (&warning["type"], &warning["involvedObject"]["uid"]),
        (&json!("Warning"), &json!(db.uid))
    );
    assert_eq!(warning["metadata"]["annotations"]["mountwarden/severity"], "critical");
    assert!(warning["message"].as_str().unwrap().contains(r#"unmounted by "umount""#), "{warning}");
    assert!(!metrics(&address).contains(&series));

    let refusal = Rule::new(ApiFault::Status(500)).method("POST").path("/events").times(1);
    node.kube().proxy().add(refusal);
    mount::umount(&node.stage(&data));
    until("the claim has a Warning", || !events(&node, "MissingStage").is_empty());
    let claim = node.kube().get("PersistentVolumeClaim", "data").unwrap();
    assert_eq!(events(&node, "MissingStage")[0]["involvedObject"]["uid"], claim["metadata"]["uid"]);
}
