//! Faults that the agent must report, repair or outlast.

use mountwarden_test_rig::tools;
use serde_json::Value;

use crate::{
    machine::{Machine, NODE, until},
    objects::{claimed, inline, janitor},
};

/// An unmount under a running pod, as the confined profile sees it and the plugin shows it.
pub(crate) fn unmount(machine: &mut Machine) {
    machine.install("observe-confined", "5m");
    let status = machine.status();
    assert_eq!(status["mountEvents"], "ebpf", "{status}");
    assert_eq!(status["blindSpots"], Value::Array(Vec::new()));
    let target = machine.run_pod("db", claimed("data")) + "/mount";
    machine.apply(&[janitor(&target)]);
    machine.await_finding("missing-mount", &target);
    let cause = machine.findings(&target)[0]["cause"].take();
    assert_eq!((&cause["comm"], &cause["pod"]["name"]), (&"umount".into(), &"janitor".into()));
    until("the janitor runs", || machine.is_running("janitor"));
    let time = |kind: &str| {
        let events = machine.trace(&format!("--kind {kind} --path {target}"));
        humantime::parse_rfc3339(events[0]["time"].as_str().unwrap()).unwrap()
    };
    let delay = time("finding").duration_since(time("umount")).unwrap_or_default();
    println!("an unmount under a running pod was reported after {delay:.0?}");
    assert!(delay.as_secs() < 1);

    until("the pod's Events name the process", || {
        machine
            .kubectl("describe pod db")
            .lines()
            .any(|it| it.contains("MissingMount") && it.contains("janitor"))
    });
    let status = machine.kubectl("mountwarden status");
    assert!(status.contains("missing-mount"));
    assert!(
        machine
            .kubectl(&format!("mountwarden trace --node {NODE} --process default/janitor"))
            .contains(&target)
    );
    let bundle = tools::dir().join("e2e.bundle").display().to_string();
    machine.kubectl(&format!("mountwarden bundle --node {NODE} {bundle}"));
    assert!(machine.kubectl(&format!("mountwarden replay {bundle}")).contains("same decisions"));
    let explained = machine.kubectl("mountwarden explain default/db");
    assert!(explained.contains("janitor"));
    println!("{status}\n{explained}");

    // As `kubectl debug node` runs it: with the host's processes, and its own mount namespace.
    let check = "unshare -m --propagation private mountwarden check --mount-namespace 1 --kubeconfig /etc/kubeconfig";
    assert!(machine.try_sh(check).unwrap_err().contains("missing-mount"));
    machine.delete_pod("janitor");
    machine.delete_pod("db");
    machine.sh("mountwarden wait --node --for released --timeout 5m");
}

/// kubelet is stopped, and a pod is force-deleted, leaving its record.
pub(crate) fn orphan(machine: &mut Machine) {
    machine.install("repair", "20s");
    let dir = machine.run_pod("orphan", inline());
    machine.kill("kubelet");
    machine.kubectl("delete pod orphan --force --grace-period 0");
    machine.await_finding("stuck-teardown", &dir);
    assert!(machine.is_mounted(&format!("{dir}/mount")), "a pod that still ran lost its volume");

    machine.sh(&format!("umount {dir}/mount"));
    machine.kill_processes(&dir);
    until("the record is cleared", || machine.holds(&format!("test ! -e {dir}")));
    let repairs = machine.trace(&format!("--kind repair --path {dir}"));
    assert_eq!(repairs.last().unwrap()["state"], "done");
    until("an Event tells of it", || machine.kubectl("get events").contains("Repaired"));
    println!("repair left a force-deleted pod alone while it ran, and then cleared its record");
    machine.start_kubelet();
    until("kubelet has cleared the rest", || machine.findings("/").is_empty());
}

/// The agent is upgraded, into kubelet's mount namespace, and removed while its probes are stuck.
pub(crate) fn upgrade_while_hung(machine: &mut Machine) {
    machine.install("observe", "5m");
    let target = machine.run_pod("fused", claimed("fused")) + "/mount";
    machine.sh(&format!("umount {target}; echo hang >/run/mood"));
    machine.daemon("fuse", &format!("mountwarden-test-fuse {target} /run/mood"));
    machine.await_finding("hung-mount", &target);

    machine.install_chart("kubelet.mountNamespace=1", "5m");
    machine.await_finding("hung-mount", &target);

    machine
        .kubectl("-n mountwarden delete daemonset/mountwarden --cascade=foreground --timeout 5m");
    let stuck = machine.sh("cat /proc/[0-9]*/comm 2>/dev/null | grep -c mountwarden-prb || true");
    assert_ne!(stuck.trim(), "0", "no probe was beyond killing, so this showed nothing");
    println!(
        "the agent was upgraded and removed with {} of its probes stuck in the kernel",
        stuck.trim()
    );
    machine.kill("fuse");
}
