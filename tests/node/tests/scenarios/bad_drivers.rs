//! Drivers that lie, fail late, hang, restart or come late. Only the kernel is believed.

use std::fs;

use mountwarden_test_node::{
    Code, Fault, Method, Method::*, Node, is_mounted, mount, record_of, until,
};

use crate::support::{Tenant, findings_of, serve_a_bystander};

/// A deadline that only a held call misses, even on a loaded machine.
const DEADLINE: [&str; 2] = ["--csi-timeout", "2s"];

fn running(flags: &[&str]) -> Option<Node> {
    let mut node = Node::with_manifests()?;
    node.start(flags);
    Some(node)
}

/// Waits until a method has been called once more than now.
fn wait_retried(node: &Node, method: Method) {
    let calls = node.driver.calls_of(method).len();
    node.driver.wait_ended(method, calls + 1);
}

#[test]
fn a_publish_that_says_ok_without_mounting_leaves_the_pod_unready_and_is_repeated() {
    for lie in [Fault::pretend(Publish), Fault::own_namespace(Publish)] {
        let Some(node) = running(&[]) else { return };
        node.driver.inject(lie);
        let db = Tenant::new(&node, "db");
        let finding = node.wait_finding("missing-mount");
        assert!(finding["advice"].as_str().unwrap().contains("propagation"), "{finding}");
        wait_retried(&node, Publish);
        let status = node.pod_status(&db.pod);
        assert!(status["ready"] == false && status["volumes"][0]["state"] == "pending", "{status}");

        node.driver.clear();
        node.wait_ready(&db.pod);
        assert!(is_mounted(&db.target) && node.findings().is_empty());
    }
}

#[test]
fn a_stage_that_says_ok_without_mounting_leaves_the_pod_unready_and_is_repeated() {
    let Some(node) = running(&[]) else { return };
    node.driver.inject(Fault::pretend(Stage));
    let db = Tenant::new(&node, "db");
    // This driver then refuses to publish, which is all that tells.
    node.wait_reason(&db.pod, "it is not staged");
    wait_retried(&node, Stage);
    assert_eq!(node.pod_status(&db.pod)["ready"], false);

    node.driver.clear();
    node.wait_ready(&db.pod);
    assert_eq!(db.mounts().map(|ids| ids.len()), [1, 1]);
}

#[test]
fn a_bind_of_the_bare_staging_directory_is_undone_and_what_it_got_is_kept() {
    let Some(node) = running(&[]) else { return };
    node.driver.inject(Fault::pretend(Stage).once());
    node.driver.inject(Fault::hang(Publish).once());
    let db = Tenant::new(&node, "db");
    node.driver.wait_held(Publish);
    // As a driver does that binds without looking.
    mount::bind(&db.stage, &db.target);
    fs::write(db.target.join("journal"), "written to the node").unwrap();
    assert_eq!(node.wait_finding("wrong-device")["path"], db.target.to_str().unwrap());
    assert_eq!(node.pod_status(&db.pod)["ready"], false);

    node.driver.release();
    node.wait_ready(&db.pod);
    assert!(is_mounted(&db.stage) && !db.target.join("journal").exists());
    node.delete_pod(&db.pod);
    node.wait_clean();
    assert_eq!(node.rescued(), ["written to the node"]);
}

#[test]
fn an_ok_without_unmounting_keeps_the_record_and_is_repeated() {
    let Some(node) = running(&[]) else { return };
    let db = Tenant::new(&node, "db").settled(&node);
    let lies = [(Unpublish, &db.target), (Unstage, &db.stage)]
        .map(|(method, path)| (method, path, node.driver.inject(Fault::pretend(method))));
    node.delete_pod(&db.pod);
    for (method, path, lie) in lies {
        node.driver.wait_ended(method, 2);
        assert!(is_mounted(path) && record_of(path).is_file(), "{method:?}");
        assert_eq!(node.driver.calls_of(Unstage).is_empty(), method == Unpublish);
        node.driver.lift(lie);
    }
    node.wait_clean();
    db.assert_data_survived(&node);
}

#[test]
fn an_error_after_the_work_is_retried_and_leaks_nothing() {
    let Some(node) = running(&[]) else { return };
    for method in [Stage, Publish, Unpublish, Unstage] {
        node.driver.inject(Fault::error_after(method, Code::Internal).once());
    }
    let db = Tenant::new(&node, "db").settled(&node);
    assert_eq!(db.mounts().map(|ids| ids.len()), [1, 1]);
    node.delete_pod(&db.pod);
    node.wait_clean();
    assert_eq!(db.successes(&node), [Stage, Publish, Unpublish, Unstage]);
    assert_eq!(node.driver.calls().len(), 8);
}

