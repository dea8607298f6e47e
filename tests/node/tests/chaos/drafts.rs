//! A moment too short for a few random kills to hit: a record is written, but not yet renamed.

use mountwarden_test_node::{Node, sha256, tree, write_file};

#[test]
fn a_record_that_never_took_its_name_is_cleared_away_with_its_directory() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    node.kill();
    let (csi, driver) = ("plugins/kubernetes.io/csi", node.driver.name());
    let whole = format!(r#"{{"driverName":"{driver}","volumeHandle":"whole"}}"#);
    for (name, draft) in [("empty", ""), ("torn", &whole[..20]), ("whole", &whole)] {
        for dir in [
            format!("pods/{name}/volumes/kubernetes.io~csi/data"),
            format!("{csi}/{driver}/{}", sha256(name)),
            format!("{csi}/volumeDevices/{name}/data"),
        ] {
            write_file(node.root.join(dir).join("vol_data.json.new"), draft);
        }
    }
    node.start(&[]);
    node.wait_clean();
    assert_eq!((node.driver.calls(), tree(&node.root.join("rescued"))), (vec![], vec![]));
}
