//! The cluster, through kubectl itself, so that every way of logging in to it works.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    process::{Command, Output, Stdio},
    sync::{OnceLock, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::Value;

const SELECTOR: &str = "app.kubernetes.io/name=mountwarden";
/// What kubectl shows as the status of a pod that has ended, or is about to.
const ENDED: [&str; 4] = ["Completed", "Error", "Evicted", "Terminating"];

#[derive(Args)]
pub(crate) struct Cluster {
    /// As for kubectl.
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<String>,
    /// As for kubectl.
    #[arg(long, global = true)]
    pub(crate) context: Option<String>,
    /// The namespace of a pod or claim that is named without one [default: kubectl's]. `status` lists
    /// only the findings of this one [default: all]
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    /// The namespace that the agents run in [default: any]
    #[arg(long, global = true, value_name = "NAMESPACE")]
    pub(crate) agent_namespace: Option<String>,
    #[arg(skip)]
    agents: OnceLock<BTreeMap<String, AgentPod>>,
}

#[derive(Clone)]
pub(crate) struct AgentPod {
    namespace: String,
    name: String,
    pub(crate) is_ready: bool,
    /// Another namespace that has a pod with the agent's label on the same node.
    rival: Option<String>,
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
        json_from(kubectl)
    }

    /// The names of the Nodes that could run an agent. The server's table of them is far smaller than
    /// the objects.
    pub(crate) fn linux_nodes(&self, selector: Option<&str>) -> Result<BTreeSet<String>> {
        let selector = Vec::from_iter(["kubernetes.io/os!=windows"].into_iter().chain(selector));
        let mut kubectl = self.kubectl();
        kubectl
            .args(["get", "nodes", "--no-headers", "--chunk-size=0"])
            .arg(format!("--selector={}", selector.join(",")));
        let table = text_from(&mut kubectl)?;
        Ok(table.lines().filter_map(|row| row.split(' ').next()).map(Into::into).collect())
    }

    /// Each node's agent. One that runs comes before one that is starting or ending.
    pub(crate) fn agents(&self) -> Result<&BTreeMap<String, AgentPod>> {
        if let Some(agents) = self.agents.get() {
            return Ok(agents);
        }
        // The server's table is far smaller than the objects. Its last columns are the node, and
        // two more.
        let mut kubectl = self.kubectl();
        kubectl.args(["get", "pods", "--all-namespaces", "--output=wide", "--no-headers"]);
        kubectl.args(
            self.agent_namespace
                .iter()
                .map(|it| format!("--field-selector=metadata.namespace={it}")),
        );
        let table = text_from(kubectl.args(["--selector", SELECTOR, "--chunk-size=0"]))?;
        let pods =
            table.lines().filter_map(|row| match Vec::from_iter(row.split_whitespace())[..] {
                [namespace, name, ready, state, .., node, _, _] if node != "<none>" => {
                    let is_ready = ready.split_once('/').is_some_and(|(some, all)| some == all);
                    let (namespace, name) = (namespace.into(), name.into());
                    Some((state, node, AgentPod { namespace, name, is_ready, rival: None }))
                }
                _ => None,
            });
        let mut pods = Vec::from_iter(pods);
        ensure!(
            !pods.is_empty(),
            "the cluster has no pod with the label {SELECTOR}: install the DaemonSet"
        );
        pods.sort_by_key(|(state, ..)| (*state == "Running", !ENDED.contains(state)));
        let (mut agents, mut namespaces) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for (state, node, mut pod) in pods {
            let of_node = namespaces.entry(node).or_default();
            of_node.extend((!ENDED.contains(&state)).then(|| pod.namespace.clone()));
            pod.rival = of_node.iter().find(|it| **it != pod.namespace).cloned();
            agents.insert(node.to_owned(), pod);
        }
        Ok(self.agents.get_or_init(|| agents))
    }

    /// Whether the API server says that the user may not `exec` in this pod's namespace.
    pub(crate) fn forbids_exec(&self, pod: &AgentPod) -> bool {
        let mut kubectl = self.kubectl();
        kubectl.args(["auth", "can-i", "create", "pods", "--subresource=exec"]);
        let answer = kubectl.args(["--namespace", &pod.namespace]).output();
        answer.is_ok_and(|answer| answer.stdout.starts_with(b"no"))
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
    ) -> Result<Command> {
        // Anybody may give a pod the label, and its answers would then pass for the agent's.
        if let Some(rival) = &pod.rival {
            bail!(
                "the namespaces {rival:?} and {:?} both have a pod with the label {SELECTOR} on that node: name the agents' with --agent-namespace",
                pod.namespace
            );
        }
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
        Ok(kubectl)
    }
}

fn stdout_of(output: io::Result<Output>) -> Result<Vec<u8>> {
    let output = output.context("can't start kubectl; is it on PATH?")?;
    ensure!(output.status.success(), "kubectl: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

fn text_from(kubectl: &mut Command) -> Result<String> {
    String::from_utf8(stdout_of(kubectl.output())?).context("kubectl printed no text")
}

fn parse(output: io::Result<Output>) -> Result<Value> {
    match stdout_of(output)?.trim_ascii() {
        [] => Ok(Value::Null),
        json => serde_json::from_slice(json).context("kubectl printed no JSON"),
    }
}

pub(crate) fn json_from(mut kubectl: Command) -> Result<Value> {
    parse(kubectl.output())
}

/// As [`json_from`], but ends kubectl if it has not answered in time. Its own `--request-timeout`
/// does not hold for `exec`.
pub(crate) fn json_within(mut kubectl: Command, patience: Duration) -> Result<Value> {
    let child = kubectl.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.context("can't start kubectl; is it on PATH?")?;
    let ((sender, printed), out, errors) =
        (mpsc::channel(), child.stdout.take(), child.stderr.take());
    let errors = thread::spawn(|| read_all(errors));
    thread::spawn(move || sender.send(read_all(out)));
    let Ok(stdout) = printed.recv_timeout(patience) else {
        child.kill().and_then(|()| child.wait())?;
        bail!("it did not answer in time");
    };
    parse(child.wait().map(|status| Output {
        status,
        stdout,
        stderr: errors.join().unwrap_or_default(),
    }))
}

fn read_all(pipe: Option<impl Read>) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
    bytes
}