#[test]
fn work_that_was_reported_as_failed_is_undone_when_the_pod_goes() {
    let Some(node) = running(&[]) else { return };
    let tenants = [(Stage, "staged"), (Publish, "published")].map(|(method, name)| {
        let fault = Fault::error_after(method, Code::InvalidArgument);
        node.driver.inject(fault.volume(format!("vol-{name}")));
        Tenant::new(&node, name)
    });
    until("the work is done", || is_mounted(&tenants[0].stage) && is_mounted(&tenants[1].target));
    for tenant in &tenants {
        node.wait_reason(&tenant.pod, "InvalidArgument");
        assert_eq!(node.pod_status(&tenant.pod)["ready"], false);
        node.delete_pod(&tenant.pod);
    }
    node.wait_clean();
    assert_eq!(tenants[0].successes(&node), [Unstage]);
    assert_eq!(tenants[1].successes(&node), [Stage, Unpublish, Unstage]);
}

#[test]
fn each_call_may_finish_after_its_deadline() {
    let Some(node) = running(&DEADLINE) else { return };
    let tenants = [Stage, Publish, Unpublish, Unstage].map(|method| {
        let name = format!("{method:?}").to_lowercase();
        node.driver.inject(Fault::hang(method).volume(format!("vol-{name}")).once());
        (method, Tenant::new(&node, &name))
    });
    let (coming, going) = tenants.split_at(2);
    for (_, tenant) in going {
        node.wait_ready(&tenant.pod);
        node.delete_pod(&tenant.pod);
    }
    for (method, tenant) in &tenants {
        until(&format!("the agent gives up on {method:?}, and calls again"), || {
            let mut calls = node.driver.calls_of(*method).into_iter();
            calls.any(|call| call.request.volume == tenant.volume.handle && call.overlapped)
        });
        assert!(record_of(&tenant.stage).is_file());
    }
    node.driver.release();
    for (_, tenant) in coming {
        node.wait_ready(&tenant.pod);
        assert_eq!(tenant.mounts().map(|ids| ids.len()), [1, 1]);
        node.delete_pod(&tenant.pod);
    }
    node.wait_clean();
}

/// Holds a call until its pod is gone and everything is cleared, and then lets it mount.
fn lands_after_its_undo(method: Method, restarts: bool) {
    let Some(mut node) = running(&DEADLINE) else { return };
    // With staging, this driver would refuse a publish that comes after the unstage.
    if method == Publish {
        node.change_driver(|driver| driver.no_staging());
        node.start(&DEADLINE);
    }
    node.driver.inject(Fault::hang_unlocked(method).once());
    let db = Tenant::new(&node, "db");
    node.driver.wait_held(method);
    if restarts {
        node.kill();
    }
    node.delete_pod(&db.pod);
    if restarts {
        node.start(&DEADLINE);
    }
    node.wait_clean();

    let undo = if method == Stage { Unstage } else { Unpublish };
    let undone = node.driver.calls_of(undo).len();
    node.driver.release();
    assert_eq!(node.driver.calls_of(method)[0].code, Some(Code::Ok), "the late call mounts");
    node.driver.wait_ended(undo, undone + 1);
    node.wait_clean();
}

#[test]
fn a_stage_that_lands_after_its_unstage_is_undone_again() {
    lands_after_its_undo(Stage, false);
}

#[test]
fn a_publish_that_lands_after_its_unpublish_is_undone_again() {
    lands_after_its_undo(Publish, false);
}

#[test]
fn a_dead_agents_call_that_lands_after_its_heir_has_cleared_up_is_undone_again() {
    lands_after_its_undo(Stage, true);
    lands_after_its_undo(Publish, true);
}

#[test]
fn a_teardown_call_that_lands_on_a_volume_set_up_anew_is_mended() {
    let Some(node) = running(&DEADLINE) else { return };
    let old = Tenant::new(&node, "db").settled(&node);
    node.driver.inject(Fault::hang_unlocked(Unstage).once());
    node.delete_pod(&old.pod);
    node.driver.wait_held(Unstage);
    let new = Tenant::of(&node, "db", old.volume);
    node.wait_ready(&new.pod);

    let staged = node.driver.calls_of(Stage).len();
    node.driver.release();
    node.driver.wait_ended(Stage, staged + 1);
    node.wait_ready(&new.pod);
    assert!(is_mounted(&new.stage));
    new.assert_has_data();
}

