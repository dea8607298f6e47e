//! Input that is untidy, past a limit, or full of names that climb out of the root.

use std::{fs, path::Path};

use mountwarden_test_node::{
    Fault, Method::*, Node, Value, json, merged, mounts, record_of, tree, until, write_file,
};

use crate::support::Extras;

#[test]
fn an_untidy_file_is_served_and_input_past_a_limit_is_refused_in_little_memory() {
    let Some(mut node) = Node::with_manifests() else { return };
    let pod = node.pod("db", &[&node.inline("scratch", "dir")]);
    let untidy = format!(
        "\u{feff}# The database\n---\n---\napiVersion: v1\nkind: List\nitems:\n\
         - apiVersion: v1 # core\n  kind: Pod\n  metadata: {{name: db}}\n  spec: {}\n---\n",
        pod["spec"]
    );
    let aliases = (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)
    });
    write_file(node.manifests().join("db.yaml"), untidy.replace('\n', "\r\n"));
    write_file(node.manifests().join("aliases.yaml"), aliases);
    write_file(node.manifests().join("deep.json"), "[".repeat(1 << 20));
    fs::File::create(node.manifests().join("huge.yaml")).unwrap().set_len(1 << 40).unwrap();
    let record = node.root.join("pods/gone/volumes/kubernetes.io~csi/huge/vol_data.json");
    write_file(node.root.join(".mountwarden"), "");
    write_file(&record, "{");
    fs::File::options().write(true).open(record).unwrap().set_len(1 << 40).unwrap();
    node.driver.inject(Fault::oversize(Publish).once());
    node.start_unready(&[]);
    ["aliases.yaml", "deep.json", "huge.yaml"].iter().for_each(|name| node.wait_problem(name));
    node.wait_status("the pod is served", |status| status["pods"][0]["ready"] == true);
    assert!(node.log().contains("the reply is longer than the limit"));
    node.wait_finding("bad-record");
    let status = fs::read_to_string(format!("/proc/{}/status", node.agent().pid())).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak.parse::<u64>().unwrap() < 256 << 10, "{peak} KiB");
}

/// The objects of one pod with a volume of each kind, all named after `case`.
fn objects(node: &Node, case: &str) -> Value {
    let (driver, attributes) = (node.driver.name(), json!({"backing": "dir", "note": "text"}));
    let secret = json!({"name": format!("secret-{case}"), "namespace": "default"});
    let csi = json!({
        "driver": driver, "volumeHandle": case, "fsType": "ext4",
        "volumeAttributes": attributes, "nodeStageSecretRef": secret,
    });
    let inline = json!({"driver": driver, "volumeAttributes": attributes});
    let mounts = json!([
        {"name": "claimed", "mountPath": "/a", "subPath": "sub"},
        {"name": "inlined", "mountPath": "/b"},
    ]);
    let pod = json!({
        "serviceAccountName": "default",
        "containers": [{"name": "main", "volumeMounts": mounts}],
        "volumes": [
            {"name": "claimed", "persistentVolumeClaim": {"claimName": format!("claim-{case}")}},
            {"name": "inlined", "csi": inline},
        ],
    });
    let object = |kind: &str, name: String, spec: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let mut pod = object("Pod", format!("pod-{case}"), pod);
    pod["metadata"]["uid"] = json!(format!("uid-{case}"));
    pod["metadata"]["namespace"] = json!("default");
    let bound = json!({"volumeName": format!("pv-{case}")});
    json!({"apiVersion": "v1", "kind": "List", "items": [
        pod,
        object("PersistentVolumeClaim", format!("claim-{case}"), bound),
        object("PersistentVolume", format!("pv-{case}"), json!({"csi": csi})),
        {"apiVersion": "v1", "kind": "Secret", "metadata": secret},
    ]})
}

