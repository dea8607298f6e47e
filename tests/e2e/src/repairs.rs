//! States in which a repair could do harm beside a real kubelet.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};

use crate::{
    machine::{Machine, until},
    objects::{claim, claimed, deployment, pod},
};

const ATTACHING: &str = "attaching.csi.example";
/// A little more than kubelet's longest backoff, which is 2m2s.
const GRACE: &str = "130s";

/// A pod is force-deleted while a process of the host holds its volume, which is attached and not
/// staged. The process ends after the grace, just when kubelet has begun its longest backoff.
pub(crate) fn held_orphan(machine: &mut Machine) {
    machine.install("repair", GRACE);
    let flags = format!("--data-dir /var/lib/attaching --name {ATTACHING} --staging off");
    machine.daemon(
        "attaching",
        &format!("mountwarden-dev-driver --root-dir /var/lib/kubelet {flags}"),
    );
    let driver = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSIDriver",
        "metadata": {"name": ATTACHING},
        "spec": {"attachRequired": true},
    });
    let [mut volume, claim] = claim("attached", "dir");
    volume["spec"]["csi"]["driver"] = ATTACHING.into();
    machine.apply(&[driver, volume, claim, pod("held", &[claimed("attached")])]);

    // This stands in for the driver's external-attacher.
    let attachment = || machine.kubectl("get volumeattachments -o name").trim().to_owned();
    until("the controller asks for the attachment", || !attachment().is_empty());
    let attached = json!({"status": {"attached": true}});
    machine.kubectl(&format!(
        "patch {} --subresource status --type merge -p {attached}",
        attachment()
    ));
    until("the pod runs", || machine.is_running("held"));
    let dir = machine.volume_dir(&machine.pod("held").unwrap(), "attached");

    machine.daemon("holder", &format!("sh -c 'cd {dir}/mount; exec sleep 1000d'"));
    machine.kubectl("delete pod held --force --grace-period 0");
    let mentions = |part| json!(machine.findings(&dir)).to_string().contains(part);
    until("the agent names the holder as the obstacle", || mentions("a process holds the mount"));
    let longest_backoffs =
        || machine.sh("grep -c 'durationBeforeRetry 2m2s' /var/log/kubelet || true");
    let so_far = longest_backoffs();
    until("kubelet has just failed again", || longest_backoffs() != so_far);
    machine.kill("holder");

    until("the volume is detached", || attachment().is_empty());
    let failures =
        machine.sh("grep 'failed to load volume data' /var/log/kubelet | grep attached || true");
    assert_eq!(failures, "", "kubelet lacked a record");
    until("the record has gone", || machine.holds(&format!("test ! -e {dir}")));
    assert!(
        !json!(machine.trace(&format!("--kind repair --path {dir}"))).to_string().contains("clear")
    );
    println!("kubelet finished a held orphan's teardown itself, and the volume was detached");
    machine.kill("attaching");
}

/// Two replicas share a stage whose FUSE daemon has died. Evicting either would cure nothing.
pub(crate) fn shared_dead_stage(machine: &mut Machine) {
    machine.install_chart("mode=repair,repair.allow={evict}", "20s");
    machine.apply(&claim("shared", "dir"));
    machine.apply(&[deployment("web", 2, &[claimed("shared")])]);
    let replicas = || -> Vec<Value> {
        let list = machine.get("/api/v1/namespaces/default/pods?labelSelector=app%3Dweb").unwrap();
        list["items"].as_array().unwrap().clone()
    };
    let both_run = || {
        let is_ready = |pod: &&Value| pod["status"]["containerStatuses"][0]["ready"] == true;
        replicas().iter().filter(is_ready).count() == 2
    };
    until("both replicas run", both_run);
    let targets =
        || Vec::from_iter(replicas().iter().map(|it| machine.volume_dir(it, "shared") + "/mount"));
    let before = targets();

    let digest = machine.sh("printf shared | sha256sum | cut -c-64");
    let stage = machine.sh(&format!(
        "echo /var/lib/kubelet/plugins/kubernetes.io/csi/*/{}/globalmount",
        digest.trim()
    ));
    let (stage, both) = (stage.trim(), before.join(" "));
    machine.sh(&format!(
        ": >/run/mood; for it in {both} {stage}; do umount $it; done
         mountwarden-test-fuse {stage} /run/mood & daemon=$!
         until grep -qF ' {stage} ' /proc/1/mountinfo; do sleep 1; done
         for it in {both}; do mount --bind {stage} $it; done; kill -9 $daemon"
    ));
    for target in &before {
        let is_held =
            |it: &Value| it["kind"] == "dead-mount" && it.to_string().contains("shares the broken");
        until("the eviction is held", || machine.findings(target).iter().any(is_held));
    }
    sleep(Duration::from_secs(60));
    assert_eq!(targets(), before, "a replica was replaced");
    assert!(replicas().iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()));
    println!("{}", machine.sh("mountwarden status"));

    // The finding's own advice.
    machine.kubectl("scale deployment/web --replicas 0");
    until("kubelet unstages the volume", || !machine.is_mounted(stage));
    machine.kubectl("scale deployment/web --replicas 2");
    until("both replicas run again", both_run);
    assert!(targets().iter().all(|target| machine.holds(&format!("touch {target}/file"))));
    println!(
        "no replica of a shared dead stage was evicted in three graces, and the advice cured it"
    );
    machine.kubectl("delete deployment/web --cascade=foreground --timeout 10m");
}
