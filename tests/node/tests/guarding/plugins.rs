//! The volume plugins that are not CSI.

use std::{fs, path::PathBuf};

use mountwarden_test_node::{
    Node, Pod, Value, Volume, is_mounted, json, merged, mount, until, write_file,
};
use mountwarden_test_rig::Tripwire;
use nix::mount::MsFlags;

/// Each plugin's directory under a pod, and its global mount if it has one.
const PLUGINS: [(&str, Option<&str>); 9] = [
    ("kubernetes.io~fc", Some("fc/500a0981-lun-0")),
    ("kubernetes.io~iscsi", Some("iscsi/iface-default/10.0.0.1:3260-iqn.2026-01.example:a-lun-0")),
    ("kubernetes.io~local-volume", Some("local-volume/mounts/vol")),
    ("acme~disk", Some("flexvolume/acme/disk/mounts/vol")),
    ("kubernetes.io~nfs", None),
    ("kubernetes.io~secret", None),
    ("kubernetes.io~projected", None),
    ("kubernetes.io~downward-api", None),
    ("kubernetes.io~empty-dir", None),
];

/// A running pod with a volume of each plugin. Returns its binds and the global mounts.
fn lay_out(node: &Node) -> (Pod, Vec<PathBuf>, Vec<PathBuf>) {
    let pod = node.run_pod("all", &[&memory()]);
    node.set_running(&pod, true);
    let (binds, globals) = mount_each(node, &pod);
    (pod, binds, globals)
}

fn memory() -> Volume {
    let entry = json!({"name": "vol", "emptyDir": {"medium": "Memory"}});
    Volume { name: "vol".into(), dir: String::new(), handle: String::new(), entry }
}

fn mount_each(node: &Node, pod: &Pod) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (volumes, mut binds, mut globals) =
        (node.pod_dir(pod).join("volumes"), Vec::new(), Vec::new());
    for (plugin, global) in PLUGINS {
        let bind = volumes.join(plugin).join("vol");
        let global = global.map(|global| node.root.join("plugins/kubernetes.io").join(global));
        mount::tmpfs(global.as_ref().unwrap_or(&bind));
        global.iter().for_each(|global| mount::bind(global, &bind));
        binds.push(bind);
        globals.extend(global);
    }
    // These two are no mounts.
    write_file(volumes.join("kubernetes.io~configmap/settings/file"), "");
    write_file(volumes.join("kubernetes.io~empty-dir/scratch/file"), "");
    (binds, globals)
}

fn paths(node: &Node, kind: &str) -> Vec<PathBuf> {
    let found = node.findings().into_iter().filter(|finding| finding["kind"] == kind);
    sorted(&Vec::from_iter(found.map(|finding| finding["path"].as_str().unwrap().into())))
}

fn sorted(paths: &[PathBuf]) -> Vec<PathBuf> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(paths.iter().cloned()))
}

/// A mount that is held for an instant makes kubelet's unmount at that instant fail.
#[test]
fn watching_holds_no_mount_even_for_an_instant() {
    for mode in ["observe", "repair"] {
        let Some(mut node) = Node::with_manifests() else { return };
        let data = node.claim("data");
        let db = node.lay_out_db(&data);
        let (_, binds, globals) = lay_out(&node);
        let csi = [node.target(&db, &data), node.stage(&data)];
        let tripwire = Tripwire::set(binds.into_iter().chain(globals).chain(csi));
        assert_eq!(node.check(&[]).code, 0);
        node.guard(mode, &[]);
        node.outlast_grace();
        assert!(node.stop().success());
        assert_eq!(tripwire.tripped(), Vec::<PathBuf>::new(), "{mode}");
    }
}

