//! The fifth failure: kubelet unstages twice, asks the API server for a volume that it may no
//! longer read, and so keeps the volume in use forever.

use std::time::Duration;

use mountwarden_test_node::{
    ApiFault, Fault, Method, Method::*, Node, Rule, Volume, is_mounted, json, mount, until,
};

use crate::support::{Tenant, kill_and_forget, serve_a_bystander};

/// A running agent whose driver's volumes need attaching.
fn node() -> Option<Node> {
    let mut node = Node::with_cluster()?;
    node.csi_driver(json!({"attachRequired": true}));
    node.start(&[]);
    Some(node)
}

fn attached_claim(node: &Node, name: &str) -> Volume {
    let volume = node.claim(name);
    node.kube().attachment(&volume.dir, json!({"attached": true}));
    volume
}

fn is_in_use(node: &Node, volume: &Volume) -> bool {
    node.kube().volumes_in_use().contains(&node.unique_name(volume))
}

fn wait_let_go(node: &Node) {
    node.wait_clean();
    until("no volume is in use", || node.kube().volumes_in_use().is_empty());
}

/// Every stage and unstage of a volume, whatever its end.
fn stagings(node: &Node, volume: &Volume) -> Vec<Method> {
    let calls = node.driver.calls().into_iter().filter(|call| call.request.volume == volume.handle);
    let calls = calls.inspect(|call| assert!(!call.overlapped, "{call:?}"));
    calls.map(|call| call.method).filter(|method| [Stage, Unstage].contains(method)).collect()
}

/// The volumes take turns, so each unstage ends amid the others' steps, and at another point.
#[test]
fn churn_gives_one_unstage_for_each_stage_whenever_it_completes() {
    let Some(node) = node() else { return };
    let volumes = ["a", "b", "c", "d"].map(|name| attached_claim(&node, name));
    let mut pods = volumes.each_ref().map(|volume| node.run_pod(&volume.name, &[volume]));
    let mut random = fastrand::Rng::with_seed(5);
    for _round in 0..6 {
        for (pod, volume) in pods.iter_mut().zip(&volumes) {
            node.wait_ready(pod);
            let before = stagings(&node, volume).len();
            let delay = Duration::from_millis(random.u64(0..60));
            node.driver.inject(Fault::delay(Unstage, delay).volume(&volume.handle).once());
            node.delete_pod(pod);
            if random.u8(0..4) > 0 {
                until("the unstage begins", || stagings(&node, volume).len() > before);
            }
            *pod = node.run_pod(&volume.name, &[volume]);
        }
    }
    for pod in &pods {
        node.wait_ready(pod);
        node.delete_pod(pod);
    }
    wait_let_go(&node);
    for volume in &volumes {
        let calls = stagings(&node, volume);
        assert!(calls.len() > 2 && calls.chunks(2).all(|two| two == [Stage, Unstage]), "{calls:?}");
    }
}

#[test]
fn a_pod_recreated_during_the_unstage_gets_a_new_stage_after_it() {
    let Some(node) = node() else { return };
    for (name, hold) in [("early", Fault::hang(Unstage)), ("late", Fault::hang_after(Unstage))] {
        let old = Tenant::of(&node, name, attached_claim(&node, name)).settled(&node);
        node.driver.inject(hold.once());
        node.delete_pod(&old.pod);
        node.driver.wait_held(Unstage);

        let new = Tenant::of(&node, name, old.volume.clone());
        node.wait_reason(&new.pod, "is under way");
        node.delete_pod(&serve_a_bystander(&node));
        assert!(is_in_use(&node, &new.volume) && !is_mounted(&new.target));
        node.driver.release();
        node.wait_ready(&new.pod);
        new.assert_has_data();
        assert!(is_in_use(&node, &new.volume));

        node.delete_pod(&new.pod);
        wait_let_go(&node);
        assert_eq!(stagings(&node, &new.volume), [Stage, Unstage, Stage, Unstage]);
    }
}

