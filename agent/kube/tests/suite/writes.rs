//! What the agent writes to the cluster, and what it reads for a call, as a node.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::{SignedDuration, Timestamp},
};
use mountwarden_core::{DriverName, TokenRequest, Update};
use mountwarden_kube::Error;
use mountwarden_test_cluster::{Fault, Identity, Rule, Value, json, sandbox};
use mountwarden_test_rig::{eventually, until};

use crate::harness::{Agent, DRIVER, named, options, volume};

fn unique(handle: &str) -> String {
    format!("kubernetes.io/csi/{DRIVER}^{handle}")
}

fn register(agent: &Agent, driver: &str, id: &str, zone: &str) -> Result<(), Error> {
    let topology = BTreeMap::from([("topology.example/zone".to_owned(), zone.to_owned())]);
    agent.run(agent.source.register_driver(
        &DriverName::new(driver).unwrap(),
        id,
        Some(16),
        &topology,
    ))
}

#[test]
fn volumes_in_use_starts_from_what_was_there_and_needs_one_read() {
    let Some(kube) = sandbox() else { return };
    let foreign = "kubernetes.io/iscsi/disk".to_owned();
    let attached = json!([{"name": unique("a^b"), "devicePath": ""}]);
    let status = json!({"volumesInUse": [foreign, unique("old")], "volumesAttached": attached});
    kube.patch_status("Node", kube.node(), status);
    let agent = Agent::on(&kube);
    let found = Update::Node { in_use: [volume("old")].into(), attached: [volume("a^b")].into() };
    until("the Node's lists", || agent.updates().contains(&found));

    agent.source.set_in_use(volume("old"), true);
    agent.source.set_in_use(volume("never"), false);
    // It returns once the writer has seen that there is nothing to write.
    let error = agent.run(agent.source.attachment(&volume("old"))).unwrap_err();
    assert!(!matches!(error, Error::NotInUse(_)), "{error}");
    assert_eq!(kube.proxy().count("PATCH", "/nodes/"), 0);

    (0..100).for_each(|index| agent.source.set_in_use(volume(&format!("{index}")), true));
    until("all to be listed", || kube.volumes_in_use().len() == 102);
    (0..100).for_each(|index| agent.source.set_in_use(volume(&format!("{index}")), false));
    agent.source.set_in_use(volume("old"), false);
    until("all to be withdrawn", || kube.volumes_in_use() == [foreign.clone()]);
    assert_eq!(kube.proxy().count("GET", "/nodes/"), 1);
    assert!(kube.proxy().count("PATCH", "/nodes/") < 20);
}

#[test]
fn a_write_whose_answer_was_lost_is_not_taken_for_one_that_never_landed() {
    let Some(kube) = sandbox() else { return };
    kube.proxy().add(Rule::new(Fault::LoseAnswer).method("PATCH"));
    let agent = Agent::on(&kube);
    agent.source.set_in_use(volume("v"), true);
    until("the write to land", || kube.volumes_in_use() == [unique("v")]);
    agent.source.set_in_use(volume("v"), false);
    until("it to be undone", || kube.volumes_in_use().is_empty());
    kube.proxy().clear();
    agent.await_no_problems();
}

#[test]
fn an_attachment_counts_only_once_the_volume_is_listed_in_use() {
    let Some(kube) = sandbox() else { return };
    let name = kube.bound_claim("data", DRIVER, "vol-1");
    let failing = json!({"attached": false, "attachError": {"message": "no free slot"}});
    let attachment = kube.attachment(&name, failing);
    kube.proxy().add(Rule::new(Fault::Status(500)).method("PATCH"));
    let agent = Agent::on(&kube);
    let look = || agent.run(agent.source.attachment(&volume("vol-1"))).map_err(|e| e.to_string());
    agent.source.set_in_use(volume("vol-1"), true);
    agent.await_problem("said 500");
    let error = look().unwrap_err();
    assert!(error.contains("volumesInUse") && error.contains("said 500"), "{error}");
    assert_eq!(kube.proxy().count("GET", "volumeattachments"), 0);

    kube.proxy().clear();
    until("the attacher's error", || look().unwrap_err().contains("attachError: no free slot"));
    assert_eq!(kube.volumes_in_use(), [unique("vol-1")]);
    kube.attachment(&name, json!({"attached": true, "attachmentMetadata": {"lun": "3"}}));
    assert_eq!(look().unwrap()["lun"].expose(), "3");
    kube.patch(
        "VolumeAttachment",
        &attachment,
        json!({"metadata": {"finalizers": ["a.example/b"]}}),
    );
    kube.delete("VolumeAttachment", &attachment);
    assert!(look().unwrap_err().contains("is being deleted"));
}