#[test]
fn a_call_that_finishes_after_the_agent_died_is_kept_or_undone_as_the_pod_needs() {
    let Some(mut node) = running(&[]) else { return };
    let mut tenants = Vec::new();
    for method in [Stage, Publish] {
        for stays in [true, false] {
            let name = format!("{method:?}-{stays}").to_lowercase();
            node.driver.inject(Fault::hang(method).volume(format!("vol-{name}")));
            tenants.push((Tenant::new(&node, &name), stays));
        }
    }
    until("all four hang", || node.driver.calls().iter().filter(|call| call.held).count() == 4);
    node.kill();
    node.driver.release();
    tenants.iter().filter(|(_, stays)| !stays).for_each(|(gone, _)| node.delete_pod(&gone.pod));
    assert!(tenants.iter().all(|(tenant, _)| is_mounted(&tenant.stage)));

    node.start(&[]);
    for (tenant, stays) in &tenants {
        if *stays {
            node.wait_ready(&tenant.pod);
            assert_eq!(tenant.mounts().map(|ids| ids.len()), [1, 1]);
            assert!(!tenant.successes(&node).contains(&Unpublish));
            node.delete_pod(&tenant.pod);
        }
    }
    node.wait_clean();
}

#[test]
fn calls_that_hang_delay_no_other_volume() {
    let Some(node) = running(&["--csi-timeout", "1h", "--grace", "100ms"]) else { return };
    // More than the agent has workers of any kind.
    let hung = Vec::from_iter((0..20).map(|index| {
        node.driver.inject(Fault::hang(Stage).volume(format!("vol-hung-{index}")));
        Tenant::new(&node, &format!("hung-{index}"))
    }));
    until("they all hang", || node.driver.calls().iter().filter(|call| call.held).count() == 20);

    let db = Tenant::new(&node, "db").settled(&node);
    node.delete_pod(&db.pod);
    until("its volume is unstaged", || !db.stage.exists());
    let stuck = findings_of(&node, "stuck-volume");
    let names_the_step = |message: &str| message.contains("NodeStageVolume");
    assert_eq!(stuck.iter().filter(|f| names_the_step(f["message"].as_str().unwrap())).count(), 20);

    node.driver.release();
    hung.iter().for_each(|tenant| node.wait_ready(&tenant.pod));
    assert!(node.driver.calls().iter().all(|call| !call.overlapped));
}

#[test]
fn a_driver_may_die_in_any_call_and_restart() {
    let Some(mut node) = running(&[]) else { return };
    let steady = Tenant::new(&node, "steady").settled(&node);
    let mounts = steady.mounts();
    for method in [Stage, Publish, Unpublish, Unstage] {
        node.driver.inject(Fault::hang_after(method).volume("vol-db").once());
    }
    let db = Tenant::new(&node, "db");
    for method in [Stage, Publish, Unpublish, Unstage] {
        if method == Unpublish {
            node.wait_ready(&db.pod);
            node.delete_pod(&db.pod);
        }
        node.driver.wait_held(method);
        node.driver.restart();
    }
    until("its volume is gone", || !db.stage.parent().unwrap().exists());
    assert_eq!(db.successes(&node), [Stage, Publish, Unpublish, Unstage]);
    assert_eq!((steady.successes(&node), steady.mounts()), (vec![Stage, Publish], mounts));
}

#[test]
fn work_waits_for_a_driver_that_is_away_and_pods_keep_their_volumes() {
    let Some(mut node) = running(&[]) else { return };
    let [steady, old] = ["steady", "old"].map(|name| Tenant::new(&node, name).settled(&node));
    node.driver.stop();
    node.wait_status("the driver is gone", |status| status["drivers"][0].is_null());
    let new = Tenant::new(&node, "new");
    node.delete_pod(&old.pod);
    node.wait_finding("orphan-mount");
    node.wait_reason(&new.pod, "is not registered");
    assert_eq!(findings_of(&node, "driver-missing").len(), 1);
    assert_eq!(node.pod_status(&steady.pod)["ready"], true);

    node.driver.restart();
    node.wait_ready(&new.pod);
    node.wait_released(&old.pod);
    serve_a_bystander(&node);
    assert_eq!(steady.successes(&node), [Stage, Publish]);
    until("no finding is left", || node.findings().is_empty());
}
