//! Pods from an API server that works.

use std::{fs, process::Command};

use mountwarden_core::{Life, Resolution, Update};
use mountwarden_kube::{Options, Origin, Source};
use mountwarden_test_cluster::{Fault, Identity, Rule, Sandbox, json, merged, sandbox};
use mountwarden_test_rig::{eventually, tools, until};

use crate::harness::{Agent, DRIVER, options, runtime, volume};

const CLAIMS: &str = "persistentvolumeclaims";

/// Has a pod come through the watch, so that all news from before has been dealt with.
pub(crate) fn settle(kube: &Sandbox, agent: &Agent) {
    kube.create(kube.pod("marker", &[]));
    agent.await_pod("marker", |_| true);
    kube.force_delete("Pod", "marker");
    agent.await_gone("marker");
}

#[test]
fn a_bad_kubeconfig_fails_the_start_without_quoting_it() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config");
    let start = || {
        let options = Options::new(Origin::Kubeconfig(path.clone()), "here");
        runtime().block_on(Source::start(options)).unwrap_err().to_string()
    };
    assert!(start().contains("No such file"));
    let with_user = |user| {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: 'http://unused.invalid'}}}}]\n\
             users: [{{name: u, user: {user}}}]"
        )
    };
    let plugin = "{exec: {command: sh, args: [-c, 'echo hunter2; exit 1']}}";
    for (content, cause) in [
        ("users:\n- user: {token: hunter2\n".to_owned(), "not a valid kubeconfig, at line"),
        (String::new(), "current context"),
        (with_user("{tokenFile: /no/such/token}"), "/no/such/token"),
        (with_user("{token: \"hunter2\\nx\"}"), "token is not valid"),
        (with_user(plugin), "credential plugin failed"),
    ] {
        fs::write(&path, content).unwrap();
        let message = start();
        assert!(message.contains(cause) && message.contains(path.to_str().unwrap()), "{message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_pod_is_followed_through_its_life_and_its_end_reads_nothing() {
    let Some(kube) = sandbox() else { return };
    let name = kube.bound_claim("data", DRIVER, "vol-1");
    kube.create(kube.pod("db", &["data"]));
    kube.create(merged(kube.pod("far", &[]), &json!({"spec": {"nodeName": "elsewhere"}})));
    let agent = Agent::on(&kube);
    let spec = agent.await_csi("db");
    assert_eq!((spec.id, spec.dir.as_str()), (volume("vol-1"), name.as_str()));
    assert!(spec.policy.attach_required);
    assert!(matches!(agent.history("db")[0].volumes[0].resolution, Resolution::Unknown(_)));

    let (sent, reads) = (agent.history("db").len(), kube.proxy().count("GET", "persistentvolume"));
    kube.patch("Pod", "db", json!({"metadata": {"labels": {"of": "no-interest"}}}));
    kube.set_running("db", true);
    agent.await_pod("db", |pod| pod.running);
    assert_eq!(agent.history("db").len(), sent + 1);

    kube.force_delete("PersistentVolumeClaim", "data");
    kube.delete("Pod", "db");
    agent.await_pod("db", |pod| pod.life == Life::Terminating && pod.running);
    kube.set_running("db", false);
    kube.patch_status("Pod", "db", json!({"phase": "Succeeded"}));
    agent.await_pod("db", |pod| pod.life == Life::Finished && !pod.running);
    assert!(matches!(agent.first("db"), Some(Resolution::Csi(_))));
    kube.force_delete("Pod", "db");
    agent.await_gone("db");
    assert_eq!(kube.proxy().count("GET", "persistentvolume"), reads);
    assert!(agent.history("far").is_empty());
}

#[test]
fn it_works_over_tls() {
    let Some(kube) = sandbox() else { return };
    kube.create(kube.pod("db", &[]));
    let origin = Origin::Kubeconfig(kube.cluster().admin_kubeconfig());
    Agent::start(Options::new(origin, kube.node())).await_pod("db", |_| true);
}

#[test]
fn a_pod_that_comes_before_its_claim_says_why_and_starts_once_it_is_bound() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    let pod = kube.create(kube.pod("db", &["data"]));
    agent.await_blocked("db", "does not exist");
    kube.pending_claim("data", &json!({}));
    agent.await_blocked("db", "is not bound");
    let event = eventually("an Event", || {
        let says =
            |event: &serde_json::Value| event["message"].to_string().contains("is not bound");
        kube.list("Event").into_iter().find(says)
    });
    assert_eq!((&event["type"], &event["reason"]), (&json!("Warning"), &json!("FailedMount")));
    assert_eq!(event["involvedObject"]["uid"], pod["metadata"]["uid"]);
    kube.bind("data", &json!({"csi": {"driver": DRIVER, "volumeHandle": "vol-1"}}));
    agent.await_csi("db");
}