#[test]
fn a_missing_node_holds_up_nothing_and_is_written_when_it_comes() {
    let Some(kube) = sandbox() else { return };
    kube.force_delete("Node", kube.node());
    kube.bound_claim("data", DRIVER, "vol-1");
    kube.create(kube.pod("db", &["data"]));
    let agent = Agent::on(&kube);
    agent.await_csi("db");
    let empty = Update::Node { in_use: [].into(), attached: [].into() };
    until("word of the Node", || agent.updates().contains(&empty));
    register(&agent, DRIVER, "id", "a").unwrap();
    agent.source.set_in_use(volume("vol-1"), true);
    agent.await_problem("does not exist");

    kube.create_node();
    until("the volume to be listed", || kube.volumes_in_use() == [unique("vol-1")]);
    until("the CSINode", || kube.get("CSINode", kube.node()).is_some());
    agent.await_no_problems();
}

#[test]
fn drivers_are_registered_as_kubelet_does_it() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    let metadata = || kube.get("Node", kube.node()).unwrap()["metadata"].take();
    let expect = |ids: &[(&str, &str)]| {
        let entry = |(name, id): &(&str, &str)| {
            let keys = ["topology.example/zone"];
            json!({"name": name, "nodeID": id, "topologyKeys": keys, "allocatable": {"count": 16}})
        };
        until("the CSINode to follow", || {
            let drivers =
                kube.get("CSINode", kube.node()).unwrap_or_default()["spec"]["drivers"].clone();
            drivers.as_array().cloned().unwrap_or_default() == Vec::from_iter(ids.iter().map(entry))
        });
        let annotation = metadata()["annotations"]["csi.volume.kubernetes.io/nodeid"].clone();
        let annotation: Value = serde_json::from_str(annotation.as_str().unwrap_or("{}")).unwrap();
        assert_eq!(annotation, Value::from_iter(ids.iter().copied()));
    };
    register(&agent, "one", "id-1", "a").unwrap();
    expect(&[("one", "id-1")]);
    register(&agent, "two", "id-2", "a").unwrap();
    expect(&[("one", "id-1"), ("two", "id-2")]);
    assert_eq!(
        kube.get("CSINode", kube.node()).unwrap()["metadata"]["ownerReferences"][0]["uid"],
        metadata()["uid"]
    );

    let writes =
        || kube.proxy().requests().iter().filter(|request| request.method != "GET").count();
    let before = writes();
    register(&agent, "two", "id-2", "a").unwrap();
    let refusal = eventually("a verdict in time", || register(&agent, "three", "id", "b").err());
    assert!(matches!(refusal, Error::TopologyConflict { .. }), "{refusal}");
    assert_eq!(writes(), before);

    register(&agent, "one", "changed", "a").unwrap();
    expect(&[("two", "id-2"), ("one", "changed")]);
    for driver in ["one", "two"] {
        agent.run(agent.source.unregister_driver(&DriverName::new(driver).unwrap())).unwrap();
    }
    expect(&[]);
    assert_eq!(metadata()["labels"]["topology.example/zone"], "a");
}

#[test]
fn registration_does_not_wait_for_an_api_server_that_hangs() {
    let Some(kube) = sandbox() else { return };
    kube.proxy().add(Rule::new(Fault::Hang));
    let agent = Agent::on(&kube);
    register(&agent, DRIVER, "id", "a").unwrap();
    assert_eq!(kube.get("CSINode", kube.node()), None);
    kube.proxy().clear();
    until("the CSINode", || kube.get("CSINode", kube.node()).is_some());
}

#[test]
fn an_expansion_is_noticed_and_then_recorded_in_the_claim() {
    let Some(kube) = sandbox() else { return };
    let name = kube.bound_claim("data", DRIVER, "vol-1");
    kube.create(kube.pod("db", &["data"]));
    let mut options = options(&kube, &Identity::Node);
    options.expansion_period = Duration::from_millis(100);
    let agent = Agent::start(options);
    assert_eq!(agent.await_csi("db").grow_to, None);
    let (claims, volumes) = ("persistentvolumeclaims/", "persistentvolumes/");
    let reads = [claims, volumes].map(|part| kube.proxy().count("GET", part));
    until("a few checks", || kube.proxy().count("GET", volumes) > reads[1] + 2);
    assert_eq!(kube.proxy().count("GET", claims), reads[0]);

    let condition = |kind| json!({"type": kind, "status": "True"});
    let pending = json!({
        "conditions": [condition("FileSystemResizePending"), condition("ModifyingVolume")],
        "allocatedResourceStatuses": {"storage": "NodeResizePending"},
    });
    kube.patch_status("PersistentVolumeClaim", "data", pending);
    kube.patch("PersistentVolume", &name, json!({"spec": {"capacity": {"storage": "3Gi"}}}));
    agent.await_spec("db", |spec| spec.grow_to == Some(3 << 30));
    kube.proxy().add(Rule::new(Fault::Status(409)).method("PATCH").times(1));
    agent.run(agent.source.resized(&named(kube.namespace(), "data"), 3 << 30)).unwrap();
    agent.await_spec("db", |spec| spec.grow_to.is_none());
    let status = kube.get("PersistentVolumeClaim", "data").unwrap()["status"].take();
    assert_eq!(status["capacity"]["storage"], "3Gi");
    assert_eq!(status["conditions"].as_array().unwrap().len(), 1);
    assert_eq!(status["conditions"][0]["type"], "ModifyingVolume");
    assert_eq!(status["allocatedResourceStatuses"], Value::Null);
}

