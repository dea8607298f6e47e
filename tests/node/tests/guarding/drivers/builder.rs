//! Makes a shape with real mounts, playing both kubelet and the driver beside a running agent.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_node::{
    Node, Outcome, Pod, Process, Value, Volume, container_request, json, mount, record_of, tree,
    until, write_file,
};
use mountwarden_test_rig::{binary, tools};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, umount2},
};

use super::shape::{Filesystem, HANDLE, Place, Shape, Source, Step};

/// The agent's grace. Set-up, recovery and teardown get one that no slow machine can use up.
#[derive(Clone, Copy)]
pub(super) enum Grace {
    Long,
    Short,
}

/// The daemon of one FUSE mount.
struct Daemon {
    process: Process,
    at: PathBuf,
    mood: PathBuf,
}

/// A node with one pod, whose volume has a shape.
pub(super) struct Builder {
    /// The first serves the witness: another pod, whose faults show how far the agent has got.
    daemons: Vec<Daemon>,
    witness: Pod,
    pub(super) node: Node,
    shape: &'static Shape,
    mode: &'static str,
    volume: Volume,
    pod: Option<Pod>,
    mkfs: PathBuf,
    /// Each finding above `notice` that has been seen, with the step that it was seen after.
    pub(super) seen: Vec<String>,
    /// The kinds of finding that are true for now, and so are left out of `seen`.
    excused: &'static [&'static str],
    /// How many of the recorded findings have been looked at.
    traced: usize,
}

impl Builder {
    /// A node with the claim and an agent, on which the pod is still to start.
    pub(super) fn new(shape: &'static Shape, mode: &'static str) -> Option<Self> {
        let (mut node, mkfs) = (Node::with_manifests()?, tools::find("mkfs.ext4")?);
        if !shape.stages {
            node.change_driver(|driver| driver.no_staging());
        }
        let (volume, probed) = (volume(&node, shape.source), node.inline("probed", "dir"));
        let witness = node.run_pod("witness", &[&probed]);
        node.write_pod_record(&witness, &probed);
        node.set_running(&witness, true);
        let at = node.target(&witness, &probed);
        let (daemons, seen, pod, excused, traced) = (Vec::new(), Vec::new(), None, &[], 0);
        let mut builder =
            Self { daemons, witness, node, shape, mode, volume, pod, mkfs, seen, excused, traced };
        builder.mount(Filesystem::Fuse, &at, false);
        builder.guard(Grace::Long);
        Some(builder)
    }

    /// Starts the agent, in place of any that runs.
    pub(super) fn guard(&mut self, grace: Grace) {
        let mut flags = vec!["--probe-interval", "50ms"];
        flags.extend(match grace {
            Grace::Long => ["--grace", "1h"],
            Grace::Short => ["--grace", "300ms"],
        });
        if self.mode == "repair" {
            flags.extend(["--allow", "republish"]);
        }
        if self.awaits_daemon() {
            flags.extend(["--probe-timeout", "2s"]);
        }
        self.node.guard(self.mode, &flags);
        self.node.wait_ready(&self.witness);
    }

    /// Only the first agent sees the pod boot, and only it needs probes that soon give up.
    fn awaits_daemon(&self) -> bool {
        self.pod.is_none() && !self.shape.boot.is_empty()
    }

    /// Takes the pod from its creation until its container runs.
    pub(super) fn start(&mut self) {
        let mut pod = self.node.pod("db", &[&self.volume]);
        pod["spec"]["initContainers"] = json!([{"name": "init", "image": "pause"}]);
        let pod = self.node.create_pod(pod);
        self.pod = Some(pod.clone());
        self.set_populated(false);
        until("the agent knows the pod", || !self.node.pod_status(&pod).is_null());
        // kubelet writes this record even for a driver that does not stage.
        if self.shape.source != Source::Inline {
            self.node.write_stage_record(&self.path(Place::Stage), &self.volume);
        }
        self.take(self.shape.stage);
        self.node.write_pod_record(&pod, &self.volume);
        self.take(self.shape.publish);

        self.set_populated(true);
        if !self.shape.boot.is_empty() {
            self.set_init_state("running");
            self.outlast_probe_timeout();
            self.set_init_state("terminated");
            self.take(self.shape.boot);
        }
        self.node.set_running(&pod, true);
    }

