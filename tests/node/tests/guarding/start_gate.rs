//! The start gate, asked over NRI as a container runtime asks it.

use std::{fs, path::Path};

use mountwarden_test_node::{
    Node, Pod, Runtime, container_request as request, free_address, is_mounted, json, metrics,
    mount, until, write_file,
};

use crate::support::{gated, subpath};

#[track_caller]
fn refusal(runtime: &mut Runtime, pod: &Pod, source: &Path) -> String {
    runtime.create(&request(pod, &[source])).expect_err("the container was allowed")
}

#[test]
fn each_answer_follows_the_unmount_or_mount_just_before_it() {
    for events in ["ebpf", "mountinfo"] {
        let Some(mut node) = Node::with_manifests() else { return };
        let (data, address) = (node.claim("data"), free_address());
        let db = node.lay_out_db(&data);
        let (target, stage) = (node.target(&db, &data), node.stage(&data));
        let mut runtime =
            gated(&mut node, "observe", &["--mount-events", events, "--http-addr", &address]);
        for _ in 0..100 {
            mount::umount(&target);
            refusal(&mut runtime, &db, &target);
            mount::bind(&stage, &target);
            assert_eq!(runtime.create(&request(&db, &[&target])), Ok(()));
        }

        mount::umount(&target);
        let text = refusal(&mut runtime, &db, &target);
        let cause = r#"volume "data" (pv-data, claim default/data) at /mnt/0 is not mounted"#;
        assert!(text.contains(cause) && text.contains("kubelet will try again"), "{text}");
        node.wait_kinds(&["missing-mount", "unsafe-start"]);
        assert_eq!(
            node.wait_mention("unsafe-start", "container main was refused")["pod"]["name"],
            "db"
        );
        let event = node.wait_event_of(&["--kind", "decision", "--failed"]);
        assert_eq!(
            (&event["call"], &event["pod"]["name"]),
            (&json!("CreateContainer"), &json!("db"))
        );
        assert!(metrics(&address).contains(r#"start_gate_decisions_total{result="refused"} 101"#));
        mount::bind(&stage, &target);
        node.wait_kinds(&[]);
    }
}

#[test]
fn a_bind_of_the_bare_stage_and_a_dead_mount_are_refused_with_their_subpaths() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (target, stage, part) =
        (node.target(&db, &data), node.stage(&data), subpath(&node, &db, &data, 0));
    let mut runtime = gated(&mut node, "observe", &[]);
    [&target, &stage].into_iter().for_each(|path| mount::umount(path));
    mount::bind(&stage, &target);
    mount::bind(&target.join("part"), &part);
    for source in [&target, &part] {
        assert!(refusal(&mut runtime, &db, source).contains("bare staging directory"));
    }

    [&part, &target].into_iter().for_each(|path| mount::umount(path));
    let mut daemon = node.fuse(&target);
    mount::bind(&target, &part);
    assert!(refusal(&mut runtime, &db, &target).contains("is the wrong one"));
    // To an agent that has seen no other mount there, this one is the volume.
    let mut runtime = gated(&mut node, "observe", &[]);
    assert_eq!(runtime.create(&request(&db, &[&target, &part])), Ok(()));
    daemon.kill();
    node.wait_finding("dead-mount");
    for source in [&target, &part] {
        assert!(refusal(&mut runtime, &db, source).contains("is dead"));
    }
}

#[test]
fn the_other_plugins_mounts_are_judged_and_what_is_no_mount_by_design_is_allowed() {
    let Some(mut node) = Node::with_manifests() else { return };
    let (data, mut pod) = (node.claim("data"), node.pod("all", &[]));
    pod["spec"]["volumes"] = json!([{"name": "memory", "emptyDir": {"medium": "Memory"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "memory", "mountPath": "/m"}]);
    let (other, pod) = (node.lay_out_db(&data), node.create_pod(pod));
    mount::umount(&node.target(&other, &data));
    let mut runtime = gated(&mut node, "observe", &[]);
    let dir = |name: &str| {
        let path = node.pod_dir(&pod).join(name.replace('~', "volumes/kubernetes.io~"));
        fs::create_dir_all(&path).map(|()| path).unwrap()
    };
    for name in ["~nfs/a", "~iscsi/b", "~fc/c", "~local-volume/d", "~secret/e", "~empty-dir/memory"]
    {
        let path = dir(name);
        assert!(refusal(&mut runtime, &pod, &path).contains("is not mounted"), "{name}");
        mount::tmpfs(&path);
        assert_eq!(runtime.create(&request(&pod, &[&path])), Ok(()), "{name}");
    }

    let (settings, part) = (dir("~configmap/settings"), dir("volume-subpaths/settings/main/0"));
    mount::bind(&settings.join("part"), &part);
    let link = dir("~csi/link").join("mount");
    std::os::unix::fs::symlink(node.path("elsewhere"), &link).unwrap();
    let own = [settings, part, link, dir("~empty-dir/scratch"), dir("containers/main")];
    let host_paths = [node.root.join("pods"), node.stage(&data), node.target(&other, &data)];
    for path in own.iter().chain(&host_paths) {
        assert_eq!(runtime.create(&request(&pod, &[path])), Ok(()), "{path:?}");
    }
    assert_eq!(node.status()["startGate"]["doubted"], 0);
}

#[test]
fn pods_that_opt_out_the_agents_own_and_requests_that_leave_doubt_are_allowed_and_counted() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let target = node.target(&db, &data);
    mount::umount(&target);
    let mut runtime = gated(&mut node, "observe", &[]);
    for key in ["mountwarden/start-gate", "mountwarden/repair", "app.kubernetes.io/name"] {
        let mut request = request(&db, &[&target]);
        let sandbox = request.pod.as_mut().unwrap();
        match key.starts_with("app") {
            true => sandbox.labels.insert(key.into(), "mountwarden".into()),
            false => sandbox.annotations.insert(key.into(), "false".into()),
        };
        assert_eq!(runtime.create(&request), Ok(()), "{key}");
    }
    let unknown = Pod::gone(1);
    assert_eq!(runtime.create(&request(&unknown, &[&node.target(&unknown, &data)])), Ok(()));
    assert!(runtime.call("CreateContainer", vec![0xff; 9]).is_ok());
    let other_root = Path::new("/var/lib/k0s").join(target.strip_prefix(&node.root).unwrap());
    assert_eq!(runtime.create(&request(&db, &[&other_root])), Ok(()));
    assert!(runtime.call("StartContainer", Vec::new()).is_err());
    let gate = node.status()["startGate"].take();
    assert_eq!([&gate["exempt"], &gate["doubted"], &gate["refused"]], [3, 3, 0]);

    // The runtime's copy of the annotations is as old as the sandbox.
    refusal(&mut runtime, &db, &target);
    let metadata = json!({"name": "db", "annotations": {"mountwarden/start-gate": "false"}});
    node.apply(json!({"kind": "Pod", "metadata": metadata}));
    until("the annotation lets it start", || runtime.create(&request(&db, &[&target])).is_ok());
    node.wait_kinds(&["missing-mount"]);

    drop(runtime);
    let name = node.driver.name().to_owned();
    let metadata = json!({"name": "db", "annotations": {"mountwarden/start-gate": "true"}});
    node.apply(json!({"kind": "Pod", "metadata": metadata}));
    let mut runtime = gated(&mut node, "observe", &["--no-mount-driver", &name]);
    assert_eq!(runtime.create(&request(&db, &[&target])), Ok(()));
}

#[test]
fn warn_only_reports_and_a_container_that_started_unjudged_is_audited_when_the_runtime_is_back() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let [db, web] = node.lay_out([node.pod("db", &[&data]), node.pod("web", &[&data])]);
    let (socket, targets) = (node.path("nri.sock"), [&db, &web].map(|pod| node.target(pod, &data)));
    targets.iter().for_each(|target| mount::umount(target));
    node.guard("observe", &["--start-gate", "warn", "--nri-socket", socket.to_str().unwrap()]);
    let is_blind = |status: &serde_json::Value| {
        status["blindSpots"].to_string().contains("without the start gate")
    };
    node.wait_status("it misses the runtime", is_blind);

    let mut runtime = Runtime::start(&socket, &[]);
    assert_eq!(runtime.create(&request(&db, &[&targets[0]])), Ok(()));
    assert_eq!(node.wait_mention("unsafe-start", "only warns")["severity"], "critical");
    assert!(!is_blind(&node.status()));
    drop(runtime);
    node.wait_status("it misses the runtime again", is_blind);

    let container = node.container_with(&web, &data);
    let mut existing = request(&web, &[&targets[1]]);
    let described = existing.container.as_mut().unwrap();
    (described.pid, described.mounts[0].destination) = (container.pid(), "/mnt/data".into());
    let _runtime = Runtime::start(&socket, &[request(&db, &[]), existing]);
    assert_eq!(node.wait_mention("unsafe-start", "was started while")["pod"]["name"], "web");
}

