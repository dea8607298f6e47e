//! The agent as a client of a real API server: its credentials, its load and its patience.

use std::{
    env, fs,
    time::{Duration, Instant},
};

use mountwarden_test_node::{
    ApiFault, Identity, Method, Node, Rule, Value, is_mounted, json, mount, until,
};

use crate::support::Extras;

/// A setting that makes a short test a long one.
fn seconds(name: &str) -> Option<u64> {
    let text = env::var(format!("MOUNTWARDEN_TEST_{name}_SECONDS")).ok()?;
    Some(text.parse().expect("a number of seconds"))
}

/// The permissions that `docs/api-server.md` lists for `manage`.
fn documented_rules() -> Value {
    let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let storage = "storage.k8s.io";
    json!([
        rule("", "pods", &["list", "watch"]),
        rule(storage, "csidrivers", &["get", "list", "watch"]),
        rule("", "persistentvolumeclaims", &["get"]),
        rule("", "persistentvolumes", &["get"]),
        rule("", "nodes", &["get", "patch"]),
        rule("coordination.k8s.io", "leases", &["get"]),
        rule("", "nodes/status", &["patch"]),
        rule(storage, "volumeattachments", &["get"]),
        rule(storage, "csinodes", &["get", "create", "update"]),
        rule("", "persistentvolumeclaims/status", &["patch"]),
        rule("", "secrets", &["get"]),
        rule("", "serviceaccounts/token", &["create"]),
        rule("", "events", &["create", "patch"]),
    ])
}

#[test]
fn a_service_account_needs_only_the_documented_permissions_and_its_token_may_rotate() {
    let Some(mut node) = Node::with_cluster() else { return };
    let file = node.path("token");
    fs::write(&file, node.kube().service_account("first", documented_rules())).unwrap();
    node.kubeconfig = Some(node.kube().kubeconfig(&Identity::TokenFile(file.clone())));
    node.csi_driver(json!({"attachRequired": true, "tokenRequests": [{"audience": "vault"}]}));
    node.start(&["--resize-interval=200ms"]);
    let kube = node.kube();
    let csi = json!({"nodePublishSecretRef": node.secret("login", "open sesame")});
    let data = node.dir_claim("data", json!({}), csi);
    let db = node.run_pod("db", &[&data]);
    node.wait_event(&db, "VolumeAttachment");

    fs::write(node.path("next"), kube.service_account("second", documented_rules())).unwrap();
    fs::rename(node.path("next"), &file).unwrap();
    kube.delete("ClusterRoleBinding", &kube.unique("first"));
    kube.proxy().cut_watches();
    kube.attachment(&data.dir, json!({"attached": true}));
    node.wait_ready(&db);
    kube.patch("PersistentVolume", &data.dir, json!({"spec": {"capacity": {"storage": "2Gi"}}}));
    until("the claim grows", || {
        kube.get("PersistentVolumeClaim", "data").unwrap()["status"]["capacity"]["storage"] == "2Gi"
    });
    node.delete_pod(&db);
    until("the volume is withdrawn", || kube.volumes_in_use().is_empty());
    assert!(kube.get("CSINode", node.name()).is_some() && node.leftovers().is_empty());
    assert!(kube.proxy().count("GET", "/leases/") > 0);
    node.wait_status("nothing is refused", |status| status["problems"] == json!([]));
}

#[test]
fn throttling_and_an_expired_watch_lose_no_pod_and_no_deletion() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let (data, proxy) = (node.claim("data"), node.kube().proxy());
    let goes = node.run_pod("goes", &[&data]);
    node.wait_ready(&goes);
    proxy.add(Rule::new(ApiFault::Status(410)).path("pods").path("watch=true"));
    proxy.add(Rule::new(ApiFault::Status(429)).path("/pods").times(1));
    proxy.add(Rule::new(ApiFault::Status(429)).path("persistentvolume").times(1));
    proxy.cut_watches();
    let comes = node.run_pod("comes", &[&data]);
    node.delete_pod(&goes);
    node.wait_ready(&comes);
    node.wait_released(&goes);
    assert!(proxy.requests().iter().any(|request| request.status == Some(429)));
}