#[test]
fn a_shared_volume_that_another_node_has_expanded_grows_here_too_unless_it_needs_no_node() {
    let Some(kube) = sandbox() else { return };
    let exempt = json!({"volume.kubernetes.io/node-expansion-not-required": "true"});
    let claims = [("exempt", exempt), ("shared", json!({}))];
    let volumes = claims.map(|(name, annotations)| {
        let spec = json!({"accessModes": ["ReadWriteMany"]});
        kube.pending_claim(name, &json!({"metadata": {"annotations": annotations}, "spec": spec}));
        kube.create(kube.pod(name, &[name]));
        (name, kube.bind(name, &json!({"csi": {"driver": DRIVER, "volumeHandle": name}})))
    });
    let mut options = options(&kube, &Identity::Node);
    options.expansion_period = Duration::from_millis(100);
    let agent = Agent::start(options);
    for (name, volume) in &volumes {
        assert_eq!(agent.await_csi(name).grow_to, None);
        let (size, path) = (json!({"capacity": {"storage": "3Gi"}}), format!("claims/{name}"));
        let reads = kube.proxy().count("GET", &path);
        kube.patch_status("PersistentVolumeClaim", name, size.clone());
        kube.patch("PersistentVolume", volume, json!({"spec": size}));
        until("the claim is read", || kube.proxy().count("GET", &path) > reads);
    }
    agent.await_spec("shared", |spec| spec.grow_to == Some(3 << 30));
    assert_eq!(agent.await_csi("exempt").grow_to, None);
    agent.run(agent.source.resized(&named(kube.namespace(), "shared"), 3 << 30)).unwrap();
    agent.await_spec("shared", |spec| spec.grow_to.is_none());
}

#[test]
fn secrets_and_pod_bound_tokens_are_served_and_tokens_go_with_their_pod() {
    let Some(kube) = sandbox() else { return };
    let driver = kube.unique("driver");
    let audiences = json!([{"audience": "vault"}, {"audience": ""}]);
    kube.csi_driver(
        &driver,
        json!({"volumeLifecycleModes": ["Ephemeral"], "tokenRequests": audiences}),
    );
    let csi = json!({"driver": driver, "nodePublishSecretRef": {"name": "key"}});
    kube.create(kube.pod_with("db", &[json!({"name": "v", "csi": csi})]));
    let agent = Agent::on(&kube);
    let (spec, pod) = (agent.await_csi("db"), agent.await_pod("db", |_| true).info);

    let secret = || agent.run(agent.source.secret(spec.secrets.publish.as_ref().unwrap()));
    until("a definite answer", || matches!(secret(), Err(Error::NoSecret(_))));
    kube.create(
        json!({"kind": "Secret", "metadata": {"name": "key"}, "stringData": {"k": "hunter2"}}),
    );
    assert_eq!(secret().unwrap()["k"].expose(), "hunter2");
    kube.patch("Secret", "key", json!({"data": {"raw": "/w=="}}));
    assert!(matches!(secret(), Err(Error::BinarySecret { key, .. }) if key == "raw"));

    let ask = |requests: &[TokenRequest]| agent.run(agent.source.tokens(&pod, requests));
    let text = eventually("tokens", || ask(&spec.policy.tokens).ok());
    let tokens: Value = serde_json::from_str(text.expose()).unwrap();
    assert!(tokens[""]["expirationTimestamp"].as_str().unwrap().parse::<Timestamp>().is_ok());
    let review = json!({"spec": {"token": tokens["vault"]["token"], "audiences": ["vault"]}});
    let path = "/apis/authentication.k8s.io/v1/tokenreviews";
    let (_, review) = kube.cluster().request("POST", path, Some(&review));
    let extra = &review["status"]["user"]["extra"];
    assert_eq!(extra["authentication.kubernetes.io/pod-uid"][0], pod.uid.as_str());

    let issued = kube.proxy().count("POST", "/token");
    assert_eq!(ask(&spec.policy.tokens).unwrap(), text);
    assert_eq!(kube.proxy().count("POST", "/token"), issued);
    kube.force_delete("Pod", "db");
    agent.await_gone("db");
    assert_ne!(ask(&spec.policy.tokens).ok(), Some(text));
}