/// Deletes a pod after `befall`, with and without a restart, and checks how its volume goes.
fn torn_down_without_a_read(befall: impl Fn(&Node, &Volume)) {
    let Some(mut node) = node() else { return };
    for (name, restarts) in [("steady", false), ("restarted", true)] {
        let db = Tenant::of(&node, name, attached_claim(&node, name)).settled(&node);
        assert!(is_in_use(&node, &db.volume));
        node.driver.inject(Fault::hang_after(Unstage).once());
        if restarts {
            kill_and_forget(&mut node);
        }
        let earlier = node.kube().proxy().requests().len();
        befall(&node, &db.volume);
        node.delete_pod(&db.pod);
        if restarts {
            node.start(&[]);
        }
        node.driver.wait_held(Unstage);
        assert!(is_in_use(&node, &db.volume), "it is in use until the driver has answered");
        node.driver.release();
        wait_let_go(&node);

        assert_eq!(db.successes(&node), [Stage, Publish, Unpublish, Unstage]);
        assert_eq!(stagings(&node, &db.volume), [Stage, Unstage]);
        let of_any_boot = ["/pods", "/nodes/", "/leases/", "/csidrivers", "/csinodes/"];
        for request in node.kube().proxy().requests().split_off(earlier) {
            let excused = restarts && of_any_boot.iter().any(|part| request.mentions(part));
            assert!(request.method != "GET" || request.is_watch() || excused, "{request:?}");
        }
        node.kube().proxy().clear();
    }
}

#[test]
fn a_claim_and_volume_deleted_with_their_pod_are_not_missed() {
    torn_down_without_a_read(|node, volume| {
        node.delete("PersistentVolumeClaim", &volume.name);
        node.delete("PersistentVolume", &volume.dir);
    });
}

#[test]
fn teardown_ends_though_every_read_of_claim_and_volume_is_refused() {
    torn_down_without_a_read(|node, _| {
        for kind in ["/persistentvolume", "/volumeattachments"] {
            node.kube().proxy().add(Rule::new(ApiFault::Status(403)).path(kind));
        }
    });
}

#[test]
fn a_restart_between_unpublish_and_unstage_keeps_the_volume_in_use_until_it_is_unstaged() {
    let Some(mut node) = node() else { return };
    let db = Tenant::of(&node, "db", attached_claim(&node, "data")).settled(&node);
    node.driver.inject(Fault::hang(Unstage).once());
    node.delete_pod(&db.pod);
    node.driver.wait_held(Unstage);
    kill_and_forget(&mut node);
    node.driver.kill();

    node.start(&[]);
    assert_eq!(node.wait_finding("orphan-stage")["path"], db.stage.to_str().unwrap());
    assert!(!node.pod_dir(&db.pod).exists() && is_in_use(&node, &db.volume));
    node.driver.restart();
    wait_let_go(&node);
    assert_eq!(db.successes(&node), [Stage, Publish, Unpublish, Unstage]);
}

#[test]
fn a_volume_that_is_bound_outside_the_root_stays_staged_and_in_use() {
    let Some(node) = node() else { return };
    let volume = node.ext4_claim("data");
    node.kube().attachment(&volume.dir, json!({"attached": true}));
    let db = Tenant::of(&node, "db", volume).settled(&node);
    let backup = node.path("backup");
    mount::bind(&db.target, &backup);
    node.delete_pod(&db.pod);

    let finding = node.wait_finding("orphan-stage");
    assert!(finding["message"].as_str().unwrap().contains(backup.to_str().unwrap()), "{finding}");
    assert!(is_mounted(&db.stage) && is_in_use(&node, &db.volume));
    assert_eq!(stagings(&node, &db.volume), [Stage]);
    mount::umount(&backup);
    wait_let_go(&node);
    assert_eq!(stagings(&node, &db.volume), [Stage, Unstage]);
}
