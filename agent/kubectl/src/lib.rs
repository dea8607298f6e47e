//! `kubectl mountwarden`: a program of its own, and the agent's binary under that program's name.
//!
//! It finds the right node's agent, and runs the command of the same name in that pod.
//! Nothing in it needs Linux.

#![forbid(unsafe_code)]

mod cluster;
mod events;
mod fleet;
mod fleet_report;
mod fleet_text;
mod nodes;
mod trace;

use std::{
    env, io,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use mountwarden_output::{Output, bundle, complain, explanation, name, replay, status};

use self::cluster::{Cluster, json_from};

/// Asks the mountwarden agents of a cluster.
#[derive(Parser)]
#[command(name = "kubectl mountwarden", bin_name = "kubectl mountwarden", version)]
struct Plugin {
    #[command(flatten)]
    cluster: Cluster,
    /// The node whose agent to ask.
    #[arg(long, global = true)]
    node: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the findings of every node, or show one node's status.
    Status {
        /// The form of the output.
        #[arg(short, long, default_value = "text")]
        output: Output,
        /// Ask only the Nodes with these labels, as in `pool=db`.
        #[arg(short = 'l', long, conflicts_with = "node")]
        selector: Option<String>,
        /// How long to go on asking agents. For the rest, the Events stand in.
        #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Explain a pod, claim or volume on its node, and on any other that still holds its volume.
    Explain {
        /// NS/POD, pod/NAME, NS/CLAIM, pvc/NAME, a PersistentVolume, or with --node a path.
        subject: String,
        /// Flags of `mountwarden explain`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Show the trace of --node, or of the node of the pod that --pod names.
    Trace {
        /// Flags of `mountwarden trace`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Save the state and history of --node in a file here.
    Bundle { file: PathBuf },
    /// Read a bundle here.
    Replay(replay::ReplayArgs),
}

/// Runs the plugin if the binary was started under its name, and else returns `None`.
pub fn run_as_plugin() -> Option<Result<ExitCode>> {
    env::args_os().next().filter(|name| Path::new(name).ends_with("kubectl-mountwarden"))?;
    Some(run())
}

/// Runs the plugin with this process's arguments.
pub fn run() -> Result<ExitCode> {
    let Plugin { mut cluster, node, command } = Plugin::parse();
    match command {
        Command::Status { output, selector, timeout } => match node {
            Some(node) => {
                let status = cluster.exec(cluster.agent(&node)?, ["status", "-o", "json"])?;
                let status = serde_json::from_value(json_from(status)?)?;
                status::print(status, cluster.namespace.as_deref(), output)
            }
            None => fleet::list(&cluster, selector.as_deref(), timeout, output),
        },
        Command::Explain { subject, mut flags } => {
            let node = take(&mut flags, "--node").or(node);
            cluster.take_own(&mut flags);
            let output = take(&mut flags, "-o").or_else(|| take(&mut flags, "--output"));
            let output = output.map_or(Ok(Output::Text), |it| Output::from_str(&it, false));
            let output = output.map_err(|why| anyhow!("--output: {why}"))?;
            let visits = match node {
                Some(node) => vec![(node, plain(&subject, &cluster))],
                None => nodes::find(&cluster, &subject)?,
            };
            // A node that holds a volume and is down must not hide what the others say.
            let visit = |(node, subject): &(String, String)| {
                let args = ["explain", subject, "-o", "json"]
                    .into_iter()
                    .chain(flags.iter().map(String::as_str));
                let explain = || {
                    let answer = json_from(cluster.exec(cluster.agent(node)?, args)?)?;
                    output.print(&serde_json::from_value(answer)?, explanation::text)
                };
                explain().unwrap_or_else(|error| complain(&error))
            };
            let codes = Vec::from_iter(visits.iter().map(visit));
            Ok(codes
                .into_iter()
                .find(|code| *code != ExitCode::SUCCESS)
                .unwrap_or(ExitCode::SUCCESS))
        }
        Command::Trace { mut flags } => {
            cluster.take_own(&mut flags);
            // With a pod, `-n` only says where to find that, and an older agent has no such flag.
            let pods = Vec::from_iter(std::iter::from_fn(|| take(&mut flags, "--pod")));
            let namespace = cluster.namespace.iter().filter(|_| pods.is_empty());
            flags.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
            flags.extend(pods.iter().map(|pod| format!("--pod={}", plain(pod, &cluster))));
            let node = match (take(&mut flags, "--node").or(node), pods.first()) {
                (Some(node), _) => node,
                (None, Some(pod)) => nodes::node_of_pod(&cluster, pod)?,
                (None, None) => cluster.only_node()?,
            };
            trace::show(&cluster, &node, flags)
        }
        Command::Bundle { file } => {
            let node = node.map_or_else(|| cluster.only_node(), Ok)?;
            bundle::save(&file, |out| {
                let mut kubectl = cluster
                    .exec(cluster.agent(&node)?, ["bundle", "-"])?
                    .stdout(Stdio::piped())
                    .spawn()?;
                io::copy(&mut kubectl.stdout.take().context("kubectl has no output")?, out)?;
                ensure!(kubectl.wait()?.success(), "the agent of node {node:?} made none");
                Ok(())
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Replay(args) => replay::replay(args),
    }
}

/// A name such as `pod/db`, as an agent of any release takes it.
fn plain(word: &str, cluster: &Cluster) -> String {
    let mut meanings = name::meanings(word, cluster.namespace.as_deref()).into_iter();
    let chosen = if cluster.namespace.is_some() { meanings.next() } else { meanings.next_back() };
    chosen.unwrap_or_default()
}

impl Cluster {
    /// These flags may follow a command's argument, where they are among those that are passed on.
    fn take_own(&mut self, flags: &mut Vec<String>) {
        for (name, value) in [
            ("--namespace", &mut self.namespace),
            ("--kubeconfig", &mut self.kubeconfig),
            ("--context", &mut self.context),
            ("--agent-namespace", &mut self.agent_namespace),
        ] {
            *value = take(flags, name).or(value.take());
        }
        self.namespace = take(flags, "-n").or(self.namespace.take());
    }
}

/// Takes a flag's value out of those that are passed on.
fn take(flags: &mut Vec<String>, name: &str) -> Option<String> {
    let is_short = !name.starts_with("--");
    let is_it = |flag: &String| {
        flag.strip_prefix(name)
            .is_some_and(|rest| is_short || rest.is_empty() || rest.starts_with('='))
    };
    let at = flags.iter().position(is_it)?;
    match &flags.remove(at)[name.len()..] {
        "" => (at < flags.len()).then(|| flags.remove(at)),
        value => Some(value.strip_prefix('=').unwrap_or(value).into()),
    }
}
