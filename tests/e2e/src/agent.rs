//! Installs the agent, and asks it things.

use mountwarden_test_rig::Process;
use serde_json::Value;

use crate::machine::{Machine, until};

impl Machine {
    /// Applies one of the plain manifests, with a grace that is short enough to wait out.
    pub(crate) fn install(&self, profile: &str, grace: &str) {
        self.kubectl(&format!("apply -f deploy/manifests/{profile}.yaml"));
        self.set_grace(grace);
    }

    /// Applies the chart with these values, which are written as for `--set`.
    pub(crate) fn install_chart(&self, values: &str, grace: &str) {
        let template =
            "template mountwarden deploy/chart -n mountwarden --set createNamespace=true";
        let file = self.dir.path().join("chart.yaml");
        std::fs::write(&file, self.tool("helm", &format!("{template},{values}"))).unwrap();
        self.kubectl(&format!("apply -f {}", file.display()));
        self.set_grace(grace);
    }

    pub(crate) fn uninstall_chart(&self) {
        self.tool("helm", "uninstall mountwarden -n mountwarden --wait --cascade foreground");
        // Helm can return before that, and the next part installs under the same names.
        until("the agent is gone", || {
            self.kubectl("-n mountwarden get daemonsets,pods -o name").is_empty()
        });
    }

    /// Brings the agent's metrics to a port of this machine, for as long as the process lives.
    pub(crate) fn forward_metrics(&self, port: u16) -> Process {
        let mut kubectl = self.command("kubectl");
        kubectl.args(["-n", "mountwarden", "port-forward", "daemonset/mountwarden"]);
        Process::spawn(kubectl.arg(format!("{port}:http")), &self.dir.path().join("port-forward"))
    }

    fn set_grace(&self, grace: &str) {
        self.kubectl(&format!(
            "-n mountwarden set env daemonset/mountwarden MOUNTWARDEN_GRACE={grace}"
        ));
        self.await_agent();
    }

    pub(crate) fn await_agent(&self) {
        self.kubectl("-n mountwarden rollout status daemonset/mountwarden --timeout 10m");
        until("the agent is ready", || self.status()["ready"] == true);
    }

    /// Through the node's socket, which works while kubelet is stopped. Null if there is no answer.
    pub(crate) fn status(&self) -> Value {
        let status = self.try_sh("mountwarden status -o json");
        status.map(|json| serde_json::from_str(&json).unwrap()).unwrap_or_default()
    }

    /// The findings at or under a path.
    pub(crate) fn findings(&self, path: &str) -> Vec<Value> {
        let mut findings = self.status()["findings"].as_array().cloned().unwrap_or_default();
        findings.retain(|finding| finding["path"].as_str().unwrap().starts_with(path));
        findings
    }

    pub(crate) fn await_finding(&self, kind: &str, path: &str) {
        until(kind, || self.findings(path).iter().any(|finding| finding["kind"] == kind));
    }

    /// The recorded events that pass these filters.
    pub(crate) fn trace(&self, filters: &str) -> Vec<Value> {
        let lines = self.sh(&format!("mountwarden trace -o json {filters}"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The guest's time, as `--since` takes it.
    pub(crate) fn now(&self) -> String {
        self.sh("sleep 1; date -u +%Y-%m-%dT%H:%M:%SZ").trim().into()
    }
}
