//! `republish` without the grace, and for the plugins that are not CSI.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use mountwarden_test_node::{
    Code, Fault, Method, Node, Pod, is_mounted, json, mount, record_of, until, write_file,
};

use crate::support::{is_evicted, owned, run, with_plugin};

pub(crate) const PROMPT: [&str; 6] =
    ["--allow", "republish", "--grace", "1h", "--heal-after", "100ms"];

/// Unmounts these paths, and waits until the last shows the pod's data again.
#[track_caller]
pub(crate) fn lose_and_regain(node: &Node, paths: &[&Path]) {
    node.wait_kinds(&[]);
    paths.iter().for_each(|path| mount::umount(path));
    until("the mounts are back", || paths.iter().all(is_mounted));
    assert_eq!(fs::read_to_string(paths[paths.len() - 1].join("table")).unwrap().trim(), "rows");
}

#[track_caller]
fn wait_failure(node: &Node, part: &str) {
    until(part, || json!(node.trace(&["--kind", "repair", "--failed"])).to_string().contains(part));
}

#[test]
fn a_running_pods_volume_comes_back_without_the_grace_unless_kubelet_is_taking_it_down() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, logs) = (node.claim("data"), node.claim("logs"));
    let pods = [node.pod("db", &[&data]), node.pod("ending", &[&logs]), node.pod("torn", &[&logs])];
    let [db, ending, torn] = node.lay_out(pods);
    let target = node.target(&db, &data);
    write_file(target.join("table"), "rows");
    let metadata = json!({"name": "ending", "deletionTimestamp": "2026-01-01T00:00:00Z"});
    node.apply(json!({"kind": "Pod", "metadata": metadata}));
    let left = [&ending, &torn].map(|pod| node.target(pod, &logs));
    left.iter().for_each(|path| mount::umount(path));
    fs::remove_file(record_of(&left[1])).unwrap();
    node.guard("repair", &PROMPT);

    for lost in [vec![target.clone()], vec![node.stage(&data), target.clone()]] {
        lost.iter().for_each(|path| mount::umount(path));
        until("the volume is back", || target.join("table").exists());
    }
    assert!(!left.iter().any(is_mounted));
}

#[test]
fn a_local_directory_is_bound_again_but_not_once_its_own_disk_is_lost() {
    let Some(mut node) = Node::with_manifests() else { return };
    let disk = node.path("disk");
    mount::tmpfs(&disk);
    write_file(disk.join("table"), "rows");
    let (pod, target) =
        with_plugin(&node, "db", "kubernetes.io~local-volume", json!({"local": {"path": disk}}));
    mount::bind(&disk, &target);
    node.guard("repair", &PROMPT);
    node.wait_ready(&pod);
    lose_and_regain(&node, &[&target]);

    [&disk, &target].into_iter().for_each(|path| mount::umount(path));
    wait_failure(&node, "is not the directory that the pod had");
    assert!(!is_mounted(&target));
}

#[test]
fn a_local_device_is_mounted_again_only_if_it_is_proved_to_be_the_pods() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (global, link) =
        (node.root.join("plugins/kubernetes.io/local-volume/mounts/pv-db"), node.path("device"));
    // Each loop device stays for as long as its first mount does.
    let [own, other] = ["own", "other"].map(|name| {
        let path = node.path(name).display().to_string();
        run(&format!(
            "truncate -s 8M {path}.img; mkfs.ext4 -q {path}.img; mkdir {path}; mount -o loop {path}.img {path}
             echo rows >{path}/table; findmnt -no SOURCE {path}"
        ))
    });
    std::os::unix::fs::symlink(&own, &link).unwrap();
    let (pod, target) =
        with_plugin(&node, "db", "kubernetes.io~local-volume", json!({"local": {"path": link}}));
    mount::bind(&node.path("own"), &global);
    mount::bind(&global, &target);
    node.guard("repair", &PROMPT);
    node.wait_ready(&pod);
    for lost in [&[&*target][..], &[&global], &[&global, &target]] {
        lose_and_regain(&node, lost);
    }

    node.stop();
    let bare = node.pod_dir(&Pod::gone(1)).join("volumes/kubernetes.io~local-volume/pv-db");
    mount::umount(&global);
    mount::bind(&global, &bare);
    node.guard("repair", &PROMPT);
    wait_failure(&node, "which a mount would cover");
    mount::umount(&bare);
    until("the global mount is back", || is_mounted(&global));

    run(&format!("ln -sf {other} {}", link.display()));
    [&global, &target].into_iter().for_each(|path| mount::umount(path));
    wait_failure(&node, "that the pod had");
    node.guard("repair", &PROMPT);
    wait_failure(&node, "nothing proves that");
    assert!(!is_mounted(&global) && !is_mounted(&target));
}

#[test]
fn a_flexvolume_driver_is_called_as_kubelet_calls_it_and_its_secret_is_shown_nowhere() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (store, calls, program) =
        (node.path("store"), node.path("calls"), node.path("flex/acme~disk/disk"));
    write_file(store.join("table"), "rows");
    write_file(
        &program,
        format!(
            r#"#!/bin/sh
        echo "$@" >>{calls}
        if test -e {calls}.fail; then echo '{{"status": "Failure", "message": "hunter2 is wrong"}}'; exit 1; fi
        case $1 in
          waitforattach) echo '{{"status": "Success", "device": "/dev/acme"}}';;
          mountdevice) mount --bind {store} $2; echo '{{"status": "Success"}}';;
          *) echo '{{"status": "Not supported"}}'; exit 1;;
        esac"#,
            calls = calls.display(),
            store = store.display()
        ),
    );
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    node.apply(
        json!({"kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"key": "hunter2"}}),
    );
    let source =
        json!({"driver": "acme/disk", "options": {"id": "7"}, "secretRef": {"name": "keys"}});
    let (pod, target) = with_plugin(&node, "db", "acme~disk", json!({"flexVolume": source}));
    let global = node.root.join("plugins/kubernetes.io/flexvolume/acme/disk/mounts/pv-db");
    mount::bind(&store, &global);
    mount::bind(&global, &target);
    let dir = node.path("flex");
    node.guard("repair", &[&PROMPT[..], &["--volume-plugin-dir", dir.to_str().unwrap()]].concat());
    node.wait_ready(&pod);
    for lost in [&[&*target][..], &[&global], &[&global, &target]] {
        lose_and_regain(&node, lost);
    }
    let seen = fs::read_to_string(&calls).unwrap();
    for part in [r#" /dev/acme {"id":"7","#, r#"pod.name":"db""#, r#"secret/key":"aHVudGVyMg==""#] {
        assert!(seen.contains(part), "{part} is not in {seen}");
    }

    write_file(calls.with_extension("fail"), "");
    mount::umount(&target);
    wait_failure(&node, "is wrong");
    assert!(!format!("{} {} {:?}", node.log(), node.status(), node.trace(&[])).contains("hunter2"));
}

#[test]
fn a_pod_whose_driver_will_not_mount_its_volume_again_is_evicted_in_the_end() {
    let Some(mut node) = Node::with_cluster() else { return };
    let data = node.claim("data");
    let [db] = node.lay_out([owned(&node, "db", "ReplicaSet", &[&data])]);
    node.driver.inject(Fault::error(Method::Publish, Code::Internal));
    mount::umount(&node.target(&db, &data));
    node.guard("repair", &["--allow", "republish,evict"]);
    until("the pod is evicted", || is_evicted(&node, &db));
    assert!(node.driver.calls_of(Method::Publish).len() > 5);
}
