//! A container whose processes make mount namespaces of their own, as BuildKit and bubblewrap do.

use std::fs;

use mountwarden_test_node::{Container, Node, Pod, Volume, mount};

/// Starts a container that has the volume's target at its `mountPath`, and then runs `script`.
fn container(node: &Node, pod: &Pod, volume: &Volume, script: &str) -> Container {
    let bind = format!("mount --bind {} /mnt/data", node.target(pod, volume).display());
    let given = format!("mount -t tmpfs none /mnt; mkdir /mnt/data; {bind}");
    node.container(pod, "slave", &format!("{given}; mount --make-private /mnt/data; {script}"))
}

/// A script that leaves a child running in a namespace of its own, where `mount` has replaced the
/// volume. The child ends when the container's first process does, which holds the pipe open.
fn child(mount: &str) -> String {
    let replace = format!("umount /mnt/data; {mount} /mnt/data; echo >/mnt/replaced");
    format!(
        "mkfifo /mnt/replaced /mnt/alive; unshare --mount sh -ec '{replace}; exec cat /mnt/alive' & \
         read line </mnt/replaced; exec 3>/mnt/alive"
    )
}

fn containers_row(node: &Node, pod: &Pod) -> String {
    let explained = node.cli(&["explain", &pod.path()]).stdout;
    explained.lines().find(|line| line.contains("main:/mnt/data")).expect(&explained).to_owned()
}

#[test]
fn only_the_mount_that_the_runtime_gave_a_container_makes_it_stale() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let names = ["builder", "covered", "stale"];
    let [builder, covered, stale] = node.lay_out(names.map(|name| node.pod(name, &[&data])));
    let _builder = container(&node, &builder, &data, &child("mount -t tmpfs none"));
    let _covered = container(&node, &covered, &data, "mount -t tmpfs none /mnt/data");

    // This one starts on the bare directory, and only its child has the volume.
    let (stage, target) = (node.stage(&data), node.target(&stale, &data));
    fs::write(stage.join("table"), "rows").unwrap();
    mount::umount(&target);
    let bind = format!("mount --bind {}", stage.display());
    let on_bare = container(&node, &stale, &data, &child(&bind));
    mount::bind(&stage, &target);
    assert!(!on_bare.path("/mnt/data/table").exists());

    // One look at the host's processes judges all three pods.
    node.guard("observe", &[]);
    node.wait_mention("stale-container", "default/stale");
    let findings = node.findings();
    assert_eq!(findings.len(), 1, "{findings:#?}");
    for well in [&builder, &covered] {
        assert!(containers_row(&node, well).contains("has what the host has"), "{}", well.name);
    }
    assert!(containers_row(&node, &stale).contains("BROKEN: holds another mount"));
}
