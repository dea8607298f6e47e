//! Claims that are bound, created, attached and deleted with no cluster.

use std::{fs, thread, time::Duration};

use mountwarden_test_node::{Code, DevDriver, Fault, Method::*, Node, json, tree, until};

use crate::folder::{CLAIM, CLASS, Folder, POD};

const DELETING: &[&str] = &["--delete-volumes"];

fn node_with_a_pod(flags: &[&str]) -> Option<Node> {
    let mut node = Node::with_manifests()?;
    [("class.yaml", CLASS), ("claim.yaml", CLAIM), ("pod.yaml", POD)]
        .iter()
        .for_each(|(file, text)| node.write(file, text));
    node.start(flags);
    node.sh("db", "echo rows >/pod-data/table");
    Some(node)
}

fn take_away(node: &Node) {
    node.remove("pod.yaml");
    node.remove("claim.yaml");
    node.wait_clean();
}

fn put_back(node: &Node) {
    node.write("claim.yaml", CLAIM);
    node.write("pod.yaml", POD);
}

#[test]
fn a_volume_outlives_its_claim_until_a_person_deletes_it() {
    let Some(mut node) = node_with_a_pod(&[]) else { return };
    let volume = node.wait_claim("data", "bound", "")["volume"].as_str().unwrap().to_owned();
    assert!(
        node.cli(&["delete-volume", &volume])
            .stderr
            .contains("its claim default/data is in the folder")
    );
    take_away(&node);
    node.wait_claim("data", "released", "without --delete-volumes");
    assert!(node.cli(&["status"]).stdout.contains(&format!("mountwarden delete-volume {volume}")));

    node.start(&[]);
    put_back(&node);
    assert_eq!(node.sh("db", "cat /pod-data/table"), "rows");
    node.remove("claim.yaml");
    node.wait_claim("data", "released", "still names its claim");
    assert!(node.cli(&["delete-volume", &volume]).stderr.contains("still in use"));
    node.remove("pod.yaml");
    until("it is deleted", || node.cli(&["delete-volume", &volume]).code == 0);
    assert_eq!(node.driver.successes(&volume).iter().filter(|it| **it == Create).count(), 1);
    assert_eq!((node.volume_count(), tree(&node.root.join("controller")).len()), (0, 0));
}

#[test]
fn the_flag_deletes_only_what_a_whole_folder_and_the_class_give_up() {
    let Some(mut node) = node_with_a_pod(DELETING) else { return };
    node.write("class.yaml", &format!("{CLASS}reclaimPolicy: retain\n"));
    take_away(&node);
    node.wait_claim("data", "released", "is malformed");
    node.kill();
    node.write("class.yaml", CLASS);
    node.write("claim.yaml", &CLAIM.replace("spec:", "spek:"));
    node.start_unready(DELETING);
    node.wait_claim("data", "released", "has not been read whole");
    assert_eq!(node.volume_count(), 1);
    node.remove("claim.yaml");
    node.wait_status("it is deleted", |status| status["claims"] == json!([]));
    assert_eq!(node.volume_count(), 0);
}

#[test]
fn a_call_that_is_cut_short_is_repeated_even_if_its_claim_has_gone() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.write("class.yaml", CLASS);
    node.write("claim.yaml", CLAIM);
    node.driver.inject(Fault::hang_after(Create));
    node.start(&[]);
    node.driver.wait_held(Create);
    node.kill();
    node.driver.clear();
    node.remove("claim.yaml");
    node.driver.inject(Fault::hang(Delete));
    node.start(DELETING);
    node.driver.wait_held(Delete);
    assert_eq!(node.volume_count(), 1);
    node.start(&[]);
    node.wait_claim("data", "deleting", "without --delete-volumes");
    node.start(DELETING);
    node.driver.clear();
    node.wait_status("the deletion is finished", |status| status["claims"] == json!([]));
    assert_eq!(node.volume_count(), 0);
}

