//! Whose root it is, and disks that take no writes.

use std::{
    fs,
    os::unix::{net::UnixListener, process::CommandExt},
    process::Command,
};

use mountwarden_disk::{Access, Disk, Error, Kubelet};
use mountwarden_test_rig::{Process, isolate, until};

use crate::node::*;

#[test]
fn a_root_has_one_manager_and_foreign_pods_need_adopting() {
    let Some(scratch) = isolate() else { return };
    let root = scratch.path().join("root");
    let open = |access| Disk::open(&root, scratch.path().join("state"), "node", access);
    assert!(open(Access::ReadOnly).unwrap().restore(&volume_dir("a"), &record()).is_err());
    assert!(!root.exists());
    write(root.join("pods/a/etc-hosts"), "");
    assert!(matches!(open(MANAGE), Err(Error::NotAdopted(_))));
    assert_eq!(fs::read_dir(&root).unwrap().count(), 1);
    let first = open(Access::Manage { adopt: true }).unwrap();
    assert!(matches!(open(MANAGE), Err(Error::Held(_))));
    drop(first);
    open(MANAGE).unwrap();
    write(root.join(".mountwarden"), r#"{"version":2}"#);
    assert!(matches!(open(MANAGE), Err(Error::NewerFormat { version: 2, .. })));
}

#[test]
fn a_kubelet_is_found_by_its_socket_or_its_arguments() {
    let Some(node) = Node::new() else { return };
    fs::create_dir(node.root.join("pod-resources")).unwrap();
    let listener = UnixListener::bind(node.root.join("pod-resources/kubelet.sock")).unwrap();
    assert_eq!(node.disk.live_kubelet(), Some(Kubelet::Socket));
    drop(listener);
    until("a dead socket counts for nothing", || node.disk.live_kubelet().is_none());
    let mut imitation = Command::new("sh");
    imitation.arg0("kubelet").args(["-c", "kill -STOP $$; :", "--root-dir"]).arg(&node.root);
    let process = Process::spawn(&mut imitation, &node.scratch.path().join("log"));
    until("the process is found", || {
        node.disk.live_kubelet() == Some(Kubelet::Process(process.pid()))
    });
    drop(node.disk);
    let opened = Disk::open(&node.root, node.scratch.path(), "node", MANAGE);
    assert!(matches!(opened, Err(Error::LiveKubelet { .. })));
}

#[test]
fn a_full_or_read_only_disk_is_named_and_keeps_its_records() {
    let Some(node) = Node::new() else { return };
    node.restored(&volume_dir("a"));
    let Node { disk, root, scratch: _scratch } = node;
    drop(disk);
    assert!(fs::write(root.join("filler"), vec![1; 8 << 20]).is_err());
    for (options, words) in [("remount,rw", "disk is full"), ("remount,ro", "disk is read-only")] {
        run("mount", &["-o", options], &root);
        let disk = Disk::open(&root, root.join("state"), "node", MANAGE).unwrap();
        disk.prepare(&volume_dir("a"), &record(), true).unwrap();
        let error = disk.restore(&volume_dir("b"), &record()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        disk.remove(&volume_dir("absent"), &ALL).unwrap();
        assert_eq!(disk.inspect(&volume_dir("a")).unwrap().record, Ok(record()));
    }
}
