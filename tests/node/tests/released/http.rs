//! The HTTP routes, and the metrics.

use mountwarden_test_node::{Node, free_address, http_get, metrics, mount, until};

use crate::support::{Names, assert_kept};

/// The labels whose values the agent chooses, and which alerts and dashboards therefore name.
const FIXED_VALUES: [&str; 8] =
    ["kind", "method", "ready", "reason", "repair", "result", "severity", "type"];

fn add_metrics(names: &mut Names, scrape: &str) {
    for line in scrape.lines() {
        names.extend(line.strip_prefix("# TYPE ").map(|typed| typed.replace(' ', " is a ")));
        let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) else {
            continue;
        };
        for (label, value) in labels.split([',', '}']).filter_map(|pair| pair.split_once('=')) {
            names.insert(format!("{name} has {label}"));
            if FIXED_VALUES.contains(&label) {
                names.insert(format!("{name} has {label}={value}"));
            }
        }
    }
}

#[test]
fn every_route_answers_as_it_did_before_and_after_the_agent_is_ready() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (address, mut names) = (free_address(), Names::new());
    let mut add_routes = |when: &str| {
        for route in ["/healthz", "/readyz", "/metrics"] {
            let answer = http_get(&address, route).to_lowercase();
            let code = answer.split(' ').nth(1).unwrap();
            let kind = answer.lines().find_map(|line| line.strip_prefix("content-type: ")).unwrap();
            names.insert(format!("{route} answers {code} {when}, as {kind}"));
        }
    };
    let unreadable = node.manifest("Pod", "db");
    std::fs::write(&unreadable, "{").unwrap();
    node.guard("observe", &["--http-addr", &address]);
    add_routes("while the pods are unknown");
    std::fs::remove_file(unreadable).unwrap();
    node.wait_status("the agent is ready", |status| status["ready"] == true);
    add_routes("once the pods are known");
    assert_kept("http.txt", &names);
}

#[test]
fn every_metric_remains_with_its_type_and_labels() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (address, mut names) = (free_address(), Names::new());
    node.guard("manage", &["--http-addr", &address, "--stats-interval=100ms"]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.set_running(&db, true);
    until("usage is served", || metrics(&address).contains("persistentvolumeclaim="));
    add_metrics(&mut names, &metrics(&address));

    node.guard("observe", &["--http-addr", &address]);
    mount::umount(&node.target(&db, &data));
    node.wait_finding("missing-mount");
    add_metrics(&mut names, &metrics(&address));
    mount::dead(&node.target(&db, &data));
    until("the dead mount is counted", || metrics(&address).contains("server="));
    add_metrics(&mut names, &metrics(&address));
    assert_kept("metrics.txt", &names);
}
