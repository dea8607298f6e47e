//! No byte is lost, though the driver unmounts once and then deletes all that is left in a target.

use std::{fs, os::unix::fs::symlink, path::Path};

use mountwarden_test_node::{Method::*, Node, Volume, is_mounted, json, mount, until, write_file};

use crate::support::{Tenant, kill_and_forget, read, serve_a_bystander};

fn node_with_a_pod() -> Option<(Node, Tenant)> {
    let mut node = Node::with_manifests()?;
    node.start(&[]);
    let db = Tenant::new(&node, "db").settled(&node);
    Some((node, db))
}

/// What a container does that has been given the bare directory.
fn write_to_the_bare_target(node: &mut Node, db: &Tenant) {
    kill_and_forget(node);
    mount::umount(&db.target);
    write_file(db.target.join("wal/0001"), "deep");
    write_file(db.target.join(".hidden"), "hidden");
}

fn assert_all_kept(node: &Node, db: &Tenant) {
    node.wait_clean();
    assert_eq!(node.rescued(), ["deep", "hidden"]);
    assert!(node.log().contains("rescued"), "the log says where they are");
    db.assert_data_survived(node);
}

#[test]
fn files_in_a_bare_target_are_rescued_before_a_publish_would_cover_them() {
    let Some((mut node, db)) = node_with_a_pod() else { return };
    write_to_the_bare_target(&mut node, &db);
    node.start(&[]);
    node.wait_ready(&db.pod);
    assert_eq!(node.rescued(), ["deep", "hidden"]);
    db.assert_has_data();
    node.delete_pod(&db.pod);
    assert_all_kept(&node, &db);
}

#[test]
fn files_in_a_bare_target_are_rescued_before_an_unpublish() {
    let Some((mut node, db)) = node_with_a_pod() else { return };
    write_to_the_bare_target(&mut node, &db);
    node.delete_pod(&db.pod);
    node.start(&[]);
    assert_all_kept(&node, &db);
}

#[test]
fn files_beneath_a_mount_are_rescued_before_an_unpublish() {
    let Some((mut node, db)) = node_with_a_pod() else { return };
    write_to_the_bare_target(&mut node, &db);
    mount::bind(&db.stage, &db.target);
    node.start(&[]);
    node.wait_ready(&db.pod);
    node.delete_pod(&db.pod);
    assert_all_kept(&node, &db);
}

#[test]
fn a_volume_mounted_many_times_over_is_peeled_and_keeps_its_files() {
    let Some((node, db)) = node_with_a_pod() else { return };
    for _ in 0..2 {
        mount::bind(&db.stage, &db.target);
    }
    node.wait_finding("stacked-mount");
    node.delete_pod(&db.pod);
    node.wait_clean();
    db.assert_data_survived(&node);
}

/// Teardown must wait for as long as someone else's filesystem is at `place`.
fn waits_for_a_foreign_mount(node: &Node, db: &Tenant, place: &Path) {
    mount::tmpfs(place);
    fs::write(place.join("theirs"), "not the volume's").unwrap();
    node.delete_pod(&db.pod);
    let finding = node.wait_finding("orphan-mount");
    assert!(finding["message"].as_str().unwrap().contains("something else is mounted"));
    assert!(node.driver.calls_of(Unpublish).is_empty());
    assert_eq!(read(&place.join("theirs")), "not the volume's");

    mount::umount(place);
    node.wait_clean();
    db.assert_data_survived(node);
}

#[test]
fn a_filesystem_stacked_on_a_target_holds_up_its_teardown() {
    let Some((node, db)) = node_with_a_pod() else { return };
    waits_for_a_foreign_mount(&node, &db, &db.target);
}

#[test]
fn a_mount_inside_a_target_holds_up_its_teardown() {
    let Some((node, db)) = node_with_a_pod() else { return };
    waits_for_a_foreign_mount(&node, &db, &db.target.join("inner"));
}

#[test]
fn a_busy_mount_is_never_detached_or_emptied() {
    let Some((node, db)) = node_with_a_pod() else { return };
    let open = fs::File::open(db.target.join("table")).unwrap();
    node.delete_pod(&db.pod);
    node.driver.wait_ended(Unpublish, 2);
    db.assert_has_data();
    drop(open);
    node.wait_clean();
    db.assert_data_survived(&node);
}

