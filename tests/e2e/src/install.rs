//! The commands of `docs/install.md` that need a node, as they are written there.

use crate::{
    machine::{Machine, NODE},
    objects::claimed,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

pub(crate) fn as_documented(machine: &mut Machine) {
    let image = format!("registry.example/mountwarden:{VERSION}");
    machine.sh(&format!(
        "cp /etc/kubeconfig {KUBECONFIG}
         ctr -n k8s.io images tag localhost/mountwarden:{VERSION} {image}"
    ));
    machine.run_pod("first", claimed("first"));
    print!("{}", machine.sh(&format!("mountwarden doctor --kubeconfig {KUBECONFIG}")));

    let check = format!("mountwarden check --kubeconfig {KUBECONFIG}");
    assert!(machine.sh(&check).contains("No findings"));
    let report = machine.kubectl(&format!(
        "debug node/{NODE} --attach --profile sysadmin --image {image} -- \
         {check} --mount-namespace 1 --node-name {NODE}"
    ));
    assert!(report.contains("No findings") && !report.contains("not read"), "{report}");

    let values = "--set image.repository=registry.example/mountwarden --set mode=repair";
    let install = "install mountwarden deploy/chart -n mountwarden --create-namespace";
    machine.tool("helm", &format!("{install} {values}"));
    machine.await_agent();
    assert_eq!(machine.status()["mode"], "repair");
    assert!(machine.kubectl("mountwarden status").contains("1 of 1 nodes answered"));
    machine.delete_pod("first");
    machine.sh("mountwarden wait --node --for released --timeout 5m");
    machine.uninstall_chart();
    println!("doctor, check, a debug pod and the chart work as the manual has them");
}
