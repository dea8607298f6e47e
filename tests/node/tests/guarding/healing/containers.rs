//! What a container's healed mounts keep of the old ones.

use mountwarden_test_node::{mount, write_file};

use super::*;
use crate::support::subpath;

/// A running pod with the volume read-only, a file and a directory of it, and an emptyDir inside it.
/// Returns the commands that make its container's mounts.
fn lay_out(node: &mut Node, data: &Volume) -> (Pod, String) {
    let mut pod = node.pod("db", &[data]);
    pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "scratch", "emptyDir": {}}));
    let container = &mut pod["spec"]["containers"][0];
    container["env"] =
        json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    container["volumeMounts"] = json!([
        {"name": "data", "mountPath": "/mnt/data", "readOnly": true},
        {"name": "data", "mountPath": "/mnt/file", "subPath": "db/table"},
        {"name": "data", "mountPath": "/mnt/dir", "subPathExpr": "$(POD)", "mountPropagation": "HostToContainer"},
        {"name": "scratch", "mountPath": "/mnt/data/inner"},
    ]);
    let [pod] = node.lay_out([pod]);
    let scratch = node.pod_dir(&pod).join("volumes/kubernetes.io~empty-dir/scratch");
    let (target, [file, dir]) =
        (node.target(&pod, data), [1, 2].map(|it| subpath(node, &pod, data, it)));
    write_file(target.join("db/table"), "rows");
    write_file(scratch.join("note"), "kept");
    write_file(&file, "");
    mount::bind(&target.join("db"), &dir);
    let [target, file, dir, scratch] =
        [target, file, dir, scratch].map(|it| it.display().to_string());
    run(&format!("mkdir {target}/inner; mount --bind {target}/db/table {file}"));
    let script = format!(
        "mount -t tmpfs none /mnt; mkdir /mnt/data /mnt/dir; touch /mnt/file
         mount --bind {target} /mnt/data; mount -o remount,bind,ro,nosuid /mnt/data
         mount --bind {scratch} /mnt/data/inner; mount --bind {file} /mnt/file
         mount --make-rprivate /mnt; mount --bind {dir} /mnt/dir"
    );
    (pod, script)
}

#[track_caller]
fn assert_healed(node: &Node, pod: &Pod, data: &Volume, container: &Container) {
    let old = mounts_in(container, "/mnt");
    kill_daemons(node);
    // A lookup through the dead mount makes the one inside it vanish.
    until("the daemon has died", || {
        fs::read(container.path("/mnt/data/inner/note")).is_err()
            || mounts_in(container, "/mnt") != old
    });
    for path in ["/mnt/data/db/table", "/mnt/file", "/mnt/dir/table"] {
        until(path, || fs::read_to_string(container.path(path)).is_ok_and(|text| text == "rows"));
    }
    assert_eq!(fs::read_to_string(container.path("/mnt/data/inner/note")).unwrap(), "kept");
    assert_eq!(fs::read_to_string(subpath(node, pod, data, 1)).unwrap(), "rows");
    assert!(subpath(node, pod, data, 2).join("table").exists());
    node.wait_kinds(&[]);
    let [whole, dir] = ["/mnt/data", "/mnt/dir"].map(|path| mounts_in(container, path));
    assert_eq!((whole.len(), dir.len()), (2, 1), "{whole:#?} {dir:#?}");
    assert!(whole[0].contains(" ro,nosuid,") && whole[1].contains(" rw"), "{whole:#?}");
    assert!(
        !whole.concat().contains("shared:") && !whole.concat().contains("master:"),
        "{whole:#?}"
    );
    assert!(dir[0].contains(" master:") && !dir[0].contains("shared:"), "{dir:#?}");
    assert!(fs::write(container.path("/mnt/data/new"), "").is_err());
    fs::write(container.path("/mnt/dir/new"), "").unwrap();
}

#[test]
fn flags_propagation_subpaths_and_nested_mounts_are_kept_and_dead_descriptors_are_named() {
    let Some((mut node, data)) = node_with_fuse() else { return };
    let (pod, script) = lay_out(&mut node, &data);
    let container = node.container(&pod, "slave", &format!("{script}; exec 7</mnt/data/db/table"));
    node.guard("repair", &HEAL);
    assert_healed(&node, &pod, &data, &container);
    let holder = format!("sleep (pid {}) has ", container.pid());
    until("the holder is named", || {
        json!(node.trace(&["--kind", "repair"])).to_string().contains(&holder)
    });
}

#[test]
fn root_in_a_user_namespace_cannot_make_a_healed_read_only_mount_writable() {
    let Some((mut node, data)) = node_with_fuse() else { return };
    let (pod, script) = lay_out(&mut node, &data);
    // A guest's shell prefers busybox's own programs, which lack these options.
    let enter = "exec $(which unshare) --user --map-root-user --mount --propagation unchanged";
    let container = node.container(
        &pod,
        "slave",
        &format!("{enter} sh -ec '{script}; echo started; exec sleep 1000'"),
    );
    node.guard("repair", &HEAL);
    assert_healed(&node, &pod, &data, &container);
    let inside = format!(
        "$(which nsenter) --user --mount --preserve-credentials --target {}",
        container.pid()
    );
    run(&format!("{inside} mount -o remount,bind,ro,nosuid,nodev /mnt/data"));
    run(&format!("if {inside} mount -o remount,bind,rw,nosuid,nodev /mnt/data; then false; fi"));
}

#[test]
fn a_symlink_in_the_volume_steers_neither_a_subpath_nor_a_nested_mount() {
    let Some((mut node, data)) = node_with_fuse() else { return };
    let (pod, script) = lay_out(&mut node, &data);
    let container = node.container(&pod, "slave", &script);
    write_file(node.path("host/table"), "the host's");
    let (target, host) = (node.target(&pod, &data), node.path("host"));
    run(&format!(
        "cd {}; mv db moved; rmdir inner; ln -s {1} db; ln -s {1} inner",
        target.display(),
        host.display()
    ));
    kill_daemons(&node);
    node.guard("repair", &HEAL);
    let failure = node.wait_mention("stale-container", "the last attempt failed").to_string();
    assert_eq!(failure.matches("symlink").count(), 2 * 3, "{failure}");
    assert!(!mounts_in(&container, "/").concat().contains("/host"));
    assert!(!node.root_mounts().contains(&subpath(&node, &pod, &data, 2)));
}
