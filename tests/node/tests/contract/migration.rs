//! In-tree volumes that kubelet serves through CSI are kept and watched like any CSI volume.

use std::fs;

use mountwarden_test_node::{
    Method, Node, Pod, Value, Volume, is_mounted, json, mount, record_of, until, write_file,
};

use crate::support::Extras;

const VSPHERE: &str = "csi.vsphere.vmware.com";
const EBS: &str = "ebs.csi.aws.com";

/// A node whose dev driver has this name.
fn node_with(driver: &str) -> Option<Node> {
    let mut node = Node::with_manifests()?;
    node.change_driver(|options| options.name(driver));
    Some(node)
}

/// A running pod with one EBS disk behind a claim and one inline, and no agent.
fn lay_out(node: &mut Node) -> (Pod, [Volume; 2]) {
    let disk = |id| json!({"volumeID": format!("aws://eu-west-1a/{id}"), "fsType": "ext4"});
    let claimed = node.claim("claimed");
    let spec = json!({"csi": null, "awsElasticBlockStore": disk(&*claimed.handle)});
    node.apply(
        json!({"kind": "PersistentVolume", "metadata": {"name": claimed.dir}, "spec": spec}),
    );
    let inline = Volume {
        name: "inline".into(),
        dir: format!("{EBS}-vol-inline"),
        handle: "vol-inline".into(),
        entry: json!({"name": "inline", "awsElasticBlockStore": disk("vol-inline")}),
    };
    let [db] = node.lay_out([node.pod("db", &[&claimed, &inline])]);
    for volume in [&claimed, &inline] {
        write_file(node.target(&db, volume).join("table"), "rows");
    }
    (db, [claimed, inline])
}

/// Runs `repair`, and then a manager that takes the root for kubelet's, and checks that neither
/// took a volume down.
fn assert_kept(node: &mut Node, pod: &Pod, volumes: &[Volume]) {
    node.set_running(pod, false);
    node.guard("repair", &["--allow", "unstage"]);
    node.outlast_grace();
    assert_eq!(node.findings(), [Value::Null; 0]);
    node.kill();
    fs::remove_file(node.root.join(".mountwarden")).unwrap();
    node.start(&["--adopt"]);
    node.settle();
    for volume in volumes {
        let calls = node.driver.successes(&volume.handle);
        assert!(!calls.contains(&Method::Unpublish) && !calls.contains(&Method::Unstage));
        assert!(is_mounted(node.stage(volume)) && is_mounted(node.target(pod, volume)));
        assert_eq!(fs::read_to_string(node.target(pod, volume).join("table")).unwrap(), "rows");
    }
}

#[test]
fn a_pod_between_restarts_keeps_its_migrated_volumes_until_it_is_deleted() {
    let Some(mut node) = node_with(EBS) else { return };
    let (db, volumes) = lay_out(&mut node);
    assert_kept(&mut node, &db, &volumes);
    node.wait_ready(&db);
    node.delete_pod(&db);
    node.wait_clean();
}

#[test]
fn a_volume_that_cannot_be_translated_is_kept() {
    let Some(mut node) = node_with(EBS) else { return };
    let (db, volumes) = lay_out(&mut node);
    let spec = json!({"awsElasticBlockStore": {"volumeID": "aws://eu-west-1a/"}});
    let metadata = json!({"name": volumes[0].dir});
    node.apply(json!({"kind": "PersistentVolume", "metadata": metadata, "spec": spec}));
    assert_kept(&mut node, &db, &volumes);
    node.wait_reason(&db, "awsElasticBlockStore: volumeID");
}

#[test]
fn a_lost_migrated_mount_is_reported_and_republished() {
    let Some(mut node) = node_with(EBS) else { return };
    let (db, volumes) = lay_out(&mut node);
    let targets = volumes.each_ref().map(|volume| node.target(&db, volume));
    node.guard("observe", &[]);
    node.wait_ready(&db);
    for target in &targets {
        mount::umount(target);
        assert_eq!(node.wait_mention("missing-mount", target)["driver"], EBS);
    }
    node.guard("repair", &["--allow", "republish"]);
    for target in &targets {
        until("the volume is mounted again", || is_mounted(target));
        assert_eq!(fs::read_to_string(target.join("table")).unwrap(), "rows");
    }
}

#[test]
fn a_migrated_volume_that_is_a_bind_of_its_bare_stage_is_the_wrong_device() {
    let Some(mut node) = node_with(EBS) else { return };
    let (db, volumes) = lay_out(&mut node);
    node.guard("observe", &[]);
    node.wait_ready(&db);
    for volume in &volumes {
        let (stage, target) = (node.stage(volume), node.target(&db, volume));
        mount::umount(&target);
        mount::umount(&stage);
        mount::bind(&stage, &target);
        assert_eq!(node.wait_mention("wrong-device", &target)["driver"], EBS);
    }
}

#[test]
fn a_slash_in_an_inline_volumes_name_is_escaped_in_its_directory_and_not_in_its_record() {
    let Some(mut node) = node_with(VSPHERE) else { return };
    let path = "[store] disks/a.vmdk";
    let disk = Volume {
        name: "disk".into(),
        dir: format!("{VSPHERE}-[store] disks~a.vmdk"),
        handle: path.into(),
        entry: json!({"name": "disk", "vsphereVolume": {"volumePath": path}}),
    };
    let db = node.lay_out_db(&disk);
    let target = node.target(&db, &disk);
    assert!(is_mounted(&target) && is_mounted(node.stage(&disk)));
    let record: Value = serde_json::from_slice(&fs::read(record_of(&target)).unwrap()).unwrap();
    assert_eq!(record["specVolID"], format!("{VSPHERE}-{path}"));
    assert_eq!(record["volumeLifecycleMode"], "Persistent");
}
