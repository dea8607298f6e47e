//! A root, a socket or a Node that is somebody else's. The kubelets here are mocks.

use std::{
    fs,
    os::unix::{fs::symlink, net::UnixListener},
    process::Command,
};

use mountwarden_test_node::{Identity, Node, Process, Sandbox, json, mount, until, write_file};
use mountwarden_test_rig::tools;

use crate::{Tenant, assert_refuses, assert_stops, contents};

/// A stopped agent, and a pod that it would release if it ran.
fn with_an_orphan(mut node: Node) -> (Node, Tenant) {
    node.start(&[]);
    let tenant = Tenant::move_in(&node, "db");
    assert!(node.stop().success());
    node.delete_pod(&tenant.pod);
    (node, tenant)
}

fn assert_releases(node: &mut Node, orphan: &Tenant, flags: &[&str]) {
    orphan.assert_undisturbed(node);
    node.start(flags);
    node.wait_clean();
    orphan.assert_data_survives(node);
}

#[test]
fn a_second_manager_is_refused_by_whichever_path_it_comes_to_the_root() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let tenant = Tenant::move_in(&node, "db");
    let (link, bind) = (node.path("link"), node.path("bind"));
    symlink(&node.root, &link).unwrap();
    mount::bind(&node.root, &bind);
    fs::create_dir(node.path("none")).unwrap();

    for root in [&node.root, &link, &bind] {
        let mut second = node.run_command(&["--adopt"]);
        second.arg("--root-dir").arg(root).arg("--manifests").arg(node.path("none"));
        second.arg("--socket").arg(node.path("second.sock"));
        let words = ["another mountwarden already manages", root.to_str().unwrap()];
        assert_refuses(&node, &mut second, &words);
    }
    Tenant::move_in(&node, "next");
    tenant.assert_undisturbed(&node);
}

#[test]
fn a_second_agent_leaves_the_first_its_socket() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let (tenant, socket) = (Tenant::move_in(&node, "db"), node.socket());

    assert_refuses(&node, &mut node.run_command(&[]), &["another"]);
    for mode in ["observe", "manage"] {
        let mut second = node.run_command(&["--mode", mode]);
        second.arg("--root-dir").arg(node.path("other"));
        assert_refuses(&node, &mut second, &["another agent listens", socket.to_str().unwrap()]);
    }
    assert!(!node.path("other").exists(), "a refused agent made its root");
    Tenant::move_in(&node, "next");
    tenant.assert_undisturbed(&node);
}

#[test]
fn a_file_in_the_socket_s_place_is_kept() {
    let Some(node) = Node::with_manifests() else { return };
    write_file(node.socket(), "notes");
    let mut agent = node.run_command(&["--mode", "observe"]);
    assert_refuses(&node, &mut agent, &["--socket", "a file is in the way"]);
    assert_eq!(fs::read_to_string(node.socket()).unwrap(), "notes");
}

fn kubelet_socket(node: &Node) -> UnixListener {
    fs::create_dir_all(node.root.join("pod-resources")).unwrap();
    UnixListener::bind(node.root.join("pod-resources/kubelet.sock")).unwrap()
}

/// A shell that does nothing, under kubelet's name and with these arguments.
fn kubelet_process(node: &Node, args: &[&str]) -> Process {
    let program = node.path("kubelet");
    if !program.exists() {
        symlink(tools::find("sh").unwrap(), &program).unwrap();
    }
    let mut shell = Command::new(program);
    shell.args(["-c", "echo up; kill -STOP $$"]).args(args).current_dir(node.path(""));
    let _ = fs::remove_file(node.path("kubelet.log"));
    let process = Process::spawn(&mut shell, &node.path("kubelet.log"));
    until("the mock kubelet runs", || process.log().contains("up"));
    process
}

#[test]
fn a_root_with_a_live_kubelet_socket_is_refused_and_one_with_a_dead_one_is_not() {
    let Some((mut node, orphan)) = Node::with_manifests().map(with_an_orphan) else { return };
    let socket = kubelet_socket(&node);
    let words = ["belongs to a running kubelet", "kubelet.sock", "--mode observe"];
    for flags in [&[][..], &["--adopt"]] {
        assert_refuses(&node, &mut node.run_command(flags), &words);
    }
    node.start(&["--mode", "observe"]);
    drop(socket);
    assert_releases(&mut node, &orphan, &[]);
}

#[test]
fn a_kubelet_process_bars_its_own_root_and_no_other() {
    let Some((mut node, orphan)) = Node::with_manifests().map(with_an_orphan) else { return };
    symlink(&node.root, node.path("link")).unwrap();
    let root = node.root.to_str().unwrap();
    for args in [&["--root-dir", root][..], &[&format!("--root-dir={root}/")], &["--root-dir=link"]]
    {
        let kubelet = kubelet_process(&node, args);
        let words = ["belongs to a running kubelet", &format!("process {}", kubelet.pid())];
        assert_refuses(&node, &mut node.run_command(&["--adopt"]), &words);
    }
    let _elsewhere = kubelet_process(&node, &["--root-dir=manifests"]);
    assert_releases(&mut node, &orphan, &[]);
}

