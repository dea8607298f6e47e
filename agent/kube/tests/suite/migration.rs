//! In-tree sources get the names that kubelet gives them under CSI migration.

use mountwarden_core::{
    AccessMode::{self, ReadOnlyMany, ReadWriteMany, ReadWriteOnce},
    DirName, DriverName, OwnershipPolicy, Resolution, SecretRefs, VolumeHandle, VolumeId,
    VolumeSpec,
};
use mountwarden_test_cluster::{Fault, Rule, Value, json, merged, sandbox};
use mountwarden_test_rig::{eventually, until};

use crate::{
    harness::{Agent, named},
    resolution::{assert_blocked, spec, using},
};

const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";
const DISK_URI: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d";

/// Changes that give the PersistentVolume this source and metadata.
fn persistent(source: &Value, metadata: Value) -> Value {
    let mut spec = source.clone();
    spec["csi"] = Value::Null;
    json!({"volume": {"metadata": metadata, "spec": spec}})
}

fn expected(driver: &str, handle: &str, fs_type: &str, attributes: &[(&str, &str)]) -> VolumeSpec {
    let (driver, handle) = (DriverName::new(driver).unwrap(), VolumeHandle::new(handle).unwrap());
    VolumeSpec {
        fs_type: fs_type.into(),
        attributes: attributes
            .iter()
            .map(|(key, value)| ((*key).into(), (*value).into()))
            .collect(),
        ..VolumeSpec::new(VolumeId { driver, handle }, DirName::new("pv").unwrap())
    }
}

#[test]
fn a_disk_is_the_same_volume_in_a_persistent_volume_and_inline() {
    let cases = [
        (
            json!({"awsElasticBlockStore": {"volumeID": "aws://eu-west-1a/vol-1", "fsType": "xfs", "readOnly": true}}),
            expected("ebs.csi.aws.com", "vol-1", "xfs", &[("partition", "0")]),
            "ebs.csi.aws.com-vol-1",
        ),
        (
            json!({"awsElasticBlockStore": {"volumeID": "vol-2", "partition": 3}}),
            expected("ebs.csi.aws.com", "vol-2", "", &[("partition", "3")]),
            "ebs.csi.aws.com-vol-2",
        ),
        (
            json!({"azureDisk": {"diskName": "d", "diskURI": DISK_URI, "kind": "managed", "cachingMode": "None"}}),
            expected(
                "disk.csi.azure.com",
                DISK_URI,
                "ext4",
                &[("kind", "Managed"), ("cachingmode", "None"), ("fstype", "ext4")],
            ),
            "~subscriptions~s~resourceGroups~g~providers~Microsoft.Compute~disks~d",
        ),
        (
            json!({"cinder": {"volumeID": "8a-1f", "fsType": "ext4", "secretRef": {"name": "unused"}}}),
            expected("cinder.csi.openstack.org", "8a-1f", "ext4", &[]),
            "cinder.csi.openstack.org-8a-1f",
        ),
        (
            json!({"gcePersistentDisk": {"pdName": "d", "fsType": "ext4"}}),
            expected(
                "pd.csi.storage.gke.io",
                "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d",
                "ext4",
                &[("partition", "")],
            ),
            "pd.csi.storage.gke.io-d",
        ),
        (
            json!({"portworxVolume": {"volumeID": "77"}}),
            expected("pxd.portworx.com", "77", "", &[]),
            "pxd.portworx.com-77",
        ),
        (
            json!({"vsphereVolume": {"volumePath": "[ds] vols/a.vmdk", "storagePolicyName": "gold"}}),
            expected(
                "csi.vsphere.vmware.com",
                "[ds] vols/a.vmdk",
                "",
                &[("storagepolicyname", "gold")],
            ),
            "csi.vsphere.vmware.com-[ds] vols~a.vmdk",
        ),
    ];
    for (source, volume, inline_dir) in cases {
        assert_eq!(spec(persistent(&source, json!({}))), volume);
        let dir = DirName::new(inline_dir).unwrap();
        assert_eq!(spec(using(source)), VolumeSpec { dir, ..volume });
    }
}