    /// Asks an agent with a start gate about the pod's container.
    pub(super) fn create_container(&mut self) -> Result<(), String> {
        let request = container_request(self.pod(), &[&self.path(Place::Target)]);
        let answer = crate::support::gated(&mut self.node, "observe", &[]).create(&request);
        assert_eq!(self.node.status()["startGate"]["doubted"], 0);
        answer
    }

    /// Takes the shape through its recovery. No finding may be left after the last step.
    pub(super) fn recover(&mut self) {
        self.excused = self.shape.outage;
        self.take(self.shape.recovery);
        self.outlast_probes();
        self.review("the recovery");
        self.excused = &[];
        self.look("the recovery");
    }

    /// Takes the pod from its deletion until nothing is left of its volume.
    pub(super) fn tear_down(&mut self) {
        let pod = self.pod().clone();
        self.patch_pod(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
        self.set_populated(false);
        self.node.set_running(&pod, false);
        until("the agent knows that the pod ends", || self.node.pod_status(&pod)["ready"] != true);
        self.take(self.shape.unpublish);
        remove_volume_dir(&self.path(Place::Target));
        self.take(self.shape.unstage);
        if self.shape.source != Source::Inline {
            remove_volume_dir(&self.path(Place::Stage));
        }
        let dir = self.node.pod_dir(&pod);
        tree(&dir).iter().rev().chain([&dir]).for_each(|dir| fs::remove_dir(dir).unwrap());
        self.node.delete_pod(&pod);
        self.outlast_probes();
        self.review("the teardown");
    }

    /// Takes each step, and lets the agent see the state between it and the next.
    pub(super) fn take(&mut self, steps: &[Step]) {
        for &step in steps {
            self.apply(step);
            match step {
                Step::KillDaemon(_) | Step::GoStale(_) => self.outlast_probes(),
                Step::Write(_) | Step::Remove(_) | Step::StartDaemon(_) | Step::Grow => continue,
                _ => self.wait_table(),
            }
            self.look(&format!("{step:?}"));
        }
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Mount(filesystem, at) => self.mount(filesystem, &self.path(at), false),
            Step::MountReadOnly(filesystem, at) => self.mount(filesystem, &self.path(at), true),
            Step::Bind(from, at) => mount::bind(&self.path(from), &self.path(at)),
            Step::BindReadOnly(from, at) => {
                self.apply(Step::Bind(from, at));
                let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
                mount::change(&self.path(at), flags);
            }
            Step::Unmount(at) => mount::umount(&self.path(at)),
            Step::Detach(at) => umount2(&self.path(at), MntFlags::MNT_DETACH).unwrap(),
            Step::Write(at) => write_file(self.path(at), "content"),
            Step::Remove(at) => {
                let path = self.path(at);
                fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).unwrap();
            }
            Step::StartDaemon(at) => write_file(&self.daemon(at).mood, ""),
            Step::KillDaemon(at) => self.daemon(at).process.kill(),
            Step::GoStale(at) => write_file(&self.daemon(at).mood, stale()),
            Step::Grow => {
                let (size, Volume { name, dir, .. }) = (json!({"storage": "2Gi"}), &self.volume);
                for (kind, name, spec) in [
                    ("PersistentVolumeClaim", name, json!({"resources": {"requests": size}})),
                    ("PersistentVolume", dir, json!({"capacity": size})),
                ] {
                    let metadata = json!({"name": name});
                    self.node.apply(json!({"kind": kind, "metadata": metadata, "spec": spec}));
                }
            }
        }
    }

    fn mount(&mut self, filesystem: Filesystem, at: &Path, read_only: bool) {
        fs::create_dir_all(at).unwrap();
        let access = if read_only { "ro" } else { "rw" };
        match filesystem {
            Filesystem::Disk => self.mount_image(&self.node.path("disk"), at, access),
            Filesystem::Image(image) => self.mount_image(&self.path(image), at, access),
            Filesystem::Fuse | Filesystem::Share => self.mount_fuse("", at, access),
            Filesystem::UnservedFuse => self.mount_fuse("unstarted", at, access),
            Filesystem::Tmpfs => run(mount_command(access).args(["-t", "tmpfs", "tmpfs"]).arg(at)),
        }
    }

    /// `mount` reuses the loop device that an image already has, and frees it with its last mount.
    fn mount_image(&self, image: &Path, at: &Path, access: &str) {
        if !image.exists() {
            fs::File::create(image).unwrap().set_len(16 << 20).unwrap();
            run(Command::new(&self.mkfs).arg("-q").arg(image));
        }
        run(mount_command(access).args(["-t", "ext4", "-o", "loop"]).args([image, at]));
    }

    /// Unlike [`Node::fuse`], this gives each daemon a mood of its own.
    fn mount_fuse(&mut self, first_mood: &str, at: &Path, access: &str) {
        let mood = self.node.path(format!("mood-{}", self.daemons.len()));
        write_file(&mood, first_mood);
        let mut command = Command::new(binary("mountwarden-test-fuse"));
        let log = self.node.path("fuse.log");
        let process = Process::spawn(command.args([at, &mood]).arg(access), &log);
        until("the FUSE filesystem is mounted", || !mount::ids(at).is_empty());
        self.daemons.push(Daemon { process, at: at.into(), mood });
    }

    fn daemon(&mut self, at: Place) -> &mut Daemon {
        let at = self.path(at);
        self.daemons.iter_mut().rfind(|daemon| daemon.at == at).unwrap()
    }

    pub(super) fn path(&self, place: Place) -> PathBuf {
        let node = &self.node;
        match place {
            Place::Stage => node.stage(&self.volume),
            Place::InStage(name) => self.path(Place::Stage).join(name),
            Place::BesideStage(name) => self.path(Place::Stage).with_file_name(name),
            Place::Target => node.target(self.pod(), &self.volume),
            Place::InTarget(name) => self.path(Place::Target).join(name),
            Place::InPod(path) => node.pod_dir(self.pod()).join(path),
            Place::InRoot(path) => node.root.join(path),
            Place::OnHost(path) => node.path(path),
        }
    }

    fn pod(&self) -> &Pod {
        self.pod.as_ref().expect("the pod has been started")
    }

    fn patch_pod(&self, mut patch: Value) {
        (patch["kind"], patch["metadata"]["name"]) = (json!("Pod"), json!(self.pod().name));
        self.node.apply(patch);
    }

    /// Sets the state of the init container, which the pod's other container waits for.
    fn set_init_state(&self, state: &str) {
        self.patch_pod(json!({"status": {
            "phase": "Pending",
            "initContainerStatuses": [{"name": "init", "state": {state: {}}}],
            "containerStatuses": [{"name": "main", "state": {"waiting": {}}}],
        }}));
    }

    /// Sets whether the pod's cgroup has a process.
    fn set_populated(&self, populated: bool) {
        let draft = self.node.path("cgroup.events");
        write_file(&draft, format!("populated {}\n", u8::from(populated)));
        let cgroup = self.node.cgroup_root().join(format!("kubepods/pod{}", self.pod().uid));
        fs::create_dir_all(&cgroup).unwrap();
        fs::rename(draft, cgroup.join("cgroup.events")).unwrap();
    }

    /// Waits until the agent's table has the kernel's mounts below the root.
    fn wait_table(&self) {
        let mut kernel = self.node.root_mounts();
        kernel.sort();
        until("the agent has seen the mounts", || {
            let table = self.node.cli(&["mounts", "-o", "json"]).json();
            let targets = table.as_array().unwrap().iter().filter_map(|it| it["target"].as_str());
            let mut known = Vec::from_iter(targets.map(Path::new));
            known.retain(|path| path.starts_with(&self.node.root));
            known.sort();
            known == kernel
        });
    }

    /// Waits until the witness's findings are these, with its daemon in this mood.
    fn wait_witness(&self, mood: &str, kinds: &[&str]) {
        write_file(&self.daemons[0].mood, mood);
        until(&format!("the witness has {kinds:?}"), || {
            let findings = self.node.findings();
            let own = findings.iter().filter(|it| it["pod"]["uid"] == self.witness.uid);
            own.map(|it| &it["kind"]).eq(kinds)
        });
    }

    /// Waits until a round of probes has begun after this call.
    pub(super) fn outlast_probes(&self) {
        self.wait_witness(&stale(), &["dead-mount"]);
        self.wait_witness("", &[]);
    }

    /// Waits until a probe that began after any of the pod's has timed out.
    fn outlast_probe_timeout(&mut self) {
        self.outlast_probes();
        self.wait_witness("hang", &["hung-mount"]);
        self.wait_witness("", &[]);
        self.look("the init container's start");
    }

    /// Waits until the short grace is over for all that is there now.
    pub(super) fn rest(&mut self, after: &str) {
        self.node.outlast_grace();
        self.review(after);
    }

    /// The findings above `notice`, but for those that the test makes to keep time.
    pub(super) fn findings(&self) -> Vec<Value> {
        let mut findings = self.node.findings();
        findings.retain(|finding| self.counts(finding, finding));
        findings
    }

    fn counts(&self, finding: &Value, whole: &Value) -> bool {
        let text = whole.to_string();
        finding["severity"] != "notice"
            && !text.contains(&self.witness.uid)
            && !text.contains("pods/marker")
    }

    /// Notes the findings that there are now.
    fn look(&mut self, after: &str) {
        self.findings().iter().for_each(|finding| self.note(finding, finding, after));
    }

    /// Notes also those that came and went since the last review.
    pub(super) fn review(&mut self, after: &str) {
        self.look(after);
        let events = self.node.trace(&["--kind", "finding"]);
        for event in events.iter().skip(self.traced).filter(|event| event["state"] == "raised") {
            if self.counts(&event["finding"], event) {
                self.note(&event["finding"], event, after);
            }
        }
        self.traced = events.len();
    }

    fn note(&mut self, finding: &Value, whole: &Value, after: &str) {
        let kind = finding["kind"].as_str().unwrap();
        if !self.excused.contains(&kind) && !self.seen.iter().any(|it| it.starts_with(kind)) {
            self.seen.push(format!("{kind} after {after}: {}", whole["message"].as_str().unwrap()));
        }
    }
}

