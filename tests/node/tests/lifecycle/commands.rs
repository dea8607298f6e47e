//! What scripts depend on: exit codes, streams, JSON and metrics.

use std::{fs, os::unix::fs::PermissionsExt};

use mountwarden_test_node::{
    Code, Fault, Method::*, Node, Outcome, Process, Value, http_get, json, mount, mountwarden,
    until,
};

/// Whether `actual` has all that `expected` has. Later releases may add keys.
fn covers(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (_, Value::Object(keys)) => keys.iter().all(|(key, value)| covers(&actual[key], value)),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| covers(a, b))
        }
        _ => actual == expected,
    }
}

#[track_caller]
fn assert_fails(outcome: &Outcome, code: i32, part: &str) {
    assert!(outcome.code == code && outcome.stdout.is_empty(), "{outcome:?}");
    assert!(outcome.stderr.contains(part), "no {part:?} in {outcome:?}");
}

#[test]
fn status_has_the_documented_shape_and_a_finding_keeps_its_id() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    let target = node.target(&db, &data);
    let expected = json!({
        "mode": "manage",
        "ready": true,
        "mountEvents": "ebpf",
        "pods": [{
            "namespace": "default", "name": "db", "uid": db.uid, "ready": true,
            "volumes": [{"name": "data", "state": "mounted", "path": target}],
        }],
        "volumes": [{"driver": "dev.csi.example", "handle": "vol-data", "staged": true}],
        "findings": [],
    });
    assert!(covers(&node.status(), &expected), "{:#}", node.status());
    assert_eq!(fs::metadata(node.socket()).unwrap().permissions().mode() & 0o777, 0o600);

    node.set_running(&db, true);
    node.driver.inject(Fault::error(Publish, Code::Internal));
    mount::umount(&target);
    let finding = node.wait_finding("missing-mount");
    let expected = json!({
        "severity": "critical",
        "path": target,
        "pod": {"uid": db.uid, "namespace": "default", "name": "db"},
        "claim": "default/data",
        "driver": "dev.csi.example",
    });
    assert!(covers(&finding, &expected), "{finding:#}");
    assert!(["id", "message", "advice"].iter().all(|key| finding[key].as_str() > Some("")));
    let since = finding["since"].as_str().unwrap().replace(|c: char| c.is_ascii_digit(), "0");
    assert_eq!(since, "0000-00-00T00:00:00.000Z");
    let lost = json!({"ready": false, "volumes": [{"state": "pending"}]});
    assert!(covers(&node.pod_status(&db), &lost), "{:#}", node.status());
    let text = node.cli(&["status"]).stdout;
    assert!(text.contains("critical: missing-mount") && text.contains("default/db"), "{text}");

    node.start(&[]);
    assert_eq!(node.wait_finding("missing-mount")["id"], finding["id"]);
}

#[test]
fn wait_exits_0_when_met_and_1_with_the_reason_on_time_out() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let wait = |pod, state| node.cli(&["wait", pod, "--for", state, "--timeout", "50ms"]);
    assert_eq!(wait("default/unseen", "released").code, 0);
    assert_fails(&wait("default/unseen", "ready"), 1, "has not seen this pod");

    node.driver.inject(Fault::error(Stage, Code::ResourceExhausted));
    let db = node.run_pod("db", &[&node.claim("data")]);
    let reason = node.wait_reason(&db, "NodeStageVolume: ResourceExhausted");
    assert_fails(&wait("default/db", "ready"), 1, &reason);
    node.driver.clear();
    node.wait_ready(&db);
    assert_eq!(wait("default/db", "ready").stdout, "default/db is ready\n");
    assert_fails(&wait("default/db", "released"), 1, "still needs its volumes");
}

#[test]
fn wait_outlasts_a_restart_of_the_agent() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let socket = node.socket().display().to_string();
    let ends = || fs::read_to_string("/proc/net/unix").unwrap().matches(&socket).count();
    until("only the listener is left", || ends() == 1);
    let mut wait = mountwarden();
    wait.args(["wait", "default/db", "--for", "ready", "--timeout", "90s", "--socket"]);
    let mut waiting = Process::spawn(wait.arg(node.socket()), &node.path("wait.log"));
    until("the command has connected", || ends() > 1);

    node.start(&[]);
    node.run_pod("db", &[&node.claim("data")]);
    assert_eq!(waiting.wait().code(), Some(0), "{}", waiting.log());
}

#[test]
fn a_command_that_cannot_do_its_job_says_why_and_exits_2() {
    let Some(node) = Node::with_manifests() else { return };
    let wait = ["wait", "default/db", "--for", "released", "--timeout", "10ms"];
    for command in [&["status"][..], &["mounts", "-o", "json"], &wait] {
        assert_fails(&node.cli(command), 2, "no agent answers");
    }
    assert_fails(&node.cli(&["wait", "db", "--for", "ready"]), 2, "default/db");
    assert_fails(&node.cli(&["status", "-o", "xml"]), 2, "json");

    let file = node.path("file");
    fs::write(&file, "mine").unwrap();
    let file = file.to_str().unwrap();
    for (flags, part) in [
        (["--grace", "5"], "500ms"),
        (["--mode", "boss"], "observe"),
        (["--csi-endpoint", "csi.sock"], "unix:///PATH"),
        (["--root-dir", file], file),
        (["--socket", file], file),
        (["--manifests", file], file),
    ] {
        let mut agent = Process::spawn(&mut node.run_command(&flags), &node.path(flags[0]));
        assert_eq!(agent.wait().code(), Some(2), "{flags:?}");
        assert!(agent.log().lines().any(|line| line.contains(part)), "{}", agent.log());
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "mine");
}

#[test]
fn the_http_address_serves_health_readiness_and_metrics() {
    let Some(mut node) = Node::with_manifests() else { return };
    fs::write(node.manifests().join("bad.yaml"), "kind: [").unwrap();
    node.start_unready(&["--http-addr", "127.0.0.1:0"]);
    let log = node.log();
    let address = log.split("http://").nth(1).unwrap().split('/').next().unwrap();
    let get = |path| http_get(address, path);
    assert!(get("/healthz").contains(" 200 ") && get("/readyz").contains(" 503 "));

    fs::remove_file(node.manifests().join("bad.yaml")).unwrap();
    node.wait_ready(&node.run_pod("db", &[&node.claim("data")]));
    until("the agent is ready", || get("/readyz").contains(" 200 "));
    let metrics = get("/metrics");
    for line in ["mountwarden_ready 1", "mountwarden_pods{ready=\"true\"} 1"] {
        assert!(metrics.lines().any(|served| served == line), "{metrics}");
    }
}

#[test]
fn once_a_wait_has_returned_the_status_is_ready_however_fresh_the_manifests() {
    let Some(mut node) = Node::with_manifests() else { return };
    let db = node.run_pod("db", &[&node.claim("data")]);
    node.start_unready(&[]);
    node.wait_ready(&db);
    assert_eq!(node.status()["ready"], true);
}
