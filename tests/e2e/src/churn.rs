//! Ordinary pods come and go beside the start gate and `heal`, which must find nothing and disturb nothing.

use std::{collections::BTreeMap, fs, time::Duration};

use mountwarden_test_driver::{Code, Journal, Method};
use serde_json::{Value, json};

use crate::{
    machine::{Machine, NODE, until},
    objects::{claim, claimed, inline, job, pod},
};

/// Each wave has a static pod, two Jobs, and pods with each kind of volume.
const WAVE: usize = 10;

pub(crate) fn run(machine: &mut Machine, pods: usize) {
    machine.install("protect", "2m");
    for index in 0..WAVE {
        machine.apply(&claim(&format!("churn-{index}"), if index == 3 { "loop" } else { "dir" }));
    }
    let (since, waves) = (machine.now(), pods.div_ceil(WAVE).max(2));
    for number in 0..waves {
        // Killed between an unpublish and its unstage, kubelet forgets the stage, which the agent
        // rightly reports. So another wave follows the kill, and uses each claim again.
        wave(machine, number, number == (waves - 1) / 2, "");
        let told = machine.trace(&format!("--since {since} --kind finding,repair"));
        assert!(told.is_empty(), "{told:#?}");
        println!("{} pods have come and gone", (number + 1) * WAVE);
    }
    let status = machine.status();

    println!("the start gate: {}", status["startGate"]);
    let count = |result: &str| status["startGate"][result].as_u64().unwrap();
    // On a busy machine the main loop can miss its half second, and the gate then allows in doubt.
    assert!(count("refused") == 0 && count("doubted") <= count("allowed") / 50);
    check_unmounts(machine, &since, waves);
    report_reads(machine, &status);
    println!("a container's creation took at most {:.1?}", slowest_creation(machine, &since));
    for (number, signal) in (waves..).zip(["STOP", "KILL"]) {
        let since = machine.now();
        wave(machine, number, false, signal);
        println!(
            "with SIG{signal} to the agent, at most {:.1?}",
            slowest_creation(machine, &since)
        );
        machine.await_agent();
    }
    machine.sh("mountwarden wait --node --for released --timeout 5m");
    let told = machine.trace(&format!("--since {since} --kind finding,repair,gap"));
    assert!(told.is_empty(), "{told:#?}");

    check_unmounts(machine, &since, waves);
    let (stages, repeats) = unstages(machine);
    println!("5. the second unstage: kubelet repeated {repeats} of {stages} unstages");
}

fn check_unmounts(machine: &Machine, since: &str, waves: usize) {
    let unmounts = machine.trace(&format!("--since {since} --kind umount --path /var/lib/kubelet"));
    // kubelet and drivers unmount to learn whether something is mounted, and that gives these.
    let failed =
        |event: &&Value| !["", "EINVAL", "ENOENT"].contains(&event["error"].as_str().unwrap_or(""));
    assert_eq!(Vec::from_iter(unmounts.iter().filter(failed)), Vec::<&Value>::new());
    let done = unmounts.iter().filter(|event| event["errno"] == 0).count();
    assert!(done >= waves * WAVE, "only {done} unmounts were traced");
    println!("no finding and no repair; {done} unmounts under the root, and none refused");
}

/// Prints how often mountinfo was read, and why. The periodic check's resyncs are `requested`.
fn report_reads(machine: &Machine, status: &Value) {
    let agent = machine.kubectl("-n mountwarden get pods -o jsonpath={.items[0].status.podIP}");
    let metrics = format!("wget -qO- http://{agent}:9847/metrics | grep ^mountwarden_resyncs");
    let counters = &status["counters"];
    println!(
        "{} events cost {} reads of mountinfo, in {} resyncs:\n{}",
        counters["events"],
        counters["mountinfoReadsSinceBoot"],
        counters["resyncs"],
        machine.sh(&metrics)
    );
}