fn volume(node: &Node, source: Source) -> Volume {
    let (access, mut spec) = match source {
        Source::Claim(access) => (access, json!({})),
        Source::Option(option) => ("ReadWriteMany", json!({"mountOptions": [option]})),
        Source::Attribute(option) => {
            ("ReadWriteMany", json!({"csi": {"volumeAttributes": {"mountOptions": option}}}))
        }
        Source::Inline => {
            let mut volume = node.inline("data", "dir");
            volume.entry["csi"]["readOnly"] = true.into();
            return volume;
        }
    };
    spec["csi"]["volumeHandle"] = HANDLE.into();
    node.claim_with("data", json!({"spec": {"accessModes": [access]}}), spec)
}

/// Removes a mount point, its record and their directory, as kubelet does. It fails if the driver
/// has left anything there.
fn remove_volume_dir(mount_point: &Path) {
    if mount_point.exists() {
        fs::remove_dir(mount_point).unwrap();
    }
    fs::remove_file(record_of(mount_point)).unwrap();
    fs::remove_dir(mount_point.parent().unwrap()).unwrap();
}

fn stale() -> String {
    (Errno::ESTALE as i32).to_string()
}

fn mount_command(access: &str) -> Command {
    let mut command = Command::new("mount");
    command.args(["--no-mtab", "-o", access]);
    command
}

#[track_caller]
fn run(command: &mut Command) {
    let outcome = Outcome::of(command);
    assert_eq!(outcome.code, 0, "{outcome:?}");
}
