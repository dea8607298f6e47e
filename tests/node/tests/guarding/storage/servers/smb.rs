//! The kernel's SMB server and client.

use super::*;

const PASSWORD: &str = "correct-horse";

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_server_that_stops_fails_its_volume_which_can_still_be_unmounted() {
    let Some(mut node) = node_in_guest() else { return };
    let (config, users) = (node.path("smb.conf"), node.path("users"));
    // The kernel looks the share up in the guest's first mount namespace.
    fs::write(&config, "[global]\n[share]\npath = /mnt\nread only = no\n").unwrap();
    let (config, users) = (config.display(), users.display());
    run(&format!("touch {users}; ksmbd.adduser -i {users} -a root -p {PASSWORD}"));
    let _server = serve(&node, &format!("ksmbd.mountd --nodetach -c {config} -u {users}"));

    let data = node.claim("data");
    let options = format!("ip=127.0.0.1,vers=3.1.1,username=root,password={PASSWORD}");
    let db = staged(&node, &data, |at| mount_share("//127.0.0.1/share", at, "cifs", &options));
    observe_healthy(&mut node, &db, &data);

    fs::write("/sys/class/ksmbd-control/kill_server", "hard").unwrap();
    // The client waits some seconds for its server, and then gives up with an error.
    let finding = eventually("the volume has failed", || node.findings().pop());
    assert!(finding["kind"] == "hung-mount" || finding["kind"] == "dead-mount", "{finding}");
    assert_eq!(finding["pod"]["uid"], db.uid);
    assert_eq!(node.pod_status(&db)["ready"], false);
    nix::mount::umount(&node.target(&db, &data)).unwrap();
}
