//! The keys that each command prints with `-o json`, and those of the log.
//!
//! A key whose value is unknown is left out, so the node is put in states that give each a value.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt};

use mountwarden_test_node::{
    Code, Fault, Method, Node, Outcome, Pod, Value, environment, mount, mountwarden, until,
};
use nix::mount::MsFlags;

use crate::{
    chart::add_schema,
    support::{Names, assert_kept, in_repository},
};

/// A name that is not UTF-8.
const ODD: &[u8] = b"caf\xe9";

/// Adds the path and the type of every value in `value`.
fn add_keys(names: &mut Names, path: &str, value: &Value) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| add_keys(names, &format!("{path}[]"), item));
            "array"
        }
        Value::Object(object) => {
            object.iter().for_each(|(key, value)| add_keys(names, &format!("{path}.{key}"), value));
            "object"
        }
    };
    names.insert(format!("{path} {kind}"));
}

/// Adds what a command has printed, whether its answer was yes or no.
#[track_caller]
fn add_printed(names: &mut Names, command: &str, outcome: &Outcome) {
    assert!(matches!(outcome.code, 0 | 1), "{outcome:?}");
    add_keys(names, command, &serde_json::from_str(&outcome.stdout).unwrap());
}

#[track_caller]
fn ask(names: &mut Names, node: &Node, args: &[&str]) {
    add_printed(names, args[0], &node.cli(&[args, &["-o", "json"]].concat()));
}

/// Adds a command that takes the flags of `run` in place of an agent.
#[track_caller]
fn inspect(names: &mut Names, node: &Node, args: &[&str]) {
    let mut command = mountwarden();
    command.envs(environment(&node.run_command(&[]))).args(args);
    let outcome = Outcome::of(command.args(["--mount-events", "mountinfo", "-o", "json"]));
    add_printed(names, args[0], &outcome);
}

/// A pod whose volume the driver refuses, and mounts whose names are not UTF-8.
fn add_a_managers_keys(names: &mut Names, node: &mut Node) {
    node.driver.inject(Fault::error(Method::Stage, Code::Internal).volume("vol-refused"));
    node.guard("manage", &[]);
    let waiting = node.run_pod("waiting", &[&node.claim("refused")]);
    node.wait_reason(&waiting, "an injected fault");
    node.wait_finding("stuck-volume");
    let odd = OsStr::from_bytes(ODD);
    let at = node.path(odd);
    fs::create_dir(&at).unwrap();
    nix::mount::mount(Some(odd), &at, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    mount::bind(&at.join(odd), &node.path("bound"));
    until("the mounts are known", || {
        node.cli(&["mounts", "-o", "json"]).stdout.contains("rootHex")
    });
    for args in [&["status"][..], &["mounts"], &["explain", &waiting.path()]] {
        ask(names, node, args);
    }
    node.delete_pod(&waiting);
    node.wait_clean();
}

/// A mount that a container has taken away, one that is dead, a stack of mounts, and orphans that
/// are held open.
fn add_an_observers_keys(names: &mut Names, node: &mut Node) {
    let [data, shared, logs] = ["data", "shared", "logs"].map(|name| node.claim(name));
    let pods =
        [node.pod("db", &[&data, &shared]), node.pod("gone", &[&logs]), node.pod("tool", &[])];
    let [db, gone, tool] = node.lay_out(pods);
    node.delete_pod(&gone);
    mount::umount(&node.target(&db, &shared));
    mount::dead(&node.target(&db, &shared));
    let nfs = node.pod_dir(&Pod::gone(1)).join("volumes/kubernetes.io~nfs/share");
    mount::tmpfs(&nfs);
    let stacked = node.path(OsStr::from_bytes(ODD));
    (0..20).for_each(|_| mount::tmpfs(&stacked));
    node.guard("observe", &["--mount-events", "ebpf", "--log-format", "json", "--tape-mib", "0"]);
    node.wait_status("the agent is ready", |status| status["ready"] == true);

    // This container shares its mounts with the host, as with `Bidirectional` propagation.
    let (target, held) = (node.target(&db, &data), node.target(&gone, &logs).join("file"));
    let script = format!("exec 3>{}; umount {}", held.display(), target.display());
    let _tool = node.container(&tool, "unchanged", &script);
    node.wait_status("every fault is found", |status| {
        let findings = status["findings"].as_array().unwrap();
        let has = |kind: &str, key| {
            findings.iter().any(|it| it["kind"] == kind && it.pointer(key).is_some())
        };
        has("missing-mount", "/cause/pod/name")
            && has("stacked-mount", "/pathHex")
            && has("dead-mount", "/server")
            && has("orphan-mount", "/plugin")
            && has("orphan-mount", "/handle")
    });
    let orphan = held.parent().unwrap().to_str().unwrap();
    until("the holder's container is known", || {
        node.cli(&["explain", orphan, "-o", "json"]).stdout.contains("containerName")
    });
    let lost = node.wait_finding("missing-mount");
    let bundle = node.path("bundle").display().to_string();
    assert_eq!(node.cli(&["bundle", &bundle]).code, 0);
    add_printed(
        names,
        "replay",
        &Outcome::of(mountwarden().args(["replay", &bundle, "-o", "json"])),
    );
    ask(names, node, &["status"]);
    ask(names, node, &["repair", lost["id"].as_str().unwrap(), "--dry-run", "--allow=republish"]);
    for subject in [&db.path(), orphan, nfs.to_str().unwrap()] {
        ask(names, node, &["explain", subject]);
    }
    inspect(names, node, &["check"]);
    until("the log has the finding", || node.log().contains("\"cause\""));
    for line in node.log().lines().filter(|line| line.starts_with('{')) {
        add_keys(names, "log", &serde_json::from_str(line).unwrap());
    }

    // The orphan that is held open does not count toward the breaker, so it takes another.
    mount::tmpfs(&node.pod_dir(&Pod::gone(2)).join("volumes/kubernetes.io~nfs/share"));
    node.guard("repair", &["--repair-burst", "1"]);
    node.wait_status("the breaker trips", |status| status["repairProblem"].is_string());
    ask(names, node, &["status"]);
}

#[test]
fn every_key_that_a_command_prints_remains_with_its_type() {
    let Some(mut node) = Node::with_manifests() else { return };
    let mut names = Names::new();
    inspect(&mut names, &node, &["doctor", "--mode", "observe", "--root-dir", "/nonexistent"]);
    add_a_managers_keys(&mut names, &mut node);
    add_an_observers_keys(&mut names, &mut node);
    assert_kept("json.txt", &names);
}

/// The suite `tracing` holds the agent's events to this schema.
#[test]
fn every_key_and_kind_of_the_traces_schema_remains() {
    let schema = fs::read(in_repository("docs/trace.schema.json")).unwrap();
    let (schema, mut names) = (serde_json::from_slice(&schema).unwrap(), Names::new());
    add_schema(&mut names, "event", &schema, &schema);
    assert_kept("trace-schema.txt", &names);
}
