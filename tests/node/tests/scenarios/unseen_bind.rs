//! The first failure: an ephemeral volume's pod is deleted around a restart. kubelet can't see a
//! bind from the same filesystem, looks the volume up under another name, and leaks the mount.

use std::{fs, os::unix::fs::MetadataExt};

use mountwarden_test_node::{Code, Fault, Method::*, Node, Pod, Volume, is_mounted, json};

use crate::support::kill_and_forget;

/// The dev driver's backings: a bind from the root's own filesystem, and a mount of another.
const BACKINGS: [&str; 2] = ["dir", "loop"];

fn inline(node: &Node, backing: &str) -> (Pod, Volume) {
    let volume = node.inline("scratch", backing);
    (node.run_pod(&format!("inline-{backing}"), &[&volume]), volume)
}

/// The pod comes first, and then its claim, as the ephemeral volume controller makes it.
fn generic(node: &Node, backing: &str) -> (Pod, Volume) {
    let name = format!("generic-{backing}");
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let entry = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
    let pod = node.run_pod(&name, &[&Volume { entry, ..node.inline("scratch", backing) }]);
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod.uid, "controller": true});
    let volume = node.claim_with(
        &format!("{name}-scratch"),
        json!({"metadata": {"ownerReferences": [owner]}}),
        json!({"csi": {"volumeAttributes": {"backing": backing}}}),
    );
    (pod, volume)
}

/// Runs a pod of each kind on each backing, and checks the outcome of `restart`, which is given
/// the means to delete them.
fn released_around(restart: impl FnOnce(&mut Node, &dyn Fn(&Node))) {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let mut pods = Vec::new();
    for backing in BACKINGS {
        for (pod, volume) in [inline(&node, backing), generic(&node, backing)] {
            node.wait_ready(&pod);
            let target = node.target(&pod, &volume);
            let device = |path| fs::metadata(path).unwrap().dev();
            assert!(is_mounted(&target));
            assert_eq!(device(&target) == device(&node.root), backing == "dir");
            pods.push((pod, volume));
        }
    }

    restart(&mut node, &|node| {
        for (pod, volume) in &pods {
            node.delete_pod(pod);
            if !volume.handle.is_empty() {
                node.delete("PersistentVolumeClaim", &volume.name);
            }
        }
    });

    node.wait_clean();
    for (pod, volume) in &pods {
        let (handle, is_inline) = (volume.handle_in(pod), volume.handle.is_empty());
        let life: &[_] =
            if is_inline { &[Publish, Unpublish] } else { &[Stage, Publish, Unpublish, Unstage] };
        assert_eq!(node.driver.successes(&handle), life, "{}", pod.name);
        for call in node.driver.calls_of(Unpublish) {
            let here = call.request.target == node.target(pod, volume);
            assert_eq!(call.request.volume == handle, here, "{call:?}");
        }
        assert_eq!(node.driver.has_volume(&handle), !is_inline, "{}", pod.name);
    }
}

#[test]
fn a_pod_deleted_before_the_restart_is_released() {
    released_around(|node, delete| {
        node.driver.inject(Fault::error(Unpublish, Code::Unavailable));
        delete(node);
        node.driver.wait_ended(Unpublish, 4);
        node.kill();
        node.driver.clear();
        node.start(&[]);
    });
}

#[test]
fn a_pod_deleted_during_the_restart_is_released() {
    released_around(|node, delete| {
        kill_and_forget(node);
        delete(node);
        node.start(&[]);
    });
}

#[test]
fn a_pod_deleted_after_the_restart_is_released() {
    released_around(|node, delete| {
        kill_and_forget(node);
        node.start(&[]);
        assert_eq!(node.status()["volumes"].as_array().unwrap().len(), 4, "one identity each");
        delete(node);
    });
}
