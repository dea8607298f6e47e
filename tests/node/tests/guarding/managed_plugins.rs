//! `manage` sets up and tears down the volumes that are not CSI's, with the code of `republish`.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use mountwarden_test_node::{
    Node, Pod, Value, Volume, is_mounted, json, mount, tree, until, write_file,
};

use crate::support::{run, subpath};

fn claim_of(node: &Node, name: &str, mut spec: Value) -> Volume {
    spec["csi"] = Value::Null;
    node.claim_with(name, json!({}), spec)
}

fn target(node: &Node, pod: &Pod, plugin: &str, volume: &Volume) -> PathBuf {
    node.pod_dir(pod).join("volumes").join(plugin).join(&volume.dir)
}

const LOCAL: &str = "kubernetes.io~local-volume";

#[test]
fn a_local_directory_is_mounted_kept_and_released_with_no_file_lost() {
    let Some(mut node) = Node::with_manifests() else { return };
    let disk = node.path("disk");
    node.start(&[]);
    let (own, data) =
        (claim_of(&node, "own", json!({"local": {"path": disk}})), node.claim("data"));
    let db = node.run_pod("db", &[&own, &data]);
    node.wait_reason(&db, "No such file or directory");
    node.kill();
    fs::create_dir(&disk).unwrap();
    node.start(&[]);
    node.wait_ready(&db);
    let at = target(&node, &db, LOCAL, &own);
    assert_eq!(node.pod_status(&db)["volumes"][0]["path"], json!(at));
    write_file(at.join("part/table"), "rows");

    mount::umount(&at);
    until("it is mounted again", || at.join("part/table").exists());
    node.kill();
    mount::umount(&at);
    write_file(at.join("stray"), "astray");
    node.start(&[]);
    node.wait_ready(&db);
    assert_eq!(node.rescued(), ["astray"]);

    mount::bind(&at.join("part"), &subpath(&node, &db, &own, 0));
    node.kill();
    node.delete_pod(&db);
    node.start(&[]);
    node.wait_clean();
    assert_eq!(fs::read_to_string(disk.join("part/table")).unwrap(), "rows");
}

#[test]
fn a_local_device_has_one_global_mount_until_its_last_pod_goes_and_is_never_formatted() {
    let Some(mut node) = Node::with_manifests() else { return };
    // Each loop device stays for as long as this mount of it does.
    let [own, other] = ["own", "other"].map(|name| {
        let path = node.path(name).display().to_string();
        run(&format!(
            "truncate -s 8M {path}.img; mkfs.ext4 -q {path}.img; mkdir {path}; mount -o loop {path}.img {path}
             findmnt -no SOURCE {path}"
        ))
    });
    let (link, globals) =
        (node.path("device"), node.root.join("plugins/kubernetes.io/local-volume"));
    run(&format!("ln -s {own} {}", link.display()));
    node.start(&[]);
    let wrong = claim_of(&node, "wrong", json!({"local": {"path": other, "fsType": "vfat"}}));
    let waiting = node.run_pod("waiting", &[&wrong]);
    node.wait_reason(&waiting, "mount failed");
    node.delete_pod(&waiting);

    let data = claim_of(&node, "data", json!({"local": {"path": link}}));
    let [first, second] = ["first", "second"].map(|name| node.run_pod(name, &[&data]));
    [&first, &second].into_iter().for_each(|pod| node.wait_ready(pod));
    write_file(target(&node, &first, LOCAL, &data).join("table"), "rows");
    node.delete_pod(&first);
    node.wait_released(&first);
    let (global, bind) = (globals.join("mounts/pv-data"), target(&node, &second, LOCAL, &data));
    assert!(is_mounted(&global) && bind.join("table").exists());

    run(&format!("ln -sf {other} {}", link.display()));
    [&global, &bind].into_iter().for_each(|path| mount::umount(path));
    node.wait_reason(&second, "that the pod had");
    node.delete_pod(&second);
    node.wait_clean();
    assert_eq!(tree(&globals), Vec::<PathBuf>::new());
    assert!(node.path("own/table").exists());
}

#[test]
fn a_flexvolume_driver_is_called_from_set_up_to_teardown_whether_or_not_it_attaches() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (store, calls, dir) = (node.path("store"), node.path("calls"), node.path("flex"));
    write_file(store.join("table"), "rows");
    node.start(&["--volume-plugin-dir", dir.to_str().unwrap()]);
    for (name, attach, own_mount, expected) in [
        ("disk", true, "mountdevice", "init waitforattach mountdevice mount unmount unmountdevice"),
        ("share", false, "mount", "init mount unmount"),
    ] {
        let program = dir.join(format!("acme~{name}/{name}"));
        let script = format!(
            r#"#!/bin/sh
            echo $1 >>{calls}
            case $1 in
              init) ;;
              {own_mount}) mount --bind {store} $2;;
              un{own_mount}) umount $2;;
              *) echo '{{"status": "Not supported"}}'; exit 1;;
            esac
            echo '{{"status": "Success", "capabilities": {{"attach": {attach}}}}}'"#,
            calls = calls.display(),
            store = store.display()
        );
        write_file(&program, script);
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        write_file(&calls, "");
        let data = claim_of(&node, name, json!({"flexVolume": {"driver": format!("acme/{name}")}}));
        let pod = node.run_pod(name, &[&data]);
        node.wait_ready(&pod);
        assert!(target(&node, &pod, &format!("acme~{name}"), &data).join("table").exists());
        node.delete_pod(&pod);
        node.wait_clean();
        assert_eq!(fs::read_to_string(&calls).unwrap().trim().replace('\n', " "), expected);
    }
    assert!(store.join("table").exists());

    let pod_with = |name: &str| {
        let source = json!({"driver": "acme/disk", "options": {"id": name}});
        let entry = json!({"name": "data", "flexVolume": source});
        node.run_pod(name, &[&Volume { entry, ..node.inline("data", "dir") }])
    };
    let first = pod_with("first");
    node.wait_ready(&first);
    let second = pod_with("second");
    node.wait_reason(&second, "another pod's volume of this name");
    write_file(&calls, "");
    node.delete_pod(&first);
    node.wait_ready(&second);
    assert!(
        fs::read_to_string(&calls)
            .unwrap()
            .contains("unmountdevice\ninit\nwaitforattach\nmountdevice")
    );
}

#[test]
fn a_name_in_a_spec_leads_to_no_other_volumes_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let other = node.root.join("plugins/kubernetes.io/local-volume/mounts/other");
    mount::tmpfs(&other);
    for (name, spec) in [
        ("up", json!({"iscsi": {"targetPortal": "h", "iqn": "x/../../../escaped", "lun": 0}})),
        ("over", json!({"fc": {"wwids": [other]}})),
    ] {
        let pod = node.run_pod(name, &[&claim_of(&node, name, spec)]);
        node.wait_reason(&pod, "it has a slash");
        node.delete_pod(&pod);
        node.wait_released(&pod);
    }
    assert_eq!(node.root_mounts(), [other]);
}
