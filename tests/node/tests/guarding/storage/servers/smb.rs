//! The kernel's SMB server and client.

use super::*;

const PASSWORD: &str = "correct-horse";

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_server_that_stops_fails_its_volume_and_its_password_shows_nowhere() {
    let Some(mut node) = node_in_guest() else { return };
    let (share, config, users) = (node.path("share"), node.path("smb.conf"), node.path("users"));
    mount::tmpfs(&share);
    let shared = format!("[share]\npath = {}\nread only = no\n", share.display());
    fs::write(&config, format!("[global]\n{shared}")).unwrap();
    let (config, users) = (config.display(), users.display());
    run(&format!("touch {users}; ksmbd.adduser -i {users} -a root -p {PASSWORD}"));
    let _server = serve(&node, &format!("ksmbd.mountd --nodetach -c {config} -u {users}"));

    let data = node.claim("data");
    let options = format!("ip=127.0.0.1,vers=3.1.1,username=root,password={PASSWORD}");
    node.guard("observe", &PATIENT);
    let db = staged(&node, &data, |at| mount_share("//127.0.0.1/share", at, "cifs", &options));
    node.wait_event_of(&["--kind", "mount"]);
    let first_log = node.log();
    node.stop();
    observe_healthy(&mut node, &db, &data);

    fs::write("/sys/class/ksmbd-control/kill_server", "hard").unwrap();
    // The client waits some seconds for its server, and then gives up with an error.
    let finding = eventually("the volume has failed", || node.findings().pop());
    assert!(finding["kind"] == "hung-mount" || finding["kind"] == "dead-mount", "{finding}");
    assert_eq!(finding["pod"]["uid"], db.uid);
    assert_eq!(node.pod_status(&db)["ready"], false);
    nix::mount::umount(&node.target(&db, &data)).unwrap();
    let said = format!("{first_log}{}{}{:?}", node.log(), node.status(), node.trace(&[]));
    assert!(!said.contains(PASSWORD));
}
