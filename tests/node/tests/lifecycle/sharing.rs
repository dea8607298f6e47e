//! Two pods share a claim, from first stage to last unstage.

use std::fs;

use mountwarden_test_node::{Code, Method::*, Node, Source, is_mounted, json, record_of, until};

fn share_a_claim(source: Source) {
    let Some(mut node) = Node::new(source) else { return };
    node.start(&[]);
    let data = node.ext4_claim("data");
    let (writer, reader) = (node.run_pod("writer", &[&data]), node.run_pod("reader", &[&data]));
    node.wait_ready(&writer);
    node.wait_ready(&reader);
    let (stage, first, second) =
        (node.stage(&data), node.target(&writer, &data), node.target(&reader, &data));
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Publish]);
    for path in [&stage, &first, &second] {
        assert!(is_mounted(path) && record_of(path).is_file(), "{path:?}");
    }
    assert!(first.join("lost+found").is_dir(), "the volume is ext4");
    fs::write(first.join("table"), "rows").unwrap();
    assert_eq!(fs::read_to_string(second.join("table")).unwrap(), "rows");

    node.delete_pod(&writer);
    node.wait_released(&writer);
    assert!(!node.pod_dir(&writer).exists());
    assert_eq!(node.driver.successes(&data.handle), [Stage, Publish, Publish, Unpublish]);
    assert_eq!(fs::read_to_string(second.join("table")).unwrap(), "rows");

    node.delete_pod(&reader);
    node.wait_clean();
    let calls = node.driver.calls();
    let methods = Vec::from_iter(calls.iter().map(|call| call.method));
    assert_eq!(methods, [Stage, Publish, Publish, Unpublish, Unpublish, Unstage]);
    assert!(calls.iter().all(|call| call.code == Some(Code::Ok) && !call.overlapped));
    assert_eq!([&calls[3].request.target, &calls[4].request.target], [&first, &second]);
    assert_eq!([&calls[0].request.staging, &calls[5].request.staging], [&stage, &stage]);
    until("the status is empty", || {
        let status = node.status();
        ["pods", "volumes", "findings"].iter().all(|key| status[key] == json!([]))
    });

    let heir = node.run_pod("heir", &[&data]);
    node.wait_ready(&heir);
    assert_eq!(fs::read_to_string(node.target(&heir, &data).join("table")).unwrap(), "rows");
}

#[test]
fn two_pods_from_manifests_share_one_stage_and_their_data_outlives_them() {
    share_a_claim(Source::Manifests);
}

#[test]
fn two_pods_from_an_api_server_share_one_stage_and_their_data_outlives_them() {
    share_a_claim(Source::Cluster);
}
