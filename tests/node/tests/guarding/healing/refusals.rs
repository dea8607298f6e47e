//! What `heal` leaves alone, and what `rescue` does about files in its way.

use mountwarden_test_node::{is_mounted, mount, write_file};

use super::*;

#[test]
fn a_sandboxed_pod_a_bidirectional_mount_and_a_hung_mount_are_left_alone_with_the_reason() {
    let Some(mut node) = Node::with_manifests() else { return };
    let volumes = ["boxed", "both", "hung"].map(|name| node.inline(name, "dir"));
    let [mut boxed, mut both, hung] = volumes.each_ref().map(|it| node.pod(&it.name, &[it]));
    boxed["spec"]["runtimeClassName"] = "kata".into();
    both["spec"]["containers"][0]["volumeMounts"][0]["mountPropagation"] = "Bidirectional".into();
    let pods = node.lay_out([boxed, both, hung]);
    let targets = [0, 1, 2].map(|index| node.target(&pods[index], &volumes[index]));
    targets.iter().for_each(|target| mount::umount(target));
    targets[..2].iter().for_each(|target| mount::dead(target));
    let _daemon = node.fuse(&targets[2]);
    node.set_mood("hang");
    let before = targets.each_ref().map(|target| mount::ids(target));
    node.guard("repair", &["--allow", "heal", "--probe-timeout", "1s"]);

    node.wait_mention("dead-mount", "runtime is a sandbox");
    node.wait_mention("dead-mount", "container main has it with Bidirectional propagation");
    node.wait_mention("hung-mount", "may still answer");
    node.set_mood("");
    assert_eq!(targets.each_ref().map(|target| mount::ids(target)), before);
}

#[test]
fn an_error_that_proves_no_death_takes_no_mount_away() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let target = {
        let db = node.lay_out_db(&data);
        node.target(&db, &data)
    };
    mount::umount(&target);
    let _daemon = node.fuse(&target);
    node.set_mood(nix::errno::Errno::EIO as i32);
    let before = mount::ids(&target);
    node.guard("repair", &["--allow", "heal"]);
    node.wait_mention("dead-mount", "nothing proves that the mount is dead");
    assert_eq!(mount::ids(&target), before);
}

#[test]
fn a_container_on_the_empty_bare_directory_is_healed_and_one_on_a_mount_that_works_is_not() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let [bare, live] = node.lay_out([node.pod("bare", &[&data]), node.pod("live", &[&data])]);
    write_file(node.stage(&data).join("table"), "rows");
    [&bare, &live].into_iter().for_each(|pod| mount::umount(&node.target(pod, &data)));
    mount::tmpfs(&node.target(&live, &data));
    let [on_bare, on_live] = [&bare, &live].map(|pod| node.container_with(pod, &data));
    fs::write(on_live.path("/mnt/data/only"), "copy").unwrap();
    mount::umount(&node.target(&live, &data));
    node.guard("repair", &HEAL);

    until("the first has the volume", || on_bare.path("/mnt/data/table").exists());
    node.wait_mention("stale-container", "its mount still works");
    assert!(on_live.path("/mnt/data/only").exists());
}

#[test]
fn a_container_that_works_in_the_bare_directory_is_not_healed() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    let bind =
        format!("mount --bind {} /mnt/data; mount --make-private /mnt/data", target.display());
    let _container = node.container(
        &db,
        "slave",
        &format!("mount -t tmpfs none /mnt; mkdir /mnt/data; {bind}; cd /mnt/data"),
    );
    node.guard("repair", &HEAL);
    node.wait_mention("stale-container", "would go on writing to the bare directory");
}

#[test]
fn files_on_the_bare_directory_hold_the_heal_and_rescue_loses_no_later_write() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    let container = node.container_with(&db, &data);
    fs::write(container.path("/mnt/data/first"), "first").unwrap();
    node.guard("repair", &HEAL);
    node.wait_mention("missing-mount", "files lie in the volume's place");
    assert!(!is_mounted(&target));

    node.guard("repair", &[&HEAL[..], &["--allow", "rescue"]].concat());
    until("the volume is back", || is_mounted(&target));
    node.wait_mention("stale-container", "the last attempt failed");
    fs::write(container.path("/mnt/data/second"), "second").unwrap();
    assert_eq!(node.rescued(), ["first", "second"]);
    until("the trace says where", || {
        json!(node.trace(&["--kind", "repair"])).to_string().contains("are now in")
    });
}