#[test]
fn events_are_deduplicated_and_a_flood_from_one_pod_does_not_silence_another() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    let [noisy, quiet] = ["noisy", "quiet"].map(|name| {
        kube.create(kube.pod(name, &[]));
        agent.await_pod(name, |_| true).info
    });
    (0..50).for_each(|_| agent.source.event(&noisy, "FailedMount", "again"));
    (0..50).for_each(|index| agent.source.event(&noisy, "FailedMount", &format!("new {index}")));
    agent.source.event(&quiet, "FailedMount", &"\u{1b}long".repeat(5000));
    let of = |pod: &str| {
        let events = kube.list("Event").into_iter().filter(|e| e["involvedObject"]["name"] == pod);
        Vec::from_iter(events.map(|event| event["message"].as_str().unwrap().to_owned()))
    };
    let message = eventually("the last Event", || of("quiet").pop());
    assert!(message.len() < 2500 && !message.contains('\u{1b}'));
    assert_eq!(of("noisy").iter().filter(|message| *message == "again").count(), 1);
    assert!((10..13).contains(&of("noisy").len()));
}

#[test]
fn a_repeated_event_is_counted_in_place_and_made_again_once_it_has_expired() {
    let Some(kube) = sandbox() else { return };
    let mut options = options(&kube, &Identity::Node);
    options.event_period = Duration::ZERO;
    let agent = Agent::start(options);
    kube.create(kube.pod("db", &[]));
    let pod = agent.await_pod("db", |_| true).info;
    let repeat = |count: u32| {
        agent.source.event(&pod, "FailedMount", "again");
        eventually("the count", || match &kube.list("Event")[..] {
            [event] if event["count"] == count => Some(event["metadata"]["name"].clone()),
            _ => None,
        })
    };
    let name = repeat(1);
    assert_eq!([repeat(2), repeat(3)], [name.clone(), name.clone()]);
    kube.delete("Event", name.as_str().unwrap());
    assert_ne!(repeat(4), name);
    assert_eq!(kube.proxy().count("POST", "/events"), 2);
}

#[test]
fn the_node_gets_the_event_of_a_pod_whose_namespace_is_being_deleted() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    kube.create(kube.pod("db", &[]));
    let pod = agent.await_pod("db", |_| true).info;
    let namespace = format!("/api/v1/namespaces/{}", kube.namespace());
    assert_eq!(kube.cluster().request("DELETE", &namespace, None).0, 200);
    // The server learns of the deletion from a cache of its own.
    let account = json!({"metadata": {"generateName": "trial-"}});
    let accounts = format!("{namespace}/serviceaccounts");
    until("it takes nothing new", || {
        kube.cluster().request("POST", &accounts, Some(&account)).0 == 403
    });

    agent.source.note_finding(Some(&*pod).into(), true, "StuckTeardown", "it stays", "7", &[]);
    let of_node = format!("/api/v1/events?fieldSelector=involvedObject.name={}", kube.node());
    until("the Node has it", || {
        kube.cluster().request("GET", &of_node, None).1["items"][0]["message"]
            == format!("pod {}/db: it stays", kube.namespace())
    });
}

#[test]
fn a_lease_is_live_while_it_is_renewed_whatever_its_holders_clock_says() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    let look = || agent.run(agent.source.kubelet_lease()).unwrap();
    let renew = |hours, seconds| {
        let time = MicroTime(Timestamp::now() + SignedDuration::from_hours(hours));
        let spec =
            json!({"holderIdentity": "k", "leaseDurationSeconds": seconds, "renewTime": time});
        kube.apply(json!({"kind": "Lease", "metadata": {"name": kube.node()}, "spec": spec}));
    };
    assert_eq!(look(), None);
    renew(0, 600);
    assert_eq!(look().unwrap().holder, "k");
    for skew in [-2, 2] {
        renew(skew, 600);
        std::thread::scope(|scope| {
            let looking = scope.spawn(look);
            until("a verdict", || {
                renew(skew, 600);
                looking.is_finished()
            });
            assert!(looking.join().unwrap().is_some(), "{skew}");
        });
        renew(skew, 2);
        assert_eq!(look(), None, "{skew}");
    }
}
