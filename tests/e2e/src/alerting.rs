//! A stray unmount reaches the places where a platform team looks: Events, and Prometheus's alerts.

use std::{
    fs,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use mountwarden_test_cluster::free_ports;
use mountwarden_test_rig::{PATIENCE, Process, tools};
use serde_json::{Value, json};

use crate::{
    machine::{Machine, NODE, until},
    objects::claimed,
};

pub(crate) fn stray_unmount(machine: &mut Machine, prometheus: &Path) {
    machine.install("observe", "5m");
    let target = machine.run_pod("paged", claimed("ledger")) + "/mount";
    let [agent_port, port] = free_ports();
    let _forward = machine.forward_metrics(agent_port);
    let _prometheus = start_prometheus(prometheus, machine.dir.path(), agent_port, port);
    until("Prometheus scrapes the agent", || {
        ask(port, "targets")["activeTargets"][0]["health"] == "up"
    });

    // The time includes starting a shell and `umount` in the guest, and `kubectl` here.
    let began = Instant::now();
    let pid = machine.sh(&format!("umount {target} & echo $!; wait $!"));
    while !machine.get("/api/v1/namespaces/default/events").is_some_and(|it| is_told(&it)) {
        assert!(began.elapsed() < PATIENCE, "the pod got no Event");
        sleep(Duration::from_millis(20));
    }
    let described = machine.kubectl("describe pod paged");
    println!("`kubectl describe pod` showed a stray unmount after {:.2?}", began.elapsed());
    let event = described.lines().find(|line| line.contains("MissingMount")).unwrap();
    println!("{event}");
    assert!(event.contains("Warning") && event.contains("umount") && event.contains(pid.trim()));

    let labels = json!({
        "alertname": "MountwardenPodVolumeFault",
        "namespace": "default",
        "pod": "paged",
        "persistentvolumeclaim": "ledger",
        "kind": "missing-mount",
        "severity": "critical",
    });
    let fires = || {
        let is_it = |alert: &Value| alert["state"] == "firing" && alert["labels"] == labels;
        ask(port, "alerts")["alerts"].as_array().unwrap().iter().any(is_it)
    };
    until("the alert fires", fires);
    println!("Prometheus fired {labels} after {:.0?}", began.elapsed());
    machine.delete_pod("paged");
    until("the alert is resolved", || !fires());
    machine.sh("mountwarden wait --node --for released --timeout 5m");
}

fn is_told(events: &Value) -> bool {
    let is_it =
        |it: &Value| it["reason"] == "MissingMount" && it["involvedObject"]["name"] == "paged";
    events["items"].as_array().unwrap().iter().any(is_it)
}

/// Scrapes as the chart's PodMonitor does, and evaluates the chart's alerts as they are.
fn start_prometheus(program: &Path, dir: &Path, agent_port: u16, port: u16) -> Process {
    let rules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/chart/files/alerts.yaml");
    let labels = json!({"namespace": "mountwarden", "pod": "the-agent", "node": NODE});
    let target = json!({"targets": [format!("127.0.0.1:{agent_port}")], "labels": labels});
    let config = json!({
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [rules],
        "scrape_configs": [{"job_name": "mountwarden", "honor_labels": true, "static_configs": [target]}],
    });
    fs::write(dir.join("prometheus.yaml"), config.to_string()).unwrap();
    let mut command = Command::new(program);
    command.args(["--config.file=prometheus.yaml", "--storage.tsdb.path=series"]).current_dir(dir);
    command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
    Process::spawn(&mut command, &dir.join("prometheus"))
}

/// The data of one of Prometheus's routes, or null while it does not answer.
fn ask(port: u16, route: &str) -> Value {
    let mut wget = Command::new(tools::find("busybox").unwrap());
    wget.args(["wget", "-Y", "off", "-qO-", &format!("http://127.0.0.1:{port}/api/v1/{route}")]);
    let answer = serde_json::from_slice::<Value>(&wget.output().unwrap().stdout);
    answer.unwrap_or_default()["data"].take()
}