/// The longest time that containerd has logged between a request to create a container and its answer.
fn slowest_creation(machine: &Machine, since: &str) -> Duration {
    let (mut asked, mut slowest) = (BTreeMap::new(), Duration::ZERO);
    for line in machine.sh("grep 'msg=.CreateContainer within sandbox' /var/log/containerd").lines()
    {
        let [_, time, _, _, sandbox, ..] = Vec::from_iter(line.split('"'))[..] else { continue };
        let at = humantime::parse_rfc3339(time).unwrap();
        match asked.remove(sandbox) {
            Some(began) if time >= since => {
                slowest = slowest.max(at.duration_since(began).unwrap())
            }
            Some(_) => {}
            None => _ = asked.insert(sandbox.to_owned(), at),
        }
    }
    slowest
}

/// `signal`, unless it is empty, goes to the agent while the pods start.
fn wave(machine: &Machine, number: usize, restart: bool, signal: &str) {
    let name = |index: usize| format!("w{number}-{index}");
    let volume = |index: usize| claimed(&format!("churn-{index}"));
    let memory = json!({"name": "memory", "emptyDir": {"medium": "Memory"}});
    let secret = json!({"name": "keys", "secret": {"secretName": "keys"}});
    let mut with_subpath =
        pod(&name(9), &[json!({"name": "settings", "configMap": {"name": "settings"}}), volume(9)]);
    with_subpath["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "file".into();
    with_subpath["spec"]["containers"][0]["volumeMounts"][1]["subPath"] = "part".into();
    machine.apply(&[
        job(&name(1), &[volume(1)]),
        job(&name(2), &[inline(), secret.clone()]),
        pod(&name(3), &[volume(3)]),
        pod(&name(4), &[volume(4), secret]),
        pod(&name(5), &[volume(5)]),
        pod(&name(6), &[volume(5)]),
        pod(&name(7), &[inline()]),
        pod(&name(8), &[volume(8), memory.clone()]),
        with_subpath,
    ]);
    machine.sh(&format!("echo '{}' >/etc/kubernetes/manifests/pod.json", pod(&name(0), &[memory])));
    let signal_agent =
        |signal| format!("for it in $(pidof mountwarden); do kill -{signal} $it; done");
    if !signal.is_empty() {
        machine.sh(&signal_agent(signal));
    }
    let mirror = format!("{}-{NODE}", name(0));
    let lasting = Vec::from_iter((3..WAVE).map(name));
    until("the pods run", || lasting.iter().chain([&mirror]).all(|pod| machine.is_running(pod)));
    if signal == "STOP" {
        machine.sh(&signal_agent("CONT"));
    }
    machine.kubectl(&format!(
        "wait --for condition=complete job/{} job/{} --timeout 10m",
        name(1),
        name(2)
    ));
    machine.sh("rm /etc/kubernetes/manifests/pod.json");
    machine.kubectl(&format!("delete pod --wait=false {}", lasting[..4].join(" ")));
    if restart {
        machine.kill("kubelet");
        machine.start_kubelet();
    }
    machine.kubectl(&format!("delete pod --wait=false {}", lasting[4..].join(" ")));
    // The finished Jobs stay for a wave more, as they do on a real node.
    machine
        .kubectl(&format!("delete job --ignore-not-found w{0}-1 w{0}-2", number.wrapping_sub(1)));
    until("the pods are gone", || {
        lasting.iter().chain([&mirror]).all(|pod| machine.pod(pod).is_none())
    });
}

/// How many unstages the driver has had, and how many of them followed one that had succeeded.
fn unstages(machine: &Machine) -> (usize, usize) {
    let journal = machine.sh("cat /var/lib/driver/journal.jsonl");
    fs::write(machine.dir.path().join("journal.jsonl"), journal).unwrap();
    let (mut unstaged, mut counts) = (BTreeMap::new(), (0, 0));
    for call in Journal::read(machine.dir.path()).unwrap() {
        if matches!(call.method, Method::Stage | Method::Unstage) {
            let unstages = call.method == Method::Unstage;
            let before =
                unstaged.insert(call.request.volume, unstages && call.code == Some(Code::Ok));
            counts.0 += usize::from(unstages);
            counts.1 += usize::from(unstages && before == Some(true));
        }
    }
    counts
}
