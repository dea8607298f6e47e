//! Each field arrives as kubelet would send it.

use mountwarden_core::{AccessMode, DriverPolicy, Lifecycle, VolumeMode, VolumeSpec};
use mountwarden_csi::Credentials;
use mountwarden_test_driver::{DevDriver, Fault, Method, Request};

use crate::node::{Node, ext4, map};

const ATTRIBUTES: [(&str, &str); 2] =
    [("pool", "fast"), ("csi.storage.k8s.io/pod.name", "impostor")];
const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";
const TOKENS: &str = r#"{"vault":{"token":"t0ken","expirationTimestamp":"2030-01-01T00:00:00Z"}}"#;

/// Has the driver record the calls and do nothing.
fn idle(dev: &DevDriver) {
    for method in [Method::Stage, Method::Publish, Method::Expand] {
        dev.inject(Fault::pretend(method));
    }
}

fn last(dev: &DevDriver) -> Request {
    dev.calls().pop().unwrap().request
}

fn with_everything() -> (VolumeSpec, Credentials) {
    let spec = VolumeSpec {
        read_only: true,
        fs_type: "xfs".into(),
        mount_options: vec!["noatime".into()],
        selinux_label: Some("u:r:t:s0:c1,c2".into()),
        attributes: map(ATTRIBUTES),
        fs_group: Some(2000),
        policy: DriverPolicy { pod_info: true, ..DriverPolicy::default() },
        ..ext4("vol")
    };
    (spec, Credentials { secrets: map([("key", "s3cret")]), tokens: Some(TOKENS.into()) })
}

#[test]
fn stage_publish_and_expand_carry_kubelets_fields() {
    let Some(node) = Node::new() else { return };
    let (dev, mut csi) = node.serve(node.driver().capabilities(&["mount-group"]));
    let spec;
    (spec, csi.credentials) = with_everything();
    idle(&dev);

    csi.stage(&spec).unwrap();
    let staged = Request {
        volume: "vol".into(),
        staging: csi.staging(&spec),
        access_mode: "SINGLE_NODE_WRITER".into(),
        fs_type: "xfs".into(),
        mount_flags: vec!["noatime".into(), r#"context="u:r:t:s0:c1,c2""#.into()],
        mount_group: "2000".into(),
        secrets: map([("key", "s3cret")]),
        volume_context: map(ATTRIBUTES),
        publish_context: map([("lun", "7")]),
        ..Request::default()
    };
    assert_eq!(last(&dev), staged);

    let target = csi.publish(&spec, "a").unwrap();
    let volume_context = map([
        ("pool", "fast"),
        ("csi.storage.k8s.io/pod.name", "pod-a"),
        ("csi.storage.k8s.io/pod.namespace", "shop"),
        ("csi.storage.k8s.io/pod.uid", "a"),
        ("csi.storage.k8s.io/serviceAccount.name", "clerk"),
        ("csi.storage.k8s.io/ephemeral", "false"),
        (TOKENS_KEY, TOKENS),
    ]);
    let published = Request { target, read_only: true, volume_context, ..staged };
    assert_eq!(last(&dev), published);

    csi.expand(&spec, 1 << 30).unwrap();
    let expanded = Request {
        required_bytes: 1 << 30,
        read_only: false,
        mount_flags: vec!["noatime".into()],
        mount_group: String::new(),
        volume_context: map([]),
        publish_context: map([]),
        ..published
    };
    assert_eq!(last(&dev), expanded);
}

#[test]
fn pod_info_tokens_and_group_go_only_where_they_are_asked_for() {
    let Some(node) = Node::new() else { return };
    let (dev, mut csi) = node.serve(node.driver());
    let spec;
    (spec, csi.credentials) = with_everything();
    idle(&dev);

    let policy = DriverPolicy { tokens_in_secrets: true, ..DriverPolicy::default() };
    csi.publish(&VolumeSpec { policy, ..spec.clone() }, "a").unwrap();
    let sent = last(&dev);
    assert_eq!(sent.secrets, map([("key", "s3cret"), (TOKENS_KEY, TOKENS)]));
    assert_eq!((&sent.volume_context, &*sent.mount_group), (&map(ATTRIBUTES), ""));

    csi.publish(&VolumeSpec { lifecycle: Lifecycle::Ephemeral, ..spec.clone() }, "a").unwrap();
    assert_eq!(last(&dev).volume_context["csi.storage.k8s.io/ephemeral"], "true");

    csi.publish(&VolumeSpec { mode: VolumeMode::Block, ..spec }, "a").unwrap();
    let sent = last(&dev);
    assert!(sent.block && !sent.volume_context.contains_key(TOKENS_KEY));
    assert_eq!(sent.volume_context["csi.storage.k8s.io/pod.uid"], "a");
}

#[test]
fn access_modes_depend_on_what_the_driver_can_tell_apart() {
    use AccessMode::*;
    let single = [
        ("none", ["SINGLE_NODE_WRITER", "SINGLE_NODE_WRITER"]),
        ("multi-writer", ["SINGLE_NODE_MULTI_WRITER", "SINGLE_NODE_SINGLE_WRITER"]),
    ];
    for (capability, [once, once_pod]) in single {
        let Some(node) = Node::new() else { return };
        let (dev, csi) = node.serve(node.driver().capabilities(&[capability]));
        idle(&dev);
        let sent = [ReadWriteOnce, ReadWriteOncePod, ReadOnlyMany, ReadWriteMany].map(|access| {
            csi.stage(&VolumeSpec { access, ..ext4("vol") }).unwrap();
            last(&dev).access_mode
        });
        assert_eq!(sent, [once, once_pod, "MULTI_NODE_READER_ONLY", "MULTI_NODE_MULTI_WRITER"]);
    }
}