#[test]
fn the_agent_gives_way_to_a_kubelet_that_starts_later() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let tenant = Tenant::move_in(&node, "db");
    let (_socket, before) = (kubelet_socket(&node), contents(&node.root));
    assert_stops(node.agent(), &["belongs to a running kubelet", "--mode observe"], || {});
    assert_eq!(contents(&node.root), before);
    tenant.assert_undisturbed(&node);
}

/// Each call renews the Node's Lease, by a clock that is years behind.
fn renewer(kube: &Sandbox) -> impl FnMut() {
    let mut renewals = 0;
    move || {
        renewals += 1;
        let time = format!("2020-01-01T00:00:00.{renewals:06}Z");
        let spec = json!({"holderIdentity": "rival", "leaseDurationSeconds": 4, "renewTime": time});
        kube.apply(json!({"kind": "Lease", "metadata": {"name": kube.node()}, "spec": spec}));
    }
}

fn a_node_is_refused_while_its_lease_is_renewed(away_at_start: bool) {
    let Some((mut node, orphan)) = Node::with_cluster().map(with_an_orphan) else { return };
    let volume = node.claim("new");
    let new = node.run_pod("new", &[&volume]);
    let (kube, before) = (node.kube(), contents(&node.root));
    let writes = || kube.proxy().requests().iter().filter(|it| it.method != "GET").count();
    let (written, mut renew) = (writes(), renewer(kube));
    renew();
    if away_at_start {
        kube.proxy().outage();
    }
    let mut agent = Process::spawn(&mut node.run_command(&[]), &node.path("refused.log"));
    if away_at_start {
        until("the agent says what it waits for", || {
            node.cli(&["status"]).stdout.contains("pods wait for the Node's Lease")
        });
        renew();
        kube.proxy().clear();
    }
    let words = ["belongs to a running kubelet", kube.node(), "\"rival\"", "--mode observe"];
    assert_stops(&mut agent, &words, renew);
    assert_eq!((contents(&node.root), writes()), (before, written));
    assert_eq!(node.driver.successes(&volume.handle), []);

    // Nobody renews it any more.
    node.delete_pod(&new);
    assert_releases(&mut node, &orphan, &[]);
}

#[test]
fn a_node_whose_lease_is_being_renewed_is_refused_until_that_runs_out() {
    a_node_is_refused_while_its_lease_is_renewed(false);
}

#[test]
fn a_live_lease_is_found_even_if_the_api_server_was_away_at_the_start() {
    a_node_is_refused_while_its_lease_is_renewed(true);
}

#[test]
fn a_root_with_another_manager_s_pods_is_taken_only_with_adopt() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.start(&[]);
    let stayer = Tenant::move_in(&node, "stayer");
    let (mut node, orphan) = with_an_orphan(node);
    fs::remove_file(node.root.join(".mountwarden")).unwrap();
    let words = [node.root.to_str().unwrap(), "did not set up", "--adopt"];
    assert_refuses(&node, &mut node.run_command(&[]), &words);

    node.start(&["--adopt"]);
    until("the pod that is gone is released", || !node.pod_dir(&orphan.pod).exists());
    orphan.assert_data_survives(&node);
    // Once is enough.
    node.start(&[]);
    node.wait_ready(&stayer.pod);
    stayer.assert_undisturbed(&node);
}

#[test]
fn a_root_of_a_later_release_is_refused() {
    let Some((node, orphan)) = Node::with_manifests().map(with_an_orphan) else { return };
    for marker in ["{\"version\":2}", "\u{feff}{ \"version\": 2, \"more\": 0 }\r\n"] {
        write_file(node.root.join(".mountwarden"), marker);
        let words = [".mountwarden", "format 2", "later"];
        assert_refuses(&node, &mut node.run_command(&["--adopt"]), &words);
    }
    orphan.assert_undisturbed(&node);
}

#[test]
fn a_mistyped_node_name_releases_nothing() {
    let Some(mut node) = Node::with_cluster() else { return };
    node.start(&[]);
    let tenant = Tenant::move_in(&node, "db");
    node.kubeconfig = Some(node.kube().kubeconfig(&Identity::Admin));
    let typo = format!("{}x", node.name());

    // That Node's list of pods is complete, and empty.
    node.start(&["--node-name", &typo, "--grace", "0"]);
    node.wait_status("a finding names the records' node, and the way out", |status| {
        let findings = status["findings"].to_string();
        let quoted = format!("{}\\\"", node.name());
        [&quoted, "--node-name", "--adopt"].iter().all(|word| findings.contains(word))
    });
    tenant.assert_undisturbed(&node);

    // The node really was renamed, and its pods are gone.
    node.start(&["--node-name", &typo, "--adopt"]);
    node.wait_clean();
    node.start(&[]);
    node.wait_ready(&tenant.pod);
    tenant.assert_data_survives(&node);
}