#[test]
fn an_azure_share_is_named_by_its_account_its_volume_and_its_secrets_namespace() {
    let secret = "azure-storage-account-acme-secret";
    let share = json!({"azureFile": {"secretName": secret, "shareName": "docs"}});
    let volume = |handle, namespace, secret| VolumeSpec {
        secrets: SecretRefs { stage: Some(named(namespace, secret)), ..SecretRefs::default() },
        ..expected("file.csi.azure.com", handle, "", &[("sharename", "docs")])
    };
    let dir = DirName::new("#acme#docs#v#ns").unwrap();
    let inline =
        VolumeSpec { dir, access: ReadWriteMany, ..volume("#acme#docs#v#ns", "ns", secret) };
    assert_eq!(spec(using(share.clone())), inline);

    let bound = merged(share.clone(), &json!({"claimRef": {"namespace": "ns", "name": "p-v"}}));
    let group = json!({"annotations": {"kubernetes.io/azure-file-resource-group": "rg"}});
    assert_eq!(spec(persistent(&bound, group)), volume("rg#acme#docs#pv#ns", "ns", secret));

    let elsewhere = json!({"azureFile": {"secretName": "key", "secretNamespace": "vault"}});
    let found = spec(persistent(&merged(bound, &elsewhere), json!({})));
    assert_eq!(found, volume("#key#docs#pv#vault", "vault", "key"));
}

#[test]
fn a_gce_disks_handle_has_the_zone_or_region_of_its_label() {
    let (new, old) = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone");
    let disk = json!({"gcePersistentDisk": {"pdName": "d"}});
    for (labels, location) in [
        (json!({new: "us-east1-b"}), "zones/us-east1-b"),
        (json!({new: "us-east1-b", old: "us-east1-c"}), "zones/us-east1-c"),
        (json!({new: "us-east1-b__us-east1-c", old: ""}), "regions/us-east1"),
    ] {
        let found = spec(persistent(&disk, json!({"labels": labels})));
        assert_eq!(found.id.handle.as_str(), format!("projects/UNSPECIFIED/{location}/disks/d"));
    }
}

#[test]
fn access_modes_are_those_of_the_translated_volume() {
    let of = |source: &Value, modes: &[&str]| -> AccessMode {
        spec(persistent(&merged(json!({"accessModes": modes}), source), json!({}))).access
    };
    let gce = json!({"gcePersistentDisk": {"pdName": "d", "readOnly": true}});
    let portworx = json!({"portworxVolume": {"volumeID": "77", "readOnly": true}});
    assert_eq!(of(&gce, &["ReadOnlyMany"]), ReadOnlyMany);
    assert_eq!(of(&gce, &["ReadOnlyMany", "ReadWriteMany"]), ReadWriteOnce);
    assert_eq!(of(&gce, &["ReadWriteOncePod"]), ReadWriteOnce);
    assert_eq!(of(&portworx, &["ReadWriteMany"]), ReadWriteMany);
    for source in [gce, portworx] {
        let inline = spec(using(source));
        assert_eq!((inline.access, inline.read_only), (ReadOnlyMany, false));
    }
}

#[test]
fn the_claim_the_pod_and_the_csidriver_apply_as_to_any_volume() {
    let disk = json!({"portworxVolume": {"volumeID": "77", "fsType": "ext4"}, "accessModes": ["ReadWriteOnce"], "mountOptions": ["noatime"]});
    let annotations = json!({"openstorage.io/auth-secret-namespace": "px", "openstorage.io/auth-secret-name": "token"});
    let mut changes = persistent(&disk, json!({"annotations": annotations}));
    changes["pod"] = json!({"spec": {"securityContext": {"fsGroup": 7}}});
    changes["driver"] = json!({"metadata": {"name": "pxd.portworx.com"}});
    let found = spec(changes.clone());
    let token = Some(named("px", "token"));
    assert_eq!(
        found.secrets,
        SecretRefs { stage: token.clone(), publish: token.clone(), expand: token }
    );
    assert_eq!(found.mount_options, vec!["noatime".into()]);
    assert_eq!(
        (found.ownership, found.policy.attach_required),
        (Some(OwnershipPolicy::Always), true)
    );

    let claim = json!({"persistentVolumeClaim": {"claimName": "p-v", "readOnly": true}});
    assert!(spec(merged(changes, &using(claim))).read_only);
}

