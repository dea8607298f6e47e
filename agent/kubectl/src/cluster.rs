//! The cluster, through kubectl itself, so that every way of logging in to it works.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::{Command, ExitCode},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mountwarden_output::FAILED;
use serde_json::Value;

const SELECTOR: &str = "app.kubernetes.io/name=mountwarden";

#[derive(Args)]
pub(crate) struct Cluster {
    /// As for kubectl.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// As for kubectl.
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace of a pod or claim that is named without one [default: kubectl's]. `status` lists
    /// only the findings of this one [default: all]
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    #[arg(skip)]
    agents: OnceLock<BTreeMap<String, AgentPod>>,
}

#[derive(Clone)]
pub(crate) struct AgentPod {
    namespace: String,
    name: String,
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Cluster {
    fn kubectl(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(self.kubeconfig.iter().map(|file| format!("--kubeconfig={file}")));
        kubectl.args(self.context.iter().map(|context| format!("--context={context}")));
        kubectl
    }

    /// `kubectl get`, with these flags and then these names. Null if there is no such object.
    pub(crate) fn get(&self, flags: &[&str], names: &[&str]) -> Result<Value> {
        let mut kubectl = self.kubectl();
        kubectl
            .args(["get", "--output=json", "--ignore-not-found"])
            .args(flags)
            .arg("--")
            .args(names);
        json_from(&mut kubectl)
    }

    /// The names of the Nodes that could run an agent. The server's table of them is far smaller than
    /// the objects.
    pub(crate) fn linux_nodes(&self, selector: Option<&str>) -> Result<BTreeSet<String>> {
        let selector = Vec::from_iter(["kubernetes.io/os!=windows"].into_iter().chain(selector));
        let mut kubectl = self.kubectl();
        kubectl
            .args(["get", "nodes", "--no-headers"])
            .arg(format!("--selector={}", selector.join(",")));
        let table =
            String::from_utf8(output_of(&mut kubectl)?).context("kubectl printed no text")?;
        Ok(table.lines().filter_map(|row| row.split(' ').next()).map(Into::into).collect())
    }

    /// Each node's agent. One that runs comes before one that is starting or ending.
    pub(crate) fn agents(&self) -> Result<&BTreeMap<String, AgentPod>> {
        if let Some(agents) = self.agents.get() {
            return Ok(agents);
        }
        let list = self.get(&["--all-namespaces", "--selector", SELECTOR], &["pods"])?;
        let mut pods = Vec::from_iter(
            items(&list["items"]).iter().filter(|pod| pod["spec"]["nodeName"].is_string()),
        );
        ensure!(
            !pods.is_empty(),
            "the cluster has no pod with the label {SELECTOR}: install the DaemonSet"
        );
        pods.sort_by_key(|pod| {
            (pod["status"]["phase"] == "Running", pod["metadata"]["deletionTimestamp"].is_null())
        });
        let agent = |pod: &Value| {
            let [namespace, name] =
                ["namespace", "name"].map(|key| text(&pod["metadata"][key]).into());
            (text(&pod["spec"]["nodeName"]).into(), AgentPod { namespace, name })
        };
        Ok(self.agents.get_or_init(|| pods.into_iter().map(agent).collect()))
    }

    pub(crate) fn agent(&self, node: &str) -> Result<&AgentPod> {
        self.agents()?.get(node).with_context(|| format!("node {node:?} has no agent"))
    }

    pub(crate) fn only_node(&self) -> Result<String> {
        match Vec::from_iter(self.agents()?.keys())[..] {
            [node] => Ok(node.clone()),
            _ => bail!("the cluster has several nodes: name one with --node"),
        }
    }

    pub(crate) fn exec<'a>(
        &self,
        pod: &AgentPod,
        args: impl IntoIterator<Item = &'a str>,
    ) -> Command {
        let mut kubectl = self.kubectl();
        kubectl.args([
            "exec",
            "--namespace",
            &pod.namespace,
            &pod.name,
            "--container",
            "mountwarden",
        ]);
        kubectl.args(["--", "mountwarden"]).args(args);
        kubectl
    }

    /// Runs a command of a node's agent, with this process's outputs.
    pub(crate) fn run<'a>(
        &self,
        node: &str,
        args: impl IntoIterator<Item = &'a str>,
    ) -> Result<ExitCode> {
        let status = self.exec(self.agent(node)?, args).status().context("can't start kubectl")?;
        Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
    }
}

fn output_of(kubectl: &mut Command) -> Result<Vec<u8>> {
    let output = kubectl.output().context("can't start kubectl; is it on PATH?")?;
    ensure!(output.status.success(), "kubectl: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

pub(crate) fn json_from(kubectl: &mut Command) -> Result<Value> {
    match output_of(kubectl)?.trim_ascii() {
        [] => Ok(Value::Null),
        json => serde_json::from_slice(json).context("kubectl printed no JSON"),
    }
}
