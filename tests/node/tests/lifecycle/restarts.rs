//! Stopping and starting the agent changes nothing for a pod.

use std::fs;

use mountwarden_test_node::{Node, Process, Signal, Source, json, mount, record_of, until};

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
            let dirs = paths.iter().map(|at| (mount::ids(at), fs::read(record_of(at)).unwrap()));
            (Vec::from_iter(dirs), node.driver.calls())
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

#[test]
fn a_new_agent_may_start_before_the_old_one_has_finished_exiting() {
    let Some(node) = Node::with_manifests() else { return };
    let start = |mode, run: usize| {
        Process::spawn(&mut node.run_command(&["--mode", mode]), &node.path(format!("{run}.log")))
    };
    let wait_serving = |agent: &mut Process| {
        until("the agent is ready", || {
            assert_eq!(agent.exited(), None);
            agent.log().contains("ready:")
        });
        assert_eq!(node.status()["ready"], true);
    };
    let mut old = start("manage", 0);
    wait_serving(&mut old);
    let successions =
        [(Signal::SIGKILL, "manage"), (Signal::SIGTERM, "manage"), (Signal::SIGKILL, "observe")];
    for (earlier, (signal, mode)) in successions.into_iter().enumerate() {
        old.signal(signal);
        let mut new = start(mode, earlier + 1);
        old.wait();
        wait_serving(&mut new);
        old = new;
    }
}

#[test]
fn a_socket_that_a_live_agent_has_is_refused() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let mut second = Process::spawn(&mut node.run_command(&["--mode=observe"]), &node.path("log"));
    assert_eq!(second.wait().code(), Some(2));
    assert!(second.log().contains("another agent listens there"), "{}", second.log());
    assert_eq!(node.status()["mode"], "manage");
}