#[test]
fn a_pod_first_seen_terminating_is_resolved_and_a_finished_one_is_not_read_for() {
    let Some(kube) = sandbox() else { return };
    for name in ["leaving", "done"] {
        kube.bound_claim(name, DRIVER, name);
        kube.create(kube.pod(name, &[name]));
    }
    kube.delete("Pod", "leaving");
    kube.patch_status("Pod", "done", json!({"phase": "Failed"}));
    let agent = Agent::start(options(&kube, &Identity::Admin));
    agent.await_csi("leaving");
    agent.await_unknown("done", "has not been read");
    assert_eq!(kube.proxy().count("GET", "claims/done"), 0);
}

#[test]
fn a_driver_that_is_installed_late_changes_its_volumes_and_its_removal_does_not() {
    let Some(kube) = sandbox() else { return };
    let driver = kube.unique("driver");
    kube.bound_claim("data", &driver, "vol-1");
    kube.create(kube.pod("db", &["data"]));
    kube.create(kube.pod_with("inline", &[json!({"name": "v", "csi": {"driver": driver}})]));
    let agent = Agent::on(&kube);
    agent.await_spec("db", |spec| spec.policy.attach_required);
    agent.await_blocked("inline", "needs the CSIDriver");

    let modes = ["Persistent", "Ephemeral"];
    kube.csi_driver(&driver, json!({"attachRequired": false, "volumeLifecycleModes": modes}));
    let spec = agent.await_spec("db", |spec| !spec.policy.attach_required);
    agent.await_csi("inline");
    kube.force_delete("CSIDriver", &driver);
    kube.csi_driver(&kube.unique("other"), json!({}));
    settle(&kube, &agent);
    assert_eq!(agent.await_csi("db"), spec);
    agent.await_csi("inline");
}

#[test]
fn a_service_account_that_may_not_watch_drivers_reads_them_and_follows_its_token_file() {
    let Some(kube) = sandbox() else { return };
    let rules = json!([
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes", CLAIMS, "persistentvolumes"], "verbs": ["get"]},
        {"apiGroups": ["storage.k8s.io"], "resources": ["csidrivers"], "verbs": ["get"]},
    ]);
    let (dir, driver) = (tempfile::tempdir().unwrap(), kube.unique("driver"));
    let file = dir.path().join("token");
    fs::write(&file, "expired\n").unwrap();
    kube.csi_driver(&driver, json!({"podInfoOnMount": true}));
    kube.bound_claim("data", &driver, "vol-1");
    kube.create(kube.pod("db", &["data"]));

    let mut observer = options(&kube, &Identity::TokenFile(file.clone()));
    observer.write_status = false;
    let agent = Agent::start(observer);
    agent.await_problem("401");
    fs::write(&file, kube.service_account("agent", rules) + "\n").unwrap();
    assert!(agent.await_csi("db").policy.pod_info);
    agent.await_no_problems();

    agent.source.set_in_use(volume("vol-1"), true);
    agent.run(agent.source.register_driver(&volume("v").driver, "id", None, &[].into())).unwrap();
    kube.create(kube.pod("waiting", &["absent"]));
    until("a few polls", || kube.proxy().count("GET", "claims/absent") > 2);
    assert!(kube.proxy().requests().iter().all(|request| request.method == "GET"));
}

