//! Records, notes and reconstruction.

use std::{fs, os::unix::fs::MetadataExt, time::SystemTime};

use mountwarden_core::*;
use mountwarden_disk::RECORD_LIMIT;

use crate::node::*;

#[test]
fn a_record_has_kubelets_keys_and_is_written_once() {
    let Some(node) = Node::new() else { return };
    assert!(!node.restored(&volume_dir("a")).exists());
    let file = node.root.join("pods/a/volumes/kubernetes.io~csi/pv/vol_data.json");
    let id = record().volume.attachment_name("node");
    let keys = r#""driverName":"d.io","nodeName":"node","specVolID":"pv","volumeHandle":"h","volumeLifecycleMode":"Persistent""#;
    assert_eq!(read(&file), format!("{{\"attachmentID\":\"{id}\",{keys}}}\n"));
    let inode = file.metadata().unwrap().ino();
    node.restored(&volume_dir("a"));
    assert_eq!(file.metadata().unwrap().ino(), inode);
    assert_eq!(node.restored(&stage()).metadata().unwrap().mode() & 0o777, 0o750);
}

#[test]
fn bad_entries_hide_no_good_ones() {
    let Some(node) = Node::new() else { return };
    let file = |pod| node.disk.layout().record_path(&volume_dir(pod));
    write(file("a"), "\u{feff}{\r\n\"driverName\":\"d.io\",\"volumeHandle\":\"h\",\"x\":[1]}\r\n");
    write(file("b"), "{\"driverNa");
    write(file("c"), &" ".repeat(RECORD_LIMIT + 1));
    fs::create_dir_all(file("d").parent().unwrap()).unwrap();
    run("mkfifo", &[], &file("d"));
    write(node.disk.layout().record_path(&stage()), r#"{"driverName":"d.io","volumeHandle":"x"}"#);
    write(node.root.join("pods/odd\nname/file"), "");
    write(node.root.join("pods/e/etc-hosts"), "");
    let scan = node.disk.scan();
    assert_eq!((scan.volume_dirs.len(), scan.problems.len()), (6, 1), "{scan:?}");
    assert_eq!(scan.volume_dirs[0].1.record, Ok(record()));
    for (dir, found) in &scan.volume_dirs[1..5] {
        assert!(matches!(found.record, Err(RecordFault::Corrupt(_))), "{dir}");
    }
    assert_eq!(scan.volume_dirs[5].0, VolumeDir::Pod(PodUid::new("e").unwrap()));
}

#[test]
fn a_pending_note_outlasts_its_directory_and_a_late_one_a_day() {
    let Some(node) = Node::new() else { return };
    let note = || node.disk.inspect(&volume_dir("a")).and_then(|found| found.note);
    node.disk.settle(&volume_dir("a"), Some(&record()));
    node.disk.prepare(&volume_dir("a"), &record(), false).unwrap();
    tmpfs(&node.root.join("pods"));
    assert_eq!(
        (node.volume_dirs(), note()),
        (vec![volume_dir("a")], Some(Note::Pending(record())))
    );
    node.disk.remove(&volume_dir("a"), &ALL).unwrap();
    node.disk.tidy();
    assert_eq!((node.volume_dirs(), note()), (vec![], Some(Note::Late(record()))));
    for entry in fs::read_dir(node.scratch.path().join("state/calls")).unwrap() {
        fs::File::open(entry.unwrap().path())
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
    }
    node.disk.tidy();
    assert_eq!(note(), None);
}

#[test]
fn a_note_that_the_state_directory_has_lost_outlasts_a_scan() {
    let Some(node) = Node::new() else { return };
    node.disk.prepare(&volume_dir("a"), &record(), false).unwrap();
    tmpfs(&node.scratch.path().join("state/calls"));
    assert_eq!(node.volume_dirs(), [volume_dir("a")]);
    let note = node.disk.inspect(&volume_dir("a")).and_then(|found| found.note);
    assert_eq!(note, Some(Note::Pending(record())));
}
