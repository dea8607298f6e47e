//! The resolver's rules. Both origins share it, and a folder is the quicker way to reach it.

use mountwarden_core::{
    AccessMode, DirName, DriverPolicy, Life, Lifecycle, OwnershipPolicy, PluginSpec, Pod,
    Resolution, SecretRefs, TokenRequest, VolumeId, VolumeMode, VolumeSpec,
};
use mountwarden_test_cluster::{Value, json, merged};

use crate::harness::{Agent, DRIVER, named, volume};

/// Resolves a plain pod, claim, volume and driver, with `changes` merged into them.
fn pod(changes: Value) -> Pod {
    let plain = json!({
        "pod": {"kind": "Pod", "metadata": {"name": "p", "namespace": "ns", "uid": "uid-1"}, "spec": {
            "containers": [{"name": "c", "volumeMounts": [{"name": "v"}]}],
            "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "p-v"}}],
        }},
        "claim": {"kind": "PersistentVolumeClaim", "metadata": {"name": "p-v", "namespace": "ns"},
            "spec": {"volumeName": "pv"}},
        "volume": {"kind": "PersistentVolume", "metadata": {"name": "pv"},
            "spec": {"csi": {"driver": DRIVER, "volumeHandle": "h"}}},
        "driver": {"kind": "CSIDriver", "metadata": {"name": DRIVER}, "spec": {}},
    });
    let objects = merged(plain, &changes);
    let items = Vec::from_iter(objects.as_object().unwrap().values());
    let dir = tempfile::tempdir().unwrap();
    let list = json!({"kind": "List", "items": items});
    std::fs::write(dir.path().join("all.json"), list.to_string()).unwrap();
    let agent = Agent::watching(dir.path());
    mountwarden_test_rig::eventually("the pod", || {
        assert_eq!(agent.source.problems(), [""; 0]);
        agent.pods().remove("p")
    })
}

