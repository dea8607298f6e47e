//! A mount that is there, and is not the volume that was asked for.

use mountwarden_test_node::{Fault, Method, until, write_file};

use super::*;

#[test]
fn two_handles_on_one_disk_are_critical_and_two_parts_of_it_are_not() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (_, data) = on_disk(&node, 16, "mkfs.ext4 -q {}", "rw");
    let disk = node.stage(&data);
    for name in ["left", "right"] {
        staged(&node, &node.claim(name), |stage| mount::bind(&disk.join(name), stage));
    }
    node.guard("observe", &[]);
    assert_calm(&node);

    let twin = staged(&node, &node.claim("twin"), |stage| mount::bind(&disk, stage));
    node.wait_kinds(&["wrong-volume", "wrong-volume"]);
    for finding in node.findings() {
        let message = finding["message"].as_str().unwrap();
        assert!(message.contains("vol-data") && message.contains("vol-twin"), "{message}");
        assert_eq!(finding["severity"], "critical");
    }
    assert_eq!(node.pod_status(&twin)["ready"], false);
}

#[test]
fn a_bind_of_another_volumes_stage_names_both_and_a_common_share_is_no_fault() {
    let Some(mut node) = Node::with_manifests() else { return };
    let [first, sharing, mixed] = ["first", "sharing", "mixed"].map(|name| node.claim(name));
    staged(&node, &first, mount::tmpfs);
    staged(&node, &sharing, |stage| mount::bind(&node.stage(&first), stage));
    node.write_stage_record(&node.stage(&mixed), &mixed);
    mount::tmpfs(&node.stage(&mixed));
    start_on(&node, "mixed", &mixed, &node.stage(&first));
    node.guard("observe", &[]);
    node.outlast_grace();
    node.wait_kinds(&["wrong-volume"]);
    let finding = node.wait_mention("wrong-volume", "bind of the stage of volume vol-");
    assert_eq!(finding["handle"], "vol-mixed");
}

#[test]
fn a_mount_that_is_hidden_or_replaced_under_a_running_pod_is_critical() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    node.guard("observe", &[]);
    node.outlast_grace();
    mount::change(&target, nix::mount::MsFlags::MS_PRIVATE);
    mount::tmpfs(&target);
    assert_eq!(node.wait_mention("stacked-mount", "tmpfs (tmpfs) hides")["severity"], "critical");
    mount::umount(&target);
    mount::umount(&target);
    mount::tmpfs(&target);
    node.wait_mention("wrong-volume", "now has tmpfs");
    mount::umount(&target);
    mount::bind(&node.stage(&data), &target);
    node.wait_kinds(&[]);
}

#[test]
fn one_handle_with_different_attributes_is_reported_without_their_values() {
    let Some(mut node) = Node::with_manifests() else { return };
    let pods = [("one", "//a/secret-share"), ("other", "//b/share")].map(|(name, source)| {
        let csi = json!({"volumeHandle": "same", "volumeAttributes": {"source": source}});
        start_on(&node, name, &claim_with_csi(&node, name, csi), &node.path("share"))
    });
    node.guard("observe", &[]);
    let finding = node.wait_mention("duplicate-handle", "pv-one and pv-other").to_string();
    assert!(finding.contains("differ in source") && !finding.contains("secret-share"));
    node.delete_pod(&pods[1]);
    until("the finding goes", || !json!(node.findings()).to_string().contains("duplicate-handle"));
}

#[test]
fn a_read_only_volume_that_is_mounted_writable_is_reported() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = claim_with_csi(&node, "data", json!({"readOnly": true}));
    let db = staged(&node, &data, mount::tmpfs);
    node.guard("observe", &[]);
    assert_eq!(node.wait_finding("wrong-mode")["severity"], "warning");
    run(&format!("mount -o remount,bind,ro {}", node.target(&db, &data).display()));
    node.wait_kinds(&[]);
}

#[test]
fn a_filesystem_that_was_never_grown_is_a_notice() {
    let Some(mut node) = Node::with_manifests() else { return };
    on_disk(&node, 1024, "mkfs.ext4 -q {} 128M", "rw");
    node.guard("observe", &[]);
    assert_eq!(node.wait_mention("wrong-size", "1024 MiB")["severity"], "notice");
}

#[test]
fn a_stage_on_a_subdirectory_is_made_again_beside_its_drivers_file_and_over_nobodys() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let (stage, subdir) = (node.stage(&data), node.stage(&data).join("image"));
    node.write_stage_record(&stage, &data);
    write_file(stage.join("image-meta.json"), "{}");
    mount::tmpfs(&subdir);
    let db = start_on(&node, "db", &data, &subdir);
    node.driver.inject(Fault::pretend(Method::Stage));
    node.guard("observe", &[]);
    node.wait_ready(&db);
    mount::umount(&subdir);
    let id = node.wait_finding("missing-stage")["id"].as_str().unwrap().to_owned();

    write_file(subdir.join("table"), "rows");
    assert_ne!(node.cli(&["repair", &id, "--allow", "republish"]).code, 0);
    assert!(node.driver.calls_of(Method::Stage).is_empty());
    fs::remove_file(subdir.join("table")).unwrap();
    node.cli(&["repair", &id, "--allow", "republish"]);
    assert_eq!(node.driver.calls_of(Method::Stage).len(), 1);
}
