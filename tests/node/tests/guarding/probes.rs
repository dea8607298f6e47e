//! Probes of a real FUSE filesystem.

use std::{fs, path::PathBuf};

use mountwarden_test_node::{
    Method, Node, Process, Signal, free_address, is_mounted, metrics, mount, until,
};
use nix::errno::Errno;

/// A running pod whose volume is a FUSE filesystem.
fn fused() -> Option<(Node, PathBuf, Process)> {
    let mut node = Node::with_manifests()?;
    let data = node.inline("data", "dir");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    let daemon = node.fuse(&target);
    Some((node, target, daemon))
}

fn workers(node: &mut Node) -> usize {
    let pid = node.agent().pid();
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap()
        .split_whitespace()
        .count()
}

#[test]
fn errors_of_a_lost_server_are_a_dead_mount_and_a_refusal_only_after_a_success() {
    let Some((mut node, target, mut daemon)) = fused() else { return };
    let address = free_address();
    node.set_mood(Errno::EACCES as i32);
    node.guard("repair", &["--allow", "republish", "--http-addr", &address]);
    node.outlast_grace();
    node.wait_kinds(&[]);
    for errno in [Errno::ESTALE, Errno::EIO, Errno::EACCES] {
        node.set_mood(errno as i32);
        assert_eq!(
            node.wait_mention("dead-mount", format!("{errno:?}"))["path"],
            target.to_str().unwrap()
        );
        node.set_mood("");
        node.wait_kinds(&[]);
    }
    daemon.kill();
    node.wait_mention("dead-mount", "ENOTCONN");
    assert!(metrics(&address).contains(r#"mountwarden_unreachable_mounts{server="fuse"} 1"#));
    node.outlast_grace();
    node.wait_kinds(&["dead-mount"]);
    assert_eq!((mount::ids(&target).len(), node.driver.calls_of(Method::Publish).len()), (1, 1));
    assert!(node.check(&[]).stdout.contains("dead-mount"));
}

#[test]
fn a_subtype_with_control_characters_stays_text_in_a_metric() {
    let Some((mut node, target, mut daemon)) = fused() else { return };
    daemon.kill();
    mount::umount(&target);
    mount::dead_as(&target, "fuse.a\x1b[2J\rb");
    let address = free_address();
    node.guard("observe", &["--http-addr", &address]);
    node.wait_finding("dead-mount");
    let scraped = metrics(&address);
    let (_, body) = scraped.split_once("\r\n\r\n").unwrap();
    assert!(body.contains(r#"{server="fuse.a"#) && !body.contains(['\x1b', '\r']), "{body:?}");
}

#[test]
fn a_paused_daemon_is_a_hung_mount_until_it_goes_on() {
    let Some((mut node, _, mut daemon)) = fused() else { return };
    daemon.signal(Signal::SIGSTOP);
    node.guard("observe", &["--probe-timeout", "1s"]);
    node.wait_kinds(&["hung-mount"]);
    assert!(node.check(&["--probe-timeout", "300ms"]).stdout.contains("hung-mount"));
    daemon.signal(Signal::SIGCONT);
    node.wait_kinds(&[]);
}

#[test]
fn a_probe_that_cannot_be_killed_is_the_only_one_and_holds_up_neither_pods_nor_the_exit() {
    let Some((mut node, _, _daemon)) = fused() else { return };
    node.set_mood("hang");
    node.guard("manage", &["--probe-timeout", "300ms", "--probe-interval", "50ms"]);
    node.wait_finding("hung-mount");
    for name in ["a", "b", "c"] {
        let pod = node.run_pod(name, &[&node.claim(name)]);
        node.wait_ready(&pod);
        node.delete_pod(&pod);
        node.wait_released(&pod);
        assert_eq!(workers(&mut node), 1);
    }
    assert!(node.stop().success());
}

#[test]
fn only_a_pod_that_runs_has_its_mount_touched() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.inline("data", "dir");
    let pods = node.lay_out(["stopped", "running"].map(|name| node.pod(name, &[&data])));
    node.set_running(&pods[0], false);
    node.set_mood(Errno::ESTALE as i32);
    let _daemons = pods.each_ref().map(|pod| {
        mount::umount(&node.target(pod, &data));
        node.fuse(&node.target(pod, &data))
    });
    node.guard("observe", &[]);
    node.wait_mention("dead-mount", &pods[1].uid);
    node.outlast_grace();
    node.wait_kinds(&["dead-mount"]);
}

#[test]
fn a_manager_binds_no_dead_stage_and_stages_anew_once_no_pod_has_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (stage, target) = (node.stage(&data), node.target(&db, &data));
    [&target, &stage].into_iter().for_each(|path| mount::umount(path));
    let _daemon = node.fuse(&stage);
    mount::bind(&stage, &target);
    node.set_mood(Errno::ESTALE as i32);
    node.guard("manage", &[]);
    node.wait_finding("dead-mount");

    let new = node.run_pod("new", &[&data]);
    node.wait_reason(&new, "dead");
    assert!(!is_mounted(node.target(&new, &data)) && mount::ids(&stage).len() == 1);
    node.delete_pod(&db);
    node.wait_ready(&new);
    fs::write(node.target(&new, &data).join("table"), "rows").unwrap();
    until("nothing is wrong", || node.findings().is_empty());
}
