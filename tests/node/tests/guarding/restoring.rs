//! A record is restored whole and from one answer, or not at all.

use std::fs;

use mountwarden_test_node::{ApiFault, Node, Rule, Value, mount, record_of, until};

use crate::support::outlast_repairs;

fn read(record: &std::path::Path) -> Value {
    serde_json::from_slice(&fs::read(record).unwrap()).unwrap_or_default()
}

#[test]
fn a_volume_that_shows_another_volumes_share_does_not_get_its_handle() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (one, other) = (node.claim("one"), node.claim("other"));
    let [torn, _] = node.lay_out([node.pod("torn", &[&one]), node.pod("sound", &[&other])]);
    let places = [node.stage(&one), node.target(&torn, &one)];
    for place in &places {
        mount::umount(place);
        mount::bind(&node.stage(&other), place);
        fs::write(record_of(place), "").unwrap();
    }
    let claim = "/persistentvolumeclaims/one";
    node.kube().proxy().add(Rule::new(ApiFault::Status(500)).path(claim));
    node.guard("repair", &[]);
    assert!(node.wait_mention("bad-record", record_of(&places[1]))["repair"].is_null());
    outlast_repairs(&node);
    assert!(places.iter().all(|place| fs::read(record_of(place)).unwrap().is_empty()));

    node.kube().proxy().clear();
    let is_restored =
        |place: &std::path::PathBuf| read(&record_of(place))["volumeHandle"] == *one.handle;
    until("both are restored from the claim", || places.iter().all(is_restored));
}

#[test]
fn a_record_gets_the_selinux_label_of_its_volumes_other_records() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let records = [node.stage(&data), node.target(&db, &data)].map(|place| record_of(&place));
    let wholes = records.each_ref().map(|record| {
        let mut whole = read(record);
        whole["seLinuxMountContext"] = "system_u:object_r:container_file_t:s0:c1,c2".into();
        fs::write(record, whole.to_string()).unwrap();
        whole
    });
    node.guard("repair", &[]);
    for (record, whole) in records.iter().zip(wholes) {
        fs::write(record, "").unwrap();
        until("the record is back", || !read(record).is_null());
        assert_eq!(read(record), whole);
    }
}
