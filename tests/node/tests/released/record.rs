//! Has this build write the samples that `stored` opens. A release runs it once.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use mountwarden_test_node::{
    Code, Fault, Method, Node, Outcome, Pod, Process, is_mounted, json, mount, mountwarden, tree,
    until,
};
use mountwarden_test_rig::binary;
use nix::{
    mount::{MntFlags, MsFlags, umount2},
    sched::{CloneFlags, unshare},
    unistd::{chdir, pivot_root},
};

use crate::support::{VAR_LIB, node_in_var_lib, recording, tar};

/// Starts the agent on a root filesystem of its own, so that its mount table names nothing of the
/// machine. It shares `/var/lib` with the test.
fn start(node: &Node, flags: &str) -> Process {
    let (top, program) = (node.path("rootfs"), binary("mountwarden"));
    let libraries = Outcome::of(Command::new("ldd").arg(&program)).stdout;
    let mut command = Command::new("/mountwarden");
    command.env_clear().arg("run").args(flags.split(' '));
    command.args(["--node-name=node", "--mount-events=ebpf", "--state-dir=/var/lib/state"]);
    command.args(["--manifests=/var/lib/manifests", "--cgroup-root=/var/lib/cgroup"]);
    command.arg("--socket=/var/lib/agent.sock");
    let scratch = node.path("");
    let enter = move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount::change(&scratch, MsFlags::MS_PRIVATE);
        mount::tmpfs(&top);
        let inside = |path: &str| top.join(path.trim_start_matches('/'));
        fs::copy(program, inside("/mountwarden")).unwrap();
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            fs::create_dir_all(inside(library).parent().unwrap()).unwrap();
            fs::copy(library, inside(library)).unwrap();
        }
        for (dir, flags) in [
            ("/dev", MsFlags::empty()),
            ("/proc", MsFlags::empty()),
            ("/sys", MsFlags::empty()),
            (VAR_LIB, MsFlags::MS_REC),
        ] {
            fs::create_dir_all(inside(dir)).unwrap();
            let flags = MsFlags::MS_BIND | flags;
            nix::mount::mount(Some(dir), &inside(dir), None::<&str>, flags, None::<&str>).unwrap();
        }
        fs::create_dir(inside("/old")).unwrap();
        pivot_root(&top, &inside("/old")).and_then(|()| chdir("/")).unwrap();
        // Its unmounts would otherwise propagate to the volumes.
        mount::change("/old".as_ref(), MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        umount2("/old", MntFlags::MNT_DETACH).unwrap();
        Process::spawn(&mut command, "/var/lib/agent.log".as_ref())
    };
    let agent = thread::spawn(enter).join().unwrap();
    until("the agent answers", || node.cli(&["status"]).code == 0);
    node.wait_status("the agent is ready", |status| status["ready"] == true);
    agent
}

/// Saves a bundle, and what `replay` says of it.
fn save_bundle(node: &Node, out: &Path, name: &str) {
    let bundle = out.join(format!("{name}.bundle"));
    assert_eq!(node.cli(&["bundle", bundle.to_str().unwrap()]).code, 0);
    let replayed = Outcome::of(mountwarden().arg("replay").arg(bundle).args(["-o", "json"]));
    assert_eq!(replayed.json()["rerun"], "same");
    fs::write(out.join(format!("{name}.replay.json")), replayed.stdout).unwrap();
}

fn has_note(node: &Node, kind: &str) -> bool {
    tree(&node.state_dir()).iter().any(|file| file.extension() == Some(kind.as_ref()))
}

