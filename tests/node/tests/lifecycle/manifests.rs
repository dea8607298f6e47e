//! A slip in a manifest is named, and costs no pod its volume.

use std::fs;

use mountwarden_test_node::{Method::*, Node, Value, is_mounted, mount};

const DB: &str = "\
apiVersion: v1
kind: Pod
metadata: {name: db, uid: db-uid}
spec:
  containers:
    - name: main
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
";

fn complains(status: &Value, parts: &[&str]) -> bool {
    let mut problems = status["problems"].as_array().unwrap().iter().flat_map(Value::as_str);
    problems.any(|problem| parts.iter().all(|part| problem.contains(part)))
}

#[test]
fn a_bad_manifest_is_named_by_file_line_and_field_and_unmounts_nothing() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, file) = (node.claim("data"), node.manifests().join("db.yaml"));
    fs::write(&file, DB).unwrap();
    node.start(&[]);
    assert_eq!(node.cli(&["wait", "default/db", "--for", "ready", "--timeout", "90s"]).code, 0);
    let target = node.root.join("pods/db-uid/volumes/kubernetes.io~csi/pv-data/mount");
    let ids = mount::ids(&target);

    let slips: [(String, &[&str]); 4] = [
        (DB.replace("volumeMounts", "volumeMount"), &["line 7", "spec.containers[0].volumeMount"]),
        (DB.replace("claimName: data", "claimName: [data]"), &["line 10", "claimName"]),
        (DB.replace("kind: Pod", "kind: pod"), &["line 2", "kind"]),
        (String::new(), &["empty"]),
    ];
    for (text, parts) in &slips {
        fs::write(&file, text).unwrap();
        let parts = [&["db.yaml"], *parts].concat();
        node.wait_status(&format!("a problem with {parts:?}"), |status| complains(status, &parts));
    }
    // A pod that goes later is released, so the bad file has had its chance to do harm.
    let other = node.run_pod("other", &[&node.claim("other")]);
    node.wait_ready(&other);
    node.delete_pod(&other);
    node.wait_released(&other);
    assert!(node.log().contains("db.yaml: line 7"));

    // A new agent has no last good content to go by.
    node.start_unready(&[]);
    node.wait_ready(&node.run_pod("late", &[&node.claim("late")]));
    let status = node.status();
    assert!(status["ready"] == false && complains(&status, &["nothing is torn down"]), "{status}");

    fs::write(&file, DB).unwrap();
    node.wait_status("all is well", |status| status["ready"] == true && !complains(status, &[]));
    assert!(ids.len() == 1 && mount::ids(&target) == ids);
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish]);
}

#[test]
fn a_folder_that_goes_away_unmounts_nothing() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let (db, old) = (node.run_pod("db", &[&data]), node.run_pod("old", &[&data]));
    node.wait_ready(&db);
    node.wait_ready(&old);

    fs::rename(node.manifests(), node.path("away")).unwrap();
    node.wait_status("the folder is missed", |status| complains(status, &["nothing is torn down"]));
    let wait = node.cli(&["wait", &db.path(), "--for", "released", "--timeout", "1s"]);
    assert_eq!(wait.code, 1, "{wait:?}");

    fs::remove_file(node.path("away/pod-old.json")).unwrap();
    fs::rename(node.path("away"), node.manifests()).unwrap();
    node.wait_released(&old);
    assert!(is_mounted(node.target(&db, &data)));
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Publish, Unpublish]);
}
