//! The second failure: a reboot leaves the directories and takes the mounts. kubelet takes a
//! directory as proof of a mount, and the pod writes to the node's disk.

use mountwarden_test_node::{Fault, Method, Method::*, Node, is_mounted, mount};

use crate::support::{Tenant, findings_of, kill_and_forget};

#[derive(Clone, Copy)]
struct Gone {
    global: bool,
    bind: bool,
}

/// Takes mounts from a running pod while neither agent nor driver runs. Then exactly `calls` must
/// follow, with the pod unready until the last has ended.
fn mended_by(gone: Gone, calls: &[Method]) {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let db = Tenant::of(&node, "db", node.ext4_claim("data")).settled(&node);
    node.set_running(&db.pod, true);
    kill_and_forget(&mut node);
    node.driver.kill();
    for (path, gone) in [(&db.target, gone.bind), (&db.stage, gone.global)] {
        if gone {
            mount::umount(path);
        }
    }
    let [stage_before, target_before] = db.mounts();
    node.driver.restart();

    node.start(&["--mode", "observe"]);
    if gone.bind {
        assert_eq!(node.wait_finding("missing-mount")["path"], db.target.to_str().unwrap());
    } else {
        node.wait_ready(&db.pod);
        assert!(findings_of(&node, "missing-mount").is_empty());
    }

    let holds = Vec::from_iter(calls.iter().map(|&call| node.driver.inject(Fault::hang(call))));
    node.start(&[]);
    for (&call, hold) in calls.iter().zip(holds) {
        node.driver.wait_held(call);
        let status = node.pod_status(&db.pod);
        assert_eq!(status["ready"], false, "while {call:?} is under way");
        assert_eq!(status["volumes"][0]["state"] == "mounted", !gone.bind);
        node.driver.lift(hold);
    }
    node.wait_ready(&db.pod);

    assert!(is_mounted(&db.stage) && node.findings().is_empty());
    db.assert_has_data();
    let made = Vec::from_iter(node.driver.calls().into_iter().map(|call| call.method));
    assert_eq!(made, [&[Stage, Publish], calls].concat());
    let [stage, target] = db.mounts();
    assert!(gone.global || stage == stage_before);
    assert!(gone.bind || target == target_before);
}

#[test]
fn with_both_mounts_gone_it_stages_and_then_publishes() {
    mended_by(Gone { global: true, bind: true }, &[Stage, Publish]);
}

#[test]
fn with_only_the_bind_gone_it_publishes() {
    mended_by(Gone { global: false, bind: true }, &[Publish]);
}

#[test]
fn with_only_the_global_mount_gone_it_stages() {
    mended_by(Gone { global: true, bind: false }, &[Stage]);
}

#[test]
fn with_both_in_place_it_does_nothing() {
    mended_by(Gone { global: false, bind: false }, &[]);
}
