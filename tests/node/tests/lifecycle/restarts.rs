//! Stopping and starting the agent changes nothing for a pod.

use std::fs;

use mountwarden_test_node::{Node, Signal, Source, json, mount, record_of};

#[test]
fn no_way_of_restarting_disturbs_a_mount_or_calls_the_driver() {
    for source in [Source::Manifests, Source::Cluster] {
        let Some(mut node) = Node::new(source) else { return };
        node.start(&[]);
        let (data, cache) = (node.ext4_claim("data"), node.inline("cache", "dir"));
        let db = node.run_pod("db", &[&data, &cache]);
        node.wait_ready(&db);
        let paths = [node.stage(&data), node.target(&db, &data), node.target(&db, &cache)];
        let look = |node: &Node| {
            let sites = paths.iter().map(|at| (mount::ids(at), fs::read(record_of(at)).unwrap()));
            (Vec::from_iter(sites), node.driver.calls())
        };
        let before = look(&node);

        for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
            node.agent().signal(signal);
            let ended = node.agent().wait();
            if signal == Signal::SIGKILL {
                fs::rename(node.state_dir(), node.path("lost")).unwrap();
            } else {
                assert_eq!(ended.code(), Some(0), "{signal}");
                assert!(!node.socket().exists(), "the socket goes with the agent");
            }
            assert_eq!(look(&node), before, "after {signal}");
            node.start(&[]);
            node.wait_ready(&db);
            assert_eq!(look(&node), before, "after the start that followed {signal}");
            assert_eq!(node.status()["findings"], json!([]));
        }

        node.delete_pod(&db);
        node.wait_clean();
    }
}
