//! A volume that is mounted, and no longer works.

use mountwarden_test_node::{Method, Signal, until};
use nix::errno::Errno;

use super::*;

#[test]
fn an_ext4_error_that_the_table_does_not_show_is_critical() {
    assert_error_is_critical("mkfs.ext4 -q {}");
}

#[test]
fn an_ext3_error_is_critical_too() {
    assert_error_is_critical("mkfs.ext4 -q -t ext3 {}");
}

#[test]
fn an_ext4_error_that_outlives_its_mount_in_a_held_superblock_is_critical() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, earlier) = (node.claim("data"), node.path("earlier"));
    mount_disk(&node, &earlier, 16, "mkfs.ext4 -q {}", "errors=continue");
    let (device, _holder) = (device_at(&earlier), fs::File::open(&earlier).unwrap());
    // ext4 keeps an error's time in whole seconds.
    run(&format!(
        "sleep 3; echo test >/sys/fs/ext4/{device}/trigger_fs_error; umount -l {}",
        earlier.display()
    ));
    node.guard("observe", &["--grace", "1h"]);
    staged(&node, &data, |stage| {
        drop(run(&format!("mount -t ext4 /dev/{device} {}", stage.display())))
    });
    node.wait_kinds(&["filesystem-error"]);
}

fn assert_error_is_critical(mkfs: &str) {
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = on_disk(&node, 16, mkfs, "errors=continue");
    node.guard("observe", &[]);
    node.wait_ready(&db);
    let device = device_at(&node.stage(&data));
    fs::write(format!("/sys/fs/ext4/{device}/trigger_fs_error"), "test").unwrap();
    node.wait_kinds(&["filesystem-error"]);
    assert_eq!(node.wait_mention("filesystem-error", &device)["severity"], "critical");
    assert_eq!(node.pod_status(&db)["ready"], false);
    assert!(node.check(&[]).stdout.contains("filesystem-error"));
}

#[test]
fn the_kernel_tells_of_an_ext4_error_between_rounds_on_a_disk_that_was_mounted_anew() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.guard("observe", &["--probe-interval", "1h", "--grace", "1h"]);
    let (data, earlier) = (node.claim("data"), node.path("earlier"));
    mount_disk(&node, &earlier, 16, "mkfs.ext4 -q {}", "rw");
    let device = device_at(&earlier);
    let _keeps_the_loop_device = fs::File::open(format!("/dev/{device}")).unwrap();
    until("the agent has seen the mount", || node.cli(&["mounts"]).stdout.contains("/earlier"));
    mount::umount(&earlier);
    let db = staged(&node, &data, |stage| {
        run(&format!("mount -t ext4 -o errors=continue /dev/{device} {}", stage.display()));
    });
    node.wait_ready(&db);
    fs::write(format!("/sys/fs/ext4/{device}/trigger_fs_error"), "test").unwrap();
    node.wait_kinds(&["filesystem-error"]);
}

#[test]
fn an_xfs_that_has_shut_down_is_a_dead_mount() {
    let Some(mut node) = Node::with_manifests() else { return };
    if mountwarden_test_rig::tools::find("mkfs.xfs").is_none() {
        return;
    }
    if !fs::read_to_string("/proc/filesystems").unwrap().contains("xfs") {
        return mountwarden_test_rig::lacks("XFS");
    }
    let (db, data) = on_disk(&node, 320, "mkfs.xfs -q {}", "rw");
    node.guard("observe", &[]);
    node.wait_ready(&db);
    run(&format!("xfs_io -x -c shutdown {}", node.stage(&data).display()));
    assert_eq!(node.wait_mention("dead-mount", "EIO")["pod"]["uid"], db.uid);
}

