//! Only root may read what the agent keeps in its state directory.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use mountwarden_test_node::{Fault, Method, Node, json, tree, until, write_file};

use crate::support::Extras;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Has every kind of state file written, and leaves no agent running.
fn write_every_file(node: &mut Node) {
    let csi = json!({"nodePublishSecretRef": node.secret("publish", "open sesame")});
    let data = node.dir_claim("data", json!({}), csi);
    node.lay_out_db(&data);
    node.driver.inject(Fault::hang(Method::Publish));
    node.guard("manage", &[]);
    node.run_pod("late", &[&data]);
    node.driver.wait_held(Method::Publish);
    node.kill();
    node.guard("observe", &[]);
    node.outlast_grace();
    let kinds = ["calls", "confided-v1", "findings.json", "manifests.json", "stages.json", "trace"];
    until("every kind of state file is written", || {
        let files = Vec::from_iter(tree(&node.state_dir()).into_iter().filter(|it| it.is_file()));
        let written = |kind| files.iter().any(|it| it.starts_with(node.state_dir().join(kind)));
        kinds.into_iter().all(written)
    });
    assert!(node.stop().success());
}

#[track_caller]
fn assert_private(node: &Node) {
    for path in tree(&node.state_dir()) {
        assert_eq!(mode(&path), if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
}

#[test]
fn state_files_are_private_when_written_and_when_an_earlier_release_left_them_readable() {
    let Some(mut node) = Node::with_manifests() else { return };
    write_every_file(&mut node);
    assert_eq!(mode(&node.state_dir()), 0o700);
    assert_private(&node);

    let trace = node.state_dir().join("trace");
    for path in tree(&node.state_dir()).iter().filter(|path| !path.starts_with(&trace)) {
        set_mode(path, if path.is_dir() { 0o755 } else { 0o644 });
    }
    node.guard("observe", &[]);
    assert!(node.stop().success());
    assert_private(&node);
}

#[test]
fn a_start_removes_a_crashs_drafts_and_changes_no_file_of_anyone_else() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (state, linked) = (node.state_dir(), node.path("linked"));
    let drafts = ["", "calls"].map(|dir| state.join(dir).join(".mountwarden-draft-Ab12Cd"));
    let foreign = [state.join("notes.txt"), linked.clone()];
    for file in drafts.iter().chain(&foreign) {
        write_file(file, "{");
        set_mode(file, 0o644);
    }
    symlink(&linked, state.join("calls/link")).unwrap();
    node.guard("observe", &[]);
    assert_eq!(drafts.map(|draft| draft.exists()), [false; 2]);
    assert_eq!(foreign.map(|file| mode(&file)), [0o644; 2]);
}