/// Sets up every kind of volume, and is killed with one call in flight and another that may yet
/// land. Returns the mount that is to be lost, and the pods that are to go.
fn manage(node: &Node, out: &Path) -> (PathBuf, [Pod; 4]) {
    let _agent = start(node, "--mode=manage --csi-timeout=3s");
    let secret = json!({"kind": "Secret", "metadata": {"name": "login"}, "stringData": {"phrase": "sample"}});
    node.apply(secret);
    let reference = json!({"name": "login", "namespace": "default"});
    let csi = json!({"volumeAttributes": {"backing": "dir"}, "nodePublishSecretRef": reference});
    let data = node.claim_with("data", json!({}), json!({"csi": csi}));
    let block = json!({"volumeMode": "Block", "resources": {"requests": {"storage": "4Mi"}}});
    let size = json!({"csi": {"volumeAttributes": {"size": "4Mi"}}});
    let raw = node.claim_with("raw", json!({"spec": block}), size);
    let (logs, scratch) = (node.claim("logs"), node.inline("scratch", "dir"));
    let mut disk = node.pod("disk", &[&raw]);
    let devices = json!([{"name": "raw", "devicePath": "/dev/raw"}]);
    disk["spec"]["containers"] =
        json!([{"name": "main", "image": "pause", "volumeDevices": devices}]);

    node.driver
        .inject(Fault::error(Method::Publish, Code::Unavailable).volume(&logs.handle).once());
    let staying = [node.pod("db", &[&data]), node.pod("web", &[&logs, &scratch]), disk];
    let staying = staying.map(|pod| node.create_pod(pod));
    let leaving = [
        node.run_pod("unmounted", &[&scratch]),
        node.run_pod("first", &[&scratch]),
        node.run_pod("second", &[&scratch]),
        node.run_pod("third", &[&node.claim("cache")]),
    ];
    staying.iter().chain(&leaving).for_each(|pod| node.wait_ready(pod));
    staying.iter().for_each(|pod| node.set_running(pod, true));
    let target = node.target(&staying[0], &data);
    mount::umount(&target);
    until("it is mounted again", || is_mounted(&target));

    node.driver.inject(Fault::hang_unlocked(Method::Stage).volume("vol-late").once());
    let late = node.run_pod("late", &[&node.claim("late")]);
    node.driver.wait_held(Method::Stage);
    node.delete_pod(&late);
    until("the late call is noted", || has_note(node, "late") && !has_note(node, "pending"));
    node.wait_released(&late);
    save_bundle(node, out, "manage");

    node.driver.inject(Fault::hang(Method::Publish).volume("vol-pending"));
    node.run_pod("pending", &[&node.claim("pending")]);
    node.driver.wait_held(Method::Publish);
    mount::umount(&node.target(&leaving[0], &scratch));
    (target, leaving)
}

/// Clears one orphan and unpublishes another. The rest wait for their turn, or for `--allow`.
fn repair(node: &Node, out: &Path, lost: &Path, leaving: &[Pod]) {
    let _agent = start(node, "--mode=repair --grace=1s --repair-pace=1h --probe-interval=1s");
    leaving.iter().for_each(|pod| node.delete_pod(pod));
    assert!(Command::new("umount").arg(lost).status().unwrap().success());
    until("two repairs are done", || {
        node.trace(&["--kind", "repair"]).iter().filter(|it| it["state"] == "done").count() >= 2
    });
    node.wait_mention("orphan-mount", "waits its turn");
    assert_eq!(node.wait_mention("missing-mount", "--allow republish")["cause"]["comm"], "umount");
    until("the finding and the stages are kept", || {
        let findings = fs::read_to_string(node.state_dir().join("findings.json"));
        findings.is_ok_and(|it| it.contains("umount"))
            && node.state_dir().join("stages.json").exists()
    });
    save_bundle(node, out, "repair");
    fs::write(out.join("trace.jsonl"), node.cli(&["trace", "-o", "json"]).stdout).unwrap();
}

#[test]
#[ignore = "a release runs it, with MOUNTWARDEN_TEST_RECORD set to a directory"]
fn the_samples_are_written_and_their_bundles_rerun_the_same() {
    let out = recording().expect("MOUNTWARDEN_TEST_RECORD names a directory");
    let Some(mut node) = node_in_var_lib() else { return };
    let (lost, leaving) = manage(&node, &out);
    repair(&node, &out, &lost, &leaving);

    // No volume is mounted below the scratch directory, so it shows the root as a reboot leaves it.
    let flags = "--create --sort=name --numeric-owner --exclude=*.sock kubelet state manifests";
    tar(&node.path(""), &out.join("node.tar.gz"), &Vec::from_iter(flags.split(' ')));

    // Loop devices are the machine's, and would outlive the test.
    node.driver.restart();
    node.driver.clear();
    tree(&node.manifests()).iter().for_each(|file| fs::remove_file(file).unwrap());
    node.start(&[]);
    node.wait_clean();
}
