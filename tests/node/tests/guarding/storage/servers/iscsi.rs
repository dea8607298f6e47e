//! A disk of the kernel's iSCSI target, alone and beneath multipath, dm-crypt, md and btrfs.

use super::*;

const TARGETS: &str = "/sys/kernel/config/target";
const SECTORS: u64 = 320 * 2048;

/// One disk, which two portals lead to.
struct Target {
    iqn: String,
    port: u16,
    _iscsid: Process,
}

impl Target {
    /// Targets outlast their test, so each has a port of its own.
    fn start(node: &Node, port: u16) -> Self {
        let (iqn, bytes) = (format!("iqn.2020-01.example:{port}"), SECTORS * 512);
        run(&format!(
            "mount -t configfs none /sys/kernel/config
             disk={TARGETS}/core/fileio_0/{port} group={TARGETS}/iscsi/{iqn}/tpgt_1
             mkdir -p $disk $group/lun/lun_0 /etc/iscsi /run/lock
             echo fd_dev_name=/tmp/{port}.img,fd_dev_size={bytes} >$disk/control
             echo 1 >$disk/enable; ln -s $disk $group/lun/lun_0/disk
             mkdir $group/np/127.0.0.1:{port} $group/np/127.0.0.2:{port}
             cd $group; echo 0 >attrib/authentication; echo 0 >attrib/demo_mode_write_protect
             echo 1 >attrib/generate_node_acls; echo 1 >enable
             echo InitiatorName=iqn.2020-01.example:node >/etc/iscsi/initiatorname.iscsi
             touch /etc/iscsi/iscsid.conf"
        ));
        Self { iqn, port, _iscsid: serve(node, "iscsid --foreground") }
    }

    fn iscsiadm(&self, portal: u8) -> String {
        format!("iscsiadm -m node -T {} -p 127.0.0.{portal}:{}", self.iqn, self.port)
    }

    /// Returns the path of the disk that appears.
    fn log_in(&self, portal: u8) -> String {
        let disks = || run("ls /dev | grep ^sd || true");
        let before = disks();
        run(&format!(
            "{0} -o new; for try in 1 2 3 4 5; do {0} --login && exit; sleep 2; done; false",
            self.iscsiadm(portal)
        ));
        eventually("the disk appears", || {
            let now = disks();
            Some(format!("/dev/{}", now.lines().find(|disk| !before.contains(disk))?))
        })
    }

    fn log_out(&self, portal: u8) {
        run(&format!("{} --logout", self.iscsiadm(portal)));
    }
}

/// Makes a device-mapper device, and returns its path.
fn map(name: &str, uuid: &str, table: &str) -> String {
    run(&format!(
        "dmsetup create {name} --noudevsync --uuid {uuid} --table '0 {SECTORS} {table}'
         dmsetup mknodes"
    ));
    format!("/dev/mapper/{name}")
}

/// A running pod on a new filesystem, beside an observer that has found nothing wrong.
fn healthy_pod_on(node: &mut Node, device: &str, fstype: &str) -> (Pod, Volume) {
    let data = node.claim("data");
    let db = staged(node, &data, |at| {
        run(&format!("mkfs.{fstype} -q {device}; mount -t {fstype} {device} {}", at.display()));
    });
    observe_healthy(node, &db, &data);
    (db, data)
}

#[track_caller]
fn assert_gone(node: &Node, pod: &Pod) {
    let finding = node.wait_finding("device-gone");
    assert_eq!(finding["pod"]["uid"], pod.uid);
    assert_eq!(finding["severity"], "critical");
    assert_eq!(node.pod_status(pod)["ready"], false);
    assert!(node.check(&[]).stdout.contains("device-gone"));
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn multipath_outlives_one_path_and_is_gone_with_the_last() {
    let Some(mut node) = node_in_guest() else { return };
    let target = Target::start(&node, 3261);
    let [one, other] = [1, 2].map(|portal| target.log_in(portal));
    let table = format!("multipath 0 0 1 1 round-robin 0 2 1 {one} 1 {other} 1");
    let (db, data) = healthy_pod_on(&mut node, &map("mpatha", "mpath-a", &table), "xfs");

    target.log_out(1);
    node.stop();
    observe_healthy(&mut node, &db, &data);
    target.log_out(2);
    assert_gone(&node, &db);
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_disk_is_gone_with_its_session() {
    lose_disk(3262, "ext4", |disk| disk);
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_disk_is_gone_beneath_dm_crypt() {
    let table = |disk| format!("crypt aes-ecb {} 0 {disk} 0", "5a".repeat(16));
    lose_disk(3263, "ext4", |disk| map("luks-data", "CRYPT-LUKS2-data", &table(disk)));
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_stripe_is_gone_with_one_of_its_disks() {
    lose_disk(3265, "ext4", |disk| {
        run(&format!(
            "truncate -s 32M /tmp/other.img; other=$(losetup -f); losetup $other /tmp/other.img
             MDADM_NO_UDEV=1 mdadm --build /dev/md0 --level 0 --raid-devices 2 {disk} $other"
        ));
        "/dev/md0".into()
    });
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_disk_is_gone_beneath_btrfs() {
    lose_disk(3264, "btrfs", |disk| disk);
}

/// Logs out of a disk while a pod uses the device that `stack` has built on it.
fn lose_disk(port: u16, fstype: &str, stack: impl FnOnce(String) -> String) {
    let Some(mut node) = node_in_guest() else { return };
    let target = Target::start(&node, port);
    let (db, _) = healthy_pod_on(&mut node, &stack(target.log_in(1)), fstype);
    target.log_out(1);
    assert_gone(&node, &db);
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn an_in_tree_volumes_global_mount_and_bind_come_back_and_no_login_is_made() {
    let Some(mut node) = node_in_guest() else { return };
    let target = Target::start(&node, 3266);
    let (disk, iqn) = (target.log_in(1), &target.iqn);
    let spec = json!({"iscsi": {"targetPortal": "127.0.0.1:3266", "iqn": iqn, "lun": 0, "fsType": "ext4"}});
    let (pod, bind) = with_plugin(&node, "db", "kubernetes.io~iscsi", spec);
    let global = format!("plugins/kubernetes.io/iscsi/iface-default/127.0.0.1:3266-{iqn}-lun-0");
    let global = node.root.join(global);
    run(&format!(
        "mkfs.ext4 -q {disk}; mkdir -p {0}; echo {{}} >{0}/iscsi.json; mount {disk} {0}; echo rows >{0}/table",
        global.display()
    ));
    mount::bind(&global, &bind);
    node.guard("repair", &[&PATIENT[..], &PROMPT].concat());
    node.wait_ready(&pod);
    for lost in [&[&*bind][..], &[&global], &[&global, &bind]] {
        lose_and_regain(&node, lost);
    }

    target.log_out(1);
    [&global, &bind].into_iter().for_each(|path| mount::umount(path));
    node.wait_mention("missing-mount", "logs in to no target");

    node.start(&["--adopt"]);
    node.wait_reason(&pod, "logs in to no target");
    target.log_in(1);
    node.wait_ready(&pod);
    assert!(bind.join("table").exists());
    node.delete_pod(&pod);
    node.wait_clean();
}
