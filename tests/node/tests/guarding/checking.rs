//! `check`: one look, with no agent.

use std::{fs, process::Command};

use mountwarden_test_node::{
    ApiFault, Node, Outcome, Process, Rule, Value, mount, mountwarden, record_of, tree, until,
    write_file,
};

fn kinds(checked: &Outcome) -> Vec<String> {
    let report: Value = serde_json::from_str(&checked.stdout).unwrap();
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["kind"].as_str().unwrap().into())
        .collect()
}

#[test]
fn check_reports_what_its_sources_allow_and_writes_nothing() {
    let Some(mut node) = Node::with_cluster() else { return };
    let (data, scratch) = (node.claim("data"), node.inline("scratch", "dir"));
    let [db, gone] = node.lay_out([node.pod("db", &[&data]), node.pod("gone", &[&scratch])]);
    let kubeconfig = node.kubeconfig.clone().unwrap();
    let with_pods = ["-o", "json", "--kubeconfig", kubeconfig.to_str().unwrap()];
    assert_eq!((node.check(&[]).code, node.check(&with_pods).code), (0, 0));

    node.delete_pod(&gone);
    mount::umount(&node.target(&db, &data));
    write_file(node.target(&db, &data).join("file"), "");
    fs::write(record_of(&node.stage(&data)), "").unwrap();
    let before = tree(&node.path(""));
    let (alone, whole) = (node.check(&["-o", "json"]), node.check(&with_pods));
    assert_eq!((alone.code, kinds(&alone)), (1, vec!["bad-record".into(), "stray-data".into()]));
    assert_eq!(kinds(&whole), ["missing-mount", "stray-data", "orphan-mount", "bad-record"]);
    assert!(whole.stdout.contains("passes through this state"));
    assert_eq!(tree(&node.path("")), before);

    node.kube().proxy().add(Rule::new(ApiFault::Status(500)));
    let unread = node.check(&with_pods);
    assert!(unread.code == 2 && unread.stderr.contains("can't read the node's pods"), "{unread:?}");
    assert_eq!(node.check(&["--root-dir", "/nonexistent"]).code, 2);
}

#[test]
fn a_kubelet_in_its_own_mount_namespace_is_followed_there() {
    let Some(mut node) = Node::with_manifests() else { return };
    let pod = node.run_pod("web", &[]);
    node.set_running(&pod, true);
    let share = node.pod_dir(&pod).join("volumes/kubernetes.io~nfs/share");
    fs::create_dir_all(&share).unwrap();
    let script = format!("mount -t tmpfs none {}; echo started; exec sleep 1000", share.display());
    let kubelet = Process::spawn(
        Command::new("unshare").args(["-m", "sh", "-ec", &script]),
        &node.path("log"),
    );
    until("it has mounted", || kubelet.log().contains("started"));
    let (pid, manifests) = (kubelet.pid().to_string(), node.manifests());
    let flags = ["--manifests", manifests.to_str().unwrap(), "--mount-namespace", &pid];
    assert_eq!((node.check(&flags[..2]).code, node.check(&flags).code), (1, 0));

    node.guard(
        "observe",
        &["--mount-events", "ebpf", "--mount-namespace", &format!("/proc/{pid}/ns/mnt")],
    );
    node.outlast_grace();
    node.wait_kinds(&[]);
    assert!(
        Command::new("nsenter")
            .args(["-m", "-t", &pid, "umount"])
            .arg(&share)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(node.wait_finding("missing-mount")["cause"]["comm"], "umount");
    let refused = Outcome::of(mountwarden().args(["check", "--mount-namespace", "/dev/null"]));
    assert!(refused.code == 2 && refused.stderr.contains("--mount-namespace"), "{refused:?}");
}
