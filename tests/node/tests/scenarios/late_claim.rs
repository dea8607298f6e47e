//! The third failure: the API server is flaky during a restart. kubelet files the volume under the
//! wrong name, and the pod waits forever for a volume that is mounted.
//!
//! A long outage lasts for several retries. Set `MOUNTWARDEN_TEST_OUTAGE_SECONDS` to make it last
//! that long too.

use std::{
    env,
    time::{Duration, Instant},
};

use mountwarden_test_node::{
    ApiFault, Method::*, Node, Rule, is_mounted, json, mount, record_of, until,
};

use crate::support::{Tenant, kill_and_forget, serve_a_bystander};

const FAULTS: [ApiFault; 4] =
    [ApiFault::Status(500), ApiFault::Status(403), ApiFault::Hang, ApiFault::Reset];

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    /// It ends at its first failure, while the agent still waits to reconstruct.
    OverBeforeReconstruction,
    /// It ends at the first failure that reconstruction has been seen to outlast.
    Brief,
    /// It ends after many retries and time-outs.
    Long,
}

/// A pod whose name for its volume is neither the claim's nor the PersistentVolume's.
fn tenant(node: &Node, name: &str, running: bool) -> Tenant {
    let mut volume = node.claim(name);
    volume.name = "its-own-name".into();
    volume.entry["name"] = json!(volume.name);
    let tenant = Tenant::of(node, name, volume);
    if running {
        node.set_running(&tenant.pod, true);
    }
    tenant
}

/// Restarts the agent while the reads of each path fail, and returns when the outage is due to end.
fn restart_amid(node: &mut Node, outage: Outage, broken: &[(String, ApiFault)]) {
    kill_and_forget(node);
    let (start, earlier) = (Instant::now(), node.kube().proxy().requests().len());
    for (path, fault) in broken {
        node.kube().proxy().add(Rule::new(*fault).method("GET").path(path));
    }
    if outage == Outage::OverBeforeReconstruction {
        // Boot waits a while for the Lease, and pods are read meanwhile.
        node.kube().proxy().add(Rule::new(ApiFault::Hang).path("/leases/"));
        node.launch(&mut node.run_command(&[]));
    } else {
        node.start_unready(&[]);
    }
    for (path, fault) in broken {
        let attempts = match (outage, fault) {
            (Outage::Long, ApiFault::Hang) => 2,
            (Outage::Long, _) => 5,
            _ => 1,
        };
        until(&format!("{attempts} reads of {path} meet {fault:?}"), || {
            let requests = node.kube().proxy().requests().split_off(earlier);
            requests.iter().filter(|request| request.mentions(path)).count() >= attempts
        });
    }
    let seconds =
        env::var("MOUNTWARDEN_TEST_OUTAGE_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    if outage == Outage::Long {
        std::thread::sleep(Duration::from_secs(seconds).saturating_sub(start.elapsed()));
    }
}

fn assert_untouched_and_ready(node: &Node, tenant: &Tenant, mounts: &[Vec<u64>; 2]) {
    node.wait_ready(&tenant.pod);
    let volume = node.pod_status(&tenant.pod)["volumes"][0].take();
    assert_eq!([&volume["name"], &volume["state"]], ["its-own-name", "mounted"]);
    assert_eq!(tenant.successes(node), [Stage, Publish]);
    assert_eq!(&tenant.mounts(), mounts);
    tenant.assert_has_data();
}

