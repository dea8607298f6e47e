//! The last release's chart and image are upgraded to this build's, under a running pod.

use std::path::Path;

use crate::{
    machine::{Machine, until},
    objects::claimed,
};

const IMAGE: &str = concat!("localhost/mountwarden:", env!("CARGO_PKG_VERSION"));

pub(crate) fn upgrade(machine: &mut Machine, released_chart: &Path) {
    let chart = released_chart.display();
    let values = "--set mode=repair --set nodeCondition=true";
    // An earlier part may have left this build's history there.
    machine.sh("rm -rf /var/lib/mountwarden");
    machine.tool(
        "helm",
        &format!("install mountwarden {chart} -n mountwarden --create-namespace {values}"),
    );
    machine.await_agent();
    let image = "-n mountwarden get pods -o jsonpath={.items[*].spec.containers[0].image}";
    assert_ne!(machine.kubectl(image), IMAGE);

    let since = machine.now();
    let kept = machine.run_pod("kept", claimed("carried")) + "/mount";
    let lost = machine.run_pod("lost", claimed("lost")) + "/mount";
    machine.sh(&format!("echo rows >{kept}/table; umount {lost}"));
    machine.await_finding("missing-mount", &lost);
    let has_condition = |machine: &Machine| {
        machine.kubectl("get nodes -o jsonpath={..conditions[*].type}").contains("VolumeProblem")
    };
    until("the Node has the condition", || has_condition(machine));
    let finding = machine.findings(&lost).remove(0);
    let filters = format!("--since {since} --until {}", machine.now());
    let (history, mounts, upgraded) = (machine.trace(&filters), volumes(machine), machine.now());
    assert!(history.iter().any(|it| it["kind"] == "umount" && it.to_string().contains(&lost)));

    machine.tool("helm", "upgrade mountwarden deploy/chart -n mountwarden --reuse-values");
    machine.await_agent();
    assert_eq!(machine.kubectl(image), IMAGE);
    assert!(machine.kubectl("-n mountwarden describe daemonset").contains("MOUNTWARDEN_EVENTS"));

    assert_eq!(machine.trace(&filters), history);
    machine.await_finding("missing-mount", &lost);
    let again = machine.findings(&lost).remove(0);
    for key in ["id", "since", "cause"] {
        assert!(!again[key].is_null());
        assert_eq!(again[key], finding[key], "the finding's {key}");
    }
    assert_eq!(volumes(machine), mounts);
    assert_eq!(machine.sh(&format!("cat {kept}/table")), "rows\n");
    assert!(machine.trace(&format!("--since {upgraded} --kind repair")).is_empty());
    assert_eq!(machine.pod("kept").unwrap()["status"]["containerStatuses"][0]["restartCount"], 0);
    println!(
        "the upgrade kept {} events, a finding's cause and {} mounts",
        history.len(),
        mounts.lines().count()
    );

    let values = "--reuse-values --set nodeCondition=false --timeout 10m";
    machine.tool("helm", &format!("upgrade mountwarden deploy/chart -n mountwarden {values}"));
    machine.await_agent();
    assert!(!has_condition(machine), "the condition outlasts the upgrade that turns it off");

    machine.delete_pod("kept");
    machine.delete_pod("lost");
    machine.sh("mountwarden wait --node --for released --timeout 5m");
    machine.uninstall_chart();
}

/// The lines of mountinfo, with their ids, of each CSI volume and stage.
fn volumes(machine: &Machine) -> String {
    machine.sh("grep 'kubernetes.io[~/]csi' /proc/1/mountinfo")
}