#[test]
fn a_source_that_cannot_be_translated_is_blocked_and_not_unmanaged() {
    for (source, why) in [
        (
            json!({"awsElasticBlockStore": {"volumeID": "aws://zone/disk"}}),
            "awsElasticBlockStore: volumeID: expected",
        ),
        (json!({"azureDisk": {"diskName": "d", "diskURI": "u", "kind": "Shared"}}), "only Managed"),
        (json!({"azureFile": {"secretName": "s"}}), "shareName: it is missing"),
        (json!({"cinder": {"fsType": "ext4"}}), "cinder: volumeID: it is missing"),
    ] {
        assert_blocked(persistent(&source, json!({})), why);
        assert_blocked(using(source), why);
    }
    let share = json!({"azureFile": {"secretName": "s", "shareName": "docs"}});
    assert_blocked(persistent(&share, json!({})), "secretNamespace: it is missing");
    let disk = json!({"gcePersistentDisk": {"pdName": "d"}});
    for zones in ["us-east1-b__us-west1-b", "a__b"] {
        let labels = json!({"labels": {"topology.kubernetes.io/zone": zones}});
        assert_blocked(persistent(&disk, labels), "zones of one region");
    }
    let long = json!({"vsphereVolume": {"volumePath": "x".repeat(255)}});
    assert_blocked(using(long), "longer than 255 bytes");
}

#[test]
fn an_inline_disk_is_attached_by_a_manifest_that_holds_its_spec() {
    let dir = tempfile::tempdir().unwrap();
    let id = expected("ebs.csi.aws.com", "vol-1", "", &[]).id;
    let attachment = json!({
        "kind": "VolumeAttachment",
        "metadata": {"name": "any"},
        "spec": {"source": {"inlineVolumeSpec": {"csi": {"driver": id.driver, "volumeHandle": id.handle}}}},
        "status": {"attached": true, "attachmentMetadata": {"devicePath": "/dev/xvdb"}},
    });
    std::fs::write(dir.path().join("attachment.json"), attachment.to_string()).unwrap();
    let agent = Agent::watching(dir.path());
    let context = eventually("the attachment", || agent.run(agent.source.attachment(&id)).ok());
    assert_eq!(context["devicePath"].expose(), "/dev/xvdb");
}

#[test]
fn the_csinode_says_whether_a_plugin_with_a_feature_gate_is_migrated() {
    let Some(kube) = sandbox() else { return };
    let create_pod = |name: &str| {
        let mut pod = kube.pod(name, &["data"]);
        pod["spec"]["volumes"] = json!([{"name": "data", "portworxVolume": {"volumeID": "77"}}]);
        kube.create(pod);
    };
    let list = |plugins: &str| {
        let metadata = json!({"name": kube.node(), "annotations": {MIGRATED_PLUGINS: plugins}});
        kube.apply(json!({"kind": "CSINode", "metadata": metadata, "spec": {"drivers": []}}));
    };
    kube.proxy().add(Rule::new(Fault::Status(403)).path("csinodes"));
    let agent = Agent::on(&kube);
    create_pod("unlisted");
    agent.await_unknown("unlisted", "said 403");
    kube.proxy().clear();
    agent.await_csi("unlisted");

    list("kubernetes.io/aws-ebs");
    create_pod("in-tree");
    let in_tree = Some(Resolution::Unmanaged("portworxVolume".into()));
    until("the volume is left to kubelet", || agent.first("in-tree") == in_tree);

    list("kubernetes.io/aws-ebs,kubernetes.io/portworx-volume");
    create_pod("migrated");
    assert_eq!(agent.await_csi("migrated").id.driver.as_str(), "pxd.portworx.com");
}

#[test]
fn a_manager_lists_the_migrated_plugins_unless_kubelet_has() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    let list_after = |name: &str| {
        let (driver, topology) = (DriverName::new(name).unwrap(), Default::default());
        agent.run(agent.source.register_driver(&driver, "id", None, &topology)).unwrap();
        let node = eventually("the driver's entry", || {
            kube.get("CSINode", kube.node()).filter(|it| it["spec"].to_string().contains(name))
        });
        node["metadata"]["annotations"][MIGRATED_PLUGINS].as_str().unwrap().to_owned()
    };
    let set = |list: Value| {
        kube.patch(
            "CSINode",
            kube.node(),
            json!({"metadata": {"annotations": {MIGRATED_PLUGINS: list}}}),
        )
    };
    let all = list_after("first");
    assert_eq!(all.split(',').filter(|name| name.starts_with("kubernetes.io/")).count(), 7);
    set(json!("kubernetes.io/cinder"));
    assert_eq!(list_after("second"), "kubernetes.io/cinder");
    set(Value::Null);
    assert_eq!(list_after("third"), all);
}