#[test]
fn a_frozen_filesystem_is_a_warning_and_can_still_be_unmounted() {
    struct Thaw(PathBuf);
    impl Drop for Thaw {
        fn drop(&mut self) {
            let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.0).output();
        }
    }
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = on_disk(&node, 16, "mkfs.ext4 -q {}", "rw");
    let (stage, target) = (node.stage(&data), node.target(&db, &data));
    node.guard("observe", &["--probe-timeout", "500ms"]);
    let thaw = Thaw(stage.clone());
    run(&format!("fsfreeze --freeze {}", stage.display()));
    assert_eq!(node.wait_finding("frozen-filesystem")["severity"], "warning");
    nix::mount::umount(&target).unwrap();
    mount::bind(&stage, &target);
    drop(thaw);
    node.wait_kinds(&[]);
}

#[test]
fn a_filesystem_with_free_bytes_and_no_free_inode_is_a_warning() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (db, data) = on_disk(&node, 16, "mkfs.ext4 -q -N 32 {}", "rw");
    node.guard("observe", &[]);
    let file = |number: usize| node.target(&db, &data).join(number.to_string());
    (0..).take_while(|&number| fs::write(file(number), "").is_ok()).count();
    assert_eq!(node.wait_finding("out-of-inodes")["severity"], "warning");
    fs::remove_file(file(0)).unwrap();
    node.wait_kinds(&[]);
}

#[test]
fn any_error_that_lasts_is_a_dead_mount_at_a_subpath_too() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let subpath = node.pod_dir(&db).join("volume-subpaths").join(&data.dir).join("main/0");
    let _daemon = node.fuse(&subpath);
    node.guard("observe", &["--grace", "1h"]);
    for errno in [Errno::ESTALE, Errno::ENOENT, Errno::ETIMEDOUT] {
        node.set_mood(errno as i32);
        let finding = node.wait_mention("dead-mount", format!("{errno:?}"));
        assert_eq!(finding["path"], subpath.to_str().unwrap());
    }
}

#[test]
fn a_probe_that_hangs_does_not_make_an_unmount_fail() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let mut daemon = None;
    let db = staged(&node, &data, |stage| daemon = Some(node.fuse(stage)));
    node.set_mood("hang");
    node.guard("observe", &["--probe-timeout", "300ms"]);
    node.wait_finding("hung-mount");
    nix::mount::umount(&node.target(&db, &data)).unwrap();
    daemon.unwrap().signal(Signal::SIGKILL);
}

#[test]
fn a_fuse_mount_whose_daemon_has_not_started_within_the_grace_is_hung() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.run_pod("db", &[&data]);
    node.write_pod_record(&db, &data);
    let _daemon = node.unstarted_fuse(&node.target(&db, &data));
    node.set_running(&db, true);
    node.guard("observe", &["--probe-timeout", "300ms"]);
    assert_eq!(node.wait_finding("hung-mount")["pod"]["uid"], db.uid);
}

#[test]
fn a_manager_probes_a_pod_that_has_no_status() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.inline("data", "dir");
    let db = node.run_pod("db", &[&data]);
    node.write_pod_record(&db, &data);
    let mut daemon = node.fuse(&node.target(&db, &data));
    node.guard("manage", &["--adopt"]);
    node.wait_ready(&db);
    daemon.kill();
    node.wait_finding("dead-mount");
    node.wait_reason(&db, "ENOTCONN");
    assert_eq!(node.pod_status(&db)["ready"], false);
}

#[test]
fn a_manager_stages_an_aborted_filesystem_anew_before_it_publishes() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.ext4_claim("data");
    let old = node.lay_out_db(&data);
    let stage = node.stage(&data);
    run(&format!("mount -o remount,errors=remount-ro {}", stage.display()));
    fs::write(format!("/sys/fs/ext4/{}/trigger_fs_error", device_at(&stage)), "test").unwrap();
    until("the filesystem takes no writes", || fs::write(stage.join("file"), "").is_err());
    node.delete_pod(&old);
    let new = node.run_pod("new", &[&data]);
    node.guard("manage", &[]);
    node.wait_ready(&new);
    fs::write(node.target(&new, &data).join("table"), "rows").unwrap();
    assert_eq!(node.driver.calls_of(Method::Unstage).len(), 1);
}
