//! `observe` reports, and changes nothing.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use mountwarden_test_node::{Method, Node, Source, mount, mounts, record_of, tree};

/// The mount table, and every entry of the root with the time of its last change.
fn snapshot(node: &Node) -> (Vec<PathBuf>, Vec<(PathBuf, i64, i64)>) {
    let stamp = |path: PathBuf| {
        let entry = fs::symlink_metadata(&path).unwrap();
        (path, entry.ctime(), entry.ctime_nsec())
    };
    (mounts(), tree(&node.root).into_iter().map(stamp).collect())
}

#[test]
fn an_observer_reports_what_is_wrong_and_changes_nothing() {
    for source in [Source::Manifests, Source::Cluster] {
        let Some(mut node) = Node::new(source) else { return };
        node.start(&[]);
        let (data, logs) = (node.claim("data"), node.claim("logs"));
        let (db, gone) = (node.run_pod("db", &[&data]), node.run_pod("gone", &[&logs]));
        node.wait_ready(&db);
        node.wait_ready(&gone);
        node.stop();
        node.set_running(&db, true);
        node.delete_pod(&gone);
        fs::write(record_of(&node.stage(&data)), "").unwrap();
        fs::remove_file(node.root.join(".mountwarden")).unwrap();
        node.run_pod("new", &[&node.claim("new")]);
        let calls = node.driver.all_calls().len();
        let requests = node.kubeconfig.as_ref().map(|_| node.kube().proxy().requests().len());
        let before = snapshot(&node);

        let mut by_default = node.run_command(&["--grace", "100ms"]);
        node.launch(by_default.env_remove("MOUNTWARDEN_MODE"));
        node.wait_serving();
        assert_eq!(node.status()["mode"], "observe");
        node.wait_ready(&db);
        for kind in ["orphan-mount", "bad-record", "stuck-volume"] {
            node.wait_finding(kind);
        }
        assert_eq!(snapshot(&node), before);

        let target = node.target(&db, &data);
        mount::umount(&target);
        let before = snapshot(&node);
        assert_eq!(node.wait_finding("missing-mount")["path"], target.to_str().unwrap());
        assert_eq!(node.cli(&["wait", &db.path(), "--for", "ready", "--timeout", "300ms"]).code, 1);
        assert!(node.stop().success());
        assert_eq!(snapshot(&node), before);

        for call in &node.driver.all_calls()[calls..] {
            let harmless = !call.method.changes()
                && ![Method::RegistrationStatus, Method::Stats].contains(&call.method);
            assert!(harmless, "{call:?}");
        }
        if let Some(earlier) = requests {
            let requests = node.kube().proxy().requests().split_off(earlier);
            assert!(requests.iter().all(|request| request.method == "GET"), "{requests:#?}");
        }
    }
}

#[test]
fn an_observer_reports_a_lost_mount_without_waiting_out_the_grace() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_ready(&db);
    node.set_running(&db, true);
    node.start(&["--mode", "observe", "--grace", "1h"]);
    node.wait_ready(&db);

    let (stage, target) = (node.stage(&data), node.target(&db, &data));
    mount::umount(&target);
    node.wait_finding("missing-mount");
    mount::bind(&stage, &target);
    node.wait_ready(&db);
    assert!(node.findings().is_empty());
    mount::umount(&stage);
    assert_eq!(node.wait_finding("missing-stage")["path"], stage.to_str().unwrap());
}
