//! Debian's bindfs, a daemon on libfuse.

use mountwarden_test_node::{Signal, is_mounted, until};

use super::*;

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_daemon_that_is_stopped_hangs_its_volume_and_one_that_is_killed_leaves_it_dead() {
    let Some(mut node) = node_in_guest() else { return };
    let (data, bucket) = (node.claim("data"), node.path("bucket"));
    fs::create_dir(&bucket).unwrap();
    let mut daemon = None;
    let db = staged(&node, &data, |at| {
        daemon = Some(serve(&node, &format!("bindfs -f {} {}", bucket.display(), at.display())));
        until("bindfs has mounted", || is_mounted(at));
    });
    let mut daemon = daemon.unwrap();
    observe_healthy(&mut node, &db, &data);

    daemon.signal(Signal::SIGSTOP);
    node.wait_kinds(&["hung-mount"]);
    daemon.signal(Signal::SIGCONT);
    node.wait_kinds(&[]);
    daemon.kill();
    assert_eq!(node.wait_mention("dead-mount", "ENOTCONN")["pod"]["uid"], db.uid);
}
