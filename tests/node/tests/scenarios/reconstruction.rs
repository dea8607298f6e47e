//! A root that kubelet left is read from the disk and the kernel alone.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::Path,
};

use mountwarden_test_node::{
    Method::*, Node, Value, is_mounted, json, mount, record_of, until, write_file,
};
use nix::{sys::stat::Mode, unistd::mkfifo};

use crate::support::{Tenant, findings_of, read, serve_a_bystander};

const ADOPT: &[&str] = &["--adopt"];

/// Sets a tenant up as kubelet and a driver would have.
fn by_kubelet(node: &Node, tenant: Tenant) -> Tenant {
    node.write_pod_record(&tenant.pod, &tenant.volume);
    if tenant.volume.handle.is_empty() {
        mount::tmpfs(&tenant.target);
    } else {
        node.write_stage_record(&tenant.stage, &tenant.volume);
        mount::tmpfs(&tenant.stage);
        mount::bind(&tenant.stage, &tenant.target);
    }
    fs::write(tenant.target.join("table"), &tenant.volume.name).unwrap();
    tenant
}

fn legacy(node: &Node, name: &str) -> Tenant {
    let tenant = Tenant::new(node, name);
    Tenant { stage: node.legacy_stage(&tenant.volume), ..tenant }
}

/// One tenant of each kind: staged in either layout, and inline.
fn each_kind(node: &Node, prefix: &str) -> [Tenant; 3] {
    let name = |kind| format!("{prefix}-{kind}");
    let inline = Tenant::of(node, &name("inline"), node.inline("scratch", "dir"));
    [Tenant::new(node, &name("hashed")), legacy(node, &name("legacy")), inline]
        .map(|tenant| by_kubelet(node, tenant))
}

fn record(mount_point: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(record_of(mount_point)).ok()?).ok()
}

#[test]
fn kubelets_volumes_are_known_with_no_api_server_and_no_driver() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.driver.stop();
    let (kept, gone) = (each_kind(&node, "kept"), each_kind(&node, "gone"));
    gone.iter().for_each(|tenant| node.delete_pod(&tenant.pod));
    let before = node.leftovers();
    node.kube().proxy().outage();

    node.start_unready(ADOPT);
    until("the agent has tried again", || node.kube().proxy().count("GET", "/pods") >= 3);
    let status = node.status();
    let known =
        BTreeSet::from_iter(status["volumes"].as_array().unwrap().iter().map(|volume| {
            (volume["handle"].as_str().unwrap().to_owned(), volume["staged"] == true)
        }));
    let identity = |t: &Tenant| (t.volume.handle_in(&t.pod), !t.volume.handle.is_empty());
    assert_eq!(known, kept.iter().chain(&gone).map(identity).collect());
    assert!(status["ready"] == false && status["findings"] == json!([]), "{status}");

    node.kube().proxy().clear();
    kept.iter().for_each(|tenant| node.wait_ready(&tenant.pod));
    node.wait_finding("driver-missing");
    assert_eq!(node.leftovers(), before);

    node.driver.restart();
    for tenant in &gone {
        until("an orphan goes", || !node.pod_dir(&tenant.pod).exists() && !tenant.stage.exists());
    }
    for tenant in &kept {
        tenant.assert_has_data();
        assert_eq!(tenant.successes(&node), []);
        node.delete_pod(&tenant.pod);
    }
    node.wait_clean();
    for tenant in kept.iter().chain(&gone) {
        let staged = !tenant.volume.handle.is_empty();
        assert_eq!(tenant.successes(&node), [Unpublish, Unstage][..1 + usize::from(staged)]);
    }
}

#[test]
fn a_volume_at_the_legacy_path_is_published_and_unstaged_from_there() {
    let Some(mut node) = Node::with_manifests() else { return };
    let old = by_kubelet(&node, legacy(&node, "old"));
    node.start(ADOPT);
    let new = Tenant::of(&node, "new", old.volume.clone());
    node.wait_ready(&new.pod);
    new.assert_has_data();
    node.delete_pod(&old.pod);
    node.delete_pod(&new.pod);
    node.wait_clean();
    assert_eq!(old.successes(&node), [Publish, Unpublish, Unpublish, Unstage]);
    for method in [Publish, Unstage] {
        assert_eq!(node.driver.calls_of(method)[0].request.staging, old.stage);
    }
}

type Damage = fn(&Path);