#[test]
fn a_refusal_has_the_volume_back_at_once_also_from_a_bare_subpath_or_a_bare_stage() {
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (target, stage, part) =
        (node.target(&db, &data), node.stage(&data), subpath(&node, &db, &data, 0));
    write_file(target.join("part/table"), "rows");
    node.set_running(&db, false);
    // The pod's sandbox outlives its containers.
    let events = node.cgroup_root().join(format!("kubepods/pod{}/cgroup.events", db.uid));
    write_file(&events, "populated 1\n");
    let mut runtime = gated(
        &mut node,
        "repair",
        &["--allow", "republish", "--grace", "1h", "--heal-after", "1h"],
    );
    let has_data = || target.join("part/table").exists();

    // kubelet makes the subPath's directory wherever the volume's path leads.
    mount::umount(&target);
    mount::bind(&target.join("part"), &part);
    assert!(refusal(&mut runtime, &db, &part).contains("`republish` is bringing"));
    until("the volume is back", has_data);
    mount::umount(&part);
    mount::bind(&target.join("part"), &part);
    assert_eq!(runtime.create(&request(&db, &[&part])), Ok(()));
    node.wait_kinds(&[]);

    [&part, &target, &stage].into_iter().for_each(|path| mount::umount(path));
    assert_eq!(fs::read_dir(&target).unwrap().count(), 0, "a directory would block the teardown");
    mount::bind(&stage, &target);
    node.wait_mention("wrong-device", "still run");
    refusal(&mut runtime, &db, &target);
    until("the volume is back", has_data);
    assert!(is_mounted(&stage) && mount::ids(&target).len() == 1);
}

