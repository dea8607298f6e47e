//! What an unmount, an unstage or a republish must leave alone.

use std::{fs, path::PathBuf};

use mountwarden_test_node::{
    Fault, Method, Node, Pod, is_mounted, json, mount, record_of, until, write_file,
};
use nix::mount::MsFlags;

use crate::support::outlast_repairs;

fn volume_dir(node: &Node, pod: &Pod, plugin: &str) -> PathBuf {
    node.pod_dir(pod).join("volumes").join(format!("kubernetes.io~{plugin}/vol"))
}

#[test]
fn no_unmount_is_made_that_would_propagate_to_a_live_pod_and_the_host() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (host, live) = (node.path("host"), node.run_pod("live", &[]));
    mount::tmpfs(&host);
    mount::change(&host, MsFlags::MS_SHARED);
    let disk = host.join("disk");
    let binds = [&live, &Pod::gone(0)].map(|pod| volume_dir(&node, pod, "local-volume"));
    binds.iter().for_each(|bind| mount::bind(&disk, bind));
    mount::tmpfs(&disk);
    write_file(disk.join("table"), "rows");

    node.guard("repair", &[]);
    let finding = node.wait_mention("orphan-mount", "would propagate");
    outlast_repairs(&node);
    assert_eq!(node.cli(&["repair", finding["id"].as_str().unwrap()]).code, 1);
    assert!(binds.iter().chain([&disk]).all(|path| path.join("table").exists()));
}

#[test]
fn the_last_bind_of_a_global_mount_stays_and_the_others_go() {
    let Some(mut node) = Node::with_manifests() else { return };
    let plugins =
        [("fc", "fc/500a0981-lun-0"), ("iscsi", "iscsi/iface-default/10.0.0.1:3260-iqn.a-lun-0")];
    let binds = plugins.map(|(plugin, global)| {
        let global = node.root.join("plugins/kubernetes.io").join(global);
        mount::tmpfs(&global);
        let binds = [0, 1, 2].map(|number| volume_dir(&node, &Pod::gone(number), plugin));
        binds.iter().for_each(|bind| mount::bind(&global, bind));
        binds
    });
    node.guard("repair", &["--repair-pace", "0s"]);
    let left = || binds.each_ref().map(|binds| binds.iter().filter(|it| is_mounted(it)).count());
    until("the spare binds are unmounted", || left().iter().all(|&left| left < 2));
    node.wait_mention("orphan-mount", "this last bind is kubelet's only way");
    outlast_repairs(&node);
    assert_eq!(left(), [1, 1]);
}

#[test]
fn an_opt_out_outlasts_the_pod_its_csi_directory_and_the_agent() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let mut pod = node.pod("private", &[&data]);
    pod["metadata"]["annotations"] = json!({"mountwarden/repair": "false"});
    let [pod] = node.lay_out([pod]);
    let (target, share) = (node.target(&pod, &data), volume_dir(&node, &pod, "nfs"));
    mount::tmpfs(&share);
    node.guard("repair", &["--allow", "unstage"]);
    outlast_repairs(&node);

    node.delete_pod(&pod);
    mount::umount(&target);
    fs::remove_dir(&target).and_then(|()| fs::remove_file(record_of(&target))).unwrap();
    fs::remove_dir(target.parent().unwrap()).unwrap();
    for _ in ["this run", "the next"] {
        node.wait_mention("orphan-mount", "opts out");
        node.wait_mention("orphan-stage", "opts out");
        outlast_repairs(&node);
        assert!(is_mounted(&share) && is_mounted(node.stage(&data)));
        node.kill();
        node.guard("repair", &["--allow", "unstage"]);
    }

    // The stage alone is still the pod's.
    mount::umount(&share);
    fs::remove_dir_all(node.pod_dir(&pod)).unwrap();
    node.wait_kinds(&["orphan-stage"]);
    (0..2).for_each(|_| outlast_repairs(&node));
    assert!(is_mounted(node.stage(&data)));
}

#[test]
fn a_file_that_is_written_while_the_driver_republishes_is_reported_beneath_the_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    node.driver.inject(Fault::hang(Method::Publish).once());
    node.guard("repair", &["--allow", "republish"]);
    node.driver.wait_held(Method::Publish);
    write_file(target.join("late"), "rows");
    node.driver.release();
    until("the volume is mounted again", || is_mounted(&target));
    assert!(node.wait_mention("stray-data", "beneath the mount").to_string().contains("late"));

    node.delete_pod(&db);
    node.wait_mention("orphan-mount", "move them first");
    outlast_repairs(&node);
    mount::umount(&target);
    assert_eq!(fs::read(target.join("late")).unwrap(), b"rows");
}

/// A stage with no pod left, and where its driver has mounted.
fn orphan_stage(node: &mut Node) -> (PathBuf, PathBuf) {
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    mount::umount(&node.target(&db, &data));
    fs::remove_dir_all(node.pod_dir(&db)).unwrap();
    node.delete_pod(&db);
    (node.stage(&data), node.root_mounts().remove(0))
}

#[test]
fn a_stage_is_not_unstaged_while_a_pods_files_lie_in_its_bare_directory() {
    for (below, covered) in [(false, false), (false, true), (true, false), (true, true)] {
        let Some(mut node) = Node::with_manifests() else { return };
        if below {
            node.change_driver(|driver| driver.staging_below());
        }
        let (_, mount_point) = orphan_stage(&mut node);
        mount::umount(&mount_point);
        write_file(mount_point.join("table"), "rows");
        if covered {
            mount::tmpfs(&mount_point);
        }
        node.guard("repair", &["--allow", "unstage"]);
        node.wait_mention("orphan-stage", "table");
        assert!(node.driver.calls_of(Method::Unstage).is_empty(), "{below} {covered}");
    }
}

#[test]
fn a_drivers_own_file_beside_its_mount_holds_no_unstage() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.change_driver(|driver| driver.staging_below());
    let (stage, mount_point) = orphan_stage(&mut node);
    write_file(stage.join("image-meta.json"), "{}");
    node.guard("repair", &["--allow", "unstage"]);
    until("the volume is unstaged", || !is_mounted(&mount_point));
    assert!(!node.driver.calls_of(Method::Unstage).is_empty());
}
