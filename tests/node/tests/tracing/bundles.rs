//! `bundle` and `replay`.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use mountwarden_test_node::{
    Code, Fault, Method, Node, Outcome, Pod, Signal, is_mounted, mount, mountwarden, until,
};
use mountwarden_test_rig::binary;

use crate::support::{in_repository, running, text};

fn replay(bundle: &Path, flags: &[&str]) -> Outcome {
    Outcome::of(mountwarden().arg("replay").arg(bundle).args(flags))
}

#[test]
fn a_bundle_reruns_to_the_same_decisions_without_root_and_its_page_has_a_lane_for_each_volume() {
    let Some((node, db, data)) = running() else { return };
    node.driver.inject(Fault::error(Method::Publish, Code::Unavailable).once());
    let web = node.run_pod("web", &[&node.claim("logs"), &data]);
    node.wait_ready(&web);
    mount::umount(&node.target(&db, &data));
    until("it is mounted again", || is_mounted(node.target(&db, &data)));
    mount::tmpfs(&node.path("<img src=x onerror=alert(1)>"));
    node.delete_pod(&web);
    node.wait_released(&web);
    let (bundle, page, program) =
        (node.path("bundle"), node.path("page.html"), node.path("mountwarden"));
    assert_eq!(node.cli(&["bundle", text(&bundle)]).code, 0);
    assert_eq!(fs::metadata(&bundle).unwrap().permissions().mode() & 0o777, 0o600);

    fs::set_permissions(&bundle, fs::Permissions::from_mode(0o644)).unwrap();
    fs::copy(binary("mountwarden"), &program).unwrap();
    let mut as_nobody = Command::new("sh");
    as_nobody
        .uid(65534)
        .args(["-c", r#"until "$0" --version >/dev/null; do :; done; "$0" replay "$1" -o json"#]);
    let report = Outcome::of(as_nobody.args([&program, &bundle])).json();
    assert_eq!(report["rerun"], "same");
    assert!(report["decisions"].as_u64() > Some(20), "{report}");

    assert_eq!(replay(&bundle, &["--html", text(&page)]).code, 0);
    let traced = Outcome::of(mountwarden().args(["trace", "-o", "json", "--file"]).arg(&bundle));
    assert_eq!(traced.json_lines().len() as u64, report["events"]);
    let Some(dom) = crate::timeline::dom(&page) else { return };
    let lanes = dom
        .split(r#"<div class="lane"><span title=""#)
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap());
    assert_eq!(Vec::from_iter(lanes), ["claim default/data", "claim default/logs", "node", "pods"]);
    assert_eq!(dom.matches("<tr id=").count() as u64, report["events"]);
    assert_eq!(dom.matches("<a class=").count() as u64, report["events"]);
    assert!(
        dom.contains("&lt;img src=x")
            && !dom.contains("<img")
            && dom.contains(r#"<a class="failed""#)
    );
}

#[test]
fn repairs_rerun_the_same_also_from_a_tape_that_has_wrapped() {
    let Some(mut node) = Node::with_manifests() else { return };
    let scratch = node.inline("scratch", "dir");
    node.guard("repair", &["--tape-mib", "1"]);
    let (bundle, mut orphans) = (node.path("bundle"), (0..).map(Pod::gone));
    // The first checkpoint is of an empty node, so one that names a pod is a later one.
    until("the tape has wrapped", || {
        node.agent().signal(Signal::SIGSTOP);
        orphans.by_ref().take(300).for_each(|pod| node.write_pod_record(&pod, &scratch));
        node.agent().signal(Signal::SIGCONT);
        node.wait_clean();
        assert_eq!(node.cli(&["bundle", text(&bundle)]).code, 0);
        let member =
            Command::new("tar").arg("-xzOf").arg(&bundle).arg("checkpoint.msgpack").output();
        String::from_utf8_lossy(&member.unwrap().stdout).contains("gone-")
    });
    let report = replay(&bundle, &["-o", "json"]).json();
    assert!(report["rerun"] == "same" && report["inputs"].as_u64() > Some(100), "{report}");
}

#[test]
fn a_mount_whose_path_is_not_utf8_leaves_the_bundle_its_tape() {
    let Some((node, ..)) = running() else { return };
    mount::tmpfs(&node.path("").join(OsStr::from_bytes(b"caf\xe9")));
    until("the agent has the mount", || {
        node.cli(&["mounts", "-o", "json"]).stdout.contains("636166e9")
    });
    let bundle = node.path("bundle");
    assert_eq!(node.cli(&["bundle", text(&bundle)]).code, 0);
    let report = replay(&bundle, &["-o", "json"]).json();
    assert_eq!(report["rerun"], "same", "{report}");
}

#[test]
fn a_bundle_of_the_first_release_opens_and_a_damaged_one_is_refused_by_name() {
    let (dir, sample) =
        (tempfile::tempdir().unwrap(), in_repository("tests/node/samples/bundle-v1.tar.gz"));
    let opened = replay(&sample, &["-o", "json"]).json();
    assert_eq!(opened["findings"][0]["kind"], "missing-mount");
    assert!(opened["events"].as_u64() > Some(10) && opened["rerun"] == "same", "{opened}");
    let (whole, file) = (fs::read(sample).unwrap(), dir.path().join("sent"));
    for (content, message) in [(&whole[..whole.len() - 9], "cut short"), (b"text", "not a bundle")]
    {
        fs::write(&file, content).unwrap();
        let refused = replay(&file, &[]);
        assert!(
            refused.code == 2
                && refused.stderr.contains(message)
                && refused.stderr.contains("sent"),
            "{refused:?}"
        );
    }
}

#[test]
fn a_bundle_replaces_nothing_but_a_bundle() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.guard("observe", &[]);
    let (bundle, notes) = (node.path("bundle"), node.path("notes"));
    fs::write(&notes, "kept").unwrap();
    let codes = [&bundle, &bundle, &notes].map(|file| node.cli(&["bundle", text(file)]).code);
    assert_eq!((codes, fs::read_to_string(notes).unwrap().as_str()), ([0, 0, 2], "kept"));
    assert_eq!(replay(&bundle, &["--html", text(&bundle)]).code, 2);
}
