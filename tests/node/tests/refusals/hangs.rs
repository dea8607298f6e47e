//! A state directory or a probe that hangs.

use std::{fs, path::PathBuf};

use mountwarden_test_node::{Node, Pod, Process, eventually, is_mounted, mount, until};
use mountwarden_test_rig::seccomp;
use nix::{errno::Errno, libc};

use crate::Tenant;

fn wait_blind_spot(node: &Node, part: &str) {
    node.wait_status(part, |status| status["blindSpots"].to_string().contains(part));
}

fn hang_state_dir(node: &Node) -> Process {
    node.unstarted_fuse(&node.state_dir())
}

#[test]
fn an_observer_whose_state_directory_hangs_says_so_and_misses_no_fault() {
    // `restore` is left out, since it would clear the bad record before a look could see it.
    let flags = ["--repair-kinds", "orphan-record"];
    for at_start in [true, false] {
        let Some(mut node) = Node::with_manifests() else { return };
        let (data, other) = (node.claim("data"), node.claim("other"));
        let [db, web] = node.lay_out([node.pod("db", &[&data]), node.pod("web", &[&other])]);
        if !at_start {
            node.guard("repair", &flags);
        }
        let _daemon = hang_state_dir(&node);
        if at_start {
            node.guard("repair", &flags);
        }
        mount::umount(&node.target(&db, &data));
        node.wait_mention("missing-mount", &db.uid);
        wait_blind_spot(&node, "the state directory does not answer");
        wait_blind_spot(&node, "the flight recorder's disk does not answer");
        // Only a scan of the root finds this, and only the trace in memory has the event.
        fs::write(mountwarden_test_node::record_of(&node.target(&web, &other)), "").unwrap();
        node.wait_mention("bad-record", &web.uid);
        node.wait_event_of(&["--kind", "finding"]);
        assert!(node.stop().success());
    }
}

#[test]
fn a_manager_whose_state_directory_hangs_serves_pods_and_uses_it_again_later() {
    let Some(mut node) = Node::with_manifests() else { return };
    let mut daemon = hang_state_dir(&node);
    node.guard("manage", &[]);
    let tenant = Tenant::move_in(&node, "db");
    wait_blind_spot(&node, "the state directory does not answer");
    node.delete_pod(&tenant.pod);
    node.wait_clean();

    daemon.kill();
    mount::umount(&node.state_dir());
    tenant.assert_data_survives(&node);
    node.wait_status("nothing is amiss", |it| !it["blindSpots"].to_string().contains("answer"));
    until("the trace reaches the disk", || node.state_dir().join("trace").exists());
}

#[test]
fn the_manifests_mount_is_recorded_once_the_state_directory_answers() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.run_pod("db", &[]);
    let mut daemon = hang_state_dir(&node);
    node.guard("manage", &[]);
    wait_blind_spot(&node, "the state directory does not answer");
    daemon.kill();
    mount::umount(&node.state_dir());
    until("it is recorded", || node.state_dir().join("manifests.json").exists());
}

#[test]
fn a_manager_whose_state_directory_hangs_takes_no_empty_folder_for_a_list_of_pods() {
    let Some(mut node) = Node::with_manifests() else { return };
    let scratch = node.inline("scratch", "dir");
    let db = node.lay_out_db(&scratch);
    mount::tmpfs(&node.manifests());
    let _daemon = hang_state_dir(&node);
    node.guard("manage", &[]);
    node.wait_status("it says why it waits", |it| {
        it["problems"].to_string().contains("can't be told")
    });
    assert!(is_mounted(node.target(&db, &scratch)));
}

#[test]
fn no_repair_runs_until_the_last_runs_history_has_been_read() {
    let Some(mut node) = Node::with_manifests() else { return };
    let scratch = node.inline("scratch", "dir");
    let db = node.lay_out_db(&scratch);
    node.delete_pod(&db);
    let mut daemon = hang_state_dir(&node);
    node.guard("repair", &[]);
    node.wait_mention("orphan-mount", "earlier opt-outs are not known");
    assert!(is_mounted(node.target(&db, &scratch)));
    daemon.kill();
    until("the orphan is unpublished", || !is_mounted(node.target(&db, &scratch)));
}

/// An observer whose probe of a running pod's volume hangs, and can't be killed.
fn with_stuck_probe(node: &mut Node) -> (Pod, PathBuf, Process) {
    let data = node.inline("data", "dir");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    let daemon = node.fuse(&target);
    node.set_mood("hang");
    node.guard("observe", &["--probe-timeout", "300ms"]);
    node.wait_finding("hung-mount");
    (db, target, daemon)
}

#[test]
fn a_stuck_probe_holds_no_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (_, target, _daemon) = with_stuck_probe(&mut node);
    assert!(!node.status()["blindSpots"].to_string().contains("clone"));
    assert_eq!(nix::mount::umount(&target), Ok(()));
    assert!(!is_mounted(&target));
}

#[test]
fn an_agent_that_may_not_clone_says_so_and_names_its_own_probe() {
    let Some(mut node) = Node::with_manifests() else { return };
    seccomp::refuse(&[libc::SYS_open_tree], Errno::EPERM);
    let (db, target, _daemon) = with_stuck_probe(&mut node);
    wait_blind_spot(&node, "could not clone");
    node.delete_pod(&db);
    assert_eq!(nix::mount::umount(&target), Err(Errno::EBUSY));
    eventually("explain names the probe", || {
        let explained = node.cli(&["explain", target.to_str().unwrap()]);
        explained.stdout.contains("mountwarden-prb").then_some(())
    });
}
