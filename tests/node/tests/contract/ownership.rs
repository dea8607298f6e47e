//! `fsGroup`: by the driver's policy, or left to the driver.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_test_node::{Method::*, Node, Pod, Signal, Volume, json, tree, until, write_file};

use crate::support::Extras;

const GROUP: u32 = 4242;

fn group(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().gid()
}

/// Has a pod with no group fill a volume. That pod stays, and this returns its view of it.
fn fill(node: &Node, volume: &Volume) -> PathBuf {
    let writer = node.run_pod(&format!("{}-writer", volume.name), &[volume]);
    node.wait_ready(&writer);
    write_file(node.target(&writer, volume).join("dir/file"), "rows");
    node.target(&writer, volume)
}

fn member(node: &Node, name: &str, volume: &Volume, policy: &str) -> Pod {
    let context = json!({"fsGroup": GROUP, "fsGroupChangePolicy": policy});
    node.pod_with(name, &[volume], json!({"securityContext": context}))
}

#[test]
fn files_are_given_to_the_group_where_the_drivers_policy_says_so() {
    let Some(mut node) = Node::with_cluster() else { return };
    let usual = "ReadWriteOnceWithFSType";
    let cases = [
        ("File", "ReadWriteMany", "", true),
        ("None", "ReadWriteOnce", "ext4", false),
        (usual, "ReadWriteOnce", "ext4", true),
        (usual, "ReadWriteOnce", "", false),
        (usual, "ReadWriteMany", "ext4", false),
    ];
    for (index, (policy, mode, fs_type, given)) in cases.into_iter().enumerate() {
        node.kill();
        node.csi_driver(json!({"fsGroupPolicy": policy}));
        node.start(&[]);
        let (name, claim) = (format!("case-{index}"), json!({"spec": {"accessModes": [mode]}}));
        let data = node.dir_claim(&name, claim, json!({"fsType": fs_type}));
        let top = fill(&node, &data);
        node.wait_ready(&member(&node, &name, &data, "Always"));
        for (path, bits) in [("", 0o2770), ("dir", 0o2770), ("dir/file", 0o660)] {
            let found = fs::metadata(top.join(path)).unwrap();
            let state = [found.gid() == GROUP, found.mode() & bits == bits];
            assert_eq!(state, [given; 2], "{policy} {mode} {fs_type:?} {path:?}");
        }
    }
}

#[test]
fn on_root_mismatch_skips_a_volume_whose_top_matches_and_a_capable_driver_is_left_to_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.csi_driver(json!({"fsGroupPolicy": "File"}));
    node.start(&[]);
    let data = node.claim("data");
    let file = fill(&node, &data).join("dir/file");
    node.wait_ready(&member(&node, "first", &data, "OnRootMismatch"));
    assert_eq!(group(&file), GROUP);
    chown(&file, None, Some(7)).unwrap();
    node.wait_ready(&member(&node, "second", &data, "OnRootMismatch"));
    assert_eq!(group(&file), 7);
    assert!(node.driver.calls().iter().all(|call| call.request.mount_group.is_empty()));

    node.restart_driver_with(&["mount-group"]);
    let other = node.claim("other");
    node.wait_ready(&member(&node, "third", &data, "Always"));
    node.wait_ready(&member(&node, "fourth", &other, "Always"));
    assert_eq!(group(&file), 7);
    for method in [Stage, Publish] {
        assert_eq!(node.requests(method, &other.handle)[0].mount_group, GROUP.to_string());
    }
}

#[test]
fn a_long_walk_shows_progress_follows_no_symlink_holds_up_nobody_and_ends_after_a_kill() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.csi_driver(json!({"fsGroupPolicy": "File"}));
    node.start(&[]);
    let (big, small) = (node.claim("big"), node.claim("small"));
    let top = fill(&node, &big);
    let outside = node.path("outside/file");
    write_file(&outside, "not the pod's");
    symlink(&outside, top.join("to-file")).unwrap();
    symlink(node.path("outside"), top.join("to-dir")).unwrap();
    // The walk has to outlast another pod's set-up, on a machine of any speed.
    let mut sizes = [20, 80, 320].into_iter();
    let (db, thousands) = loop {
        let thousands = sizes.next().expect("a walk outlasts the set-up of another volume");
        (0..thousands * 1000).for_each(|n| write_file(top.join(format!("{}/{n}", n / 1000)), ""));
        chown(&top, None, Some(0)).unwrap();
        let db = member(&node, &format!("db-{thousands}"), &big, "OnRootMismatch");
        let report = format!("{}, volume {}: giving its files to group {GROUP}", db.name, big.dir);
        until("the walk reports", || node.log().contains(&report));
        node.agent().signal(Signal::SIGSTOP);
        // This waits for nothing: it makes the walk last until its next report is due.
        std::thread::sleep(Duration::from_secs(2));
        node.agent().signal(Signal::SIGCONT);
        node.wait_ready(&member(&node, &format!("other-{thousands}"), &small, "Always"));
        let ready = node.pod_status(&db)["ready"] == true;
        node.kill();
        if group(&top) != GROUP {
            assert!(!ready && node.log().matches(&report).count() > 1);
            break (db, thousands);
        }
        node.start(&[]);
    };

    node.start(&[]);
    node.wait_ready(&db);
    let all = tree(&top);
    assert!(all.len() > thousands * 1000 && group(&top) == GROUP);
    assert_eq!(all.iter().find(|path| group(path) != GROUP), None);
    assert_eq!([group(&outside), group(&node.path("outside"))], [0, 0]);
}
