//! `mountwarden wait`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use mountwarden_core::ObjectRef;
use mountwarden_output::print;
use mountwarden_proto::control::{WaitRequest, WaitResponse, wait_request};
use mountwarden_trace::Escaped;
use tokio::time::{Instant, sleep};

use crate::{
    args::{ControlArgs, duration, pod},
    client::{PATIENCE, answer, connect},
};

/// How long an agent that was started just before this command may take to listen.
const STARTUP: Duration = Duration::from_secs(3);
const RECONNECT: Duration = Duration::from_millis(25);

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// The pod.
    #[arg(value_name = "NS/POD", value_parser = pod, required_unless_present = "node")]
    pub(crate) pod: Option<ObjectRef>,
    /// Wait for the whole node instead, as after a drain. It goes with `--for released`.
    #[arg(long, conflicts_with = "pod")]
    pub(crate) node: bool,
    /// What to wait for.
    #[arg(long = "for")]
    pub(crate) condition: Condition,
    /// How long to wait.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) control: ControlArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Condition {
    /// All its volumes are mounted, with their ownership set.
    Ready,
    /// All its volumes are gone from under its directory.
    Released,
}

pub(crate) async fn wait(args: &WaitArgs) -> Result<ExitCode> {
    let (condition, word) = match args.condition {
        Condition::Ready => (wait_request::Condition::Ready, "ready"),
        Condition::Released => (wait_request::Condition::Released, "released"),
    };
    ensure!(!args.node || word == "released", "--node goes with --for released");
    let subject = Escaped(args.pod.as_ref().map_or("the node".into(), ToString::to_string));
    let WaitResponse { unmet, unknown_pod } = ask(args, condition).await?;
    if let Some(pod) = args.pod.as_ref().filter(|_| unknown_pod) {
        let is_kind = matches!(&*pod.namespace, "pod" | "pods" | "po");
        let hint =
            if is_kind { ": write a namespace before the slash, as in default/db" } else { "" };
        eprintln!(
            "the agent knows no pod {subject}, which has gone or was never on this node{hint}"
        );
    }
    let Some(reason) = unmet else {
        return print(&format!("{subject} is {word}\n"));
    };
    let timeout = humantime::format_duration(args.timeout);
    eprintln!("{subject} is not {word} after {timeout}: {}", Escaped(reason));
    Ok(ExitCode::FAILURE)
}

/// Asks until there is an answer, so that a wait outlasts a restart of the agent.
async fn ask(args: &WaitArgs, condition: wait_request::Condition) -> Result<WaitResponse> {
    let deadline = Instant::now() + args.timeout;
    let mut give_up = deadline.min(Instant::now() + STARTUP);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let request = WaitRequest {
            namespace: args.pod.iter().map(|pod| pod.namespace.as_str()).collect(),
            name: args.pod.iter().map(|pod| pod.name.as_str()).collect(),
            node: args.node,
            condition: condition.into(),
            timeout_millis: left.as_millis().try_into()?,
        };
        let response = async {
            let mut agent = connect(&args.control.socket).await?;
            give_up = deadline;
            answer(agent.wait(request), left + PATIENCE).await
        };
        match response.await {
            Ok(response) => return Ok(response),
            Err(error) if Instant::now() >= give_up => return Err(error),
            Err(_) => sleep(RECONNECT).await,
        }
    }
}
