//! Pods from an API server that fails.

use std::time::Duration;

use mountwarden_core::{Life, Resolution, Update};
use mountwarden_test_cluster::{Fault, Identity, Rule, sandbox};
use mountwarden_test_rig::until;

use crate::{
    harness::{Agent, DRIVER, options},
    pods::settle,
};

#[test]
fn a_claim_or_volume_that_cannot_be_read_is_unknown_until_it_can() {
    let faults = [
        (Fault::Status(500), "said 500"),
        (Fault::Status(403), "said 403"),
        (Fault::Status(429), "said 429"),
        (Fault::Reset, "unreachable"),
    ];
    let Some(kube) = sandbox() else { return };
    kube.bound_claim("data", DRIVER, "vol-1");
    kube.create(kube.pod("db", &["data"]));
    for (fault, why) in faults {
        for object in ["persistentvolumeclaims/", "persistentvolumes/"] {
            kube.proxy().add(Rule::new(fault).path(object));
            let agent = Agent::on(&kube);
            agent.await_complete();
            agent.await_unknown("db", why);
            kube.proxy().clear();
            agent.await_csi("db");
            let mut history = agent.history("db").into_iter().flat_map(|pod| pod.volumes);
            assert!(!history.any(|volume| matches!(volume.resolution, Resolution::Blocked(_))));
        }
    }
}

#[test]
fn claims_that_hang_delay_neither_the_list_nor_another_pod() {
    let Some(kube) = sandbox() else { return };
    let stuck = Vec::from_iter((0..20).map(|index| format!("stuck-{index}")));
    kube.create(kube.pod("a-stuck", &Vec::from_iter(stuck.iter().map(String::as_str))));
    kube.bound_claim("data", DRIVER, "vol-1");
    kube.proxy().add(Rule::new(Fault::Hang).path("claims/stuck-"));
    let agent = Agent::on(&kube);
    agent.await_complete();
    until("the reads to hang", || kube.proxy().count("GET", "claims/stuck-") >= 16);
    kube.create(kube.pod("db", &["data"]));
    agent.await_csi("db");
    assert_eq!(agent.history("a-stuck").len(), 1, "no stuck read had ended by then");
    agent.await_unknown("a-stuck", "no answer");
}

#[test]
fn a_pod_that_terminates_while_it_waits_is_polled_for_no_more() {
    let Some(kube) = sandbox() else { return };
    kube.create(kube.pod("db", &["absent"]));
    let agent = Agent::on(&kube);
    agent.await_blocked("db", "does not exist");
    kube.delete("Pod", "db");
    agent.await_pod("db", |pod| pod.life == Life::Terminating);
    settle(&kube, &agent);
    let reads = kube.proxy().count("GET", "claims/absent");
    kube.create(kube.pod("clock", &["other"]));
    until("some seconds to pass", || kube.proxy().count("GET", "claims/other") > 6);
    assert_eq!(kube.proxy().count("GET", "claims/absent"), reads);
}

#[test]
fn it_starts_with_no_api_server_and_completes_only_with_one() {
    let Some(kube) = sandbox() else { return };
    kube.create(kube.pod("db", &[]));
    kube.proxy().outage();
    let agent = Agent::on(&kube);
    agent.await_problem("can't read Pods: the API server is unreachable");
    assert!(agent.run(agent.source.kubelet_lease()).is_err());
    assert_eq!(agent.updates(), []);
    kube.proxy().clear();
    agent.await_complete();
    assert!(agent.pods().contains_key("db"));
    agent.await_no_problems();
}

#[test]
fn an_answer_that_is_no_list_is_not_an_empty_one() {
    let Some(kube) = sandbox() else { return };
    kube.proxy().add(Rule::new(Fault::Status(200)).path("/pods"));
    let agent = Agent::on(&kube);
    agent.await_problem("can't read Pods");
    assert!(agent.list().is_err());
}

