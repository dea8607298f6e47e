//! `doctor` names what is lacking, each with its remedy, and changes nothing.

use std::collections::BTreeMap;

use mountwarden_test_node::{Node, Outcome, Value, environment, mount, mountwarden, tree};
use mountwarden_test_rig::seccomp;
use nix::{errno::Errno, libc, mount::MsFlags};

/// Its exit code, and the status and text of each check that is not `ok`.
fn doctor(node: &Node, flags: &[&str]) -> (i32, BTreeMap<String, String>) {
    let (agent, mut doctor) = (node.run_command(&[]), mountwarden());
    doctor.envs(environment(&agent));
    let outcome = Outcome::of(doctor.args(["doctor", "-o", "json"]).args(flags));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let unwell =
        report["checks"].as_array().unwrap().iter().filter(|check| check["status"] != "ok").map(
            |check| {
                let text = |key| check[key].as_str().unwrap();
                (
                    text("name").into(),
                    format!("{}: {} -> {}", text("status"), text("detail"), text("remedy")),
                )
            },
        );
    (outcome.code, unwell.collect())
}

const QUICK: [&str; 2] = ["--mount-events", "mountinfo"];

#[test]
fn a_sound_node_passes_and_is_left_as_it_was() {
    let Some(node) = Node::with_manifests() else { return };
    node.run_pod("db", &[&node.claim("data")]);
    let before = tree(&node.root);
    let (code, mut unwell) = doctor(&node, &[]);
    // Whether these two are only warnings depends on the kernel, and on where the tests run.
    unwell.retain(|name, _| name != "mount-events" && name != "processes");
    assert_eq!((code, unwell), (0, BTreeMap::new()));
    assert!(tree(&node.root) == before && !node.state_dir().exists());
}

#[test]
fn each_lack_is_named_with_its_remedy() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.run_pod("db", &[&node.claim("data")]);
    let fails = |node: &Node, flags: &[&str], check: &str, parts: [&str; 2]| {
        let (code, unwell) = doctor(node, &[flags, &QUICK].concat());
        let said = &unwell[check];
        assert!(
            code == 1 && said.starts_with("failed") && parts.iter().all(|it| said.contains(it)),
            "{unwell:#?}"
        );
    };
    fails(
        &node,
        &["--mode", "observe", "--root-dir", "/absent"],
        "root",
        ["does not exist", "--root-dir"],
    );
    fails(&node, &["--cgroup-root", "/absent"], "cgroups", ["/absent", "--cgroup-root"]);
    fails(&node, &["--manifests", "/absent"], "pods", ["/absent", "--manifests"]);
    fails(&node, &["--csi-endpoint", "unix:///absent"], "drivers", ["/absent", "--csi-endpoint"]);
    node.driver.stop();
    fails(&node, &[], "drivers", ["dev.csi.example", "start the driver"]);
    mount::change(&node.path(""), MsFlags::MS_PRIVATE);
    fails(&node, &["--mode", "observe"], "propagation", ["private", "HostToContainer"]);
    assert!(doctor(&node, &QUICK).1["propagation"].contains("--make-rshared"));

    seccomp::refuse(&[libc::SYS_bpf], Errno::EPERM);
    let (_, unwell) = doctor(&node, &["--mount-events", "auto"]);
    assert!(
        unwell["mount-events"].starts_with("warning: mountinfo (no eBPF: not permitted"),
        "{unwell:#?}"
    );
}
