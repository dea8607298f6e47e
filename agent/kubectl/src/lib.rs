//! `kubectl mountwarden`: the binary under the name `kubectl-mountwarden`.
//!
//! It finds the right node's agent, and runs the command of the same name in that pod.
//! Nothing in it needs Linux.

#![forbid(unsafe_code)]

mod cluster;
mod findings;
mod nodes;

use std::{
    env, io,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use mountwarden_output::{Output, bundle, complain, replay};

use self::cluster::Cluster;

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
    },
    /// Explain a pod, claim or volume on its node, and on any other that still holds its volume.
    Explain {
        /// NS/POD, NS/CLAIM, a PersistentVolume, or with --node a path.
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
    Some(run(Plugin::parse()))
}

fn run(Plugin { cluster, node, command }: Plugin) -> Result<ExitCode> {
    match command {
        Command::Status { output, selector } => match node {
            Some(node) if matches!(output, Output::Json) => {
                cluster.run(&node, ["status", "-o", "json"])
            }
            Some(node) => cluster.run(&node, ["status"]),
            None => findings::list(&cluster, selector.as_deref(), output),
        },
        Command::Explain { subject, mut flags } => {
            let node = take(&mut flags, "--node").or(node);
            let visits = match node {
                Some(node) => vec![(node, subject)],
                None => nodes::find(&cluster, &subject)?,
            };
            // A node that holds a volume and is down must not hide what the others say.
            let visit = |(node, subject): &(String, String)| {
                let args = ["explain", subject].into_iter().chain(flags.iter().map(String::as_str));
                cluster.run(node, args).unwrap_or_else(|error| complain(&error))
            };
            let codes = Vec::from_iter(visits.iter().map(visit));
            Ok(codes
                .into_iter()
                .find(|code| *code != ExitCode::SUCCESS)
                .unwrap_or(ExitCode::SUCCESS))
        }
        Command::Trace { mut flags } => {
            let node =
                match (take(&mut flags, "--node").or(node), take(&mut flags.clone(), "--pod")) {
                    (Some(node), _) => node,
                    (None, Some(pod)) => nodes::node_of_pod(&cluster, &pod)?,
                    (None, None) => cluster.only_node()?,
                };
            cluster.run(&node, ["trace"].into_iter().chain(flags.iter().map(String::as_str)))
        }
        Command::Bundle { file } => {
            let node = node.map_or_else(|| cluster.only_node(), Ok)?;
            bundle::save(&file, |out| {
                let mut kubectl = cluster
                    .exec(cluster.agent(&node)?, ["bundle", "-"])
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

/// Takes a flag's value out of those that are passed on.
fn take(flags: &mut Vec<String>, name: &str) -> Option<String> {
    let at = flags.iter().position(|flag| flag.split('=').next() == Some(name))?;
    match flags.remove(at).split_once('=') {
        Some((_, value)) => Some(value.into()),
        None => (at < flags.len()).then(|| flags.remove(at)),
    }
}
