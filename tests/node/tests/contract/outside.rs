//! Whole lives of volumes, against any driver. `docs/csi.md` lists the settings that name one.
//!
//! With no settings, the dev driver is reached in both of the ways that another can be.

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_driver::{Provisioner, SharedDir};
use mountwarden_test_node::{DevDriver, Node, Pod, Process, Volume, json, until};
use mountwarden_test_rig::{binary, isolate};

use crate::support::{Extras, loops_below, read_device, text, write_device};

const SIZE: i64 = 16 << 20;

fn setting(name: &str) -> Option<String> {
    env::var(format!("MOUNTWARDEN_TEST_DRIVER_{name}")).ok()
}

/// A setting that is a JSON object of strings.
fn map(name: &str) -> BTreeMap<String, String> {
    let parse = |json: String| serde_json::from_str(&json).expect("a JSON object of strings");
    setting(name).map(parse).unwrap_or_default()
}

/// How to reach a driver.
enum Way {
    /// Each line starts a process in the test's namespace. One of them registers the driver.
    Start(String),
    /// It runs already, and shares mounts under `dir`.
    Socket { socket: PathBuf, dir: PathBuf },
}

/// A node whose only driver is the one under test.
struct Subject {
    /// These come first, so that a failure prints their logs before the node takes them away.
    _processes: Vec<Process>,
    node: Node,
    socket: PathBuf,
    flags: Vec<String>,
}

fn with_each_driver(test: impl Fn(Subject)) {
    let run = |way| Subject::new(way).map(&test);
    if let Some(commands) = setting("START") {
        run(Way::Start(commands));
    } else if let Some(socket) = setting("SOCKET") {
        let dir = setting("DIR").expect("MOUNTWARDEN_TEST_DRIVER_DIR goes with the socket");
        run(Way::Socket { socket: socket.into(), dir: dir.into() });
    } else {
        let flags = r#"--root-dir "$ROOT" --data-dir "$DATA" --endpoint "$SOCKET""#;
        run(Way::Start(format!("'{}' {flags}", binary("mountwarden-dev-driver").display())));
        let Some(host) = isolate() else { return };
        let dir = host.path().join("shared");
        let driver = DevDriver::options(&dir, host.path().join("data")).no_registration().start();
        run(Way::Socket { socket: driver.endpoint(), dir });
    }
}

impl Subject {
    fn new(way: Way) -> Option<Self> {
        let shared =
            if let Way::Socket { dir, .. } = &way { Some(SharedDir::take(dir)) } else { None };
        let mut node = Node::with_manifests()?;
        node.driver.stop();
        shared.into_iter().for_each(SharedDir::restore);
        let (socket, flags, processes) = match way {
            Way::Start(commands) => {
                let socket = node.path("csi.sock");
                let processes = start(&node, &commands, &socket);
                (socket, Vec::new(), processes)
            }
            Way::Socket { socket, dir } => {
                node.root = tempfile::tempdir_in(dir).unwrap().keep();
                let flag = format!("--csi-endpoint=unix://{}", socket.display());
                (socket, vec![flag], Vec::new())
            }
        };
        let mut subject = Self { node, socket, flags, _processes: processes };
        subject.restart();
        let node = &mut subject.node;
        let status =
            node.wait_status("a driver registers", |status| status["drivers"] != json!([]));
        // This one never runs. It lends the fixture the name of the driver under test.
        let name = text(&status["drivers"][0]);
        println!("testing {name}");
        node.driver = DevDriver::options(&node.root, node.path("unused")).name(name).stopped();
        node.csi_driver(json!({"podInfoOnMount": true}));
        Some(subject)
    }

    fn restart(&mut self) {
        self.node.start(&Vec::from_iter(self.flags.iter().map(String::as_str)));
    }

    /// A claim on the volume that the setting `handle` names, or else on a new one.
    fn claim(&self, handle: &str, mode: &str) -> Volume {
        let (handle, attributes) = setting(handle).map_or_else(
            || {
                let name = format!("mountwarden-{:x}", fastrand::u64(..));
                Provisioner::connect(&self.socket).create(
                    &name,
                    mode == "Block",
                    SIZE,
                    map("PARAMETERS"),
                )
            },
            |handle| (handle, map("ATTRIBUTES")),
        );
        let csi = json!({"volumeHandle": handle, "volumeAttributes": attributes});
        self.node.claim_with("data", json!({"spec": {"volumeMode": mode}}), json!({"csi": csi}))
    }