#[test]
fn kills_at_any_point_leak_no_volume_and_lose_none() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.change_driver(|it| it.capabilities(&["attach"]));
    [("class.yaml", CLASS), ("claim.yaml", CLAIM), ("pod.yaml", POD)]
        .iter()
        .for_each(|(file, text)| node.write(file, text));
    let flags = ["--delete-volumes", "--mount-events", "mountinfo"];
    node.start(&flags);
    node.sh("db", "echo rows >/pod-data/table");
    for method in [Create, Attach, Detach, Delete] {
        node.driver.inject(Fault::delay(method, Duration::from_millis(20)));
    }
    let kills = std::env::var("MOUNTWARDEN_KILLS").map_or(24, |it| it.parse().unwrap());
    for round in 0..kills {
        let app = |n: u64| {
            format!("{CLAIM}---\n{POD}")
                .replace("ame: data", &format!("ame: data-{n}"))
                .replace("db", &format!("app-{n}"))
        };
        // The kill comes while the volumes of this round are made, or those of the last are deleted.
        let calls = node.driver.all_calls().len();
        match round % 2 {
            0 => node.write(
                "app.yaml",
                &Vec::from_iter((0..3).map(|n| app(round * 3 + n))).join("---\n"),
            ),
            _ => node.remove("app.yaml"),
        }
        let wanted = if round % 2 == 0 { [Create, Attach] } else { [Detach, Delete] };
        until("the driver is called", || {
            node.driver.all_calls()[calls..].iter().any(|it| wanted.contains(&it.method))
        });
        thread::sleep(Duration::from_millis(round * 37 % 120));
        node.start(&flags);
    }
    _ = fs::remove_file(node.manifests().join("app.yaml"));
    until("one volume and its attachment are left", || {
        tree(&node.root.join("controller")).len() == 2
    });
    assert_eq!((node.volume_count(), node.sh("db", "cat /pod-data/table")), (1, "rows".into()));
    for attached in node
        .driver
        .calls_of(Attach)
        .iter()
        .skip(1)
        .filter(|it| !node.driver.has_volume(&it.request.volume))
    {
        assert!(node.driver.successes(&attached.request.volume).contains(&Detach));
    }
    take_away(&node);
}

#[test]
fn a_controller_on_another_socket_attaches_before_the_stage_and_detaches_after_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    let socket = node.path("controller.sock");
    let options = DevDriver::options(&node.root, node.path("controller")).no_registration();
    let controller = options.endpoint(&socket).capabilities(&["attach"]).start();
    let data = node.claim("data");
    node.csi_driver(json!({"attachRequired": true}));
    let flags = ["--csi-controller-endpoint", socket.to_str().unwrap()];
    node.start(&flags);
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    assert_eq!(node.driver.calls_of(Stage)[0].request.publish_context["attachedTo"], "dev-node");
    let status = node.wait_status("the controller is known", |it| {
        it["driverDetails"][0]["controllerEndpoint"] == flags[1]
    });
    let details = &status["driverDetails"][0];
    assert_eq!(
        details["controllerCapabilities"],
        json!(["CREATE_DELETE_VOLUME", "PUBLISH_UNPUBLISH_VOLUME"])
    );
    assert_eq!(
        [&details["nodeId"], &details["nodeCapabilities"][0]],
        ["dev-node", "STAGE_UNSTAGE_VOLUME"]
    );

    node.driver.inject(Fault::hang(Unstage));
    node.delete_pod(&db);
    node.driver.wait_held(Unstage);
    node.start(&flags);
    assert_eq!(controller.successes(&data.handle), [Attach]);
    node.driver.clear();
    let detached = controller.wait_ended(Detach, 1);
    assert!(
        node.driver
            .calls_of(Unstage)
            .iter()
            .all(|it| it.ended.is_some_and(|it| it <= detached[0].started))
    );
}

