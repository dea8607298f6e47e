//! Faults that only another mount namespace shows.

use mountwarden_test_node::{Node, json, mount};

#[test]
fn a_container_that_holds_a_dead_mount_or_the_bare_directory_is_stale_until_it_restarts() {
    for dead in [true, false] {
        let Some(mut node) = Node::with_manifests() else { return };
        let data = node.claim("data");
        let db = node.lay_out_db(&data);
        let target = node.target(&db, &data);
        mount::umount(&target);
        let daemon = dead.then(|| node.fuse(&target));
        let container = node.container_with(&db, &data);
        node.guard("observe", &[]);
        node.outlast_grace();
        node.wait_kinds(if dead { &[] } else { &["missing-mount"] });

        daemon.into_iter().for_each(|_| mount::umount(&target));
        mount::bind(&node.stage(&data), &target);
        assert_eq!(
            node.wait_mention("stale-container", "container main at /mnt/data")["pod"]["name"],
            "db"
        );
        assert!(
            node.cli(&["explain", "default/db"]).stdout.contains("BROKEN: holds another mount")
        );
        drop(container);
        let _restarted = node.container_with(&db, &data);
        node.wait_kinds(&[]);
    }
}

#[test]
fn a_sandboxed_pods_containers_are_passed_over() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let mut sandboxed = node.pod("sandboxed", &[&data]);
    sandboxed["spec"]["runtimeClassName"] = json!("gvisor");
    let pods = node.lay_out([sandboxed, node.pod("plain", &[&data])]);
    let _containers = pods.each_ref().map(|pod| {
        mount::umount(&node.target(pod, &data));
        let container = node.container_with(pod, &data);
        mount::bind(&node.stage(&data), &node.target(pod, &data));
        container
    });
    node.guard("observe", &[]);
    node.wait_mention("stale-container", "default/plain");
    assert_eq!(node.findings().len(), 1);
}

#[test]
fn a_copy_of_the_root_without_propagation_pins_what_the_host_releases() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let [db, exporter] = node.lay_out([node.pod("db", &[&data]), node.pod("exporter", &[])]);
    let script = format!("mount --rbind {} /mnt", node.root.display());
    let container = node.container(&exporter, "private", &script);
    node.delete_pod(&db);
    [node.target(&db, &data), node.stage(&data)].into_iter().for_each(|path| mount::umount(&path));

    // This agent has seen none of it happen.
    node.guard("observe", &[]);
    node.wait_mention(
        "pinned-mount",
        format!("sleep (pid {}) of pod default/exporter", container.pid()),
    );
    let wait = |timeout| node.cli(&["wait", "--node", "--for", "released", "--timeout", timeout]);
    assert!(wait("100ms").stderr.contains("pinned-mount"));
    drop(container);
    assert_eq!(wait("60s").code, 0);
}