#[test]
fn the_list_is_complete_only_after_its_last_page_and_then_an_idle_agent_sends_nothing() {
    let Some(kube) = sandbox() else { return };
    for index in 0..251 {
        let claim = format!("claim-{}", index % 10);
        if index < 10 {
            kube.bound_claim(&claim, DRIVER, &claim);
        }
        kube.create(kube.pod(&format!("pod-{index}"), &[&claim]));
    }
    kube.proxy().add(Rule::new(Fault::Status(410)).path("continue=").times(1));
    let agent = Agent::on(&kube);
    agent.await_complete();
    let mut before = agent.updates().into_iter().take_while(|update| *update != Update::Complete);
    assert!(
        before.any(|update| matches!(update, Update::Pod(pod) if pod.info.name.name == "pod-99"))
    );
    assert_eq!((agent.pods().len(), kube.proxy().count("GET", "continue=")), (251, 2));
    until("every volume to resolve", || {
        agent.pods().values().all(|pod| matches!(pod.volumes[0].resolution, Resolution::Csi(_)))
    });
    until("both watches", || kube.proxy().count("GET", "watch=true") == 2);

    let requests = kube.proxy().requests();
    let filter = format!("fieldSelector=spec.nodeName%3D{}&", kube.node());
    for request in requests.iter().filter(|request| request.path.ends_with("/pods")) {
        assert!(request.mentions(&filter), "{request:?}");
        assert_eq!(request.mentions("resourceVersion="), request.is_watch(), "{request:?}");
    }
    // A second agent's unbound claim is the clock: its backoff reaches the cap meanwhile.
    let other = sandbox().unwrap();
    other.create(other.pod("waiting", &["absent"]));
    let _clock = Agent::on(&other);
    until("some seconds to pass", || other.proxy().count("GET", CLAIMS) > 7);
    assert_eq!(kube.proxy().requests().len(), requests.len());
}

#[test]
fn a_pod_that_poses_as_the_mirror_of_another_does_not_displace_it() {
    let Some(kube) = sandbox() else { return };
    let victim = kube.create(kube.pod("victim", &[]));
    let agent = Agent::on(&kube);
    agent.await_complete();
    let mirror = |name, hash| {
        let metadata = json!({"annotations": {"kubernetes.io/config.mirror": hash}});
        kube.create(merged(kube.pod(name, &[]), &json!({"metadata": metadata})));
    };
    mirror("poser", victim["metadata"]["uid"].clone());
    mirror("escape", json!("../.."));
    mirror("real", json!("0abc"));
    kube.force_delete("Pod", "poser");
    settle(&kube, &agent);
    let lives = Vec::from_iter(agent.pods().into_iter().map(|(name, pod)| (name, pod.life)));
    assert_eq!(lives, [("real".to_owned(), Life::Static), ("victim".to_owned(), Life::Active)]);
}

#[test]
fn what_kubectl_prints_gives_the_same_pod_as_the_api_server() {
    let (Some(kube), Some(kubectl)) = (sandbox(), tools::find("kubectl")) else { return };
    let driver = kube.unique("driver");
    kube.csi_driver(&driver, json!({}));
    let name = kube.bound_claim("data", &driver, "0123");
    kube.create(kube.pod("db", &["data"]));
    kube.set_running("db", true);
    let agent = Agent::on(&kube);
    agent.await_csi("db");
    for format in ["yaml", "json"] {
        let dir = tempfile::tempdir().unwrap();
        let output = Command::new(&kubectl)
            .env("KUBECONFIG", kube.cluster().admin_kubeconfig())
            .env("KUBECACHEDIR", dir.path().join("cache"))
            .args(["get", "-n", kube.namespace(), "-o", format, "--show-managed-fields"])
            .args(["pod/db", "pvc/data", &format!("pv/{name}"), &format!("csidriver/{driver}")])
            .output()
            .unwrap();
        mountwarden_kube::check_manifest(&output.stdout).unwrap();
        fs::write(dir.path().join(format!("all.{format}")), output.stdout).unwrap();
        let files = Agent::start(Options::new(Origin::Manifests(dir.path().into()), kube.node()));
        assert_eq!(files.await_pod("db", |_| true), agent.pods()["db"]);
    }
}
