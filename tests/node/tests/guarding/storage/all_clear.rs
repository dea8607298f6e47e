//! States in which "all is well" would be untrue.

use mountwarden_test_node::{Outcome, mountwarden, write_file};

use super::*;

fn in_tree(name: &str, source: Value) -> Volume {
    let entry = mountwarden_test_node::merged(json!({"name": name}), &source);
    Volume { name: name.into(), dir: name.into(), handle: String::new(), entry }
}

#[test]
fn a_pod_is_ready_only_once_each_volume_of_another_plugin_is_mounted() {
    let Some(mut node) = Node::with_manifests() else { return };
    let nfs = json!({"csi": null, "nfs": {"server": "filer", "path": "/export"}});
    let share = node.claim_with("share", json!({}), nfs);
    let keys = in_tree("keys", json!({"secret": {"secretName": "keys"}}));
    let settings = in_tree("settings", json!({"configMap": {"name": "settings"}}));
    let db = node.run_pod("db", &[&share, &keys, &settings]);
    let volumes = node.pod_dir(&db).join("volumes");
    node.guard("observe", &[]);
    let states =
        || Vec::from_iter((0..3).map(|n| node.pod_status(&db)["volumes"][n]["state"].clone()));
    node.wait_reason(&db, "nfs volume is not mounted");
    assert_eq!(states(), ["pending", "pending", "unmanaged"]);

    let path = volumes.join("kubernetes.io~nfs").join(&share.dir);
    mount::tmpfs(&path);
    node.wait_mention("stuck-volume", "this secret volume");
    node.wait_kinds(&["stuck-volume"]);
    assert_eq!(node.pod_status(&db)["ready"], false);
    assert!(!node.cli(&["explain", &db.path()]).stdout.contains("nothing is wrong"));

    mount::tmpfs(&volumes.join("kubernetes.io~secret/keys"));
    node.wait_ready(&db);
    assert_eq!(states(), ["mounted", "mounted", "unmanaged"]);
    assert_eq!(node.pod_status(&db)["volumes"][0]["path"], path.to_str().unwrap());
}

#[test]
fn a_container_that_kept_its_volume_is_told_from_one_on_the_bare_directory() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let before = node.container_with(&db, &data);
    node.guard("observe", &[]);
    mount::umount(&node.target(&db, &data));
    node.wait_mention("missing-mount", "a container that starts now");
    assert!(node.cli(&["explain", &db.path()]).stdout.contains("still has the volume"));

    drop(before);
    let after = node.container_with(&db, &data);
    write_file(after.path("/mnt/data/table"), "rows");
    assert!(node.cli(&["explain", &db.path()]).stdout.contains("has the bare directory"));
    mountwarden_test_node::until("the stray data is critical", || {
        node.wait_finding("stray-data")["severity"] == "critical"
    });
}

#[test]
fn a_directory_that_is_no_root_is_refused_and_the_root_is_named() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.lay_out_db(&node.claim("data"));
    let wrong = node.path("elsewhere");
    fs::create_dir(&wrong).unwrap();
    for command in ["check", "doctor"] {
        let outcome = Outcome::of(mountwarden().args([command, "--root-dir"]).arg(&wrong));
        let said = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(outcome.code != 0 && said.contains("is no kubelet's root"), "{outcome:?}");
        assert!(said.contains(&format!("--root-dir {}", node.root.display())), "{said}");
    }
}

#[test]
fn a_wait_for_a_pod_that_is_not_known_says_so() {
    let Some(mut node) = Node::with_manifests() else { return };
    let db = node.lay_out_db(&node.claim("data"));
    node.guard("observe", &[]);
    node.wait_ready(&db);
    let mistyped = node.cli(&["wait", "default/bd", "--for", "released"]);
    assert_eq!(mistyped.code, 0);
    assert!(mistyped.stderr.contains("knows no pod default/bd"), "{mistyped:?}");
    assert_eq!(node.cli(&["wait", &db.path(), "--for", "ready"]).stderr, "");
}
