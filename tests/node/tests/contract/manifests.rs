//! A folder of manifests on a filesystem that comes and goes.

use std::fs;

use mountwarden_test_node::{Method::*, Node, json, mount, write_file};
use nix::mount::MsFlags;

use crate::support::Extras;

#[test]
fn a_folder_that_is_unmounted_or_covered_releases_nothing_across_a_restart_too() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (folder, store) = (node.manifests(), node.path("store"));
    let scratch = node.inline("scratch", "dir");
    let db = node.run_pod("db", &[&scratch]);
    fs::rename(&folder, &store).unwrap();
    let mount_folder = || {
        mount::bind(&store, &folder);
        mount::change(&folder, MsFlags::MS_PRIVATE);
    };
    mount_folder();
    node.start(&[]);
    node.wait_ready(&db);
    let file = node.target(&db, &scratch).join("table");
    fs::write(&file, "rows").unwrap();
    let assert_held = |node: &Node| {
        // inotify says nothing of a bind's coming or going, so have the agent look.
        fs::write(store.join("touched.yaml"), "# nothing").unwrap();
        fs::remove_file(store.join("touched.yaml")).unwrap();
        node.wait_problem("no longer mounted");
        let waited = node.cli(&["wait", &db.path(), "--for", "released", "--timeout", "1s"]);
        assert_eq!((waited.code, fs::read_to_string(&file).unwrap()), (1, "rows".into()));
    };

    mount::umount(&folder);
    write_file(folder.join("hidden.yaml"), "{apiVersion: v1, kind: Secret, metadata: {name: a}}");
    assert_held(&node);
    fs::remove_file(folder.join("hidden.yaml")).unwrap();
    node.start_unready(&[]);
    node.wait_problem("no longer mounted");
    assert_eq!(node.status()["ready"], false);

    mount_folder();
    node.wait_status("the folder is back", |status| status["problems"] == json!([]));
    mount::tmpfs(&folder);
    assert_held(&node);
    mount::umount(&folder);
    node.wait_status("the folder is back", |status| status["problems"] == json!([]));
    assert_eq!(node.driver.calls_of(Unpublish), []);
    node.delete_pod(&db);
    node.wait_clean();
}