/// A kubelet that starts after a static pod's manifest has gone unmounts before it stops the pod.
#[test]
fn a_static_pod_has_lost_its_mounts_only_once_that_has_lasted() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (inline, data) = (node.inline("inline", "dir"), node.claim("data"));
    let hash = "66f2edb0dd5c8cce4fb88ebb46a3b8cc";
    let marks = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": hash}}});
    let mirror = merged(node.pod("static", &[&inline, &memory()]), &marks);
    let [mirror, db] = node.lay_out([mirror, node.pod("db", &[&data])]);
    let pod = Pod { uid: hash.into(), ..mirror };
    let (mut binds, globals) = mount_each(&node, &pod);
    binds.extend([node.target(&pod, &inline), node.target(&db, &data)]);
    binds.iter().chain(&globals).for_each(|path| mount::umount(path));

    let checked = node.check(&["-o", "json", "--manifests", node.manifests().to_str().unwrap()]);
    let report: Value = checked.stdout.parse().unwrap();
    let certain = report["findings"].as_array().unwrap().iter().filter(|it| it["passing"] != true);
    assert_eq!(Vec::from_iter(certain.map(|it| &it["pod"]["name"])), ["db"], "{report:#}");
    node.guard("observe", &[]);
    node.outlast_grace();
    assert_eq!(paths(&node, "missing-mount"), sorted(&binds));
    assert_eq!(paths(&node, "missing-stage"), sorted(&globals));
}

#[test]
fn after_a_reboot_the_global_mount_and_the_bind_are_each_checked() {
    for (lose_binds, lose_globals) in [(true, true), (true, false), (false, true), (false, false)] {
        let Some(mut node) = Node::with_manifests() else { return };
        let (_, mut binds, mut globals) = lay_out(&node);
        binds.retain(|_| lose_binds);
        globals.retain(|_| lose_globals);
        binds.iter().chain(&globals).for_each(|path| mount::umount(path));
        node.guard("observe", &[]);
        node.outlast_grace();
        assert_eq!(paths(&node, "missing-mount"), sorted(&binds));
        assert_eq!(paths(&node, "missing-stage"), sorted(&globals));
        assert_eq!(node.findings().len(), binds.len() + globals.len());
    }
}

#[test]
fn an_unmount_and_a_bind_of_the_bare_global_directory_are_reported_at_once() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (_, binds, globals) = lay_out(&node);
    node.guard("observe", &["--mount-events", "ebpf", "--grace", "1h", "--probe-interval", "0"]);
    mount::umount(&binds[4]);
    let lost = node.wait_finding("missing-mount");
    assert_eq!(
        (&lost["plugin"], &lost["pod"]["name"]),
        (&json!("kubernetes.io/nfs"), &json!("all"))
    );
    assert_eq!(lost["cause"]["pid"], std::process::id());
    write_file(binds[4].join("file"), "");
    node.wait_mention("stray-data", &binds[4]);

    [&binds[1], &globals[1]].into_iter().for_each(|path| mount::umount(path));
    mount::bind(&globals[1], &binds[1]);
    node.wait_mention("wrong-device", &binds[1]);
}

#[test]
fn an_orphans_share_is_unmounted_and_its_last_binds_and_own_files_are_not() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (pod, binds, globals) = lay_out(&node);
    globals.iter().chain(&binds[5..]).for_each(|path| write_file(path.join("file"), "kept"));
    node.delete_pod(&pod);
    node.guard("repair", &["--allow", "unstage"]);
    until("the share is unmounted", || !is_mounted(&binds[4]));
    until("the rest are reported", || paths(&node, "orphan-mount").len() == binds.len() - 1);
    node.outlast_grace();
    assert!(binds[..4].iter().all(is_mounted), "each is the last bind of a global mount");
    assert!(globals.iter().chain(&binds[5..]).all(|path| path.join("file").exists()));
}

#[test]
fn a_subpath_whose_source_was_replaced_is_a_notice_and_fails_no_check() {
    let Some(mut node) = Node::with_manifests() else { return };
    let pod = node.run_pod("web", &[]);
    let source = node.pod_dir(&pod).join("volumes/kubernetes.io~configmap/settings/..1/file");
    let (bind, none) = (node.pod_dir(&pod).join("volume-subpaths/settings/main/0"), None::<&str>);
    [&source, &bind].into_iter().for_each(|file| write_file(file, ""));
    nix::mount::mount(Some(&source), &bind, none, MsFlags::MS_BIND, none).unwrap();
    node.guard("observe", &[]);
    node.outlast_grace();
    node.wait_kinds(&[]);
    fs::remove_file(source).unwrap();
    assert_eq!(node.wait_finding("stale-subpath")["severity"], "notice");
    let checked = node.check(&[]);
    assert!(checked.code == 0 && checked.stdout.contains("stale-subpath"), "{checked:?}");
}