/// `MOUNTWARDEN_TEST_IDLE_SECONDS=600` makes it long enough for the checks to come.
#[test]
fn an_idle_agent_with_250_pods_sends_nothing_but_its_watches_and_a_slow_check_for_expansion() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.change_driver(|driver| driver.no_staging());
    for name in (0..250).map(|index| format!("pod-{index}")) {
        node.run_pod(&name, &[&node.claim(&name)]);
    }
    node.run_pod("second-page", &[]);
    let start = Instant::now();
    node.start(&[]);
    node.wait_status("all pods are ready", |status| {
        let pods = status["pods"].as_array().unwrap();
        pods.len() == 251 && pods.iter().all(|pod| pod["ready"] == true)
    });
    let proxy = node.kube().proxy();
    assert_eq!(proxy.count("GET", "continue="), 1);
    let (busy, calls) = (proxy.requests().len(), node.driver.all_calls().len());
    // The agent's own timer marks the time in which it has nothing to do.
    let idle = format!("{}s", seconds("IDLE").unwrap_or(5));
    assert_eq!(node.cli(&["wait", "absent/pod", "--for", "ready", "--timeout", &idle]).code, 1);

    // Neither a check nor a watch comes sooner than 150 s after the last.
    let (mut checks, lived) =
        (proxy.requests().split_off(busy), start.elapsed().as_secs() as usize);
    checks.retain(|request| !request.is_watch());
    let is_check = |path: &str| path.starts_with("/api/v1/persistentvolumes/");
    assert_eq!(checks.iter().find(|sent| sent.method != "GET" || !is_check(&sent.path)), None);
    assert!(checks.len() <= 250 * (lived / 150), "{} checks in {lived} s", checks.len());
    let watches = proxy.count("GET", "watch=true");
    assert!(watches <= 2 * (1 + lived / 150), "{watches} watches in {lived} s");
    assert_eq!(node.driver.all_calls().len(), calls);
    println!("{busy} requests to set up; {} checks in {idle}; {watches} watches", checks.len());
}

/// `MOUNTWARDEN_TEST_OUTAGE_SECONDS=3600` makes it the hour that the agent is built to outlast.
#[test]
fn an_outage_touches_no_mount_costs_few_requests_and_is_caught_up_with() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let [kept, dropped, added] = ["kept", "dropped", "added"].map(|name| node.claim(name));
    let (stays, goes) = (node.run_pod("stays", &[&kept]), node.run_pod("goes", &[&dropped]));
    node.wait_ready(&stays);
    node.wait_ready(&goes);
    let target = node.target(&stays, &kept);
    fs::write(target.join("table"), "rows").unwrap();
    let (ids, calls) = (mount::ids(&target), node.driver.calls().len());

    let (proxy, start) = (node.kube().proxy(), Instant::now());
    let refused = || proxy.requests().iter().filter(|request| request.fault.is_some()).count();
    proxy.outage();
    node.delete_pod(&goes);
    let comes = node.run_pod("comes", &[&added]);
    node.wait_status("the outage shows", |status| status["problems"] != json!([]));
    until("the agent tries again", || refused() >= 8);
    while start.elapsed() < Duration::from_secs(seconds("OUTAGE").unwrap_or(0)) {
        assert_eq!(node.pod_status(&stays)["ready"], true);
        std::thread::sleep(Duration::from_secs(5));
    }
    assert_eq!(node.driver.calls().len(), calls);
    assert!(is_mounted(node.target(&goes, &dropped)));
    let (requests, away) = (refused(), start.elapsed());
    assert!(requests as u64 <= 100 + away.as_secs() / 8, "{requests} requests in {away:?}");

    proxy.clear();
    node.wait_ready(&comes);
    node.wait_released(&goes);
    node.wait_status("the problems clear", |status| status["problems"] == json!([]));
    assert_eq!(mount::ids(&target), ids);
    assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");
    assert_eq!(node.driver.successes(&kept.handle), [Method::Stage, Method::Publish]);
    let (back, lines) = (start.elapsed() - away, node.log().lines().count());
    println!("{requests} requests in {away:.0?} away; caught up in {back:.1?}; {lines} log lines");
}