#[test]
fn faults_that_spread_make_the_agent_suspect_itself_and_refuse_only_what_it_saw_go() {
    let Some(mut node) = Node::with_manifests() else { return };
    let mut runtime = gated(&mut node, "observe", &[]);
    let path = |pod: &Pod| node.pod_dir(pod).join("volumes/kubernetes.io~nfs/data");
    let pods = Vec::from_iter((1..=12).map(Pod::gone));
    pods.iter().for_each(|pod| fs::create_dir_all(path(pod)).unwrap());
    let answers = pods.iter().map(|pod| runtime.create(&request(pod, &[&path(pod)])));
    assert_eq!(answers.filter(Result::is_err).count(), 9);
    assert!(node.status()["problems"].to_string().contains("suspects the agent's own view"));
    until("the log says so", || node.log().contains("ERROR the start gate has found fault"));

    mount::tmpfs(&path(&pods[0]));
    assert_eq!(runtime.create(&request(&pods[0], &[&path(&pods[0])])), Ok(()));
    mount::umount(&path(&pods[0]));
    refusal(&mut runtime, &pods[0], &path(&pods[0]));
}

#[test]
fn a_main_loop_that_is_stuck_does_not_keep_the_gate_from_answering() {
    use nix::{
        sys::{ptrace, wait::waitpid},
        unistd::Pid,
    };
    let Some(mut node) = Node::with_manifests() else { return };
    let data = node.claim("data");
    let db = node.lay_out_db(&data);
    let (target, mut runtime) = (node.target(&db, &data), gated(&mut node, "observe", &[]));
    assert_eq!(runtime.create(&request(&db, &[&target])), Ok(()));
    node.wait_ready(&db);
    let main_thread = Pid::from_raw(node.agent().pid().try_into().unwrap());
    ptrace::seize(main_thread, ptrace::Options::empty())
        .and_then(|()| ptrace::interrupt(main_thread))
        .unwrap();
    waitpid(main_thread, None).unwrap();

    assert_eq!(runtime.create(&request(&db, &[&target])), Ok(()));
    mount::umount(&target);
    assert!(refusal(&mut runtime, &db, &target).contains("is not mounted"));
    ptrace::detach(main_thread, None).unwrap();
    node.wait_finding("unsafe-start");
    assert_eq!(node.status()["startGate"]["doubted"], 1);
}

#[test]
fn doctor_checks_the_runtimes_socket_only_where_the_gate_is_on() {
    let Some(node) = Node::with_manifests() else { return };
    let socket = node.path("nri.sock");
    let verdict = |mode| {
        let mut doctor = mountwarden_test_node::mountwarden();
        doctor.args(["doctor", "-o", "json", "--mount-events", "mountinfo", "--start-gate", mode]);
        doctor.arg("--nri-socket").arg(&socket).arg("--manifests").arg(node.manifests());
        let output = doctor
            .arg("--root-dir")
            .arg(&node.root)
            .arg("--state-dir")
            .arg(node.state_dir())
            .output();
        let report: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        let mut checks = report["checks"].as_array().unwrap().iter();
        checks.find(|it| it["name"] == "start-gate").map(|it| it["status"].clone())
    };
    assert_eq!([verdict("off"), verdict("refuse")], [None, Some(json!("failed"))]);
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_eq!(verdict("warn"), Some(json!("ok")));
}
