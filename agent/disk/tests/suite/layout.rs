//! Which volume a path belongs to.

use std::path::Path;

use mountwarden_core::{DirName, PodUid, Position, Target, VolumeDir, VolumeMode};
use mountwarden_disk::{
    KubeletPath, Layout,
    layout::{is_in_csi_dir, volume_name_in},
};

use crate::node::*;

const AZURE: &str = "/subscriptions/1/resourceGroups/2/providers/Microsoft.Compute/disks/3";
const VSPHERE: &str = "csi.vsphere.vmware.com-[cluster/store] 0/1/disk.vmdk";

fn target_named(name: &str) -> VolumeDir {
    let (pod, dir) = (PodUid::new("a").unwrap(), DirName::new(&name.replace('/', "~")).unwrap());
    Target { pod, dir, mode: VolumeMode::Filesystem }.into()
}

#[test]
fn a_pods_mount_and_its_global_mount_have_one_plugin() {
    for (own, global) in [
        ("kubernetes.io~fc/pv", "fc/500a0981-lun-0"),
        ("kubernetes.io~iscsi/pv", "iscsi/iface-default/10.0.0.1:3260-iqn.x-lun-0"),
        ("kubernetes.io~local-volume/pv", "local-volume/mounts/pv"),
        ("acme~disk/pv", "flexvolume/acme/disk/mounts/pv"),
        ("kubernetes.io~csi/pv/mount", "csi/pv/pv/globalmount/handle"),
    ] {
        let own = KubeletPath::of(&Path::new("pods/u/volumes").join(own)).unwrap();
        let global = KubeletPath::of(&Path::new("plugins/kubernetes.io").join(global)).unwrap();
        assert_eq!((global.plugin(), global.pod()), (own.plugin(), None));
        assert_eq!(global.volume_dir().is_some(), own.plugin().unwrap().is_csi());
    }
}

#[test]
fn the_directories_around_a_mount_point_hold_no_volume() {
    for path in [
        "pods/u/volumes/kubernetes.io~csi/pv",
        "pods/u/volumes/kubernetes.io~nfs/pv/inner",
        "pods/u/volume-subpaths/pv/main",
        "plugins/kubernetes.io/fc/volumeDevices",
        "plugins/kubernetes.io/iscsi/iface-default",
        "plugins/kubernetes.io/csi/volumeDevices/pv/dev/u",
    ] {
        assert_eq!(KubeletPath::of(path.as_ref()), None, "{path}");
    }
}

#[test]
fn a_subpath_bind_belongs_to_its_volume_even_if_the_name_has_slashes() {
    let layout = Layout::new("/k", "/k");
    for name in ["pv", "subscriptions", AZURE, VSPHERE] {
        for end in ["main/0", "7/12/below/3"] {
            let bind = format!("/k/pods/a/volume-subpaths/{name}/{end}");
            let found = layout.locate(bind.as_ref());
            assert_eq!(found, Some((target_named(name), Position::SubPath)), "{bind}");
            assert_eq!(volume_name_in(bind.as_ref()), Some(name.replace('/', "~")));
        }
    }
}

#[test]
fn the_subpath_directories_of_a_name_with_slashes_go_with_the_volume() {
    let Some(node) = Node::new() else { return };
    for name in [AZURE, VSPHERE] {
        node.restored(&target_named(name));
        write(node.root.join(format!("pods/a/volume-subpaths/{name}/main/0")), "");
        assert_eq!(node.disk.remove(&target_named(name), &ALL).unwrap(), None);
        assert!(!node.root.join("pods/a").exists(), "{name}");
    }
}

#[test]
fn a_name_with_tildes_leads_to_no_other_volumes_subpaths() {
    let Some(node) = Node::new() else { return };
    let other = node.root.join("pods/a/volume-subpaths/pv/main/0");
    write(&other, "");
    for name in ["~pv", "pv~main", "csi.vsphere.vmware.com-[a]~..~pv~x.vmdk"] {
        node.disk.remove(&target_named(name), &ALL).unwrap();
        assert!(other.exists(), "{name}");
    }
}

#[test]
fn any_path_in_a_pods_directory_names_the_pod_and_the_volume() {
    let layout = Layout::new("/k", "/real");
    let file = Path::new("/k/pods/a/volumes/kubernetes.io~nfs/share/file");
    assert_eq!(layout.pod_of(file).unwrap().as_str(), "a");
    assert!(matches!(layout.volume_of(file), Some(KubeletPath::Volume(_, _, it)) if it == "share"));
    assert_eq!(volume_name_in(file).unwrap(), "share");
    assert_eq!(volume_name_in("/k/pods/a/volumes".as_ref()), None);
    let record = Path::new("/k/pods/a/volumes/kubernetes.io~csi/pv/vol_data.json");
    for path in [record, record.parent().unwrap()] {
        assert_eq!(layout.dir_of(path), Some(target_named("pv")));
    }
}

#[test]
fn only_a_mount_above_csi_volumes_can_hide_them() {
    let layout = Layout::new("/var/k", "/var/k");
    for (path, hides) in [
        ("/", false),
        ("/var", true),
        ("/mnt", false),
        ("/var/k", true),
        ("/var/k/pods", true),
        ("/var/k/pods/a", true),
        ("/var/k/pods/a/volumes/kubernetes.io~csi/pv", true),
        ("/var/k/pods/a/volumes/vendor~flex/data", false),
        ("/var/k/pods/a/etc-hosts", false),
        ("/var/k/plugins", true),
        ("/var/k/plugins/kubernetes.io/csi/s3.csi.aws.com", true),
        ("/var/k/plugins/kubernetes.io/iscsi/iface-default/target", false),
        ("/var/k/plugins/s3.csi.aws.com/mnt/bucket", false),
        ("/var/k/pods/a/volumes/kubernetes.io~nfs/share", false),
        ("/var/k/pods/a/volumes/kubernetes.io~csi/pv/mount", false),
    ] {
        assert_eq!(layout.may_hide_dirs(path.as_ref()), hides, "{path}");
    }
    assert!(is_in_csi_dir("/mirror/plugins/kubernetes.io/csi/pv".as_ref()));
    assert!(!is_in_csi_dir("/mirror/plugins/kubernetes.io/fc/csi".as_ref()));
}