#[track_caller]
pub(crate) fn spec(changes: Value) -> VolumeSpec {
    match pod(changes).volumes.remove(0).resolution {
        Resolution::Csi(spec) => (*spec).clone(),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_blocked(changes: Value, part: &str) {
    let resolution = pod(changes).volumes.remove(0).resolution;
    let blocked = |why: &str| why.contains(part) && why.len() < 600 && !why.contains('\n');
    assert!(
        matches!(&resolution, Resolution::Blocked(why) if blocked(why)),
        "{part}: {resolution:?}"
    );
}

/// Changes that make `source` the pod's one volume.
pub(crate) fn using(source: Value) -> Value {
    json!({"pod": {"spec": {"volumes": [merged(json!({"name": "v"}), &source)]}}})
}

#[test]
fn every_field_reaches_the_spec() {
    let secret = |name| json!({"namespace": "vault", "name": name});
    let claim = json!({"persistentVolumeClaim": {"claimName": "p-v", "readOnly": false}});
    let found = spec(merged(
        using(claim),
        &json!({
            "pod": {"spec": {"securityContext": {
                "fsGroup": 2000, "fsGroupChangePolicy": "OnRootMismatch", "seLinuxOptions": {"level": "s0:c1,c2"},
            }}},
            "claim": {"status": {"capacity": {"storage": "1Gi"}}},
            "volume": {"spec": {
                "accessModes": ["ReadWriteOncePod"], "capacity": {"storage": "2Gi"}, "mountOptions": ["noatime"],
                "csi": {
                    "fsType": "xfs", "readOnly": true, "volumeAttributes": {"pool": "fast"},
                    "nodeStageSecretRef": secret("s"), "nodePublishSecretRef": secret("p"),
                    "nodeExpandSecretRef": secret("e"),
                },
            }},
            "driver": {"spec": {
                "podInfoOnMount": true, "requiresRepublish": true, "seLinuxMount": true,
                "tokenRequests": [{"audience": "vault", "expirationSeconds": 600}],
                "serviceAccountTokenInSecrets": true,
            }},
        }),
    ));
    let [stage, publish, expand] = ["s", "p", "e"].map(|name| Some(named("vault", name)));
    let expected = VolumeSpec {
        access: AccessMode::ReadWriteOncePod,
        fs_type: "xfs".into(),
        mount_options: vec!["noatime".into()],
        selinux_label: Some("system_u:object_r:container_file_t:s0:c1,c2".into()),
        attributes: [("pool".into(), "fast".into())].into(),
        secrets: SecretRefs { stage, publish, expand },
        fs_group: Some(2000),
        ownership: Some(OwnershipPolicy::OnRootMismatch),
        policy: DriverPolicy {
            attach_required: true,
            pod_info: true,
            republish: true,
            tokens: vec![TokenRequest { audience: "vault".into(), expiration_seconds: Some(600) }],
            tokens_in_secrets: true,
        },
        grow_to: Some(2 << 30),
        capacity: Some(2 << 30),
        declared_read_only: true,
        ..VolumeSpec::new(volume("h"), DirName::new("pv").unwrap())
    };
    assert_eq!(found, expected);
}

#[test]
fn ownership_follows_the_drivers_policy() {
    let cases = [
        ("ReadWriteOnceWithFSType", "ReadWriteOnce", "ext4", false, true),
        ("ReadWriteOnceWithFSType", "ReadWriteOnce", "", false, false),
        ("ReadWriteOnceWithFSType", "ReadWriteMany", "ext4", false, false),
        ("File", "ReadWriteMany", "", false, true),
        ("File", "ReadWriteOnce", "ext4", true, false),
        ("None", "ReadWriteOnce", "ext4", false, false),
    ];
    for case @ (policy, access, fs_type, read_only, applies) in cases {
        let claim = json!({"persistentVolumeClaim": {"claimName": "p-v", "readOnly": read_only}});
        let found = spec(merged(
            using(claim),
            &json!({
                "pod": {"spec": {"securityContext": {"fsGroup": 7}}},
                "volume": {"spec": {"accessModes": [access], "csi": {"fsType": fs_type}}},
                "driver": {"spec": {"fsGroupPolicy": policy}},
            }),
        ));
        let expected = (Some(7), read_only, applies.then_some(OwnershipPolicy::Always));
        assert_eq!((found.fs_group, found.read_only, found.ownership), expected, "{case:?}");
    }
}

#[test]
fn an_selinux_label_needs_the_driver_the_access_mode_and_the_pod_to_agree() {
    let labelled = |changes| {
        let willing = json!({
            "pod": {"spec": {"securityContext": {"seLinuxOptions": {"level": "s0"}}}},
            "volume": {"spec": {"accessModes": ["ReadWriteOncePod"]}},
            "driver": {"spec": {"seLinuxMount": true}},
        });
        merged(willing, &changes)
    };
    let security = |context| json!({"pod": {"spec": {"securityContext": context}}});
    for unwilling in [
        json!({"driver": {"spec": {"seLinuxMount": false}}}),
        json!({"volume": {"spec": {"accessModes": ["ReadWriteOnce"]}}}),
        security(json!({"seLinuxChangePolicy": "Recursive"})),
        security(json!({"seLinuxOptions": {"level": ""}})),
    ] {
        assert_eq!(spec(labelled(unwilling.clone())).selinux_label, None, "{unwilling}");
    }
    let smuggled = security(json!({"seLinuxOptions": {"level": "s0\",suid"}}));
    assert_blocked(labelled(smuggled), "seLinuxOptions");
    let other = json!({"volumeMounts": [{"name": "v"}], "securityContext": {"seLinuxOptions": {"level": "s1"}}});
    assert_blocked(labelled(json!({"pod": {"spec": {"initContainers": [other]}}})), "differ");
}

#[test]
fn a_block_volume_carries_nothing_of_a_filesystem() {
    let block = json!({
        "claim": {"spec": {"volumeMode": "Block"}},
        "volume": {"spec": {"volumeMode": "Block", "mountOptions": ["ro"], "csi": {"fsType": "xfs"}}},
    });
    let container = json!({"name": "c", "volumeDevices": [{"name": "v"}]});
    let device =
        json!({"pod": {"spec": {"containers": [container], "securityContext": {"fsGroup": 7}}}});
    let found = spec(merged(block.clone(), &device));
    let plain = VolumeSpec::new(volume("h"), DirName::new("pv").unwrap());
    assert_eq!(
        found,
        VolumeSpec { mode: VolumeMode::Block, policy: found.policy.clone(), ..plain }
    );
    assert_blocked(block, "volumeMode Block, but is named in volumeMounts");
    assert_blocked(device, "volumeMode Filesystem, but is named in volumeDevices");
    assert_blocked(json!({"volume": {"spec": {"volumeMode": "Block"}}}), "but its claim has");
}

#[test]
fn an_inline_volume_needs_a_driver_that_allows_it() {
    let csi = json!({"driver": DRIVER, "readOnly": true, "nodePublishSecretRef": {"name": "s"}});
    let inline = using(json!({"csi": csi}));
    assert_blocked(inline.clone(), "lacks Ephemeral");
    let ephemeral = json!({"driver": {"spec": {"volumeLifecycleModes": ["Ephemeral"]}}});
    assert_blocked(ephemeral.clone(), "lacks Persistent");

    let found = spec(merged(inline, &ephemeral));
    let uid = mountwarden_core::PodUid::new("uid-1").unwrap();
    assert_eq!(found.id, VolumeId::inline(volume("h").driver, &uid, &DirName::new("v").unwrap()));
    assert_eq!((found.lifecycle, found.read_only), (Lifecycle::Ephemeral, true));
    assert_eq!(
        (found.secrets.publish, found.policy.attach_required),
        (Some(named("ns", "s")), false)
    );
}

#[test]
fn a_generic_ephemeral_volume_needs_a_claim_that_the_pod_owns() {
    let owned_by = |uid: &str, controller: bool| {
        let owner = json!({"kind": "Pod", "name": "p", "uid": uid, "controller": controller});
        merged(
            using(json!({"ephemeral": {}})),
            &json!({"claim": {"metadata": {"ownerReferences": [owner]}}}),
        )
    };
    assert_eq!(spec(owned_by("uid-1", true)).id, volume("h"));
    assert_eq!(spec(owned_by("", true)).id, volume("h"));
    for foreign in
        [owned_by("uid-0", true), owned_by("uid-1", false), using(json!({"ephemeral": {}}))]
    {
        assert_blocked(foreign, "was not made for this pod");
    }
}

#[test]
fn a_claim_and_its_volume_must_be_bound_to_each_other() {
    let reserved = |reference| json!({"volume": {"spec": {"claimRef": reference}}});
    let unnamed = json!({"claim": {"spec": {"volumeName": null}}});
    let ours = reserved(json!({"namespace": "ns", "name": "p-v", "uid": "old"}));
    assert_eq!(
        spec(merged(ours.clone(), &json!({"claim": {"spec": {"volumeName": ""}}}))).id,
        volume("h")
    );
    assert_blocked(unnamed, "is not bound");
    assert_blocked(merged(ours, &json!({"claim": {"metadata": {"uid": "new"}}})), "claimRef");
    assert_blocked(reserved(json!({"namespace": "other", "name": "p-v"})), "claimRef");
    assert_blocked(json!({"claim": null}), "PersistentVolumeClaim \"ns/p-v\" does not exist");
    assert_blocked(json!({"volume": null}), "PersistentVolume \"pv\" does not exist");

    let deleting = json!({"claim": {"metadata": {"deletionTimestamp": "2025-01-01T00:00:00Z"}}});
    let protected =
        json!({"claim": {"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}}});
    assert_eq!(spec(merged(deleting.clone(), &protected)).id, volume("h"));
    assert_blocked(deleting, "is being deleted");
}

#[test]
fn only_volumes_that_a_container_uses_count_and_other_kinds_are_named() {
    let user = |volume| json!([{"name": volume, "volumeMounts": [{"name": volume}]}]);
    let found = pod(json!({
        "pod": {"spec": {"initContainers": user("a"), "ephemeralContainers": user("b"), "volumes": [
            {"name": "v", "persistentVolumeClaim": {"claimName": "p-v"}},
            {"name": "unused", "csi": {"driver": DRIVER}},
            {"name": "a", "configMap": {"name": "m"}},
            {"name": "b"},
        ]}},
        "volume": {"spec": {"csi": null, "capacity": {"storage": 1}, "nfs": {"server": "s"}}},
    }));
    let source = Some(mountwarden_core::PluginSource::Nfs { server: "s".into() });
    let nfs = PluginSpec { kind: "nfs".into(), dir: "pv".into(), source, ..PluginSpec::default() };
    let unmanaged = |kind: &str| Resolution::Unmanaged(kind.into());
    let kinds =
        [Resolution::OtherPlugin(nfs.into()), unmanaged("configMap"), unmanaged("emptyDir")];
    assert_eq!(Vec::from_iter(found.volumes.into_iter().map(|one| one.resolution)), kinds);
}

#[test]
fn a_hostile_name_blocks_its_volume_and_names_its_field() {
    for name in ["..", "a/../../b", "a\nb", &"x".repeat(10_000)] {
        let csi = |csi| json!({"volume": {"spec": {"csi": csi}}});
        let renamed =
            json!({"pod": {"spec": {"containers": [{"volumeMounts": [{"name": name}]}]}}});
        let inline = using(json!({"name": name, "csi": {"driver": DRIVER}}));
        for (changes, field) in [
            (using(json!({"persistentVolumeClaim": {"claimName": name}})), "claimName"),
            (using(json!({"csi": {"driver": name}})), "csi.driver"),
            (merged(inline, &renamed), "spec.volumes[].name"),
            (json!({"claim": {"spec": {"volumeName": name}}}), "spec.volumeName"),
            (csi(json!({"driver": name})), "spec.csi.driver"),
            (csi(json!({"nodeStageSecretRef": {"name": name}})), "nodeStageSecretRef"),
        ] {
            assert_blocked(changes, field);
        }
    }
}

#[test]
fn a_mirror_pod_is_static_under_its_config_hash() {
    let annotations =
        json!({"kubernetes.io/config.mirror": "0abc", "kubernetes.io/config.hash": "0abc"});
    let mirror = pod(json!({"pod": {"metadata": {"annotations": annotations}}}));
    assert_eq!((mirror.life, mirror.info.uid.as_str()), (Life::Static, "0abc"));
    let plain =
        pod(json!({"pod": {"metadata": {"annotations": {"kubernetes.io/config.hash": "0abc"}}}}));
    assert_eq!((plain.life, plain.info.uid.as_str()), (Life::Active, "uid-1"));
}
