//! Which of kubelet's known failures this kubelet shows, and what `observe` says of each. The fifth
//! is counted during the churn. What kubelet does is reported; what the agent does is asserted.

use std::time::Duration;

use serde_json::json;

use crate::{
    machine::{Machine, until, within},
    objects::{claimed, inline},
};

/// How long kubelet gets to mend each state. Its own retries come within about two minutes.
const CHANCE: Duration = Duration::from_secs(150);

pub(crate) fn report(machine: &mut Machine) {
    machine.install("observe", "30s");
    unseen_bind(machine);
    late_claim(machine);
    stuck_record(machine);
    reboot(machine);
}

fn verdict(machine: &Machine, failure: &str, path: &str, mended: impl Fn() -> bool) {
    if within(CHANCE, || mended().then_some(())).is_some() {
        return println!("{failure}: kubelet does not show it");
    }
    let kinds = Vec::from_iter(machine.findings(path).iter().map(|it| it["kind"].to_string()));
    assert!(!kinds.is_empty(), "{failure}: kubelet shows it, and the agent says nothing");
    println!("{failure}: kubelet shows it, and the agent reports {}", kinds.join(", "));
}

fn unseen_bind(machine: &Machine) {
    let dir = machine.run_pod("bind", inline());
    machine.kill("kubelet");
    machine.kubectl("delete pod bind --wait=false");
    machine.start_kubelet();
    verdict(machine, "1. the bind mount that isn't seen", &dir, || {
        machine.holds(&format!("test ! -e {dir}"))
    });
}

/// kubelet restarts as a user who may not yet read claims, while its pod's container restarts.
fn late_claim(machine: &Machine) {
    let dir = machine.run_pod("late", claimed("late"));
    let grant = |core: &str| {
        let group = "rbac.authorization.k8s.io";
        let object = |kind| json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "late"}});
        let (mut role, mut binding) = (object("ClusterRole"), object("ClusterRoleBinding"));
        role["rules"] = json!([
            {"apiGroups": [""], "resources": Vec::from_iter(core.split(' ')), "verbs": ["*"]},
            {"apiGroups": ["storage.k8s.io", "coordination.k8s.io", "node.k8s.io"], "resources": ["*"], "verbs": ["*"]},
        ]);
        binding["roleRef"] = json!({"apiGroup": group, "kind": "ClusterRole", "name": "late"});
        binding["subjects"] = json!([{"apiGroup": group, "kind": "User", "name": "late"}]);
        machine.apply(&[role, binding]);
    };
    grant("nodes nodes/status pods pods/status events services configmaps serviceaccounts/token");
    machine.kill("kubelet");
    machine.kill_processes(&dir);
    machine.sh("sed 's/system:node[^\"]*/late/g' /etc/kubeconfig >/run/kubeconfig");
    machine.daemon("kubelet", "kubelet --config /etc/kubelet.json --kubeconfig /run/kubeconfig");
    until("kubelet fails to read the claim", || {
        machine.holds("grep -q 'failed to fetch PVC' /var/log/kubelet")
    });
    let target = format!("{dir}/mount");
    if within(Duration::from_secs(10), || (!machine.is_mounted(&target)).then_some(())).is_some() {
        let by = &machine.trace(&format!("--kind umount --path {target}"))[0]["process"]["comm"];
        println!("3. while it can't read the claim, kubelet has {by} unmount the pod's volume");
    }
    grant("*");
    let restarted =
        || machine.pod("late").unwrap()["status"]["containerStatuses"][0]["restartCount"] != 0;
    verdict(machine, "3. the claim that arrives late", &dir, || {
        restarted() && machine.is_running("late")
    });
    machine.delete_pod("late");
}

fn stuck_record(machine: &Machine) {
    for (name, variant, damage) in
        [("whole", "a sound record", "true"), ("torn", "an empty record", "true >vol_data.json")]
    {
        let dir = machine.run_pod(name, inline());
        machine.kill("kubelet");
        machine.kill("driver");
        machine.kill_processes(&dir);
        machine.kubectl(&format!("delete pod {name} --force --grace-period 0"));
        machine
            .sh(&format!("cd {dir}; umount mount; rmdir mount; {damage}; true >/var/log/kubelet"));
        machine.start_kubelet();
        until("kubelet has reconstructed", || {
            machine.holds("grep -q 'Reconciler: start to sync' /var/log/kubelet")
        });
        machine.start_driver();
        let failure = format!("4. the record that can't be removed, with {variant}");
        verdict(machine, &failure, &dir, || machine.holds(&format!("test ! -e {dir}")));
        machine.sh(&format!("rm -f {dir}/vol_data.json"));
    }
}

fn reboot(machine: &mut Machine) {
    let target = machine.run_pod("rebooted", claimed("rebooted")) + "/mount";
    machine.sh("sync");
    machine.boot();
    machine.start_driver();
    machine.start_kubelet();
    let restarted =
        || machine.pod("rebooted").unwrap()["status"]["containerStatuses"][0]["restartCount"] != 0;
    until("the pod runs again", || restarted() && machine.is_running("rebooted"));
    machine.await_agent();
    verdict(machine, "2. mounted, it says, after a reboot", &target, || {
        machine.is_mounted(&target)
    });

    machine.sh(&format!("umount {target}"));
    verdict(machine, "2. the same, with the bind lost while kubelet runs", &target, || {
        machine.is_mounted(&target)
    });
    machine.delete_pod("rebooted");
}
