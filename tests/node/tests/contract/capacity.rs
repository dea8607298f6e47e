//! Online expansion, and usage as metrics.

use std::{
    fs,
    io::{Seek, SeekFrom},
};

use mountwarden_test_node::{
    Code, Fault, Method::*, Node, eventually, free_address, json, metrics, mount, until,
};

use crate::support::{Extras, read_device, write_device};

#[test]
fn a_volume_grows_under_its_pod_and_its_claim_says_so() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&["--resize-interval=200ms"]);
    let csi = json!({"nodeExpandSecretRef": node.secret("grow", "for growing")});
    let (data, raw) = (node.dir_claim("data", json!({}), csi), node.block_claim("raw"));
    let (db, disk) = (node.run_pod("db", &[&data]), node.device_pod("disk", &raw));
    node.wait_ready(&db);
    node.wait_ready(&disk);
    let (device, ids) = (node.device_link(&disk, &raw), mount::ids(&node.target(&db, &data)));
    write_device(&device, b"rows");

    node.driver.inject(Fault::error(Expand, Code::Internal).volume(&data.handle).once());
    for (volume, size) in [(&data, "2Gi"), (&raw, "8Mi")] {
        let pending = json!([{"type": "FileSystemResizePending", "status": "True"}]);
        let kube = node.kube();
        kube.patch_status("PersistentVolumeClaim", &volume.name, json!({"conditions": pending}));
        kube.patch(
            "PersistentVolume",
            &volume.dir,
            json!({"spec": {"capacity": {"storage": size}}}),
        );
        until("the claim shows its new size", || {
            let status = &kube.get("PersistentVolumeClaim", &volume.name).unwrap()["status"];
            status["capacity"]["storage"] == size && status["conditions"].is_null()
        });
    }
    node.wait_event(&db, "NodeExpandVolume");
    let sent = node.requests(Expand, &data.handle).pop().unwrap();
    assert_eq!((sent.required_bytes, &*sent.secrets["phrase"]), (2 << 30, "for growing"));
    assert_eq!([sent.target, sent.staging], [node.target(&db, &data), node.stage(&data)]);
    assert_eq!(mount::ids(&node.target(&db, &data)), ids);
    assert_eq!(fs::File::open(&device).unwrap().seek(SeekFrom::End(0)).unwrap(), 8 << 20);
    assert_eq!(&read_device(&device), b"rows");

    node.start(&["--resize-interval=200ms"]);
    node.settle();
    assert_eq!(node.driver.calls_of(Expand).len(), 3);
    [db, disk].iter().for_each(|pod| node.delete_pod(pod));
    node.wait_clean();
}

#[test]
fn usage_is_served_for_each_claim_while_a_pod_has_it() {
    let Some(mut node) = Node::with_manifests() else { return };
    let address = free_address();
    node.start(&["--http-addr", &address, "--stats-interval=100ms"]);
    let (data, raw) = (node.ext4_claim("data"), node.block_claim("raw"));
    let (db, disk) = (node.run_pod("db", &[&data]), node.device_pod("disk", &raw));
    let figure = |name: &str, claim: &str| {
        let labels = format!(r#"{{namespace="default",persistentvolumeclaim="{claim}"}}"#);
        let series = format!("mountwarden_volume_stats_{name}{labels} ");
        metrics(&address).lines().find_map(|line| line.strip_prefix(&series)?.parse::<u64>().ok())
    };
    let before = eventually("a reading", || figure("used_bytes", "data"));
    let inodes = eventually("a reading", || figure("inodes_used", "data"));
    fs::write(node.target(&db, &data).join("table"), vec![7; 4 << 20]).unwrap();
    until("the write shows", || figure("used_bytes", "data") >= Some(before + (4 << 20)));
    assert_eq!(figure("inodes_used", "data"), Some(inodes + 1));
    until("the device's size shows", || figure("capacity_bytes", "raw") == Some(4 << 20));

    [db, disk].iter().for_each(|pod| node.delete_pod(pod));
    node.wait_clean();
    until("the series end", || !metrics(&address).contains("persistentvolumeclaim="));
}
