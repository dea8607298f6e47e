//! A node as kubelet would have left it, and an agent beside that.

use std::path::Path;

use mountwarden_test_rig::{eventually, until};
use serde_json::{Value, json};

use crate::{Node, Outcome, Pod, Volume, mountwarden, write_file};

/// It starts far sooner than eBPF, and only names no process.
const QUICK: [&str; 2] = ["--mount-events", "mountinfo"];

impl Node {
    /// Sets up pods with a manager, marks them running, and leaves no agent behind.
    #[track_caller]
    pub fn lay_out<const N: usize>(&mut self, pods: [Value; N]) -> [Pod; N] {
        self.start(&QUICK);
        let pods = pods.map(|pod| self.create_pod(pod));
        for pod in &pods {
            self.wait_ready(pod);
            self.set_running(pod, true);
        }
        assert!(self.stop().success());
        pods
    }

    /// One running pod, `db`, with one volume.
    #[track_caller]
    pub fn lay_out_db(&mut self, volume: &Volume) -> Pod {
        let [db] = self.lay_out([self.pod("db", &[volume])]);
        db
    }

    /// Starts the agent in a mode, with a short grace and quick rounds unless `flags` say
    /// otherwise.
    #[track_caller]
    pub fn guard(&mut self, mode: &str, flags: &[&str]) {
        let mut command = self.run_command(flags);
        command.env("MOUNTWARDEN_MODE", mode).env("MOUNTWARDEN_MOUNT_EVENTS", QUICK[1]);
        self.launch(
            command.env("MOUNTWARDEN_GRACE", "300ms").env("MOUNTWARDEN_PROBE_INTERVAL", "200ms"),
        );
        self.wait_serving();
    }

    /// `check`, with no source of pods unless `flags` name one.
    #[track_caller]
    pub fn check(&self, flags: &[&str]) -> Outcome {
        let mut command = mountwarden();
        command.arg("check").args(flags).env("MOUNTWARDEN_ROOT_DIR", &self.root);
        command
            .env("MOUNTWARDEN_STATE_DIR", self.state_dir())
            .env("MOUNTWARDEN_NODE_NAME", self.name());
        Outcome::of(command.env("MOUNTWARDEN_CGROUP_ROOT", self.cgroup_root()))
    }

    /// Waits for a finding of a kind whose JSON mentions `part`.
    #[track_caller]
    pub fn wait_mention(&self, kind: &str, part: impl AsRef<Path>) -> Value {
        let part = part.as_ref().to_string_lossy();
        eventually(&format!("a finding {kind} that mentions {part:?}"), || {
            self.findings()
                .into_iter()
                .find(|it| it["kind"] == kind && it.to_string().contains(&*part))
        })
    }

    /// Waits until the findings are of exactly these kinds, in alphabetical order.
    #[track_caller]
    pub fn wait_kinds(&self, kinds: &[&str]) {
        until(&format!("the findings are {kinds:?}"), || {
            let mut found = Vec::from_iter(self.findings().iter().map(|it| it["kind"].clone()));
            found.sort_by_key(Value::to_string);
            found == kinds
        });
    }

    /// Waits until a leftover that is made now has been reported, and has gone again. By then the
    /// grace is over for all that was there before.
    #[track_caller]
    pub fn outlast_grace(&self) {
        let dir = self.root.join("pods/marker");
        write_file(dir.join("file"), "");
        self.wait_mention("orphan-record", &dir);
        std::fs::remove_file(dir.join("file")).expect("the marker's file goes");
        let _ = std::fs::remove_dir(&dir);
        until("the marker is forgotten", || {
            !json!(self.findings()).to_string().contains("pods/marker")
        });
    }

    /// The recorded events that pass these filters.
    #[track_caller]
    pub fn trace(&self, filters: &[&str]) -> Vec<Value> {
        self.cli(&[&["trace", "-o", "json"], filters].concat()).json_lines()
    }

    /// Waits for an event that passes these filters, and returns the last.
    #[track_caller]
    pub fn wait_event_of(&self, filters: &[&str]) -> Value {
        eventually(&format!("an event for {filters:?}"), || self.trace(filters).pop())
    }
}