#[test]
fn the_trace_has_each_request_and_no_secret_is_shown_or_stored() {
    let Some(mut node) = Node::with_manifests() else { return };
    let secret =
        "kind: Secret\nmetadata: {name: data-key}\nstringData: {user: hunter2-of-secret}\n";
    let class = CLASS.replace("{backing: dir}", "\n  backing: dir\n  password: hunter2-of-class\n  csi.storage.k8s.io/provisioner-secret-name: ${pvc.name}-key\n  csi.storage.k8s.io/provisioner-secret-namespace: ${pvc.namespace}");
    node.write("all.yaml", &[secret, &class, CLAIM].join("---\n"));
    node.driver.inject(Fault::echo_secrets(Create).once());
    node.start(&[]);
    node.wait_claim("data", "bound", "");
    assert_eq!(node.driver.calls_of(Create)[0].request.secrets["user"], "hunter2-of-secret");

    node.start(&[]);
    node.write("pod.yaml", POD);
    node.sh("db", "true");
    assert_eq!(
        node.driver.calls_of(Stage)[0].request.volume_context["password"],
        "hunter2-of-class"
    );
    assert_eq!(node.volume_count(), 1);
    let events = node.cli(&["trace", "--kind", "csi", "-o", "json"]).json_lines();
    let done = |call: &str| events.iter().find(|it| it["call"] == call && it["code"] == 0).unwrap();
    let (create, publish) = (done("CreateVolume"), done("NodePublishVolume"));
    assert_eq!(create["request"]["parameters"]["backing"], "dir");
    assert!(create["request"]["secrets"]["user"].is_string());
    assert_eq!(create["reply"]["volume"]["volumeId"], publish["request"]["volumeId"]);
    assert_eq!(
        publish["request"]["volumeCapability"]["accessMode"]["mode"],
        "SINGLE_NODE_MULTI_WRITER"
    );
    let wide = node.cli(&["trace", "-o", "wide"]).stdout;
    assert!(wide.contains("    request: {"), "{wide}");
    let files = [tree(&node.root.join("controller")), tree(&node.state_dir())].concat();
    let stored =
        files.iter().flat_map(fs::read).map(|it| String::from_utf8_lossy(&it).into_owned());
    for text in stored.chain([wide, node.log(), node.status().to_string()]) {
        assert!(!text.contains("hunter2"), "{text}");
    }
    node.remove("pod.yaml");
    node.wait_clean();
}

#[test]
fn a_claim_gets_the_smallest_volume_that_fits_and_keeps_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    let volume = |name: &str, size: &str, class: &str, tier: &str| {
        let csi = json!({"driver": node.driver.name(), "volumeHandle": name, "volumeAttributes": {"backing": "dir"}});
        let spec = json!({"capacity": {"storage": size}, "storageClassName": class, "csi": csi});
        node.apply(json!({"kind": "PersistentVolume", "metadata": {"name": name, "labels": {"tier": tier}}, "spec": spec}));
    };
    for (name, size, class, tier) in [
        ("a", "1Mi", "dev", "fast"),
        ("b", "9Mi", "other", "fast"),
        ("c", "9Mi", "dev", "slow"),
        ("d", "1Gi", "dev", "fast"),
        ("e", "20Mi", "dev", "fast"),
    ] {
        volume(name, size, class, tier);
    }
    let claim = format!(
        "{CLAIM}  selector: {{matchExpressions: [{{key: tier, operator: In, values: [fast]}}]}}\n"
    );
    node.write("claim.yaml", &claim);
    node.start(&[]);
    assert_eq!(node.wait_claim("data", "bound", "")["volume"], "e");

    // A volume that may hold one claim's data goes to no other.
    node.kill();
    node.remove("claim.yaml");
    node.write(
        "rivals.yaml",
        &["a", "b"].map(|name| claim.replace("name: data", &format!("name: {name}"))).join("---\n"),
    );
    node.start(&[]);
    assert_eq!(node.wait_claim("a", "bound", "")["volume"], "d");
    node.wait_claim("b", "pending", "no free PersistentVolume matches it");
    node.write("claim.yaml", &claim);
    assert_eq!(node.wait_claim("data", "bound", "")["volume"], "e");
}

#[test]
fn a_claim_that_is_not_bound_says_why_and_a_mended_class_is_used() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.write("claim.yaml", CLAIM);
    node.start(&[]);
    let cases = [
        (CLASS.replace("name: dev", "name: other"), "StorageClass \"dev\" is not in the folder"),
        (format!("{CLASS}volumeBindingMode: WaitForFirstConsumer\n"), "waits for a pod"),
        (CLASS.replace("dev.csi", "absent.csi"), "the driver absent.csi.example is not registered"),
        (CLASS.replace("dir", "tape"), "CreateVolume: InvalidArgument"),
    ];
    for (class, why) in cases {
        node.write("class.yaml", &class);
        node.wait_claim("data", "pending", why);
        let explained = node.cli(&["explain", "pvc/data", "-o", "json"]).json();
        assert!(explained["summary"].as_str().unwrap().contains(why), "{explained}");
    }
    node.driver.inject(Fault::error_after(Create, Code::Internal).once());
    node.write("class.yaml", CLASS);
    node.wait_claim("data", "bound", "");
    assert_eq!(node.volume_count(), 1);
}