#[test]
fn a_hostile_name_in_any_field_reaches_nothing_outside_the_root() {
    let Some(mut node) = Node::with_manifests() else { return };
    let bait = node.path("bait");
    write_file(bait.join("mount/file"), "untouched");
    // From a pod's directory, and from a volume's.
    let climbs = [2, 5].map(|depth| format!("{}bait", "../".repeat(depth)));
    let names =
        ["..".into(), bait.display().to_string(), "a\nb\u{1b}[2J".into(), "x".repeat(10_000)];
    let names = Vec::from_iter(names.into_iter().chain(climbs));
    let values = [
        "pod-@",
        "uid-@",
        "claim-@",
        "pv-@",
        "@",
        "secret-@",
        "default",
        "claimed",
        "inlined",
        "main",
        "sub",
        "ext4",
        "text",
        "note",
        node.driver.name(),
    ];
    let mut files = Vec::new();
    for (value, name) in values.iter().flat_map(|value| names.iter().map(move |name| (value, name)))
    {
        let case = format!("case-{}", files.len());
        let (value, name) = (json!(value.replace('@', &case)).to_string(), json!(name).to_string());
        let clean = objects(&node, &case).to_string();
        assert!(clean.contains(&value));
        files.push(node.manifests().join(format!("{case}.json")));
        write_file(files.last().unwrap(), clean.replace(&value, &name));
    }
    write_file(node.manifests().join("clean.json"), objects(&node, "clean").to_string());
    let outside = |node: &Node| {
        let own = [&node.root, &node.state_dir(), &node.manifests(), node.driver.data_dir()];
        let mut all = [tree(&node.path("")), mounts()].concat();
        all.retain(|path| !own.iter().any(|dir| path.starts_with(dir)));
        all.retain(|path| !path.to_string_lossy().contains("/agent."));
        all
    };
    let before = outside(&node);

    node.start_unready(&[]);
    node.wait_status("each pod is served or refused", |status| {
        let pods = status["pods"].as_array().unwrap();
        let volumes = pods.iter().flat_map(|pod| pod["volumes"].as_array().unwrap());
        let mut waiting = volumes.filter(|volume| volume["state"] == "pending");
        pods.iter().any(|pod| pod["name"] == "pod-clean" && pod["ready"] == true)
            && waiting.all(|volume| volume["reason"].is_string())
    });
    assert!(!node.cli(&["status"]).stdout.contains('\u{1b}'));
    assert_eq!(outside(&node), before);
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    fs::remove_file(node.manifests().join("clean.json")).unwrap();
    until("all is released", || node.leftovers().is_empty() && node.status()["pods"] == json!([]));
    node.settle();

    let inside = |path: &Path| {
        path.as_os_str().is_empty()
            || path.starts_with(&node.root) && !path.iter().any(|p| p == "..")
    };
    let calls = node.driver.calls();
    assert!(calls.iter().all(|call| inside(&call.request.target) && inside(&call.request.staging)));
    assert!(calls.iter().any(|call| call.request.volume == names[1]), "a handle may be any text");
    assert_eq!(outside(&node), before);
    assert_eq!(fs::read_to_string(bait.join("mount/file")).unwrap(), "untouched");
    assert!(!node.log().contains('\u{1b}'));
}

/// The API server checks most names. These are the ones that it lets through.
#[test]
fn a_hostile_handle_mirror_hash_or_record_reaches_nothing_outside_the_root() {
    let Some(mut node) = Node::with_cluster() else { return };
    let bait = node.path("bait");
    write_file(bait.join("globalmount/file"), "untouched");
    let baited = tree(&bait);
    node.start(&[]);
    let climb = "../../../../../bait\n";
    let data = node.dir_claim("data", json!({}), json!({"volumeHandle": climb}));
    let hash = "../../bait";
    let annotations =
        json!({"kubernetes.io/config.mirror": hash, "kubernetes.io/config.hash": hash});
    let mirror = node.pod("mirror", &[&node.inline("scratch", "dir")]);
    let mirror =
        node.create_pod(merged(mirror, &json!({"metadata": {"annotations": annotations}})));
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    assert_eq!(node.requests(Stage, climb)[0].staging, node.stage(&data));

    node.kill();
    let record = json!({"driverName": "../../../../bait", "volumeHandle": "..", "specVolID": hash});
    write_file(record_of(&node.target(&db, &data)), record.to_string());
    [db, mirror].iter().for_each(|pod| node.delete_pod(pod));
    node.start(&[]);
    node.wait_clean();
    assert_eq!(tree(&bait), baited);
    assert!(!mounts().iter().any(|mount| mount.starts_with(&bait)));
}
