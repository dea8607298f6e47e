//! Drivers that don't register, don't mount, or stage in their own way.

use mountwarden_test_driver::Options;
use mountwarden_test_node::{Method::*, Node, is_mounted, json};

#[test]
fn a_driver_without_a_registrar_is_reached_by_its_endpoint_even_if_it_starts_late() {
    let Some(mut node) = Node::with_manifests() else { return };
    let socket = node.path("csi.sock");
    node.change_driver(|driver| driver.no_registration().endpoint(&socket));
    node.driver.stop();
    node.start(&["--csi-endpoint", &format!("unix://{}", socket.display())]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.wait_reason(&db, "is not registered");

    node.driver.restart();
    node.wait_ready(&db);
    assert!(is_mounted(node.target(&db, &data)));
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Unpublish, Unstage]);
}

#[test]
fn a_driver_that_mounts_nothing_is_believed_only_once_it_is_named() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.change_driver(|driver| driver.no_staging().no_host_mount());
    node.start(&[]);
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    let finding = node.wait_finding("missing-mount");
    assert!(finding["advice"].as_str().unwrap().contains("--no-mount-driver"));
    assert_eq!(node.pod_status(&db)["ready"], false);

    let name = node.driver.name().to_owned();
    node.start(&["--no-mount-driver", &name]);
    node.wait_ready(&db);
    assert_eq!(node.pod_status(&db)["volumes"][0]["state"], "published");
    assert_eq!((node.findings(), node.root_mounts()), (vec![], vec![]));
    node.delete_pod(&db);
    node.wait_clean();
    assert_eq!(node.driver.successes(&data.handle).last(), Some(&Unpublish));
}

#[test]
fn every_way_of_staging_is_healthy_across_a_restart() {
    type Way = fn(Options) -> Options;
    let ways: [(Way, _); 3] = [
        (Options::no_staging, 0),
        (Options::staging_below, 1),
        (Options::staging_mounts_nothing, 1),
    ];
    for (way, unstages) in ways {
        let Some(mut node) = Node::with_manifests() else { return };
        node.change_driver(way);
        let data = node.claim("data");
        let db = node.run_pod("db", &[&data]);
        for _run in 0..2 {
            node.start(&[]);
            node.wait_ready(&db);
            assert_eq!(node.status()["findings"], json!([]));
        }
        node.delete_pod(&db);
        node.wait_clean();
        let count = |method| node.driver.calls_of(method).len();
        assert_eq!([Publish, Unpublish, Unstage].map(count), [1, 1, unstages]);
        assert!(!node.root.join("rescued").exists());
    }
}