#[test]
fn a_cut_watch_resumes_with_no_new_list() {
    let Some(kube) = sandbox() else { return };
    let agent = Agent::on(&kube);
    agent.await_complete();
    for _ in 0..3 {
        settle(&kube, &agent);
        kube.proxy().cut_watches();
    }
    settle(&kube, &agent);
    let lists = kube.proxy().requests().into_iter().filter(|request| !request.is_watch());
    assert_eq!(lists.filter(|request| request.path.ends_with("/pods")).count(), 1);
}

#[test]
fn a_watch_that_goes_silent_is_resumed_and_misses_nothing() {
    let Some(kube) = sandbox() else { return };
    let mut options = options(&kube, &Identity::Node);
    options.watch_silence = Duration::from_secs(2);
    let agent = Agent::start(options);
    kube.create(kube.pod("goes", &[]));
    agent.await_pod("goes", |_| true);
    settle(&kube, &agent);
    kube.proxy().mute_watches();
    kube.force_delete("Pod", "goes");
    kube.create(kube.pod("comes", &[]));
    agent.await_gone("goes");
    agent.await_pod("comes", |_| true);
    let lists = kube.proxy().requests().into_iter().filter(|request| !request.is_watch());
    assert_eq!(lists.filter(|request| request.path.ends_with("/pods")).count(), 1);
}

#[test]
fn an_expired_watch_is_mended_by_a_list_that_shows_who_went() {
    let Some(kube) = sandbox() else { return };
    kube.bound_claim("data", DRIVER, "vol-1");
    for name in ["stays", "goes", "reborn"] {
        kube.create(kube.pod(name, &["data"]));
    }
    let agent = Agent::on(&kube);
    agent.await_csi("stays");
    let (old, sent) = (agent.await_pod("reborn", |_| true), agent.history("stays").len());
    agent.await_complete();

    kube.proxy().add(Rule::new(Fault::Status(410)).path("watch=true"));
    kube.proxy().cut_watches();
    kube.force_delete("Pod", "goes");
    kube.force_delete("Pod", "reborn");
    kube.create(kube.pod("reborn", &["data"]));
    until("both to go", || agent.departures() == 2);
    assert!(agent.updates().contains(&Update::PodGone(old.info.uid.clone())));
    agent.await_pod("reborn", |new| new.info.uid != old.info.uid);
    assert_eq!(agent.history("stays").len(), sent);
}

#[test]
fn an_outage_takes_no_pod_away_and_leaves_only_an_observers_list_incomplete() {
    let Some(kube) = sandbox() else { return };
    kube.create(kube.pod("db", &[]));
    let mut observing = options(&kube, &Identity::Node);
    observing.write_status = false;
    let (manager, observer) = (Agent::on(&kube), Agent::start(observing));
    manager.await_complete();
    observer.await_complete();

    kube.proxy().outage();
    observer.await_incomplete("unreachable");
    manager.await_problem("Pods");
    kube.create(kube.pod("meanwhile", &[]));
    kube.proxy().clear();
    for agent in [&manager, &observer] {
        agent.await_pod("meanwhile", |_| true);
        agent.await_complete();
        agent.await_no_problems();
        assert_eq!(agent.departures(), 0);
    }
    assert!(!manager.updates().iter().any(|update| matches!(update, Update::Incomplete(_))));
}

#[test]
fn an_outage_is_logged_when_it_begins_and_ends_and_not_for_each_request() {
    let Some(kube) = sandbox() else { return };
    let claims = Vec::from_iter((0..20).map(|index| format!("claim-{index}")));
    kube.create(kube.pod("db", &Vec::from_iter(claims.iter().map(String::as_str))));
    let agent = Agent::on(&kube);
    agent.await_complete();
    settle(&kube, &agent);
    kube.proxy().add(Rule::new(Fault::Status(500)).times(20));
    kube.proxy().outage();
    agent.await_problem("Pods");
    until("many failures", || {
        kube.proxy().requests().iter().filter(|r| r.fault.is_some()).count() > 60
    });
    kube.proxy().clear();
    agent.await_no_problems();
    until("the end to be logged", || agent.log().iter().any(|line| line.contains("no longer")));
    assert!(agent.log().len() <= 4, "{:#?}", agent.log());
}