/// One pod for each fault, of its claim and of its volume, with and without a running container.
fn claims_and_volumes_fail(outage: Outage) {
    let Some(mut node) = Node::with_cluster() else { return };
    let (mut tenants, mut broken) = (Vec::new(), Vec::new());
    for fault in FAULTS {
        for running in [true, false] {
            let [one, other] = ["claim", "volume"]
                .map(|kind| tenant(&node, &format!("{kind}-{}-db", tenants.len()), running));
            broken.push((format!("/persistentvolumeclaims/{}", one.pod.name), fault));
            broken.push((format!("/persistentvolumes/{}", other.volume.dir), fault));
            tenants.extend([one, other]);
        }
    }
    node.start(&[]);
    let tenants = Vec::from_iter(tenants.into_iter().map(|tenant| tenant.settled(&node)));
    let mounts = Vec::from_iter(tenants.iter().map(Tenant::mounts));

    restart_amid(&mut node, outage, &broken);
    if outage != Outage::OverBeforeReconstruction {
        serve_a_bystander(&node);
        for pod in node.status()["pods"].as_array().unwrap() {
            let waits = pod["volumes"][0]["state"] == "unresolved" && pod["ready"] == false;
            assert_eq!(waits, pod["volumes"][0]["name"] == "its-own-name", "{pod}");
        }
    }
    node.kube().proxy().clear();
    node.wait_serving();

    for (tenant, mounts) in tenants.iter().zip(&mounts) {
        assert_untouched_and_ready(&node, tenant, mounts);
    }
    assert!(node.driver.calls_of(Unpublish).is_empty() && node.driver.calls_of(Unstage).is_empty());
}

/// Even a pod that really is gone keeps its volume until the list says so.
fn the_pod_list_fails(fault: ApiFault) {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let db = tenant(&node, "db", true).settled(&node);
    let mounts = db.mounts();
    for (round, outage) in
        [Outage::OverBeforeReconstruction, Outage::Brief, Outage::Long].into_iter().enumerate()
    {
        let gone = Tenant::new(&node, &format!("gone-{round}")).settled(&node);
        node.kill();
        node.delete_pod(&gone.pod);
        restart_amid(&mut node, outage, &[("/pods".into(), fault)]);
        if outage != Outage::OverBeforeReconstruction {
            assert_eq!(node.status()["ready"], false);
            let released = node.cli(&["wait", &db.pod.path(), "--for", "released", "--timeout=0"]);
            assert_eq!(released.code, 1, "{released:?}");
        }
        assert!(is_mounted(&gone.target) && is_mounted(&gone.stage));
        node.kube().proxy().clear();
        node.wait_serving();

        assert_untouched_and_ready(&node, &db, &mounts);
        until("the deleted pod's volume goes", || !gone.stage.exists());
    }
}

#[test]
fn claims_and_volumes_that_resolve_before_reconstruction_leave_their_pods_ready() {
    claims_and_volumes_fail(Outage::OverBeforeReconstruction);
}

#[test]
fn claims_and_volumes_that_resolve_just_after_reconstruction_leave_their_pods_ready() {
    claims_and_volumes_fail(Outage::Brief);
}

#[test]
fn claims_and_volumes_that_resolve_after_a_long_outage_leave_their_pods_ready() {
    claims_and_volumes_fail(Outage::Long);
}

#[test]
fn a_claim_that_is_late_after_a_reboot_keeps_its_records_and_is_then_set_up() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let db = tenant(&node, "db", false).settled(&node);
    node.kill();
    mount::umount(&db.target);
    mount::umount(&db.stage);
    restart_amid(&mut node, Outage::Brief, &[("/persistentvolumeclaims/".into(), ApiFault::Reset)]);
    serve_a_bystander(&node);
    assert!(record_of(&db.target).is_file() && record_of(&db.stage).is_file());

    node.kube().proxy().clear();
    node.wait_ready(&db.pod);
    db.assert_has_data();
    assert_eq!(db.successes(&node), [Stage, Publish, Stage, Publish]);
}

#[test]
fn a_pod_list_that_gets_500_unmounts_nothing() {
    the_pod_list_fails(ApiFault::Status(500));
}

#[test]
fn a_pod_list_that_gets_403_unmounts_nothing() {
    the_pod_list_fails(ApiFault::Status(403));
}

#[test]
fn a_pod_list_that_times_out_unmounts_nothing() {
    the_pod_list_fails(ApiFault::Hang);
}

#[test]
fn a_pod_list_that_is_reset_unmounts_nothing() {
    the_pod_list_fails(ApiFault::Reset);
}