/// The ways in which a record is found damaged.
const DAMAGE: [(&str, Damage); 5] = [
    ("absent", |file| fs::remove_file(file).unwrap()),
    ("empty", |file| fs::write(file, "").unwrap()),
    ("torn", |file| fs::write(file, &read(file)[..30]).unwrap()),
    ("zeroed", |file| fs::write(file, [0; 200]).unwrap()),
    ("partial", |file| fs::write(file, r#"{"driverName": "dev.csi.example"}"#).unwrap()),
];

#[test]
fn a_wanted_mount_gets_kubelets_record_back_with_no_call() {
    let Some(mut node) = Node::with_manifests() else { return };
    let mut volume_dirs = Vec::new();
    let tenants = DAMAGE.map(|(name, damage)| {
        let tenants = each_kind(&node, name);
        for path in tenants.iter().flat_map(|tenant| [&tenant.target, &tenant.stage]) {
            if is_mounted(path) {
                volume_dirs.push((path.clone(), record(path).unwrap(), mount::ids(path)));
                damage(&record_of(path));
            }
        }
        tenants
    });
    node.start(ADOPT);
    tenants.iter().flatten().for_each(|tenant| node.wait_ready(&tenant.pod));
    for (path, original, ids) in &volume_dirs {
        until(&format!("{path:?} has its record"), || record(path).as_ref() == Some(original));
        assert_eq!(&mount::ids(path), ids);
    }
    assert_eq!(node.driver.calls(), []);
}

#[test]
fn an_orphans_mount_is_known_by_whichever_of_its_two_records_is_left() {
    let Some(mut node) = Node::with_manifests() else { return };
    let mut orphans = Vec::new();
    for (name, damage) in DAMAGE {
        let [first, second, third] = [
            Tenant::new(&node, &format!("{name}-target")),
            Tenant::new(&node, &format!("{name}-stage")),
            legacy(&node, &format!("{name}-legacy")),
        ]
        .map(|tenant| by_kubelet(&node, tenant));
        for path in [&first.target, &second.stage, &third.stage] {
            damage(&record_of(path));
        }
        orphans.extend([first, second, third]);
    }
    orphans.iter().for_each(|orphan| node.delete_pod(&orphan.pod));
    node.start(ADOPT);
    node.wait_clean();
    for orphan in &orphans {
        assert_eq!(orphan.successes(&node), [Unpublish, Unstage], "{}", orphan.pod.name);
    }
}

#[test]
fn a_mount_that_nothing_explains_stays_until_its_record_is_mended() {
    let Some(mut node) = Node::with_manifests() else { return };
    let orphan = by_kubelet(&node, Tenant::of(&node, "db", node.inline("scratch", "dir")));
    fs::remove_file(record_of(&orphan.target)).unwrap();
    node.delete_pod(&orphan.pod);
    node.start(ADOPT);
    assert_eq!(node.wait_finding("orphan-mount")["path"], orphan.target.to_str().unwrap());
    assert_eq!(findings_of(&node, "bad-record").len(), 1);
    orphan.assert_has_data();
    assert_eq!(node.driver.calls(), []);

    node.write_pod_record(&orphan.pod, &orphan.volume);
    node.wait_clean();
    assert_eq!(orphan.successes(&node), [Unpublish]);
}

#[test]
fn a_record_with_no_mount_is_set_up_if_wanted_and_else_undone() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (kept, gone) = (each_kind(&node, "kept"), each_kind(&node, "gone"));
    node.root_mounts().iter().rev().for_each(|path| mount::umount(path));
    gone.iter().for_each(|tenant| node.delete_pod(&tenant.pod));
    node.start(ADOPT);
    for tenant in &kept {
        node.wait_ready(&tenant.pod);
        assert!(is_mounted(&tenant.target));
        node.delete_pod(&tenant.pod);
    }
    node.wait_clean();
    let calls = |tenants: &[Tenant; 3]| tenants.each_ref().map(|tenant| tenant.successes(&node));
    let (whole, undone) = ([Stage, Publish, Unpublish, Unstage], [Unpublish, Unstage]);
    assert_eq!(calls(&kept), [&whole[..], &whole, &[Publish, Unpublish]]);
    assert_eq!(calls(&gone), [&undone[..], &undone, &[Unpublish]]);
}

#[test]
fn entries_that_cannot_be_read_stop_no_other_and_are_left_alone() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (kept, gone) = (each_kind(&node, "kept"), each_kind(&node, "gone"));
    gone.iter().for_each(|tenant| node.delete_pod(&tenant.pod));
    // These sort on both sides of the real pods.
    let pods = node.root.join("pods");
    let odd = ["0-file", "0-loop", "z-dead/volumes"].map(|name| pods.join(name));
    write_file(&odd[0], "a file");
    symlink("0-loop", &odd[1]).unwrap();
    mount::dead(&odd[2]);
    let unnamed = pods.join(OsStr::from_bytes(b"caf\xe9/file"));
    write_file(&unnamed, "in no pod");
    let records = ["0-fifo", "z-directory", "z-huge"].map(|pod| {
        let dir = pods.join(pod).join("volumes/kubernetes.io~csi/pv");
        fs::create_dir_all(&dir).unwrap();
        dir.join("vol_data.json")
    });
    mkfifo(&records[0], Mode::S_IRWXU).unwrap();
    write_file(records[1].join("file"), "in a record");
    File::create(&records[2]).unwrap().set_len(1 << 40).unwrap();

    node.start(ADOPT);
    kept.iter().for_each(|tenant| node.wait_ready(&tenant.pod));
    for tenant in &gone {
        until("an orphan goes", || !node.pod_dir(&tenant.pod).exists() && !tenant.stage.exists());
    }
    serve_a_bystander(&node);
    until("each record is reported", || findings_of(&node, "bad-record").len() == records.len());
    let problems = node.status()["problems"].to_string();
    for name in ["0-file", "0-loop", "z-dead", "caf"] {
        assert!(problems.contains(name), "{name} is not in {problems}");
    }
    assert!(records.iter().chain([&odd[0], &unnamed]).all(|path| path.exists()));
    assert!(odd[1].is_symlink() && is_mounted(&odd[2]));
}