    /// Kills the agent, has it come back, and checks that it disturbed no mount.
    fn survive_a_restart(&mut self, pod: &Pod) {
        let mounts = self.node.root_mounts();
        self.restart();
        self.node.wait_ready(pod);
        assert_eq!(self.node.root_mounts(), mounts);
        assert_eq!(self.node.findings(), [] as [serde_json::Value; 0]);
    }

    /// Deletes a pod while the agent is down, so that the records alone must do.
    fn release_from_records(&mut self, pod: &Pod) {
        self.node.kill();
        self.node.delete_pod(pod);
        self.restart();
        self.node.wait_clean();
        assert!(loops_below(&self.node.root).is_empty() && self.node.rescued().is_empty());
    }

    fn discard(&self, handle: &str, volume: &Volume) {
        if setting(handle).is_none() {
            Provisioner::connect(&self.socket).delete(&volume.handle);
        }
    }
}

fn start(node: &Node, commands: &str, socket: &Path) -> Vec<Process> {
    let data = node.path("outside");
    fs::create_dir(&data).unwrap();
    let lines = commands.lines().filter(|line| !line.trim().is_empty());
    let processes = Vec::from_iter(lines.enumerate().map(|(index, line)| {
        let mut command = Command::new("sh");
        command.arg("-c").arg(format!("exec {line}"));
        command.env("ROOT", &node.root).env("DATA", &data).env("SOCKET", socket);
        Process::spawn(&mut command, &node.path(format!("outside-{index}.log")))
    }));
    until("the driver listens at $SOCKET", || UnixStream::connect(socket).is_ok());
    processes
}

#[test]
fn a_filesystem_keeps_its_data_through_a_restart_and_a_release() {
    with_each_driver(|mut subject| {
        let data = subject.claim("FILESYSTEM_HANDLE", "Filesystem");
        let writer = subject.node.run_pod("writer", &[&data]);
        subject.node.wait_ready(&writer);
        fs::write(subject.node.target(&writer, &data).join("mountwarden-test"), "rows").unwrap();
        subject.survive_a_restart(&writer);
        subject.node.delete_pod(&writer);
        subject.node.wait_clean();

        let reader = subject.node.run_pod("reader", &[&data]);
        subject.node.wait_ready(&reader);
        let file = subject.node.target(&reader, &data).join("mountwarden-test");
        assert_eq!(fs::read_to_string(file).unwrap(), "rows");
        subject.release_from_records(&reader);
        subject.discard("FILESYSTEM_HANDLE", &data);
    });
}

#[test]
fn a_device_keeps_its_data_through_a_restart_and_a_release() {
    with_each_driver(|mut subject| {
        let raw = subject.claim("BLOCK_HANDLE", "Block");
        let writer = subject.node.device_pod("writer", &raw);
        subject.node.wait_ready(&writer);
        write_device(&subject.node.device_link(&writer, &raw), b"rows");
        subject.survive_a_restart(&writer);
        subject.node.delete_pod(&writer);
        subject.node.wait_clean();

        let reader = subject.node.device_pod("reader", &raw);
        subject.node.wait_ready(&reader);
        assert_eq!(&read_device(&subject.node.device_link(&reader, &raw)), b"rows");
        subject.release_from_records(&reader);
        subject.discard("BLOCK_HANDLE", &raw);
    });
}

#[test]
fn an_inline_volume_keeps_its_data_through_a_restart_and_then_goes() {
    with_each_driver(|mut subject| {
        let mut scratch = subject.node.inline("scratch", "dir");
        scratch.entry["csi"]["volumeAttributes"] = json!(map("INLINE_ATTRIBUTES"));
        let pod = subject.node.run_pod("writer", &[&scratch]);
        subject.node.wait_ready(&pod);
        let file = subject.node.target(&pod, &scratch).join("mountwarden-test");
        fs::write(&file, "rows").unwrap();
        subject.survive_a_restart(&pod);
        assert_eq!(fs::read_to_string(file).unwrap(), "rows");
        subject.release_from_records(&pod);
    });
}

#[test]
fn a_pod_with_a_mistyped_handle_leaves_nothing_behind() {
    with_each_driver(|mut subject| {
        let node = &subject.node;
        let pod = node.run_pod("typo", &[&node.claim("no-such-volume")]);
        // Some drivers make a volume on its first use.
        node.wait_status("the driver answers", |status| {
            let volume = &status["pods"][0]["volumes"][0];
            volume["state"] == "mounted" || text(&volume["reason"]).contains("Volume: ")
        });
        subject.release_from_records(&pod);
    });
}