#[test]
fn a_target_that_is_a_symlink_leads_no_deletion_elsewhere() {
    let Some((mut node, db)) = node_with_a_pod() else { return };
    kill_and_forget(&mut node);
    let elsewhere = node.root.join("elsewhere");
    write_file(elsewhere.join("file"), "precious");
    mount::umount(&db.target);
    fs::remove_dir(&db.target).unwrap();
    symlink(&elsewhere, &db.target).unwrap();
    node.delete_pod(&db.pod);
    node.start(&[]);
    node.wait_clean();
    assert_eq!(read(&elsewhere.join("file")), "precious");
}

#[test]
fn a_force_deleted_pod_keeps_its_volumes_while_its_cgroup_is_occupied() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&["--grace", "100ms"]);
    // Unpublishing would erase an inline volume.
    let db = Tenant::of(&node, "db", node.inline("scratch", "dir")).settled(&node);
    let slice = format!("kubepods.slice/kubepods-pod{}.slice", db.pod.uid.replace('-', "_"));
    let events = node.cgroup_root().join(slice).join("cgroup.events");
    write_file(&events, "populated 1\nfrozen 0\n");
    node.delete_pod(&db.pod);

    for restarts in [false, true] {
        if restarts {
            kill_and_forget(&mut node);
            node.start(&["--grace", "100ms"]);
        }
        let finding = node.wait_finding("stuck-teardown");
        assert!(finding["message"].as_str().unwrap().contains("kubepods-pod"), "{finding}");
        let bystander = serve_a_bystander(&node);
        node.delete_pod(&bystander);
        until("a pod with no processes is released", || !node.pod_dir(&bystander).exists());
        assert!(is_mounted(&db.target));
        db.assert_has_data();
    }

    write_file(&events, "populated 0\nfrozen 0\n");
    node.wait_clean();
    assert_eq!(db.successes(&node), [Publish, Unpublish]);
}

#[test]
fn what_else_a_pods_directory_holds_stays_when_its_volumes_go() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let entry = json!({"name": "token", "emptyDir": {"medium": "Memory"}});
    let (data, token) = (node.claim("data"), Volume { entry, ..node.inline("token", "dir") });
    let db = node.run_pod("db", &[&data, &token]);
    node.wait_ready(&db);
    assert_eq!(node.pod_status(&db)["volumes"][1]["state"], "unmanaged");
    let memory = node.pod_dir(&db).join("volumes/kubernetes.io~empty-dir/token");
    mount::tmpfs(&memory);
    let files = [memory.join("file"), node.pod_dir(&db).join("etc-hosts")];
    files.iter().for_each(|file| write_file(file, "not ours"));

    node.delete_pod(&db);
    node.wait_released(&db);
    assert!(!node.target(&db, &data).exists());
    node.start(&[]);
    serve_a_bystander(&node);
    assert_eq!(files.map(|file| read(&file)), ["not ours"; 2]);
}

#[test]
fn a_terminating_pod_keeps_its_volume_until_its_containers_have_stopped() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let db = Tenant::of(&node, "db", node.inline("scratch", "dir")).settled(&node);
    node.set_running(&db.pod, true);
    node.kube().delete("Pod", "db");
    serve_a_bystander(&node);
    kill_and_forget(&mut node);
    node.start(&[]);
    serve_a_bystander(&node);
    db.assert_has_data();

    node.set_running(&db.pod, false);
    node.wait_released(&db.pod);
    assert_eq!(db.successes(&node), [Publish, Unpublish]);
}

#[test]
fn files_beneath_the_mount_of_a_driver_said_to_mount_nothing_are_rescued_too() {
    let Some((mut node, db)) = node_with_a_pod() else { return };
    write_to_the_bare_target(&mut node, &db);
    mount::bind(&db.stage, &db.target);
    node.delete_pod(&db.pod);
    let driver = node.driver.name().to_owned();
    node.start(&["--no-mount-driver", &driver]);
    assert_all_kept(&node, &db);
}