#[test]
fn a_damaged_record_holds_up_new_claims_and_a_lost_one_costs_no_data() {
    let Some(mut node) = node_with_a_pod(DELETING) else { return };
    let record = tree(&node.root.join("controller")).pop().unwrap();
    node.kill();
    fs::write(&record, r#"{"version": 2}"#).unwrap();
    node.start(DELETING);
    node.wait_claim("data", "pending", "needs a later agent");
    assert_eq!(node.root_mounts().len(), 2);
    fs::remove_file(record).unwrap();
    node.start(DELETING);
    assert_eq!((node.sh("db", "cat /pod-data/table"), node.volume_count()), ("rows".into(), 1));
    take_away(&node);
}

#[test]
fn a_class_that_comes_to_retain_is_remembered_and_a_volume_can_pass_to_another_claim() {
    let Some(mut node) = Node::with_manifests() else { return };
    let class = CLASS.replace("dir}", "dir, kmsKey: k, subDir: '${pvc.metadata.name}'}");
    node.write("class.yaml", &class);
    put_back(&node);
    node.start(DELETING);
    node.sh("db", "echo rows >/pod-data/table");
    let sent = &node.driver.calls_of(Create)[0].request;
    assert_eq!(sent.volume_context["csi.storage.k8s.io/pvc/name"], "data");

    node.kill();
    node.write(
        "claim.yaml",
        &format!("{}  volumeName: {}\n", CLAIM.replace("name: data", "name: renamed"), sent.volume),
    );
    node.write("pod.yaml", &POD.replace("claimName: data", "claimName: renamed"));
    node.write("class.yaml", &class.replace("subDir: '", "subDir: 'elsewhere/"));
    node.start(DELETING);
    assert_eq!(node.sh("db", "cat /pod-data/table"), "rows");
    assert_eq!(node.driver.calls_of(Create)[1].request, *sent);

    node.write("class.yaml", &format!("{class}reclaimPolicy: Retain\n"));
    let record = || fs::read_to_string(&tree(&node.root.join("controller"))[0]).unwrap_or_default();
    until("that is recorded", || record().contains(r#""deletes": false"#));
    node.remove("class.yaml");
    take_away(&node);
    node.wait_claim("data", "released", "retains it");
}

#[test]
fn a_claim_that_comes_back_stops_a_deletion_that_has_not_succeeded() {
    let Some(mut node) = node_with_a_pod(DELETING) else { return };
    node.driver.inject(Fault::error(Delete, Code::FailedPrecondition));
    take_away(&node);
    node.wait_claim("data", "deleting", "FailedPrecondition");
    node.kill();
    // A repeated call may still wait in the driver's socket, and would succeed without the fault.
    node.driver.restart();
    node.driver.clear();
    put_back(&node);
    node.start(DELETING);
    assert_eq!(node.sh("db", "cat /pod-data/table"), "rows");
    take_away(&node);
}

#[test]
fn a_pod_gets_no_new_volume_because_the_manifest_of_its_own_has_gone() {
    let Some(mut node) = Node::with_manifests() else { return };
    let csi = json!({"driver": node.driver.name(), "volumeHandle": "old", "volumeAttributes": {"backing": "dir"}});
    node.apply(json!({"kind": "PersistentVolume", "metadata": {"name": "old"}, "spec": {"claimRef": {"name": "data"}, "csi": csi}}));
    node.write("class.yaml", CLASS);
    put_back(&node);
    node.start(&[]);
    node.sh("db", "echo rows >/pod-data/table");
    node.delete("PersistentVolume", "old");
    node.wait_claim("data", "pending", "a pod still has the volume");
    assert_eq!((node.sh("db", "cat /pod-data/table"), node.volume_count()), ("rows".into(), 1));
    take_away(&node);
}

#[test]
fn a_claim_that_is_moved_into_a_file_with_a_slip_keeps_its_volume() {
    let Some(node) = node_with_a_pod(DELETING) else { return };
    node.write("class.yaml", &[CLASS, CLAIM, &POD.replace("spec:", "spek:")].join("---\n"));
    take_away(&node);
    node.wait_claim("data", "released", "a file is bad");
    node.write("class.yaml", &[CLASS, CLAIM, POD].join("---\n"));
    assert_eq!(node.sh("db", "cat /pod-data/table"), "rows");
    node.remove("class.yaml");
    node.wait_clean();
}
