//! Runs the binary's commands, and waits on what they say.

use std::{ffi::OsStr, process::Command};

use mountwarden_test_rig::{PATIENCE, binary, eventually};
use serde_json::Value;

use crate::{Node, Pod};

/// The binary, with an empty environment.
pub fn mountwarden() -> Command {
    let mut command = Command::new(binary("mountwarden"));
    command.env_clear();
    command
}

/// The variables that a command has been given, to give to another.
pub fn environment(command: &Command) -> impl Iterator<Item = (&OsStr, &OsStr)> {
    command.get_envs().filter_map(|(name, value)| Some((name, value?)))
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit code, or -1 after a signal.
    pub code: i32,
    /// Its results.
    pub stdout: String,
    /// Its log and errors.
    pub stderr: String,
}

impl Outcome {
    /// Runs a command to its end.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().expect("the command starts");
        let text = |bytes| String::from_utf8(bytes).expect("the command prints UTF-8");
        let code = output.status.code().unwrap_or(-1);
        Self { code, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// What a command that succeeded has printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{self:?}");
        serde_json::from_str(&self.stdout).expect("the command prints JSON")
    }

    /// The same, for one object a line.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).expect("a line of JSON"))
            .collect()
    }
}

impl Node {
    /// Runs a command against this node's agent.
    #[track_caller]
    pub fn cli(&self, args: &[&str]) -> Outcome {
        Outcome::of(mountwarden().args(args).arg("--socket").arg(self.socket()))
    }

    /// `status -o json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.cli(&["status", "-o", "json"]).json()
    }

    /// Waits for a status that `holds`, and returns it.
    #[track_caller]
    pub fn wait_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || Some(self.status()).filter(&holds))
    }

    /// A pod's entry in the status, or null.
    #[track_caller]
    pub fn pod_status(&self, pod: &Pod) -> Value {
        let mut pods = list(&self.status()["pods"]).into_iter();
        pods.find(|entry| entry["uid"] == pod.uid).unwrap_or_default()
    }

    /// Waits until a volume of the pod is held up for a reason that mentions `part`.
    #[track_caller]
    pub fn wait_reason(&self, pod: &Pod, part: &str) -> String {
        eventually(&format!("{} waits because of {part:?}", pod.name), || {
            let volumes = list(&self.pod_status(pod)["volumes"]);
            let mut reasons = volumes.iter().filter_map(|volume| volume["reason"].as_str());
            reasons.find(|reason| reason.contains(part)).map(str::to_owned)
        })
    }

    /// The findings now.
    #[track_caller]
    pub fn findings(&self) -> Vec<Value> {
        list(&self.status()["findings"])
    }

    /// Waits for a finding of a kind, and returns the first.
    #[track_caller]
    pub fn wait_finding(&self, kind: &str) -> Value {
        eventually(&format!("the finding {kind}"), || {
            self.findings().into_iter().find(|finding| finding["kind"] == kind)
        })
    }

    /// `wait --for ready`, which must succeed.
    #[track_caller]
    pub fn wait_ready(&self, pod: &Pod) {
        self.wait_for(pod, "ready");
    }

    /// `wait --for released`, which must succeed. A pod that the agent has not seen is released.
    #[track_caller]
    pub fn wait_released(&self, pod: &Pod) {
        self.wait_for(pod, "released");
    }

    #[track_caller]
    fn wait_for(&self, pod: &Pod, condition: &str) {
        let timeout = format!("{}s", PATIENCE.as_secs());
        let outcome = self.cli(&["wait", &pod.path(), "--for", condition, "--timeout", &timeout]);
        assert_eq!(outcome.code, 0, "{} is not {condition}: {outcome:?}", pod.name);
    }
}

fn list(array: &Value) -> Vec<Value> {
    array.as_array().cloned().unwrap_or_default()
}
